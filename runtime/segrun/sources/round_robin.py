"""Reads several sources concurrently, each in its own thread, and interleaves their events."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from segrun.sources.frames import Frame

_JOIN_TIMEOUT_SECONDS = 0.3
# On Windows, Ctrl-C does not interrupt a wait that has no timeout.
_WAIT_TIMEOUT_SECONDS = 0.5


@dataclass(frozen=True)
class SourceReader[Event]:
    read_events: Callable[[threading.Event], Generator[Event, None, None]]
    """Yields the source's events until its argument, the stop event, is set."""
    is_live: bool
    """Whether the source is known to be live before it is opened."""


class _ReaderThread[Event]:
    """Buffers one event of a source. A live frame replaces a buffered frame; others wait."""

    def __init__(
        self, reader: SourceReader[Event], state_changed: threading.Condition, stop: threading.Event
    ) -> None:
        self.is_live = reader.is_live
        self.buffered: Event | Exception | None = None
        self.has_ended = False
        self._state_changed = state_changed
        self._stop = stop
        # Only this thread uses the source, so it can be abandoned in a read that has stalled.
        self.thread = threading.Thread(target=self._read_events, args=[reader], daemon=True)
        self.thread.start()

    @property
    def is_exhausted(self) -> bool:
        return self.has_ended and self.buffered is None

    def _read_events(self, reader: SourceReader[Event]) -> None:
        try:
            with closing(reader.read_events(self._stop)) as events:
                for event in events:
                    self._buffer_event(event)
                    if self._stop.is_set():
                        return
        except Exception as error:  # Raised again in the consumer's thread.
            self._buffer_event(error)
        with self._state_changed:
            self.has_ended = True
            self._state_changed.notify_all()

    def _buffer_event(self, event: Event | Exception) -> None:
        with self._state_changed:
            if isinstance(event, Frame) and event.live:
                self.is_live = True
                if isinstance(self.buffered, Frame):
                    event = event.merge_dropped(self.buffered)
            else:
                self._state_changed.wait_for(lambda: self.buffered is None or self._stop.is_set())
            self.buffered = event
            self._state_changed.notify_all()


class RoundRobinReader[Event]:
    """Iterates over one event from each source that has one ready, in rotation.

    A source is opened once all open sources are live, so finite sources keep their order.
    An exception in a reader is raised by the iteration.
    """

    def __init__(self, readers: Iterable[SourceReader[Event]]) -> None:
        self._state_changed = threading.Condition()
        self._stop = threading.Event()
        self._unopened = deque(readers)
        self._active: deque[_ReaderThread[Event]] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        with self._state_changed:
            while True:
                self._open_sources()
                if not self._active:
                    raise StopIteration
                if (event := self._take_next_event()) is not None:
                    break
                self._state_changed.wait(_WAIT_TIMEOUT_SECONDS)
            self._state_changed.notify_all()
        if isinstance(event, Exception):
            raise event
        return event

    def has_ready_event(self) -> bool:
        """Return whether the next event can be taken without waiting."""
        return any(reader.buffered is not None for reader in self._active)

    def close(self) -> None:
        with self._state_changed:
            self._stop.set()
            self._state_changed.notify_all()
        for reader in self._active:
            reader.thread.join(_JOIN_TIMEOUT_SECONDS / len(self._active))

    def _open_sources(self) -> None:
        self._active = deque(reader for reader in self._active if not reader.is_exhausted)
        while self._unopened and all(reader.is_live for reader in self._active):
            reader = self._unopened.popleft()
            self._active.append(_ReaderThread(reader, self._state_changed, self._stop))

    def _take_next_event(self) -> Event | Exception | None:
        """Empty the first buffer that holds an event, and move its reader to the back."""
        for reader in self._active:
            event = reader.buffered
            if event is not None:
                reader.buffered = None
                self._active.remove(reader)
                self._active.append(reader)
                return event
        return None
