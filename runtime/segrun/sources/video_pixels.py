"""Converts decoded video frames to the pixels that a player displays."""

import random
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import cv2
import numpy as np

from segrun.sources.discovery import Input
from segrun.sources.frames import LazyImage
from segrun.sources.images import translate_decode_errors
from segrun.sources.samples import DecodeOptions, Samples
from segrun.sources.tone_mapping import HDR_TRANSFERS, tone_map_image
from segrun.system import import_optional

if TYPE_CHECKING:
    from av import VideoFrame
    from av.video.stream import VideoStream

MAX_FRAME_PIXELS = 40_000_000
_MAX_FRAME_SIDE_PIXELS = 16_384
# With more bits than this, the samples may not fill their range: 12 bits stored in 16.
_MAX_FULL_RANGE_BITS = 14
# Color tags, as numbered by ITU-T H.273.
_UNSPECIFIED_TAG = 2
_RESERVED_MATRIX = 3
_LAST_DEFINED_MATRIX = 17
_PROBE_HEIGHT = 12


class FrameConverter:
    """Creates the lazily converted images of one video stream."""

    def __init__(self, stream: "VideoStream", item: Input, options: DecodeOptions) -> None:
        """Raises `InputError` if the stream's frames exceed the size limits."""
        with translate_decode_errors(item.source):
            _check_frame_size(stream.codec_context.height, stream.codec_context.width)
        self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
        self._source = item.source
        self._is_live = item.is_live
        self._options = options
        self._is_validated = False
        self._thread_state = threading.local()

    def create_image(self, frame: "VideoFrame", read_seconds: float) -> LazyImage:
        """Return the upright uint8 BGR [height, width, 3] image of `frame`, with square pixels.

        The first frame is converted at once, so that an unsupported stream raises one
        `InputError` here instead of one for each frame.
        """
        convert = partial(self._convert_frame, frame, frame.color_trc, frame.color_primaries)
        is_sdr = frame.color_trc not in HDR_TRANSFERS
        # The scaler needs only the matrix, but rejects a frame that has any reserved tag.
        frame.color_trc = _UNSPECIFIED_TAG
        frame.color_primaries = _UNSPECIFIED_TAG
        if frame.colorspace == _RESERVED_MATRIX or frame.colorspace > _LAST_DEFINED_MATRIX:
            frame.colorspace = _UNSPECIFIED_TAG

        def get_planes() -> Sequence[np.ndarray]:
            # `sample_range` and `bands` determine how large a change is.
            if self._options.has_default_conversion:
                return [_apply_display_matrix(plane, frame) for plane in _get_yuv_planes(frame)]
            return cv2.split(convert())

        size = convert_rows = None
        if self._pixel_aspect_ratio == 1 and frame.side_data.get("DISPLAYMATRIX") is None:
            size = frame.height, frame.width
            if is_sdr and self._options.has_default_conversion and _can_convert_rows(frame):
                convert_rows = partial(self._convert_rows, frame)
        pixel_count = frame.width * frame.height
        image = LazyImage(convert, pixel_count, get_planes, read_seconds, size, convert_rows)
        if not self._is_validated:
            image.load()
            self._is_validated = True
        return image

    def _convert_frame(self, frame: "VideoFrame", transfer: int, primaries: int) -> np.ndarray:
        with translate_decode_errors(self._source):
            width = max(1, round(frame.width * self._pixel_aspect_ratio))
            _check_frame_size(frame.height, width)
            image: np.ndarray
            if transfer not in HDR_TRANSFERS and (
                frame.format.components[0].bits > _MAX_FULL_RANGE_BITS
            ):
                samples = Samples(self._reformat_frame(frame, "rgb48le"))
                image = samples.to_image(self._options).pixels
            else:
                image = self._reformat_frame(frame, "bgr24")
                if transfer in HDR_TRANSFERS:
                    image = tone_map_image(image, transfer, primaries)
                if not self._options.has_default_conversion:
                    image = Samples(image[..., ::-1]).to_image(self._options).pixels
            if width != frame.width:
                image = cv2.resize(image, (width, frame.height), interpolation=cv2.INTER_CUBIC)
            return np.ascontiguousarray(_apply_display_matrix(image, frame))

    def _convert_rows(self, frame: "VideoFrame", rows: np.ndarray) -> np.ndarray:
        with translate_decode_errors(self._source):
            _check_frame_size(frame.height, frame.width)
            return self._reformat_frame(_select_rows(frame, rows), "bgr24")

    def _reformat_frame(self, frame: "VideoFrame", pixel_format: str) -> np.ndarray:
        # A scaler is expensive to create and is not thread-safe.
        state = self._thread_state
        if not hasattr(state, "reformatter"):
            state.reformatter = import_optional("av.video.reformatter", "video").VideoReformatter()
        # With None, PyAV uses all CPUs. A file's frames are already converted concurrently.
        thread_count = None if self._is_live and self._options.thread_count != 1 else 1
        try:
            converted = state.reformatter.reformat(frame, format=pixel_format, threads=thread_count)
            pixels: np.ndarray = converted.to_ndarray()
        except OSError as error:
            raise ValueError("FFmpeg cannot convert its color space. Save it in BT.709") from error
        return pixels


