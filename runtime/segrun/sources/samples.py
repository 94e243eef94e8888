"""Converts samples of any bit depth and band count to the uint8 image that the model takes."""

import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from segrun.errors import InputError, OptionError
from segrun.options import MAX_PIXELS
from segrun.sources.transparency import DecodedImage, extract_alpha

type SampleArray = NDArray[Any]
"""Numbers of any dtype, shaped (height, width) or (height, width, bands)."""

_UINT16_MAX = 0xFFFF
# 16-bit samples below this value may be 10-bit, 12-bit or 14-bit data.
_LOW_DEPTH_LIMIT = 1 << 14
# Values that conventionally mark saturated or missing pixels, whatever the bit depth.
_SENTINEL_VALUES = (0x7FFF, 0xFFFF)
_OUTLIER_PERCENT = 0.1
_DEPTH_CHECK_PIXELS = 1 << 16
_AUTO_RANGE_PIXELS = 1 << 20
_STRIP_PIXELS = 1 << 20
# OpenCV's conversion code, by channel order and channel count.
_BGR_CONVERSIONS = {
    ("bgr", 1): cv2.COLOR_GRAY2BGR,
    ("rgb", 1): cv2.COLOR_GRAY2BGR,
    ("rgb", 3): cv2.COLOR_RGB2BGR,
    ("bgr", 4): cv2.COLOR_BGRA2BGR,
    ("rgb", 4): cv2.COLOR_RGBA2BGR,
}


@dataclass(frozen=True)
class DecodeOptions:
    """Which frames to decode, and how to convert their samples. Raises `OptionError`."""

    color: str = "bgr"
    """The channel order of input arrays: "bgr" or "rgb"."""
    sample_range: tuple[float, float] | str | None = None
    """The sample values that become 0 and 255, or "auto"."""
    bands: tuple[int, ...] | None = None
    """The bands to use, counted from 1."""
    channels: int = 3
    """The model's channel count. Unless it is 1 or 3, images have that many bands, not BGR."""
    every: int | None = None
    """Select every Nth frame."""
    start: float | None = None
    """The time of the first frame to select, in seconds."""
    end: float | None = None
    """The time at which to stop, in seconds."""
    thread_count: int | None = None
    """How many CPUs a video's decoder may use; by default all that are usable."""

    def __post_init__(self) -> None:
        if self.color not in ("bgr", "rgb"):
            raise OptionError(f'color must be "bgr" or "rgb", not {self.color!r}.')

    def selects_frame(self, frame_index: int | None, seconds: float | None) -> bool:
        """Return whether `every` and `start` select the frame with this index and time."""
        is_on_stride = (frame_index or 0) % (self.every or 1) == 0
        return is_on_stride and (seconds or 0) >= (self.start or -math.inf)

    @property
    def is_multispectral(self) -> bool:
        """Whether the model takes raw bands instead of a grey or BGR image."""
        return self.channels not in (1, 3)

    @property
    def has_default_conversion(self) -> bool:
        """Whether a decoder's own 8-bit BGR output needs no further conversion."""
        return self.sample_range is None and self.bands is None and not self.is_multispectral


