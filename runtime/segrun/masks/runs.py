"""Sets of pixels as vertical runs, whose cost follows the outline and not the area.

Runs are an int32 array [3, n] of column, top and bottom (exclusive), in image coordinates.
They are sorted by column and then top, are never empty, and do not overlap; they may touch.
"""

import cv2
import numpy as np

from segrun.boxes import Rect


def pack_runs(columns: np.ndarray, tops: np.ndarray, bottoms: np.ndarray) -> np.ndarray:
    """Return runs from their three rows, without the empty ones."""
    runs = np.array([columns, tops, bottoms], np.int32)
    has_pixels = runs[2] > runs[1]
    return runs if has_pixels.all() else runs.compress(has_pixels, 1)


def from_pixels(pixels: np.ndarray, x: int = 0, y: int = 0) -> np.ndarray:
    """Return the runs of a bool [height, width] array whose top-left corner is at (x, y)."""
    changes = np.diff(pixels.T.astype(bool), axis=1, prepend=False, append=False)
    columns, rows = changes.nonzero()
    return pack_runs(columns[::2] + x, rows[::2] + y, rows[1::2] + y)


def compute_bounds(runs: np.ndarray, rect: Rect) -> np.ndarray:
    """Return int64 offsets into `rect`, column by column: 0, each run's start and end, its area."""
    left, top, right, bottom = rect
    height = bottom - top
    column_offsets = runs[0] * np.int64(height)
    column_offsets -= left * height + top
    bounds = np.empty(2 * runs.shape[1] + 2, np.int64)
    bounds[0] = 0
    np.add(column_offsets, runs[1], out=bounds[1:-1:2])
    np.add(column_offsets, runs[2], out=bounds[2:-1:2])
    bounds[-1] = (right - left) * height
    return bounds


def to_pixels(runs: np.ndarray, rect: Rect) -> np.ndarray:
    """Return a bool array [height, width] of `rect`, which must contain all the runs."""
    left, top, right, bottom = rect
    if not runs.size:
        return np.zeros((bottom - top, right - left), bool)
    bounds = compute_bounds(runs, rect)
    values = np.zeros(len(bounds) - 1, np.uint8)
    values[1::2] = 1
    columns = values.repeat(bounds[1:] - bounds[:-1]).reshape(right - left, bottom - top)
    return cv2.transpose(columns).view(bool)


def compute_rect(runs: np.ndarray) -> Rect:
    """Return the bounds of `runs`, of which there is at least one."""
    columns, tops, bottoms = runs
    return int(columns[0]), int(tops.min()), int(columns[-1]) + 1, int(bottoms.max())


def compute_area(runs: np.ndarray) -> int:
    return int((runs[2] - runs[1]).sum())


def clip_to_rect(runs: np.ndarray, rect: Rect) -> np.ndarray:
    """Return the part of the runs inside `rect`."""
    left, top, right, bottom = rect
    columns, tops, bottoms = runs[:, (runs[0] >= left) & (runs[0] < right)]
    return pack_runs(columns, tops.clip(top, bottom), bottoms.clip(top, bottom))


def compute_union(*parts: np.ndarray) -> np.ndarray:
    """Return the runs of the pixels that are in any of `parts`."""
    runs = np.concatenate(parts, 1)
    columns, tops, bottoms = runs[:, np.lexsort((runs[1], runs[0]))].astype(np.int64)
    # A run starts no higher than the lowest bottom of the earlier runs in its column.
    column_keys = columns << 32
    lowest_bottoms = np.maximum.accumulate(column_keys + bottoms)
    tops[1:] = np.maximum(tops[1:], lowest_bottoms[:-1] - column_keys[1:])
    return pack_runs(columns, tops, bottoms)


def compute_intersection_area(first: np.ndarray, second: np.ndarray) -> int:
    return compute_area(first) + compute_area(second) - compute_area(compute_union(first, second))