def _check_frame_size(height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS or max(height, width) > _MAX_FRAME_SIDE_PIXELS:
        raise ValueError(
            f"its frames are {width}x{height}, and the limits for video are "
            f"{MAX_FRAME_PIXELS // 1_000_000} megapixels and {_MAX_FRAME_SIDE_PIXELS} pixels a side"
        )


def _apply_display_matrix(image: np.ndarray, frame: "VideoFrame") -> np.ndarray:
    """Rotate `image` by the nearest multiple of 90 degrees, and mirror it, as `frame` specifies."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return image
    matrix = np.frombuffer(side_data, np.int32).reshape(3, 3)
    if abs(matrix[0, 1]) > abs(matrix[0, 0]):
        image = cv2.transpose(image)
        x_scale, y_scale = matrix[1, 0], matrix[0, 1]
    else:
        x_scale, y_scale = matrix[0, 0], matrix[1, 1]
    if x_scale < 0 and y_scale < 0:
        return cv2.rotate(image, cv2.ROTATE_180)
    if x_scale < 0:
        return cv2.flip(image, flipCode=1)
    if y_scale < 0:
        return cv2.flip(image, flipCode=0)
    return image


def _can_convert_rows(frame: "VideoFrame") -> bool:
    """Return whether converting `_select_rows(frame)` gives the pixels of the whole conversion."""
    return (
        frame.format.name in ("yuv420p", "yuvj420p")
        and not frame.interlaced_frame
        and not frame.height % 2
        and _has_independent_rows(
            frame.format.name, frame.width, frame.colorspace, frame.color_range
        )
    )


@lru_cache(maxsize=32)
def _has_independent_rows(pixel_format: str, width: int, colorspace: int, color_range: int) -> bool:
    """Compare the two conversions on noise, because FFmpeg has different code for each CPU."""
    frame = import_optional("av", "video").VideoFrame(width, _PROBE_HEIGHT, pixel_format)
    frame.colorspace = colorspace
    frame.color_range = color_range
    generator = random.Random(0)
    for plane in frame.planes:
        plane.update(generator.randbytes(plane.buffer_size))
    rows = np.arange(1, _PROBE_HEIGHT, 3)
    try:
        expected = frame.to_ndarray(format="bgr24", threads=1)[rows]
        actual = _select_rows(frame, rows).to_ndarray(format="bgr24", threads=1)
    except OSError:
        return False  # The whole conversion reports it.
    return np.array_equal(actual, expected)


def _select_rows(frame: "VideoFrame", rows: np.ndarray) -> "VideoFrame":
    """Return `rows` of a 4:2:0 `frame` as 4:2:2, in which each row has its own chroma."""
    selection = type(frame)(frame.width, len(rows), frame.format.name.replace("420", "422"))
    selection.colorspace = frame.colorspace
    selection.color_range = frame.color_range
    planes = zip(_get_yuv_planes(frame), _get_yuv_planes(selection), strict=True)
    for (source, target), indices in zip(planes, (rows, rows // 2, rows // 2), strict=True):
        target[:] = source[indices]
    return selection


def _get_yuv_planes(frame: "VideoFrame") -> list[np.ndarray]:
    """Return uint8 [height, width] planes, without a copy if the frame is 8-bit planar."""
    if not (frame.format.name.startswith(("yuv", "gray")) and frame.format.components[0].bits == 8):
        frame = frame.reformat(format="yuv420p")
    return [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    ]
