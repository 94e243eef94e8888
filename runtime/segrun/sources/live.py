"""Reads cameras and URLs. A live source is reopened whenever its connection ends."""

import logging
import threading
import time
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count, islice
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

import cv2

from segrun.errors import InputError
from segrun.sources.audio import AudioChunk
from segrun.sources.discovery import VIDEO_SUFFIXES, Input
from segrun.sources.frames import Frame, LazyImage, LiveInfo
from segrun.sources.images import detect_image_format
from segrun.sources.prefetch import prefetch_items
from segrun.sources.samples import DecodeOptions, convert_array
from segrun.sources.video import read_container_frames
from segrun.sources.video_container import open_container
from segrun.sources.video_decoder import VideoDecoder
from segrun.sources.video_demuxer import Demuxer
from segrun.sources.video_pixels import FrameConverter
from segrun.system import import_optional

if TYPE_CHECKING:
    from av import Packet
    from av.container import InputContainer
    from av.stream import Stream

log = logging.getLogger(__name__)

_INITIAL_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 8.0
_TIME_DECIMALS = 6
_MAX_CAMERA_INDEX = 99
# The size of these formats is that of a list of other URLs.
_PLAYLIST_FORMATS = ("hls", "dash", "sdp")
# These formats have no timestamps, and FFmpeg would assume 25 frames per second.
_UNTIMED_FORMATS = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")
_IMAGE_FORMATS = ("image2", "gif", "apng", "webp", "webp_anim")
_IMAGE_BRANDS = ("avif", "avis", "heic", "heix", "mif1")
# A JPEG file may also hold a preview and a gain map. More images are a stream.
_MAX_IMAGES_PER_FILE = 3
_MAX_IMAGE_BYTES = 1 << 30


class ImageUrlError(Exception):
    """Raised instead of the first frame if a URL serves an image file, whose bytes are `data`."""

    def __init__(self, data: bytes) -> None:
        super().__init__("The URL serves an image file.")
        self.data = data


class _ReplayError(InputError):
    """A source that was assumed to be live started again with the same frame."""


class _LiveClock:
    """Continues the frame indices and times of a live source across its connections."""

    def __init__(self) -> None:
        self.has_started = False
        self._next_index = 0
        self._time = 0.0
        self._first_arrival = 0.0
        self._last_arrival = 0.0
        self._index_offset = 0
        self._time_offset = 0.0

    def start_connection(self, first_frame: Frame) -> float | None:
        """Make `first_frame` follow the previous connection. Returns the gap in seconds, if any."""
        gap_seconds = None
        if self.has_started:
            gap_seconds = time.monotonic() - self._last_arrival
        else:
            self._first_arrival = self._last_arrival = time.monotonic()
        self._index_offset = self._next_index - (first_frame.index or 0)
        self._time_offset = self._time + (gap_seconds or 0) - (first_frame.time or 0)
        self.has_started = True
        return gap_seconds

    def shift_frame(self, frame: Frame) -> Frame:
        """Return `frame` with its index, time and audio on the source's clock."""
        index = (frame.index or 0) + self._index_offset
        self._next_index = index + 1
        self._time = round((frame.time or 0) + self._time_offset, _TIME_DECIMALS)
        self._last_arrival = time.monotonic()
        audio = tuple(chunk.shift_time(self._time_offset) for chunk in frame.audio)
        return replace(frame, index=index, time=self._time, audio=audio)

    def get_deadline(self, end: float | None) -> float | None:
        """Return the `time.monotonic()` at which the source reaches `end` seconds, if silent."""
        if end is None or not self.has_started:
            return None
        # A playlist delivers its frames in bursts, ahead of the wall clock.
        return max(self._last_arrival + end - self._time, self._first_arrival + end)


def read_live_frames(
    item: Input, options: DecodeOptions, stop: threading.Event
) -> Generator[Frame, None, None]:
    """Yield the frames of a camera or a URL that `options` selects.

    A served file is read once. A live source's frames have `live` set, and continue until `stop`
    is set or `options.end` is reached, whether or not the source is connected then.

    Raises:
        InputError: The source never delivered a frame, or a served file is damaged.
        ImageUrlError: The URL serves an image file.
    """
    clock = _LiveClock()
    get_deadline = partial(clock.get_deadline, options.end)
    frames = _read_with_reconnection(item, options, stop, clock)
    if options.end is None:
        return frames
    # In another thread, so that a stalled read or connection attempt cannot outlast the deadline.
    return prefetch_items(frames, capacity=1, get_deadline=get_deadline)


