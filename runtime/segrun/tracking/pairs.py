"""Sparse pairs of boxes: finding those that overlap, and choosing a one-to-one subset.

The cost of both follows the number of overlapping pairs, not the number of all pairs.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from segrun import boxes
from segrun.system import import_optional

# Up to this many combinations, comparing all of them is faster than using a grid.
_MAX_DENSE_PAIR_COUNT = 20_000
_MAX_GRID_SIDE_CELLS = 128
# Connected components are solved together, in matrices of about this many rows.
_SOLVER_BATCH_ROW_COUNT = 48
# The solver minimizes cost, which is this value minus the similarity. Similarity stays below it.
_MAX_COST = 2


@dataclass(frozen=True)
class Pairs:
    """The nonzero entries of a similarity matrix, as three arrays [pairs]."""

    rows: np.ndarray
    columns: np.ndarray
    similarity: np.ndarray

    def select(self, index: np.ndarray) -> Self:
        return type(self)(self.rows[index], self.columns[index], self.similarity[index])


def find_overlapping_pairs(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `first` [n, 4] and `second` [m, 4] of the boxes that overlap."""
    if len(first) * len(second) <= _MAX_DENSE_PAIR_COUNT:
        rows, columns = boxes.compute_intersection_areas(first[:, None], second).nonzero()
        return rows, columns
    # Boxes that overlap share a cell. The grid spans `second`, since predictions may be far off.
    origin = second[:, :2].min(axis=0)
    extent = (second[:, 2:] - origin).max()
    cell_size = max(2 * np.median(boxes.compute_sizes(second)), extent / _MAX_GRID_SIDE_CELLS, 1)
    first_indices, first_cells = _list_cells((first - np.tile(origin, 2)) / cell_size)
    second_indices, second_cells = _list_cells((second - np.tile(origin, 2)) / cell_size)
    order = second_cells.argsort()
    starts = second_cells[order].searchsorted(first_cells, "left")
    counts = second_cells[order].searchsorted(first_cells, "right") - starts
    entries, offsets = _expand_counts(counts)
    rows = first_indices[entries]
    columns = second_indices[order[starts[entries] + offsets]]
    # For large arrays, `take` is several times faster than indexing, and sorting than `np.unique`.
    overlaps = boxes.compute_intersection_areas(first.take(rows, 0), second.take(columns, 0)) > 0
    codes = np.sort((rows * len(second) + columns)[overlaps])
    rows, columns = np.divmod(codes[np.diff(codes, prepend=-1) > 0], len(second))
    return rows, columns


def _list_cells(scaled_boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a box index and a cell number for each cell that a box, in units of cells, touches."""
    left, top, right, bottom = scaled_boxes.clip(0, _MAX_GRID_SIDE_CELLS - 1).astype(np.int64).T
    widths = right - left + 1
    indices, offsets = _expand_counts(widths * (bottom - top + 1))
    y, x = np.divmod(offsets, widths[indices])
    return indices, (top[indices] + y) * _MAX_GRID_SIDE_CELLS + left[indices] + x


def _expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every (index, offset) with 0 <= offset < counts[index], as two arrays."""
    indices = np.arange(len(counts)).repeat(counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]


def compute_group_maxima(
    groups: np.ndarray, values: np.ndarray, group_count: int = 0
) -> np.ndarray:
    """Return the largest of the `values` in each group, or 0, for at least `group_count` groups."""
    maxima = np.zeros(max(group_count, groups.max(initial=-1) + 1))
    np.maximum.at(maxima, groups, values)
    return maxima


def compute_best_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the highest IoU of each box of `first` with a box of `second`, or 0."""
    if len(first) * len(second) <= _MAX_DENSE_PAIR_COUNT:
        return np.asarray(boxes.compute_iou(first[:, None], second).max(axis=1, initial=0))
    rows, columns = find_overlapping_pairs(first, second)
    return compute_group_maxima(rows, boxes.compute_iou(first[rows], second[columns]), len(first))


def find_contested_pairs(pairs: Pairs) -> np.ndarray:
    """Return whether each pair shares its row or its column with another pair."""
    row_counts = np.bincount(pairs.rows)[pairs.rows]
    is_contested: np.ndarray = (row_counts > 1) | (np.bincount(pairs.columns)[pairs.columns] > 1)
    return is_contested


def solve_assignment(pairs: Pairs, min_similarity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the matching with the most similarity above the minimum."""
    pairs = pairs.select(pairs.similarity > min_similarity)
    is_contested = find_contested_pairs(pairs)
    matches = [(pairs.rows[~is_contested], pairs.columns[~is_contested])]
    if is_contested.any():
        batches = _split_into_batches(pairs.select(is_contested))
        matches += [_solve_dense(batch, min_similarity) for batch in batches]
    rows, columns = np.concatenate(matches, axis=1)
    return rows, columns


def _split_into_batches(pairs: Pairs) -> list[Pairs]:
    """Return groups of pairs such that no two groups share a row or a column."""
    if len(pairs.rows) <= _SOLVER_BATCH_ROW_COUNT:
        return [pairs]
    # Each row's label converges to the largest row of its connected component.
    labels = np.arange(pairs.rows.max() + 1)
    while True:
        column_labels = compute_group_maxima(pairs.columns, labels[pairs.rows])[pairs.columns]
        new_labels = compute_group_maxima(pairs.rows, column_labels).astype(np.int64)
        if np.array_equal(new_labels[pairs.rows], labels[pairs.rows]):
            break
        labels = new_labels[new_labels]
    row_counts = np.bincount(labels[np.unique(pairs.rows)])
    batch_indices = (row_counts.cumsum() // _SOLVER_BATCH_ROW_COUNT)[labels[pairs.rows]]
    order = batch_indices.argsort(kind="stable")
    boundaries = np.flatnonzero(np.diff(batch_indices[order])) + 1
    return [pairs.select(indices) for indices in np.split(order, boundaries)]


def _solve_dense(pairs: Pairs, min_similarity: float) -> tuple[np.ndarray, np.ndarray]:
    rows, row_indices = np.unique(pairs.rows, return_inverse=True)
    columns, column_indices = np.unique(pairs.columns, return_inverse=True)
    costs = np.full((len(rows), len(columns)), _MAX_COST, np.float64)
    costs[row_indices, column_indices] -= pairs.similarity
    _, assigned_columns, _ = import_optional("lap", "track").lapjv(
        costs, extend_cost=True, cost_limit=_MAX_COST - min_similarity
    )
    is_assigned = assigned_columns >= 0
    return rows[is_assigned], columns[assigned_columns[is_assigned]]
