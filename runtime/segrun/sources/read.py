"""Turns a source of any type into a sequence of events."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain
from pathlib import Path
from threading import Event
from typing import cast

import cv2
import numpy as np

from segrun.errors import InputError, MissingExtraError, OptionError
from segrun.sources.discovery import (
    Input,
    add_duplicate_suffix,
    describe_unsupported_files,
    find_inputs,
)
from segrun.sources.downloads import download_ahead, download_input
from segrun.sources.frames import (
    EndOfSource,
    Frame,
    ImageFileInfo,
    InputFailure,
    LazyImage,
    SourceEvent,
)
from segrun.sources.images import (
    ImageLike,
    coerce_image,
    decode_image,
    open_pages,
    translate_decode_errors,
)
from segrun.sources.last_frame import mark_last_frame
from segrun.sources.live import ImageUrlError, read_live_frames
from segrun.sources.round_robin import RoundRobinReader, SourceReader
from segrun.sources.samples import DecodeOptions
from segrun.sources.video import read_video_frames
from segrun.system import remove_credentials

log = logging.getLogger(__name__)

type SingleSource = ImageLike | int | Input
type Source = SingleSource | Iterable[SingleSource]

# A source after discovery: an input, or an image that is already in memory.
type _ResolvedSource = Input | ImageLike


@dataclass(frozen=True)
class SourceSegment:
    """Consecutive events. Unless `is_live`, they may be read ahead of their results."""

    events: Iterator[SourceEvent]
    is_live: bool
    is_single_array: bool = False
    has_ready_event: Callable[[], bool] = lambda: True
    """Whether the next event can be read without waiting for a camera."""


def read_segments(source: Source, options: DecodeOptions) -> Generator[SourceSegment, None, None]:
    """Yield the segments of `source`. Each must be consumed before the next is requested.

    An unreadable input becomes an `InputFailure` event. Raises `OptionError` if `options`
    selects video frames and `source` holds an array.
    """
    # Any other iterable may refill one buffer for each of its items.
    defers_copy = type(source) in (list, tuple)
    for group in _group_sources(source):
        resolved = chain.from_iterable(map(_resolve_source, group))
        first_live: list[Input] = []
        finite = download_ahead(_take_until_live(resolved, first_live))
        events: Iterator[SourceEvent] = chain.from_iterable(
            _read_events(item, options, defers_copy=defers_copy) for item in finite
        )
        if _is_in_memory_sequence(group):
            events = mark_last_frame(events)
        is_single_array = isinstance(group, list) and list(map(type, group[:2])) == [np.ndarray]
        with closing(finite):
            yield SourceSegment(events, is_live=False, is_single_array=is_single_array)
        if first_live:
            # A camera never ends, so all sources after it are read concurrently with it.
            readers = _create_readers([*first_live, *resolved], options)
            with closing(RoundRobinReader(readers)) as live_events:
                yield SourceSegment(
                    live_events, is_live=True, has_ready_event=live_events.has_ready_event
                )


def is_frame_sequence(item: Input) -> bool:
    """Return whether `item` is a video, a stream or a multi-page image. True if unreadable."""
    if item.input_type == "image" and os.path.isfile(item.location):
        with suppress(InputError), open_pages(item.location) as pages:
            return len(pages) > 1
    if item.remote_file:  # Its pages cannot be counted before it is downloaded.
        return not item.remote_file.path.lower().endswith((".jpg", ".jpeg", ".bmp"))
    return True


def _group_sources(source: Source) -> Iterable[Iterable[SingleSource]]:
    """Split `source` into groups within which reading ahead is safe."""
    # An open file or a tensor is iterable, but is one image.
    try:
        source = coerce_image(source)
    except InputError:
        return [[cast(SingleSource, source)]]  # Reading it reports the error as an event.
    is_batch = isinstance(source, np.ndarray) and source.ndim == 4
    is_single = isinstance(source, str | bytes | bytearray | memoryview | np.ndarray)
    if (is_single and not is_batch) or not isinstance(source, Iterable):
        return [[cast(SingleSource, source)]]
    if isinstance(source, Collection):
        return [source]
    # An iterator may compute its next item from the result of the previous one.
    return ([item] for item in source)


def _is_in_memory_sequence(group: Iterable[SingleSource]) -> bool:
    if not isinstance(group, Collection) or len(group) < 2:
        return False
    return not any(isinstance(item, str | int | os.PathLike | Input) for item in group)


def _resolve_source(source: SingleSource) -> Iterator[_ResolvedSource]:
    if not isinstance(source, str | int | os.PathLike):
        yield source
        return
    unsupported_counts: Counter[str] = Counter()
    yield from find_inputs(source, unsupported_counts)
    if unsupported_counts:
        name = remove_credentials(str(source))
        log.warning("%s: %s.", name, describe_unsupported_files(unsupported_counts))


def _take_until_live(
    items: Iterator[_ResolvedSource], first_live: list[Input]
) -> Iterator[_ResolvedSource]:
    """Yield the items before the first live input, which is appended to `first_live`."""
    for item in items:
        if isinstance(item, Input) and item.is_live:
            first_live.append(item)
            return
        yield item


def _create_readers(
    items: list[_ResolvedSource], options: DecodeOptions
) -> list[SourceReader[SourceEvent]]:
    readers = []
    name_counts: Counter[str] = Counter()
    for item in items:
        is_live = False
        if isinstance(item, Input) and item.is_live:
            # An HTTP URL may be a file, which is known only once it is open.
            is_live = not item.location.lower().startswith("http")
            item = add_duplicate_suffix(item, name_counts)
        readers.append(SourceReader(partial(_read_events, item, options), is_live))
    return readers


def _read_events(
    item: _ResolvedSource,
    options: DecodeOptions,
    stop: Event | None = None,
    defers_copy: bool = False,
) -> Generator[SourceEvent, None, None]:
    if isinstance(item, Input):
        return mark_last_frame(_read_input(item, options, stop or Event()))
    return _read_in_memory_image(item, options, defers_copy)


def _read_input(
    item: Input, options: DecodeOptions, stop: Event
) -> Generator[SourceEvent, None, None]:
    item = download_input(item, stop)  # Inputs that follow a live one are not downloaded ahead.
    try:
        if item.input_type == "missing":
            # A message that ends in a quote ends in a command, which must stay copyable.
            period = "" if item.error_message.endswith('"') else "."
            raise InputError(f"Cannot read {item.source}: {item.error_message}{period}")
        if item.input_type == "image":
            with _name_source_in_errors(item):
                yield from _read_pages(item.path, item, options)
        elif item.is_live:
            yield from _read_live_input(item, options, stop)
        else:
            yield from read_video_frames(item, options)
    except InputError as error:
        yield InputFailure(item, error)
    except MissingExtraError as error:
        yield InputFailure(item, InputError(f"Cannot read {item.source}: {error}"))
    yield EndOfSource(item)


@contextmanager
def _name_source_in_errors(item: Input | None) -> Iterator[None]:
    """Replace the path of a downloaded file, which is all that a decoder knows, with its URL."""
    try:
        yield
    except InputError as error:
        if item and item.local_copy:
            error.args = (str(error).replace(item.path, item.source),)
        raise


def _read_live_input(
    item: Input, options: DecodeOptions, stop: Event
) -> Iterator[Frame | InputFailure]:
    try:
        yield from read_live_frames(item, options, stop)
        return
    except ImageUrlError as error:
        data = error.data
    # The decoder receives only bytes, so its errors lack the URL.
    try:
        for event in _read_pages(data, item, options):
            if isinstance(event, Frame):
                event.image.load()
            yield event
    except InputError as error:
        raise InputError(f"{item.source}: {error}") from error


def _read_in_memory_image(
    image: ImageLike, options: DecodeOptions, defers_copy: bool
) -> Generator[SourceEvent, None, None]:
    try:
        image = coerce_image(image)
        if isinstance(image, bytes | bytearray | memoryview):
            yield from _read_pages(bytes(image), None, options)
        elif options.every or options.start or options.end:
            raise OptionError("every, start and end select frames of a video, not of arrays.")
        elif defers_copy and isinstance(image, np.ndarray):
            convert = cache(partial(decode_image, image, options))
            pixel_count = math.prod(image.shape[:2])
            yield Frame(LazyImage(convert, pixel_count, lambda: cv2.split(convert().pixels)))
        else:
            # Copied now, because the caller may reuse its buffer for the next image.
            yield Frame(LazyImage.from_decoded_image(decode_image(image, options)))
    except InputError as error:
        yield InputFailure(None, error)
    except MissingExtraError as error:
        yield InputFailure(None, InputError(f"Cannot read the image: {error}"))


def _read_pages(
    file: str | bytes, item: Input | None, options: DecodeOptions
) -> Iterator[Frame | InputFailure]:
    """Yield the one frame of a single-image file, or the selected pages of any other."""
    if isinstance(file, str) and not os.path.isfile(file) and os.path.exists(file):
        with translate_decode_errors(file):
            file = Path(file).read_bytes()  # A pipe can be read only once.
    with open_pages(file, options) as pages:
        if len(pages) > 1:
            if options.start or options.end:
                raise ValueError("its pages have no times, so --start and --end cannot choose them")
            # An animation's frame is drawn over the previous ones, so pages are decoded in order.
            for index in range(0, len(pages), options.every or 1):
                page_name = f"page {index} of {item.source if item else 'the image'}"
                try:
                    with translate_decode_errors(page_name):
                        image = LazyImage.from_decoded_image(pages[index].read())
                except InputError as error:
                    yield InputFailure(item, error)
                else:
                    yield Frame(image, item, index)
            return
    [page] = pages
    decode = _name_source_in_errors(item)(partial(decode_image, file, options))
    image = LazyImage(decode, math.prod(page.size))
    if isinstance(file, str):
        yield Frame(image, item, file=ImageFileInfo(page.copy_suffix))
    else:
        yield Frame(image, item)
