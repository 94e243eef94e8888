"""Reads the selected frames of a video file, with their audio."""

import time
from collections.abc import Generator
from dataclasses import replace
from typing import TYPE_CHECKING

from segrun.errors import InputError
from segrun.sources.discovery import Input
from segrun.sources.frames import Frame
from segrun.sources.prefetch import prefetch_items
from segrun.sources.samples import DecodeOptions
from segrun.sources.video_container import open_container
from segrun.sources.video_decoder import VideoDecoder
from segrun.sources.video_demuxer import Demuxer
from segrun.sources.video_pixels import FrameConverter

if TYPE_CHECKING:
    from av.container import InputContainer

_PREFETCH_FRAME_COUNT = 8


def read_video_frames(item: Input, options: DecodeOptions) -> Generator[Frame, None, None]:
    """Yield the frames of a file that `options` selects, decoded in a background thread.

    Raises `InputError` if the file cannot be read or, after its intact frames, if it is damaged
    or truncated.
    """

    def decode_file() -> Generator[Frame, None, None]:
        with open_container(item) as container:
            yield from read_container_frames(container, item, options)

    return prefetch_items(decode_file(), _PREFETCH_FRAME_COUNT)


def read_container_frames(
    container: "InputContainer", item: Input, options: DecodeOptions
) -> Generator[Frame, None, None]:
    """Like `read_video_frames`, for an open container and in the caller's thread.

    Each frame lasts until the next selected one and has the audio up to then, so the last frame
    has all the remaining audio.
    """
    demuxer = Demuxer(container, item, options.start)
    converter = FrameConverter(demuxer.stream, item, options)
    decoder = VideoDecoder(demuxer, is_live=False, cpu_count=options.thread_count)
    previous: Frame | None = None
    last_time: float | None = None
    has_reached_end = False
    damaged_count = 0

    def complete_frame(frame: Frame, next_time: float) -> Frame:
        duration = next_time - (frame.time or 0)
        return replace(frame, duration=duration, audio=demuxer.take_audio(options.end))

    started = time.perf_counter()
    try:
        for decoded in decoder.decode_frames():
            last_time = decoded.time
            if options.end is not None and decoded.time >= options.end:
                has_reached_end = True
                demuxer.read_audio_until(options.end)
                break
            if decoded.is_damaged:
                if decoded.time >= (options.start or 0):
                    damaged_count += 1
            elif options.selects_frame(decoded.index, decoded.time):
                image = converter.create_image(decoded.frame, time.perf_counter() - started)
                if previous:
                    yield complete_frame(previous, decoded.time)
                previous = Frame(image, item, decoded.index, decoded.time)
                started = time.perf_counter()
    except Exception:
        if previous:
            yield complete_frame(previous, demuxer.end_time)
        raise
    finally:
        demuxer.close()
    if previous:
        # Without timestamps, the demuxer does not know where the video ends.
        video_end = demuxer.end_time or (last_time or 0) + 1 / demuxer.frame_rate
        yield complete_frame(previous, min(video_end, options.end or video_end))

    if not has_reached_end:
        if last_time is None:
            raise InputError(f"Cannot read {item.source}: it has no decodable frames.")
        demuxer.check_truncation()
        duration = max(demuxer.end_time, last_time)
        if options.start and options.start > last_time and options.start >= duration:
            raise InputError(f"{item.source} ends after {duration:.1f} seconds, before --start.")
    if lost_count := damaged_count + decoder.error_count:
        raise InputError(
            f"{item.source} is damaged: {lost_count} of its frames could not be decoded."
        )
