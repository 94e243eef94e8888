"""Decodes files with OpenCV, which keeps all 16 bits of a colour sample."""

from collections.abc import Buffer

import cv2
import numpy as np

from segrun.sources.samples import DecodeOptions, SampleArray, Samples
from segrun.sources.transparency import extract_alpha

_STRIP_PIXELS = 1 << 15


def decode_with_opencv(source: Buffer | str, flags: int) -> SampleArray:
    """Decode a file's bytes or ASCII path, ignoring orientation. Raises `ValueError` on failure.

    A path takes less than half the memory, because `cv2.imdecode` copies its output.
    """
    flags |= cv2.IMREAD_IGNORE_ORIENTATION
    if isinstance(source, str):
        values = cv2.imread(source, None, flags)  # Only the overload with `dst` makes no copy.
    else:
        values = cv2.imdecode(np.frombuffer(memoryview(source), np.uint8), flags)
    if values is None:
        raise ValueError("it is truncated or damaged")
    return values


def swap_red_and_blue(values: SampleArray) -> None:
    """Swap channels 0 and 2 of a (height, width, 3 or 4) array, in place."""
    conversion = cv2.COLOR_BGRA2RGBA if values.shape[2] == 4 else cv2.COLOR_BGR2RGB
    strip_height = max(1, _STRIP_PIXELS // values.shape[1])
    # In strips, because an in-place cvtColor first copies its whole input.
    for top in range(0, len(values), strip_height):
        strip = values[top : top + strip_height]
        cv2.cvtColor(strip, conversion, dst=strip)


def decode_samples(
    source: Buffer | str, options: DecodeOptions, white_level: int | None = None
) -> Samples:
    """Return the stored grey or colour samples, with any alpha. Raises `ValueError` on failure."""
    values = decode_with_opencv(source, cv2.IMREAD_UNCHANGED)
    if values.ndim == 2:
        return Samples(values, white_level=white_level)
    channel_order = "bgr"
    if not options.has_default_conversion:  # Bands are numbered in the file's order.
        swap_red_and_blue(values)
        channel_order = "rgb"
    alpha = extract_alpha(values) if values.shape[2] == 4 else None
    return Samples(values, channel_order, color_band_count=3, white_level=white_level, alpha=alpha)
