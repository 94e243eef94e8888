"""Identifies the content of files."""

import hashlib
import os
import stat
from pathlib import Path

_DIGEST_LENGTH = 16
_READ_BYTES = 1 << 16


def read_stat_signature(path: str) -> str | None:
    """Return "size:mtime", which changes when a file does, or None if `path` is no regular file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else None


def compute_file_digest(path: str | Path) -> str:
    """Return the first 16 hexadecimal digits of the file's SHA-256."""
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(_READ_BYTES):
            digest.update(block)
    return digest.hexdigest()[:_DIGEST_LENGTH]
