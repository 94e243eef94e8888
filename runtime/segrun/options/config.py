"""The TOML configuration file, whose keys are the options' keywords."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

from segrun.errors import OptionError
from segrun.options.definitions import OPTIONS, ConfigOptions, parse_options
from segrun.options.parsers import OTHER_CLASSES_KEY
from segrun.system import atomic_write
from segrun.system.storage_urls import get_protocol, remove_credentials


def read_config(path: str | os.PathLike[str]) -> ConfigOptions:
    """Return the validated options in a TOML file, with paths resolved against its directory.

    Raises `OptionError` if the file is unreadable, or has an unknown key or an invalid value.
    """
    import tomllib  # Most runs have no configuration file.

    path = Path(path)
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        for name, value in document.items():
            is_path = name in OPTIONS and OPTIONS[name].is_path and isinstance(value, str)
            if is_path and not get_protocol(value):
                document[name] = str(path.parent / os.path.expanduser(value))  # noqa: PTH111
        options = parse_options(ConfigOptions, **document)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"Cannot read {path}: a TOML file must be saved as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise OptionError(f"{path} is not valid TOML: {error}.") from error
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error
    return cast(ConfigOptions, options)


def write_config(path: str | os.PathLike[str], options: Mapping[str, object]) -> None:
    """Write `ConfigOptions` to a TOML file atomically, with paths relative to its directory.

    Options that are None are omitted, and so are the credentials in a URL. Raises `OptionError`
    for an invalid option, and `OSError`.
    """
    import tomli_w

    path = Path(path)
    parsed = parse_options(ConfigOptions, **options)
    document = {}
    for name, option in OPTIONS.items():
        if name not in parsed:
            continue
        if option.is_path and get_protocol(os.fspath(parsed[name])):
            document[name] = format_value(remove_credentials(parsed[name]))
        elif option.is_path:
            document[name] = format_value(_make_relative(Path(parsed[name]), path.parent))
        else:
            document[name] = format_value(parsed[name])
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(tomli_w.dumps(document), encoding="utf-8")


def format_value(value: object) -> object:
    """Convert a parsed option value to TOML and JSON types that parse to the same value."""
    if isinstance(value, Mapping) and None in value:
        by_class = {str(key): score for key, score in value.items() if key is not None}
        # The flag's syntax is shorter, but cannot delimit every class name.
        if any("," in name or name != name.strip() for name in by_class):
            return {OTHER_CLASSES_KEY: value[None], **by_class}
        return ",".join([str(value[None]), *(f"{key}={score}" for key, score in by_class.items())])
    if isinstance(value, Mapping):
        return {str(key): format_value(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [format_value(item) for item in value]
    return value


def _make_relative(path: Path, directory: Path) -> str:
    # Directories are resolved because ".." follows symbolic links. A linked file keeps its name.
    path = path.parent.resolve() / path.name
    with suppress(ValueError):  # On Windows, the path may be on another drive.
        path = path.relative_to(directory.resolve(), walk_up=True)
    return path.as_posix()
