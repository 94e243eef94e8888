"""A size-limited cache of build products on disk. A damaged entry counts as a miss."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from segrun.system import atomic_write, get_cache_directory

MAX_NAMESPACE_BYTES = 1 << 30
_DIGEST_BYTES = hashlib.sha256().digest_size


def compute_key(*parts: bytes) -> str:
    digests = b"".join(hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(digests).hexdigest()


def read_entry(namespace: str, key: str) -> bytes | None:
    """Return the entry's content, or None if it is missing, unreadable or fails its checksum."""
    path = get_cache_directory(namespace) / key
    try:
        with path.open("rb") as file:
            digest = file.read(_DIGEST_BYTES)
            content = file.read()
    except OSError:
        return None
    if hashlib.sha256(content).digest() != digest:
        return None
    with suppress(OSError):
        os.utime(path)  # The modification time orders evictions.
    return content


def write_entry(namespace: str, key: str, content: bytes) -> None:
    """Store `content`, and evict the least recently used entries beyond `MAX_NAMESPACE_BYTES`."""
    directory = get_cache_directory(namespace)
    # The cache only saves time, so a read-only or full disk is not an error.
    with suppress(OSError):
        with atomic_write(directory / key) as temporary_path, temporary_path.open("wb") as file:
            file.write(hashlib.sha256(content).digest())
            file.write(content)
        _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    entries = [(path.stat(), path) for path in directory.iterdir()]
    entries.sort(key=lambda entry: entry[0].st_mtime_ns, reverse=True)
    total_bytes = 0
    for status, path in entries:
        total_bytes += status.st_size
        if total_bytes > MAX_NAMESPACE_BYTES:
            path.unlink()