def _read_with_reconnection(
    item: Input, options: DecodeOptions, stop: threading.Event, clock: _LiveClock
) -> Generator[Frame, None, None]:
    connect: Callable[[], Generator[Frame, None, None]]
    if item.input_type == "camera":
        connect = partial(_read_camera, item, options)
    else:
        connect = _UrlReader(item, options, stop).read_frames
    retry_delay = 0.0
    while True:
        cause = f"{item.source} has ended."
        gap_seconds = None
        audio: tuple[AudioChunk, ...] = ()
        try:
            with closing(connect()) as frames:
                for position, frame in enumerate(frames):
                    if stop.is_set():
                        return
                    if frame.live is None:
                        yield frame
                        continue
                    if position == 0 and (gap_seconds := clock.start_connection(frame)):
                        log.warning("%s is back, after a gap of %.1f s.", item.source, gap_seconds)
                    retry_delay = 0.0
                    frame = clock.shift_frame(frame)
                    if options.end is not None and (frame.time or 0) >= options.end:
                        return
                    if (frame.time or 0) >= (options.start or 0):
                        audio += frame.audio
                    if options.selects_frame(frame.index, frame.time):
                        yield replace(frame, live=LiveInfo(gap_seconds=gap_seconds), audio=audio)
                        gap_seconds = None
                        audio = ()
        except InputError as error:
            if not clock.has_started or isinstance(error, _ReplayError):
                raise
            cause = str(error)
        deadline = clock.get_deadline(options.end)
        if not clock.has_started or stop.is_set() or (deadline and time.monotonic() >= deadline):
            return
        if not retry_delay:
            log.warning("%s Trying again until it is back.", cause)
        retry_delay = min(2 * retry_delay or _INITIAL_RETRY_DELAY_SECONDS, _MAX_RETRY_DELAY_SECONDS)
        if stop.wait(retry_delay):
            return


