"""Pixel sets as intervals of linear indices, so that one array operation serves many masks.

The pixel at (x, y) of an image has the index x * height + y, so a mask's run is one interval.
"""

from collections.abc import Sequence

import numpy as np

from segrun.boxes import Rect
from segrun.masks import Masks
from segrun.masks import runs as run_ops
from segrun.options import Polygon


def rasterize_polygon(polygon: Polygon, rect: Rect) -> np.ndarray:
    """Return the runs of the pixels of `rect` whose centers are inside `polygon`."""
    left, top, right, bottom = rect
    starts = np.array(polygon)
    ends = np.roll(starts, -1, axis=0)
    # Each edge passes the centers of the pixel columns from the first to before the second.
    column_ranges = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first_columns, stop_columns = np.ceil(column_ranges - 0.5).clip(left, right).astype(int)
    column_counts = stop_columns - first_columns
    edges = np.repeat(np.arange(len(starts)), column_counts)
    columns = np.arange(len(edges)) + (stop_columns - column_counts.cumsum())[edges]
    widths, heights = (ends - starts)[edges].T
    y = starts[edges, 1] + (columns + 0.5 - starts[edges, 0]) * heights / widths
    rows = np.ceil(y - 0.5).clip(top, bottom)
    order = np.lexsort((rows, columns))
    return run_ops.pack_runs(columns[order[::2]], rows[order[::2]], rows[order[1::2]])


def convert_to_intervals(runs: np.ndarray, height: int) -> np.ndarray:
    """Return int64 [2, n]: the index of each run's first pixel, and one past its last."""
    intervals: np.ndarray = runs[1:] + runs[0] * np.int64(height)
    return intervals


class PixelSet:
    """The union of `intervals` [2, n], which may overlap and be in any order."""

    def __init__(self, intervals: np.ndarray) -> None:
        # Sorting the starts and the ends separately preserves how often each pixel is covered.
        starts, ends = np.sort(intervals, axis=1)
        np.maximum(starts[1:], ends[:-1], out=starts[1:])
        # The breakpoints of the function that counts the set's pixels before an index.
        self._indices = np.zeros(2 * len(starts) + 1)
        self._indices[1::2] = starts
        self._indices[2::2] = ends
        self._counts = np.zeros(len(self._indices))
        self._counts[2::2] = (ends - starts).cumsum()
        self._counts[1::2] = self._counts[:-1:2]

    def count_pixels(self, intervals: np.ndarray) -> np.ndarray:
        """Return float [n]: how many pixels of each of `intervals` [2, n] are in the set."""
        before_start, before_end = np.interp(intervals, self._indices, self._counts)
        counts: np.ndarray = before_end - before_start
        return counts


class RunGroups:
    """The runs of several masks or polygons in one array."""

    def __init__(self, groups: Sequence[np.ndarray], height: int) -> None:
        self.runs = np.concatenate([np.zeros((3, 0), np.int32), *groups], axis=1)
        self.intervals = convert_to_intervals(self.runs, height)
        self.run_counts = np.array([group.shape[1] for group in groups], int)
        self._is_nonempty = self.run_counts > 0
        self._offsets = (self.run_counts.cumsum() - self.run_counts)[self._is_nonempty]
        self._lengths = self.intervals[1] - self.intervals[0]
        self.areas = self._sum_groups(self._lengths)

    @classmethod
    def from_masks(cls, masks: Masks) -> "RunGroups":
        return cls([mask.runs for mask in masks], masks.image_size[0])

    def compute_centroids(self) -> np.ndarray:
        """Return each group's center of mass: float [groups, 2], (x, y) in pixels."""
        columns, tops, bottoms = self.runs
        divisors = np.maximum(self.areas, 1)
        x = self._sum_groups(self._lengths * columns) / divisors + 0.5
        y = self._sum_groups(self._lengths * (tops + bottoms)) / divisors / 2
        return np.column_stack([x, y])

    def compute_fractions_in(self, pixels: PixelSet) -> np.ndarray:
        """Return float [groups]: the fraction of each group's pixels that are in `pixels`."""
        fractions: np.ndarray = self.count_pixels_in(pixels) / np.maximum(self.areas, 1)
        return fractions

    def count_pixels_in(self, pixels: PixelSet) -> np.ndarray:
        """Return float [groups]: how many of each group's pixels are in `pixels`."""
        return self._sum_groups(pixels.count_pixels(self.intervals))

    def _sum_groups(self, run_values: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(self.run_counts))
        sums[self._is_nonempty] = np.add.reduceat(run_values, self._offsets)
        return sums


def count_shared_pixels(runs: np.ndarray, others: Sequence[np.ndarray], height: int) -> list[float]:
    """Return the intersection area of `runs` with each of `others`, in an image of `height`."""
    pixels = PixelSet(convert_to_intervals(runs, height))
    return list(RunGroups(others, height).count_pixels_in(pixels).tolist())
