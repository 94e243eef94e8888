"""Makes instances, or their background, unrecognizable: chooses the pixels, and filters them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np

from segrun.boxes import compute_areas, compute_centers, compute_intersection_areas, compute_sizes
from segrun.masks import Mask
from segrun.result import Result

type RedactionFilter = Callable[[np.ndarray, int], np.ndarray]
"""Maps a uint8 [height, width, 3] crop, and the size in pixels of the largest detail to remove,
to the pixels that replace it."""

_MAX_MISSED_FRAMES = 5
# The margin is a fraction of an instance's shorter side. It grows with each missed frame.
_MARGIN_FRACTION = 0.12
_MIN_MARGIN_PIXELS = 6
# The number of colors that remain across an instance's shorter side.
_CELLS_PER_SIDE = 3
# The same for the background, across the image's shorter side.
_BACKGROUND_CELLS_PER_SIDE = 10
# A smaller mask may be only a part of the previous one, whose region then stays covered.
_MIN_MATCH_AREA_RATIO = 0.6
_MAX_MATCH_AREA_RATIO = 3.0
_MIN_DUPLICATE_OVERLAP = 0.8


def blur_image(image: np.ndarray, cell_size: int) -> np.ndarray:
    """Return a uint8 [height, width, 3] image averaged over cells of `cell_size` pixels."""
    height, width = image.shape[:2]
    return cv2.resize(_average_cells(image, cell_size), (width, height))


def pixelate_image(image: np.ndarray, cell_size: int) -> np.ndarray:
    """As `blur_image`, with a single color in each cell."""
    cells = _average_cells(image, cell_size)
    row_bounds, column_bounds = (_split_length(length, cell_size) for length in image.shape[:2])
    return cells.repeat(np.diff(column_bounds), axis=1).repeat(np.diff(row_bounds), axis=0)


def fill_image(image: np.ndarray, cell_size: int) -> np.ndarray:
    """Return a black image of the same shape."""
    return np.zeros(image.shape, np.uint8)


def _split_length(length: int, cell_size: int) -> np.ndarray:
    """Return the bounds, from 0 to `length`, of equal cells of about `cell_size` pixels."""
    cell_count = max(1, round(length / cell_size))
    return np.arange(cell_count + 1) * length // cell_count


def _average_cells(image: np.ndarray, cell_size: int) -> np.ndarray:
    """Return the mean color of each cell. It is ten times faster than `cv2.INTER_AREA`."""
    row_bounds, column_bounds = (_split_length(length, cell_size) for length in image.shape[:2])
    column_sums = [
        cv2.reduce(image[top:bottom], 0, cv2.REDUCE_SUM, dtype=cv2.CV_32S)
        for top, bottom in pairwise(row_bounds)
    ]
    sums = np.add.reduceat(np.vstack(column_sums), column_bounds[:-1], axis=1, dtype=np.int64)
    areas = np.outer(np.diff(row_bounds), np.diff(column_bounds))
    return np.asarray(np.rint(sums / areas[..., None]), np.uint8)


REDACTION_FILTERS: dict[str, RedactionFilter] = {
    "blur": blur_image,
    "pixelate": pixelate_image,
    "fill": fill_image,
}


@dataclass(frozen=True)
class _Region:
    mask: Mask
    missed_frame_count: int = 0


class Redactor:
    """Redacts one image, or the frames of one video in order.

    With `covers_background`, it covers every pixel that is in no mask of the current frame.
    """

    def __init__(
        self, redaction_filter: RedactionFilter = blur_image, covers_background: bool = False
    ) -> None:
        self._covers_background = covers_background
        self._filter = redaction_filter
        self._regions: list[_Region] = []

    def redact_image(self, result: Result) -> np.ndarray:
        """Return a uint8 BGR [height, width, 3] copy of `result.image` with its instances covered.

        Instances that were lost in the last frames are covered too. If `result.truncated`, the
        positions of some instances are unknown, and the whole image is covered.
        """
        if self._covers_background:
            return self._cover_background(result)
        masks = list(result.masks)
        image_size = result.image.shape[:2]
        previous = [region for region in self._regions if region.mask.image_size == image_size]
        self._regions = [_Region(mask) for mask in masks]
        self._regions += [
            _Region(region.mask, region.missed_frame_count + 1)
            for region in _find_lost_regions(previous, masks)
            if region.missed_frame_count < _MAX_MISSED_FRAMES
        ]
        if result.truncated:
            return self._filter(result.image, max(min(image_size) // _CELLS_PER_SIDE, 1))
        canvas = result.image.copy()
        for region in self._regions:
            self._cover_region(canvas, region)
        return canvas

    def _cover_background(self, result: Result) -> np.ndarray:
        cell_size = max(min(result.image.shape[:2]) // _BACKGROUND_CELLS_PER_SIDE, 1)
        canvas = self._filter(result.image, cell_size)
        for mask in result.masks:
            left, top, right, bottom = mask.rect
            box = np.s_[top:bottom, left:right]
            cv2.copyTo(result.image[box], mask.pixels.view(np.uint8), canvas[box])
        return canvas

    def _cover_region(self, canvas: np.ndarray, region: _Region) -> None:
        mask = region.mask
        left, top, right, bottom = mask.rect
        shorter_side = max(min(right - left, bottom - top), 1)
        base_margin = max(_MARGIN_FRACTION * shorter_side, _MIN_MARGIN_PIXELS)
        margin = round(base_margin * (1 + region.missed_frame_count))
        crop_left = max(left - margin, 0)
        crop_top = max(top - margin, 0)
        crop = canvas[crop_top : bottom + margin, crop_left : right + margin]

        coverage = np.zeros(crop.shape[:2], np.uint8)
        box = coverage[top - crop_top : bottom - crop_top, left - crop_left : right - crop_left]
        box[:] = mask.pixels if mask.area else 1
        # A dilation by a square, as a box sum, whose cost is independent of the margin.
        kernel_side = 2 * margin + 1
        dilated = cv2.boxFilter(coverage, -1, (kernel_side, kernel_side), normalize=False)
        # Filling the outer contours covers the holes.
        contours, _ = cv2.findContours(dilated, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        cv2.drawContours(dilated, contours, -1, (1,), cv2.FILLED)

        cell_size = round((shorter_side + 2 * margin) / _CELLS_PER_SIDE)
        cv2.copyTo(self._filter(crop, cell_size), dilated, crop)


def _find_lost_regions(regions: list[_Region], masks: Sequence[Mask]) -> list[_Region]:
    """Return the `regions` whose instances are not among the current frame's `masks`.

    Each mask continues at most one region: the nearest of a similar size that it can have moved
    from, by at most its longer side. Regions detected more recently are matched first.
    """
    if not regions or not masks:
        return regions
    # Previous regions are rows, and current masks are columns.
    previous = np.array([region.mask.rect for region in regions], np.float32)[:, None]
    current = np.array([mask.rect for mask in masks], np.float32)[None]
    distances = np.linalg.norm(compute_centers(current) - compute_centers(previous), axis=2)
    previous_areas = np.array([region.mask.area for region in regions])[:, None]
    current_areas = np.array([mask.area for mask in masks])[None]
    is_similar = current_areas >= _MIN_MATCH_AREA_RATIO * previous_areas
    is_similar &= current_areas <= _MAX_MATCH_AREA_RATIO * previous_areas
    rows, columns = np.nonzero(is_similar & (distances <= compute_sizes(previous).max(2)))
    missed_counts = np.array([region.missed_frame_count for region in regions])
    order = np.lexsort((distances[rows, columns], missed_counts[rows]))
    matched_rows: set[int] = set()
    matched_columns: set[int] = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matched_rows and column not in matched_columns:
            matched_rows.add(row)
            matched_columns.add(column)

    # A second detection of the same instance is not lost when it disappears.
    larger_areas = np.maximum(compute_areas(previous), compute_areas(current))
    overlap_areas = compute_intersection_areas(previous, current)
    is_overlapping = overlap_areas > _MIN_DUPLICATE_OVERLAP * larger_areas
    is_duplicate = (is_overlapping & is_similar).any(1)
    return [
        region
        for row, region in enumerate(regions)
        if row not in matched_rows and not is_duplicate[row]
    ]
