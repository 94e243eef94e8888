"""Downloads remote inputs to temporary files, a bounded distance ahead of their consumer."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from threading import Event

from segrun.errors import MissingExtraError
from segrun.sources.discovery import Input
from segrun.system.storage import download_file
from segrun.system.storage_requests import StorageError

_THREAD_COUNT = 8
MAX_PENDING_FILES = 16
# A larger file is downloaded only when no other is pending.
MAX_PENDING_BYTES = 256 << 20


@dataclass(frozen=True)
class _PendingItem[Item]:
    item: Item
    size_bytes: int = 0
    download: Future[Input] | None = None

    def wait_for_item(self) -> Item | Input:
        return self.download.result() if self.download else self.item


def download_input(item: Input, cancelled: Event) -> Input:
    """Return `item` with its `local_copy` if it is remote, or as "missing" if that fails."""
    if item.remote_file is None or item.local_copy or item.input_type == "missing":
        return item
    try:
        return replace(item, local_copy=download_file(item.remote_file, cancelled))
    except (MissingExtraError, StorageError) as error:
        return replace(item, input_type="missing", error_message=str(error))


def download_ahead[Item](items: Iterator[Item]) -> Generator[Item | Input, None, None]:
    """Yield `items` in order, after `download_input`. Reading ahead starts at a remote input."""
    for item in items:
        if isinstance(item, Input) and item.remote_file:
            yield from _download_concurrently(chain([item], items))
        else:
            yield item


def _download_concurrently[Item](items: Iterator[Item]) -> Iterator[Item | Input]:
    pending: deque[_PendingItem[Item]] = deque()
    cancelled = Event()
    pool = ThreadPoolExecutor(_THREAD_COUNT, thread_name_prefix="segrun-download")

    def has_capacity(size_bytes: int) -> bool:
        total_bytes = size_bytes + sum(entry.size_bytes for entry in pending)
        return len(pending) < MAX_PENDING_FILES and total_bytes <= MAX_PENDING_BYTES

    try:
        for item in items:
            remote_file = item.remote_file if isinstance(item, Input) else None
            size_bytes = remote_file.size_bytes if remote_file else 0
            while pending and not has_capacity(size_bytes):
                yield pending.popleft().wait_for_item()
            if isinstance(item, Input) and remote_file:
                pending.append(
                    _PendingItem(item, size_bytes, pool.submit(download_input, item, cancelled))
                )
            else:
                pending.append(_PendingItem(item))
        while pending:
            yield pending.popleft().wait_for_item()
    finally:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