@dataclass(frozen=True)
class Samples:
    """Decoded sample values, and what their file declares about them."""

    values: SampleArray
    channel_order: str = "rgb"
    color_band_count: int | None = None
    """How many leading bands hold colour; by default all of them."""
    white_level: int | None = None
    """The declared maximum value, if it is below the dtype's."""
    is_inverted: bool = False
    """Whether 0 is white."""
    nodata_value: float | None = None
    alpha: SampleArray | None = None
    """Shaped (height, width), and 0 where a pixel is fully transparent."""

    def to_image(self, options: DecodeOptions) -> DecodedImage:
        """Return a new uint8 (height, width, 3) BGR image, black where it is fully transparent.

        For a multispectral model, the last axis has `options.channels` bands instead.
        Raises `ValueError` if the bands or the value range cannot be determined.
        """
        values = self._scale_to_uint8(self._select_bands(options), options.sample_range)
        if self.is_inverted:
            values = 255 - values
        if options.is_multispectral:
            # A band that is labelled as alpha is data for such a model.
            return DecodedImage(values.copy())
        channel_order = "rgb" if options.bands else self.channel_order
        conversion = _BGR_CONVERSIONS.get((channel_order, values.shape[2]))
        image = values.copy() if conversion is None else cv2.cvtColor(values, conversion)
        return DecodedImage(np.asarray(image, np.uint8)).apply_alpha(self.alpha)

    def _select_bands(self, options: DecodeOptions) -> SampleArray:
        values = np.atleast_3d(self.values)
        band_count = values.shape[2]
        if options.bands:
            if max(options.bands) > band_count:
                raise ValueError(
                    f"--bands asks for band {max(options.bands)}, but it has {band_count}"
                )
            return values[..., [band - 1 for band in options.bands]]
        if options.is_multispectral:
            if band_count != options.channels:
                hint = ". Choose them with --bands" if band_count > options.channels else ""
                raise ValueError(
                    f"the model takes {options.channels} bands, and it has {band_count}{hint}"
                )
            # Training reads a four-band colour image through OpenCV, as BGRA.
            is_rgba = (self.channel_order, self.color_band_count, band_count) == ("rgb", 3, 4)
            return values[..., [2, 1, 0, 3]] if is_rgba else values
        color_band_count = self.color_band_count or band_count
        if color_band_count not in (1, 3):
            raise ValueError(
                f"it has {band_count} bands. Say which are red, green and blue, as in "
                "--bands 3,2,1, or give one for grey (bands= in the library)"
            )
        if (color_band_count, band_count) == (3, 4) and values.dtype == np.uint8:
            return values  # cvtColor drops the fourth band faster than a slice is copied.
        return values[..., :color_band_count]

    def _scale_to_uint8(
        self, values: SampleArray, sample_range: tuple[float, float] | str | None
    ) -> NDArray[np.uint8]:
        if isinstance(sample_range, str):
            sample_range = self._estimate_range(values)
        if sample_range is not None:
            return _scale_range(values, *sample_range)
        if values.dtype == np.uint8 and self.white_level in (None, 255):
            return values
        if values.dtype.kind == "u" and values.itemsize <= 2:
            if self.white_level and values.max() <= self.white_level < _UINT16_MAX:
                return _scale_range(values, 0, self.white_level)
            if not self._has_undeclared_depth(values):
                high_bytes = np.empty(values.shape, np.uint8)
                np.right_shift(values, 8, out=high_bytes, casting="unsafe")
                return high_bytes
        finite = values[np.isfinite(values)]
        extent = f"from {finite.min():g} to {finite.max():g}" if finite.size else "none finite"
        raise ValueError(
            f"its samples are {values.dtype.name}, {extent}, and nothing says which value is "
            "white. Give --range LOW:HIGH, as 0:4095 for 12 bits, or --range auto (sample_range= "
            "in the library)"
        )

    def _has_undeclared_depth(self, values: SampleArray) -> bool:
        """Return whether 16-bit samples use at most 14 bits, apart from outliers and no-data."""
        ignored_values = [0, *_SENTINEL_VALUES]
        if self.nodata_value is not None and 0 <= self.nodata_value <= _UINT16_MAX:
            ignored_values.append(int(self.nodata_value))
        # A subsample decides, unless it misses all the data of a mostly empty image.
        for candidates in (_subsample_grid(values, _DEPTH_CHECK_PIXELS), values):
            valid = candidates[np.isin(candidates, ignored_values, invert=True, kind="sort")]
            if valid.size:
                high_count = np.count_nonzero(valid >= _LOW_DEPTH_LIMIT)
                return bool(100 * high_count <= _OUTLIER_PERCENT * valid.size)
        return False

    def _estimate_range(self, values: SampleArray) -> tuple[float, float]:
        subsample = _subsample_grid(values, _AUTO_RANGE_PIXELS).astype(np.float64)
        valid = subsample[np.isfinite(subsample) & (subsample != self.nodata_value)]
        if not valid.size:
            return 0, 1
        low, high = np.percentile(valid, (_OUTLIER_PERCENT, 100 - _OUTLIER_PERCENT))
        if low == high:  # A few small objects on a uniform background lie outside the percentiles.
            low, high = valid.min(), valid.max()
        return (low, high) if low < high else (low, low + 1)


def _subsample_grid(values: SampleArray, pixel_count: int) -> SampleArray:
    """Return a view of about `pixel_count` evenly spaced pixels."""
    step = max(1, round(math.sqrt(values.shape[0] * values.shape[1] / pixel_count)))
    return values[::step, ::step]


def _scale_range(values: SampleArray, low: float, high: float) -> NDArray[np.uint8]:
    """Map `low` to 0 and `high` to 255, in strips to avoid a float copy of the whole image."""
    scaled = np.empty(values.shape, np.uint8)
    strip_height = max(1, _STRIP_PIXELS // values.shape[1])
    for top in range(0, len(values), strip_height):
        rows = slice(top, top + strip_height)
        fractions = np.subtract(values[rows], low, dtype=np.float64) / (high - low)
        # Unlike clip, fmax also maps NaN (no data) to 0.
        scaled[rows] = np.rint(np.fmin(np.fmax(fractions, 0), 1) * 255)
    return scaled


def to_bgr(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return a (height, width, 3) image to display: the first three bands, or the first as grey."""
    band_count = image.shape[2]
    if band_count == 3:
        return image
    return np.ascontiguousarray(image[..., [0, 1, 2] if band_count > 3 else [0, 0, 0]])


def check_image_size(height: int, width: int) -> None:
    """Raise `ValueError` for an image that is empty or has more than `MAX_PIXELS`."""
    if not 0 < width * height <= MAX_PIXELS:
        raise ValueError(
            f"it is {width}x{height}, and the limits are 1 pixel and "
            f"{MAX_PIXELS // 1_000_000} megapixels"
        )


def convert_array(array: SampleArray, options: DecodeOptions) -> DecodedImage:
    """Convert a (height, width) or (height, width, channels) array as `Samples.to_image` does.

    Without `options.bands`, a fourth channel is alpha, or padding if it is 0 everywhere.
    Raises `InputError` for any other shape, or values that cannot be converted.
    """
    channel_count = array.shape[2] if array.ndim == 3 else 1
    is_channels_first = (
        channel_count > 4
        and channel_count != options.channels
        and len(array) in (1, 3, 4)
        and not options.bands
    )
    if array.dtype.kind not in "buif" or array.ndim not in (2, 3) or is_channels_first:
        hint = " Give a batch to stream()." if array.ndim == 4 else ""
        raise InputError(
            "Expected an array of numbers, shaped (height, width) or with its channels last; "
            f"got {array.dtype} with shape {array.shape}.{hint}"
        )
    try:
        check_image_size(*array.shape[:2])
        if channel_count != 4:
            return Samples(array, options.color).to_image(options)
        alpha = None if options.bands else extract_alpha(array)
        if alpha is not None and alpha.max() == 0:
            alpha = None
        return Samples(array, options.color, color_band_count=3, alpha=alpha).to_image(options)
    except ValueError as error:
        raise InputError(f"Cannot use the array: {error}.") from error
