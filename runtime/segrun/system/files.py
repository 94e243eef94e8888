"""Atomic file writes, and paths."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import chain, count
from pathlib import Path

type RenameHook = Callable[[Path, Path], None]
"""Receives the complete temporary file and its destination. It raises to prevent the rename."""

_TEMPORARY_PREFIX = ".segrun-partial-"
_rename_hook: ContextVar[RenameHook | None] = ContextVar("rename_hook", default=None)


@contextmanager
def atomic_write(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a hidden temporary path with the suffix of `path`, and rename it to `path` on success.

    The content is flushed to the disk first if `durable` is set or if it replaces a file, so that
    a power failure cannot destroy both versions.

    Raises:
        OSError: The file cannot be written. The error names `path`, not the temporary file.
    """
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{_TEMPORARY_PREFIX}{os.urandom(6).hex()}{path.suffix}")
    try:
        yield temporary_path
        if hook := _rename_hook.get():
            hook(temporary_path, path)
        if durable or os.path.lexists(path):
            with temporary_path.open("r+b") as file:
                os.fsync(file)
        temporary_path.replace(path)
    except BaseException as error:
        with suppress(OSError):
            temporary_path.unlink()
        if isinstance(error, OSError):
            # A failed write() names no file at all.
            filenames = [os.fsdecode(name) for name in (error.filename, error.filename2) if name]
            if not filenames or temporary_path.name in str(filenames):
                raise OSError(error.errno, error.strerror or str(error), str(path)) from error
        raise


@contextmanager
def intercept_atomic_writes(hook: RenameHook) -> Iterator[None]:
    """Call `hook` before each rename by `atomic_write` in the current thread."""
    token = _rename_hook.set(hook)
    try:
        yield
    finally:
        _rename_hook.reset(token)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files that a killed process left under `directory`."""
    for path in directory.rglob(f"{_TEMPORARY_PREFIX}*"):
        path.unlink()


def find_unused_path(path: Path) -> Path:
    """Return the first of name, name-2, name-3, ... that does not exist."""
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in count(2))
    return next(candidate for candidate in chain([path], numbered_paths) if not candidate.exists())


def quote_path(path: str | os.PathLike[str]) -> str:
    """Return `path` quoted as one argument for this platform's shell."""
    text = os.fspath(path)
    if sys.platform != "win32":
        return shlex.quote(text)
    import subprocess  # Slow to import.

    return subprocess.list2cmdline([text])


def get_cache_directory(name: str) -> Path:
    """Return the directory of the cache `name`. It may not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "segexport", name)
