"""Hides fully transparent pixels, and records where they are so that masks can exclude them."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DecodedImage:
    """An image's pixels, and which of them are fully transparent."""

    pixels: NDArray[np.uint8]
    """Shaped (height, width, bands)."""
    is_transparent: NDArray[np.bool_] | None = None
    """Shaped (height, width). None if no pixel is fully transparent."""

    def apply_alpha(self, alpha: NDArray[Any] | None) -> "DecodedImage":
        """Make `pixels` black, in place, and transparent where `alpha` (height, width) is 0."""
        if alpha is None:
            return self
        is_transparent = np.ascontiguousarray(alpha == 0)
        if not is_transparent.any():
            return self
        cv2.subtract(self.pixels, self.pixels, dst=self.pixels, mask=is_transparent.view(np.uint8))
        if self.is_transparent is not None:
            is_transparent |= self.is_transparent
        return DecodedImage(self.pixels, is_transparent)


def extract_alpha(values: NDArray[Any]) -> NDArray[Any] | None:
    """Return the last channel of (height, width, 4) `values`, or None if none of it is 0."""
    if values.dtype == np.uint8 and values.flags.c_contiguous:
        # Alpha is the high byte of a pixel, and scanning whole pixels is several times faster.
        if values.view("<u4").min() >> 24:
            return None
        return cv2.extractChannel(values, 3)
    alpha = values[..., 3]
    return None if alpha.all() else alpha
