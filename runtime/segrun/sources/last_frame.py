"""Marks the last frame of a sequence, in which the stages end their open tracks."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace

from segrun.sources.frames import Frame, SourceEvent


def mark_last_frame(events: Iterator[SourceEvent]) -> Generator[SourceEvent, None, None]:
    """Yield `events` in order, one frame behind. Live frames and single images are not delayed."""
    pending_frame: Frame | None = None
    following_events: list[SourceEvent] = []
    with ExitStack() as stack:
        if isinstance(events, Generator):
            stack.callback(events.close)
        for event in events:
            if not isinstance(event, Frame):
                if pending_frame:
                    following_events.append(event)
                else:
                    yield event
                continue
            if pending_frame:
                yield pending_frame
                yield from following_events
                pending_frame = None
                following_events.clear()
            if event.live or (event.input and event.index is None):
                yield event
            else:
                pending_frame = event
    if pending_frame:
        yield replace(pending_frame, is_last=True)
        yield from following_events
