"""Prevents two runs from using one directory at the same time."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from segrun.errors import SegrunError


@contextmanager
def lock_directory(directory: Path, lock_path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path` until the block or the process ends.

    SQLite's lock is as portable as the filelock package's, and imports many times faster.

    Raises:
        SegrunError: Another process holds the lock, or the file system has no locks.
    """
    lock_path.touch()
    with closing(sqlite3.connect(lock_path, timeout=0, isolation_level=None)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise SegrunError(f"Cannot lock {lock_path}: {error}.") from error
            raise SegrunError(
                f"Another run is writing to {directory}. Wait for it, or name another directory."
            ) from error
        yield
