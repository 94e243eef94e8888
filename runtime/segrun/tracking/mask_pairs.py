"""Compares many pairs of masks in one pass."""

from collections.abc import Sequence

import numpy as np

from segrun.masks import Mask
from segrun.masks.intervals import PixelSet


def measure_mask_pairs(
    first: Sequence[Mask], second: Sequence[Mask], offsets: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the areas of each pair's first mask, second mask and intersection, each float [n].

    `offsets` [n, 2] moves each of `first` by (x, y) pixels.
    """
    pair_count = len(first)
    groups = [mask.runs for mask in (*first, *second)]
    run_counts = [group.shape[1] for group in groups]
    first_run_count = sum(run_counts[:pair_count])
    pair_indices = (np.arange(2 * pair_count) % pair_count).repeat(run_counts)
    first_indices, second_indices = pair_indices[:first_run_count], pair_indices[first_run_count:]
    runs = np.concatenate(groups, axis=1, dtype=np.float64)
    if offsets is not None:
        runs[:, :first_run_count] += offsets.round().T[[0, 1, 1]].repeat(run_counts[:pair_count], 1)

    # Each column of each pair has its own range of indices, in which its runs are intervals.
    runs -= runs.min(initial=0)
    stride = runs.max(initial=0) + 1
    intervals = runs[1:] + (pair_indices * stride + runs[0]) * stride
    lengths = runs[2] - runs[1]
    second_pixels = PixelSet(intervals[:, first_run_count:])
    shared_lengths = second_pixels.count_pixels(intervals[:, :first_run_count])
    return (
        np.bincount(first_indices, lengths[:first_run_count], pair_count),
        np.bincount(second_indices, lengths[first_run_count:], pair_count),
        np.bincount(first_indices, shared_lengths, pair_count),
    )