class _UrlReader:
    """Opens one URL, once for each connection."""

    def __init__(self, item: Input, options: DecodeOptions, stop: threading.Event) -> None:
        self._item = item
        self._options = options
        self._stop = stop
        self._is_http = item.location.lower().startswith("http")
        self._was_live = False
        self._first_frame_checksum: int | None = None

    def read_frames(self) -> Generator[Frame, None, None]:
        """Yield the selected frames of a served file, or all frames of one live connection."""
        with ExitStack() as resources:
            container = self._open_media(resources)
            # A server reports the size of a file, or the file its duration. A stream has neither.
            has_size = (container.size or 0) > 0 and container.format.name not in _PLAYLIST_FORMATS
            if self._was_live or not self._is_image_file(container, has_size):
                if has_size or container.duration:
                    yield from read_container_frames(container, self._item, self._options)
                else:
                    yield from self._read_stream(container)
                return
        raise ImageUrlError(self._download_image())

    def _open_media(self, resources: ExitStack) -> "InputContainer":
        """Raises `ImageUrlError` for an image that FFmpeg cannot open, as it cannot some HEIC."""
        try:
            return resources.enter_context(open_container(self._item))
        except InputError as error:
            # After a timeout, a second request would only double the wait.
            is_timeout = isinstance(error.__context__, import_optional("av", "video").ExitError)
            if self._is_http and not self._was_live and not is_timeout and self._has_signature():
                raise ImageUrlError(self._download_image()) from None
            raise

    def _has_signature(self) -> bool:
        """Return whether the response starts like an image file."""
        with suppress(InputError), open_container(self._item, format_name="data") as container:
            prefix = bytes(next(_read_until_disconnection(container), b""))
            return detect_image_format(prefix) is not None
        return False

    def _is_image_file(self, container: "InputContainer", has_size: bool) -> bool:
        format_name = container.format.name
        if container.metadata.get("major_brand") in _IMAGE_BRANDS or format_name in _IMAGE_FORMATS:
            return True
        suffix = PurePosixPath(self._item.location.partition("?")[0]).suffix.lower()
        if not format_name.endswith("_pipe") or suffix in VIDEO_SUFFIXES:
            return False
        if has_size:
            return True
        # FFmpeg detects a single image and a stream of concatenated images as the same format.
        packets = _read_until_disconnection(container)
        return next(islice(packets, _MAX_IMAGES_PER_FILE, None), None) is None

    def _download_image(self) -> bytes:
        # Through FFmpeg, so that authentication and TLS work as they do for a video.
        data = bytearray()
        with open_container(self._item, format_name="data") as container:
            for packet in _read_until_disconnection(container):
                data += bytes(packet)
                if len(data) > _MAX_IMAGE_BYTES:
                    raise InputError(f"Cannot read {self._item.source}: it is larger than 1 GiB.")
        return bytes(data)

    def _read_stream(self, container: "InputContainer") -> Generator[Frame, None, None]:
        source = self._item.source
        demuxer = Demuxer(container, self._item, start=None)
        converter = FrameConverter(demuxer.stream, self._item, self._options)
        has_timestamps = container.format.name not in _UNTIMED_FORMATS
        is_first_frame = True
        has_warned = False
        started = time.perf_counter()
        decoder = VideoDecoder(demuxer, is_live=True, cpu_count=self._options.thread_count)
        for decoded in decoder.decode_frames():
            if self._stop.is_set():
                return
            if decoded.is_damaged:
                if not has_warned:
                    log.warning("%s has damaged frames, which are skipped.", source)
                    has_warned = True
                continue
            image = converter.create_image(decoded.frame, time.perf_counter() - started)
            if is_first_frame and has_timestamps and self._is_http:
                self._check_replay(image)
            is_first_frame = False
            self._was_live = True
            frame_time = decoded.time if has_timestamps else time.monotonic()
            audio = demuxer.take_audio()
            yield Frame(image, self._item, decoded.index, frame_time, live=LiveInfo(), audio=audio)
            started = time.perf_counter()
        if is_first_frame:
            raise InputError(f"Cannot read {source}: it has no decodable frames.")

    def _check_replay(self, first_image: LazyImage) -> None:
        """A camera never starts two connections with identical pixels, but a file does."""
        checksum = zlib.crc32(first_image.load().data)
        if checksum == self._first_frame_checksum:
            raise _ReplayError(
                f"{self._item.source} is a file whose server does not report its size. It was "
                "read as a live stream, so frames may be missing. Download it first."
            )
        self._first_frame_checksum = checksum


def _read_until_disconnection(container: "InputContainer") -> Iterator["Packet[Stream]"]:
    # FFmpeg raises EIO at the end of a response that declares no size, and cannot delimit a TIFF
    # in one. If an image is really incomplete, its decoder reports that.
    with suppress(OSError, import_optional("av", "video").InvalidDataError):
        yield from (packet for packet in container.demux() if packet.size)


def _read_camera(item: Input, options: DecodeOptions) -> Generator[Frame, None, None]:
    # OpenCV interprets the hundreds of a larger number as the choice of a backend.
    camera_index = int(item.location)
    is_valid_index = camera_index <= _MAX_CAMERA_INDEX
    camera = cv2.VideoCapture(camera_index) if is_valid_index else cv2.VideoCapture()
    # As in a video, `bands` counts in the order red, green, blue.
    rgb_options = replace(options, color="rgb")
    try:
        if not camera.isOpened():
            raise InputError(f"Cannot read {item.source}: there is no such file or camera.")
        for index in count():
            is_read, pixels = camera.read()
            if not is_read:
                raise InputError(f"Camera {item.source} delivers no frames.")
            image = LazyImage.from_array(pixels)
            if not options.has_default_conversion:
                convert = partial(convert_array, pixels[..., ::-1], rgb_options)
                image = LazyImage(convert, image.pixel_count, image.get_planes)
            yield Frame(image, item, index, time.monotonic(), live=LiveInfo())
    finally:
        camera.release()
