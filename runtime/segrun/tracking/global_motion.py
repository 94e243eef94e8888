"""Estimates from two thumbnails how the whole image moved, and whether the scene was cut."""

from collections.abc import Sequence
from functools import cache, cached_property

import cv2
import numpy as np

_SIDE_PIXELS = 128
_MIN_SIDE_PIXELS = 32
# The background, a belt and a large object may each move differently.
_SHIFT_COUNT = 3
_PEAK_RADIUS_PIXELS = 2
# 1 is phase correlation, which amplifies noise and blur, and 0 is plain cross-correlation.
_WHITENING_EXPONENT = 0.7
# Across a cut, no shift gives this correlation coefficient ...
_MAX_CUT_CORRELATION = 0.5
# ... and more than this fraction of the pixels changes by more than this many levels.
_MIN_CUT_CHANGED_FRACTION = 0.25
_MIN_CHANGE_LEVELS = 6
# If a smaller fraction of the pixels changes, only objects have moved.
_MIN_SHIFT_CHANGED_FRACTION = 0.1
# An image with a lower standard deviation, such as a black frame, shows neither motion nor a cut.
_MIN_CONTRAST_LEVELS = 3


def create_thumbnail(planes: Sequence[np.ndarray], max_side: int = _SIDE_PIXELS) -> np.ndarray:
    """Return a small gray image: the mean of those uint8 `planes` that are not subsampled."""
    height, width = planes[0].shape
    scale = min(1, max_side / max(height, width))
    size = np.maximum(np.round([width * scale, height * scale]), _MIN_SIDE_PIXELS).astype(int)
    # Each output pixel averages 16 samples, so that the cost does not follow the image's area.
    thumbnails = [
        cv2.resize(cv2.resize(plane, (2 * size).tolist()), size.tolist())
        for plane in planes
        if plane.shape == (height, width)
    ]
    if len(thumbnails) == 1:
        return thumbnails[0]
    return np.asarray(np.sum(thumbnails, axis=0, dtype=np.uint16) // len(thumbnails), np.uint8)


def has_contrast(thumbnail: np.ndarray) -> bool:
    return bool(cv2.meanStdDev(thumbnail)[1].item() >= _MIN_CONTRAST_LEVELS)


class GlobalMotion:
    """Compares two results of `create_thumbnail`. Each property is computed on first use."""

    def __init__(self, previous: np.ndarray, current: np.ndarray) -> None:
        self._previous = previous
        self._current = current

    @cached_property
    def shifts(self) -> np.ndarray:
        """The likely translations, best first: float [n, 2], as fractions of width and height."""
        height, width = self._current.shape
        shifts: np.ndarray = self._pixel_shifts / (width, height)
        return shifts

    @property
    def dominant_shift(self) -> np.ndarray:
        """The best of `shifts`, or zeros if most of the image is unchanged."""
        return (
            self.shifts[0] if self._changed_fraction > _MIN_SHIFT_CHANGED_FRACTION else np.zeros(2)
        )

    @cached_property
    def _changed_fraction(self) -> float:
        if self._previous.shape != self._current.shape:
            return 1
        is_changed = cv2.absdiff(self._previous, self._current) > _MIN_CHANGE_LEVELS
        return int(np.count_nonzero(is_changed)) / is_changed.size

    @cached_property
    def is_cut(self) -> bool:
        """Whether the two images show different scenes."""
        if self._previous.shape != self._current.shape:
            return True
        if self._changed_fraction <= _MIN_CUT_CHANGED_FRACTION:
            return False
        if self._compute_correlation(0, 0) >= _MAX_CUT_CORRELATION:
            return False
        shifts = self._pixel_shifts.round().astype(int).tolist()
        return all(self._compute_correlation(x, y) < _MAX_CUT_CORRELATION for x, y in shifts)

    @cached_property
    def _pixel_shifts(self) -> np.ndarray:
        if self._previous.shape != self._current.shape:
            return np.zeros((1, 2))
        spectrum = _compute_spectrum(self._current) * _compute_spectrum(self._previous).conj()
        spectrum /= (abs(spectrum) + 1) ** _WHITENING_EXPONENT
        response = np.fft.fftshift(np.fft.irfft2(spectrum, self._current.shape))
        center = np.array(response.shape[::-1]) // 2
        peaks = [_remove_peak(response) for _ in range(_SHIFT_COUNT)]
        shifts: np.ndarray = np.array(peaks) - center
        return shifts

    def _compute_correlation(self, x: int, y: int) -> float:
        """Return the correlation coefficient of the overlap, if the image moved by (x, y)."""
        height, width = self._current.shape
        previous = self._previous[max(-y, 0) : height - max(y, 0), max(-x, 0) : width - max(x, 0)]
        current = self._current[max(y, 0) : height + min(y, 0), max(x, 0) : width + min(x, 0)]
        previous_values = previous.astype(np.float32) - cv2.mean(previous)[0]
        current_values = current.astype(np.float32) - cv2.mean(current)[0]
        norm = cv2.norm(previous_values) * cv2.norm(current_values)
        return float((previous_values * current_values).sum() / max(norm, 1))


def _compute_spectrum(thumbnail: np.ndarray) -> np.ndarray:
    values = thumbnail.astype(np.float32) - cv2.mean(thumbnail)[0]
    return np.fft.rfft2(values * _get_window(*thumbnail.shape))


@cache
def _get_window(height: int, width: int) -> np.ndarray:
    """Return weights that fall to 0 at the border, which would otherwise correlate with itself."""
    return np.asarray(np.sqrt(np.outer(np.hanning(height), np.hanning(width))), np.float32)


def _remove_peak(response: np.ndarray) -> tuple[float, float]:
    """Erase the highest peak of `response`, and return its centroid as (x, y)."""
    x, y = cv2.minMaxLoc(response)[3]
    left, top = max(x - 1, 0), max(y - 1, 0)
    moments = cv2.moments(response[top : y + 2, left : x + 2].clip(0).astype(np.float32))
    radius = _PEAK_RADIUS_PIXELS
    response[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = 0
    if not moments["m00"]:
        return response.shape[1] // 2, response.shape[0] // 2
    return left + moments["m10"] / moments["m00"], top + moments["m01"] / moments["m00"]
