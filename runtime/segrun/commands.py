"""What all commands share: flags, help, messages and exit statuses."""

import functools
import io
import logging
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import click

from segrun.errors import OptionError, SegrunError
from segrun.options import (
    DEFAULT_DEVICE,
    LoadOptions,
    Option,
    get_definitions,
    has_lines,
    merge_options,
    parse_options,
    read_config,
)

type Callback = Callable[..., None]
type Decorator = Callable[[Callback], Callback]

_LOGGER_NAMES = ("segrun", "segexport")
_HELP_WIDTH_COLUMNS = 100
# C0 and C1 controls, line and paragraph separators, and bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_quiet_mode = threading.Event()


def escape_control_characters(text: str) -> str:
    """Return `text` as one line that cannot control a terminal: a newline becomes `\\n`."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_warning(message: str) -> None:
    """Write one escaped line to standard error, above any progress bar, even under `--quiet`."""
    line = escape_control_characters(message)
    if "tqdm" in sys.modules:
        sys.modules["tqdm"].tqdm.write(line, sys.stderr)
    else:
        click.echo(line, err=True)


def print_status(message: str) -> None:
    """Like `print_warning`, but `--quiet` suppresses it."""
    if not _quiet_mode.is_set():
        print_warning(message)


def show_progress[Item](
    items: Iterable[Item], total: int | None = None, label: str = ""
) -> Iterable[Item]:
    """Return `items`, wrapped in a progress bar if standard error is a terminal."""
    if _quiet_mode.is_set() or not sys.stderr.isatty():
        return items
    from tqdm import tqdm  # Slow to import.

    return tqdm(items, label, total, leave=False, unit="")


def create_command(callback: Callback) -> click.Command:
    """Return a click command that reports a user's error in one line.

    The exit status is 2 for an `OptionError`, and 1 for other errors. Lines of the docstring after
    "Examples:" end the help, verbatim. The command restores the logging and signal handlers that
    it replaces, so it can run repeatedly in one process.
    """

    @functools.wraps(callback)
    def run_command(quiet: bool = False, **parameters: object) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Redirected on Windows, its encoding cannot represent every class name.
            sys.stdout.reconfigure(errors="backslashreplace")
        with _redirect_logging(quiet), _interrupt_on_termination(), _convert_errors():
            callback(**parameters)

    settings = {"help_option_names": ["-h", "--help"], "max_content_width": _HELP_WIDTH_COLUMNS}
    add_version_flag = click.version_option(package_name="segexport")
    command = click.command(cls=_Command, context_settings=settings)(add_version_flag(run_command))
    description, _, examples = (command.help or "").partition("Examples:")
    command.help = description
    command.examples = [line.strip() for line in examples.strip().splitlines()]
    return command


def group_flags(heading: str) -> Decorator:
    """List the flags between this decorator and the next group under `heading` in `--help`."""

    def decorate(callback: Callback) -> Callback:
        for parameter in getattr(callback, "__click_params__", []):
            vars(parameter).setdefault("help_heading", heading)
        return callback

    return decorate


add_quiet_flag: Decorator = click.option(
    "-q", "--quiet", is_flag=True, help="Print only warnings and errors to standard error."
)
"""Adds `--quiet`, which `create_command` handles: the callback does not receive it."""


def add_prediction_flags(
    options_type: type, default_help: Mapping[str, str] | None = None
) -> Decorator:
    """Add `--config`, the flags of `LoadOptions`, and those of `options_type`.

    The callback receives `model: str | None`, `device: str`, `threads: int | None` and `options`,
    a validated `options_type` with only the keys that were given. A flag overrides the
    configuration file. `default_help` describes, by keyword, where the command's defaults differ.
    """
    definitions = {**get_definitions(LoadOptions), **get_definitions(options_type)}

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def collect_options(config: Path | None, **parameters: object) -> None:
            flags = {name: parameters.pop(name) for name in definitions}
            # click gives an empty tuple for a repeatable flag that is absent.
            flags = {name: value for name, value in flags.items() if value != ()}
            file_options = _read_applicable_config(config, definitions) if config else {}
            options = merge_options(file_options, flags)
            load_options = {name: options.pop(name, None) for name in get_definitions(LoadOptions)}
            load_options = parse_options(LoadOptions, **load_options)
            options = parse_options(options_type, **options)
            if "lines" not in definitions and has_lines(options):
                raise OptionError("The regions file has a line, which needs a video. Remove it.")
            callback(
                model=load_options.get("model"),
                device=load_options.get("device", DEFAULT_DEVICE),
                threads=load_options.get("threads"),
                options=options,
                **parameters,
            )

        decorated: Callback = collect_options
        for name, option in reversed(definitions.items()):
            add_flag = _create_flag(name, option, (default_help or {}).get(name))
            decorated = group_flags(option.group)(add_flag(decorated))
        add_config_flag = click.option(
            "--config", type=Path, metavar="FILE", help="A TOML file of options. Flags override it."
        )
        return group_flags("Model")(add_config_flag(decorated))

    return decorate


def get_flag(name: str, option: Option) -> str:
    """Return the flag of the option with the keyword `name`."""
    return option.flags[0] if option.flags else "--" + name.replace("_", "-")


def _create_flag(name: str, option: Option, default_help: str | None) -> Decorator:
    flag = get_flag(name, option)
    if option.scalar_type is bool:
        # The negative form overrides a configuration file.
        declaration = f"{flag}/--no-{flag.removeprefix('--')}"
        return click.option(declaration, name, default=None, help=option.help)
    default = default_help or option.default_help or option.default
    return click.option(
        *(option.flags or [flag]),
        name,
        type=option.scalar_type,
        multiple=option.is_repeatable,
        metavar=option.metavar,
        help=f"{option.help} Default: {default}." if default else option.help,
    )


def _read_applicable_config(path: Path, definitions: Mapping[str, Option]) -> dict[str, object]:
    options = read_config(path)
    for name, value in options.items():
        if name not in definitions and value:
            raise OptionError(f"{path}: {name} does not apply to this command. Remove the key.")
    return {name: value for name, value in options.items() if name in definitions}


class _Command(click.Command):
    """A command whose help has groups of flags, and examples."""

    examples: list[str]

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        # On Windows, click would expand globs, ~ and $ itself, even in quoted arguments.
        keywords["windows_expand_args"] = False
        return super().main(*arguments, **keywords)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                groups.setdefault(getattr(parameter, "help_heading", ""), []).append(row)
        ungrouped_rows = groups.pop("", [])
        groups["Other" if groups else "Options"] = ungrouped_rows
        for heading, rows in groups.items():
            with formatter.section(heading):
                formatter.write_dl(rows)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.examples:
            with formatter.section("Examples"):
                for line in self.examples:
                    formatter.write(f"  {line}".rstrip() + "\n")


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line = print_warning if record.levelno >= logging.WARNING else print_status
        print_line(record.getMessage())
        if record.exc_info:
            for line in "".join(traceback.format_exception(*record.exc_info)).splitlines():
                print_line(f"  {line}")


@contextmanager
def _redirect_logging(is_quiet: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if is_quiet:
            _quiet_mode.set()
            stack.callback(_quiet_mode.clear)
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            stack.callback(setattr, logger, "handlers", logger.handlers)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            stack.callback(logger.setLevel, logger.level)
            logger.handlers = [_StderrHandler()]
            logger.propagate = False
            logger.setLevel(logging.INFO)
        yield


@contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP clean up as Ctrl-C does, unless they are ignored, as under nohup."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)
                if number and signal.getsignal(number) == signal.SIG_DFL:
                    signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise click.UsageError(escape_control_characters(str(error))) from error
    except SegrunError as error:
        raise click.ClickException(escape_control_characters(str(error))) from error
    except MemoryError as error:
        raise click.ClickException("Out of memory.") from error
    except BrokenPipeError:
        raise  # click exits silently, as `| head` expects.
    except OSError as error:
        message = str(error.strerror or error)
        if error.filename:
            message += f": {os.fsdecode(error.filename)}"
        raise click.ClickException(escape_control_characters(message)) from error
