"""Converts logits to runs, by solving for the rows at which they cross a threshold.

Down a pixel column a logit is linear between two cells, so each crossing has a closed form. NumPy's
cost per call exceeds the work on one mask, so each step handles several masks.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from segrun.masks import runs as run_ops
from segrun.masks.logits import Logits

_BACKGROUND_LOGIT = -1e30


def compute_runs(masks: Sequence[Logits], threshold: float) -> list[np.ndarray]:
    """Return the runs of `sample() > threshold` for each of `masks` (at least one)."""
    grid, grid_offsets = _stack_cells(masks, threshold)
    grid_columns, grid_rows = _find_outline_squares(grid)
    pixel_columns, fractions, pixel_offsets = _locate_pixel_columns(masks, grid_offsets)

    # One sample for each pixel column and each outline square that it passes through.
    square_counts = np.bincount(grid_columns, minlength=len(grid))
    sample_counts = square_counts.take(pixel_columns)
    square_shifts = square_counts.cumsum().take(pixel_columns) - sample_counts.cumsum()
    pixels = np.arange(len(pixel_columns)).repeat(sample_counts)
    squares = square_shifts.take(pixels)
    squares += np.arange(len(squares))
    upper, lower = _interpolate_squares(
        grid, grid_columns * grid.shape[1] + grid_rows, squares, fractions.take(pixels)
    )

    [crossings] = ((upper > 0) != (lower > 0)).nonzero()
    upper = upper.take(crossings)
    row_fractions = upper / (upper - lower.take(crossings))
    geometry = _describe_square_rows(masks, grid_offsets, grid_columns, grid_rows)
    rows, steps, min_rows, max_rows = geometry.take(squares.take(crossings), 1)
    rows += row_fractions / steps
    np.minimum(np.maximum(rows, min_rows, out=rows), max_rows, out=rows)

    runs = run_ops.pack_runs(
        pixels.take(crossings[::2]), np.floor(rows[::2]) + 1, np.ceil(rows[1::2])
    )
    bounds = runs[0].searchsorted(pixel_offsets).tolist()
    runs_by_mask = [runs[:, start:stop] for start, stop in pairwise(bounds)]
    for mask_runs, logits, offset in zip(runs_by_mask, masks, pixel_offsets.tolist(), strict=False):
        mask_runs[0] += logits.x.start - offset
    return runs_by_mask


def _stack_cells(masks: Sequence[Logits], threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return all cells less the threshold as [columns, rows], and each mask's first column.

    Background cells above and below each column make its crossings pair up.
    """
    offsets = [0, *accumulate(len(logits.cells) for logits in masks)]
    max_row_count = max(logits.cells.shape[1] for logits in masks)
    grid = np.full((offsets[-1] + 1, max_row_count + 2), _BACKGROUND_LOGIT, np.float32)
    for logits, offset in zip(masks, offsets, strict=False):
        column_count, row_count = logits.cells.shape
        window = grid[offset : offset + column_count, 1 : row_count + 1]
        np.subtract(logits.cells, logits.convert_threshold(threshold), out=window)
    return grid, np.array(offsets[:-1])


def _find_outline_squares(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the first (column, row) of each 2x2 square of cells that are not all on one side."""
    row_count = grid.shape[1]
    is_set = (grid > 0).ravel().view(np.uint8)
    pair_counts = is_set[:-row_count] + is_set[row_count:]
    set_counts = pair_counts[:-1] + pair_counts[1:]
    [indices] = ((set_counts & 3) != 0).nonzero()  # Neither 0 nor 4.
    columns = indices // row_count
    return columns, indices - columns * row_count


def _locate_pixel_columns(
    masks: Sequence[Logits], grid_offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each pixel column's grid column and fraction, and the masks' bounds among them."""
    widths = [logits.x.stop - logits.x.start for logits in masks]
    pixel_offsets = np.array([0, *accumulate(widths)])
    axes = np.array([(each.x.step, each.x.first_cell, len(each.cells) - 1) for each in masks])
    steps, first_cells, last_cells = axes.T.repeat(widths, 1)
    positions = (np.arange(len(steps)) - pixel_offsets[:-1].repeat(widths)) * steps + first_cells
    positions = np.minimum(np.maximum(positions, 0), last_cells)
    cells = positions.astype(np.intp)
    fractions = (positions - cells).astype(np.float32)
    return cells + grid_offsets.repeat(widths), fractions, pixel_offsets


def _interpolate_squares(
    grid: np.ndarray, corner_indices: np.ndarray, squares: np.ndarray, fractions: np.ndarray
) -> np.ndarray:
    """Return [2, samples]: the values at `fractions` of the upper and lower side of `squares`."""
    left_indices = corner_indices + np.array([[0], [1]])
    left = grid.take(left_indices)
    slopes = grid.take(left_indices + grid.shape[1]) - left
    values: np.ndarray = slopes.take(squares, 1)
    values *= fractions
    values += left.take(squares, 1)
    return values


def _describe_square_rows(
    masks: Sequence[Logits], grid_offsets: np.ndarray, columns: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return [4, squares]: the upper side's pixel row, the step, and the box's top and bottom."""
    axes = np.array([(*logits.y, logits.cells.shape[1]) for logits in masks], np.float64)
    mask_indices = grid_offsets.searchsorted(columns, "right") - 1
    starts, stops, first_cells, steps, row_counts = axes.T.take(mask_indices, 1)
    pixel_rows = (rows - 1 - first_cells) / steps + starts
    # The end cells' values extend to the ends of the box.
    pixel_rows[rows == 0] = -np.inf
    pixel_rows[rows == row_counts] = np.inf
    return np.array([pixel_rows, steps, starts - 0.5, stops - 0.5])
