"""Assigns each target to anchors and grid cells."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_ANCHOR_SIZE_RATIO = 4.0
# (x, y) of the target's own cell, then of its neighbors to the left, above, right and below.
_CELL_OFFSETS = torch.tensor([[0, 0], [-1, 0], [0, -1], [1, 0], [0, 1]])
_HALF_CELL = 0.5


@dataclass(frozen=True)
class Assignments:
    """Parallel tensors of m assignments on one level."""

    target_indices: Tensor
    anchor_indices: Tensor
    cells: Tensor
    """int64 [m, 2]: x and y."""
    boxes: Tensor
    """float32 [m, 4]: cx, cy, w and h in cells, with the center relative to the cell's corner."""


def assign_targets(cxcywh: Tensor, anchors: Tensor, grid_size: tuple[int, int]) -> Assignments:
    """Assign normalized boxes [n, 4] to `anchors` [a, 2], in cells, on a (width, height) grid.

    A target takes each anchor of a similar size, in its own cell and the two nearest neighbors.
    """
    size = torch.tensor(grid_size)
    centers = cxcywh[:, :2] * size
    box_sizes = cxcywh[:, 2:] * size
    ratios = box_sizes / anchors[:, None]
    fits_anchor = torch.maximum(ratios, 1 / ratios).amax(dim=2) < _MAX_ANCHOR_SIZE_RATIO
    border_distances = torch.cat([centers, size - centers], dim=1)
    uses_neighbor = (border_distances % 1 < _HALF_CELL) & (border_distances > 1)
    uses_cell = torch.cat([torch.ones_like(uses_neighbor[:, :1]), uses_neighbor], dim=1)

    is_assigned = uses_cell.T[:, None] & fits_anchor  # [offsets, anchors, targets]
    offset_indices, anchor_indices, target_indices = is_assigned.nonzero().T
    shifted_centers = centers[target_indices] + _HALF_CELL * _CELL_OFFSETS[offset_indices]
    cells = shifted_centers.long().clamp(min=0).minimum(size - 1)
    boxes = torch.cat([centers[target_indices] - cells, box_sizes[target_indices]], dim=1)
    return Assignments(target_indices, anchor_indices, cells, boxes)
