"""Many threads may use the GPUs at once, but none while a graph is being captured on any GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    """Not reentrant. A waiting writer blocks new readers."""

    def __init__(self) -> None:
        self._entry_lock = threading.Lock()
        self._no_readers = threading.Condition()
        self._reader_count = 0

    @contextmanager
    def shared(self) -> Iterator[None]:
        with self._entry_lock, self._no_readers:
            self._reader_count += 1
        try:
            yield
        finally:
            with self._no_readers:
                self._reader_count -= 1
                self._no_readers.notify()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._entry_lock:
            with self._no_readers:
                self._no_readers.wait_for(lambda: not self._reader_count)
            yield


CAPTURE_LOCK = ReadWriteLock()
