"""Computes the scores first, and the rest of the head only where a score passes the threshold.

The network is partitioned into a `Backbone` and two heads that read its outputs. The exported
graph selects one of the heads on each run.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from segexport.network.blocks import Conv
from segexport.network.heads import (
    BOX_COLUMN_COUNT,
    OBJECTNESS_COLUMN,
    AnchorFreeHead,
    AnchorHead,
    Head,
)
from segexport.network.model import Network
from segexport.network.prototypes import MultiLevelPrototypeBranch, PrototypeBranch
from segexport.rewrites import sparse
from segexport.rewrites.convs import create_conv, is_standard_conv
from segexport.rewrites.polyphase import PolyphaseUpsample

# Lowers the threshold: the two heads round differently, and the pruned one must not lose a row.
_THRESHOLD_FACTOR = 0.999
# Larger than any input, but safe to convert to an integer.
_MAX_REACH_PIXELS = 1e6
# Added to a box's edges to exclude it from a minimum or maximum over all boxes.
_EXCLUSION_OFFSET_PIXELS = 100 * _MAX_REACH_PIXELS
# Bilinear sampling at a point reads up to one prototype cell away: half a cell of the finest level.
_SAMPLING_MARGIN_CELLS = 0.5


def can_prune_head(head: Head) -> bool:
    """Return whether `head` has the stock layers, whose receptive field is known.

    BatchNorm folding and `apply_polyphase_upsampling` must come first.
    """
    branch = head.prototype_branch
    if not isinstance(branch.upsample, PolyphaseUpsample):
        return False
    if not all(is_standard_conv(conv, kernel_size=3) for conv in _list_input_convs(branch)):
        return False
    if isinstance(head, AnchorHead):
        return all(is_standard_conv(conv, kernel_size=1) for conv in head.output_convs)
    branches = nn.ModuleList([*head.box_branches, *head.coefficient_branches])
    blocks = [layer for layer in branches.modules() if isinstance(layer, Conv)]
    has_one_activation = len({repr(block.activation) for block in blocks}) == 1
    return has_one_activation and all(map(_is_stock_branch, branches))


def _list_input_convs(branch: PrototypeBranch) -> list[Conv]:
    if isinstance(branch, MultiLevelPrototypeBranch):
        return [branch.fusion_conv, branch.input_conv]
    return [branch.input_conv]


def _is_stock_branch(branch: nn.Module) -> bool:
    kernel_sizes = (3, 3, 1)
    return (
        isinstance(branch, nn.Sequential)
        and [type(layer) for layer in branch] == [Conv, Conv, nn.Conv2d]
        and all(map(is_standard_conv, branch, kernel_sizes))
    )


class Backbone(nn.Module):
    """The layers that both heads share, the scores, and the choice of head.

    `conf` and `reach` are the file's optional inputs. The outputs are, in order:

    - whether to use the pruned head (a bool scalar);
    - the minimum score of a row, and the margin of the prototype window in input pixels (scalars);
    - the input of the prototype branch;
    - every level's feature map, then every level's score logits, then every level's cell mask.
    """

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        head = network.head
        if isinstance(head, AnchorHead):
            channels = slice(OBJECTNESS_COLUMN, None, head.column_count)
            self.score_branches = nn.ModuleList(
                create_conv(
                    conv.weight[channels], None if conv.bias is None else conv.bias[channels]
                )
                for conv in cast(list[nn.Conv2d], list(head.output_convs))
            )
        else:
            self.score_branches = head.class_branches
        # Cropping invalidates one border cell for each 3x3 convolution, `hidden_conv` included.
        invalid_cells = len(_list_input_convs(head.prototype_branch)) + 1
        self.margin_pixels = (invalid_cells + _SAMPLING_MARGIN_CELLS) * head.strides[0]

    def forward(self, images: Tensor, conf: Tensor, reach: Tensor) -> tuple[Tensor, ...]:
        head = self.network.head
        levels = self.network.extract_features(images)
        min_score = conf * _THRESHOLD_FACTOR
        score_logits = [
            branch(level) for branch, level in zip(self.score_branches, levels, strict=True)
        ]
        cell_masks = [
            (logits.amax(1, keepdim=True).sigmoid() >= min_score).float() for logits in score_logits
        ]
        all_cells = torch.cat([mask.flatten(1) for mask in cell_masks], dim=1)
        # The images of a larger batch would have to share one set of rows.
        is_single_image = torch.ones_like(all_cells[:, 0]).sum() < 2
        use_pruned = (conf > 0) & is_single_image & (all_cells.mean() < head.max_sparse_fraction)
        margin = reach.clamp(max=_MAX_REACH_PIXELS) + self.margin_pixels
        prototype_input = head.prototype_branch.merge_levels(levels)
        return use_pruned, min_score, margin, prototype_input, *levels, *score_logits, *cell_masks


def _group_level_maps(maps: tuple[Tensor, ...]) -> list[list[Tensor]]:
    """Split the backbone's per-level outputs into feature maps, score logits and cell masks."""
    level_count = len(maps) // 3
    return [list(maps[start : start + level_count]) for start in range(0, len(maps), level_count)]


class DenseHead(nn.Module):
    """Computes every row and the whole prototype map from the outputs of the `Backbone`."""

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head

    def forward(self, prototype_input: Tensor, *level_maps: Tensor) -> tuple[Tensor, Tensor]:
        levels, score_logits, _ = _group_level_maps(level_maps)
        detections = self.head.compute_detections(levels, score_logits)
        return detections, self.head.prototype_branch(prototype_input)


class _SparseAnchorDetections(nn.Module):
    """Computes the detections of an `AnchorHead` at the selected cells."""

    def __init__(self, head: AnchorHead) -> None:
        super().__init__()
        self.head = head
        self.convs = nn.ModuleList(sparse.PatchConv([conv]) for conv in head.output_convs)

    def forward(
        self, levels: list[Tensor], score_logits: list[Tensor], cell_masks: list[Tensor]
    ) -> Tensor:
        head = self.head
        rows = []
        for index, (level, cell_mask) in enumerate(zip(levels, cell_masks, strict=True)):
            logits = self.convs[index](sparse.gather_cells(level, cell_mask)[0].T)
            logits = logits.reshape(1, -1, head.anchor_count, head.column_count).transpose(1, 2)
            cell_xy = sparse.get_cell_coordinates(cell_mask).T
            rows.append(head.decode_rows(logits, cell_xy, index))
        return torch.cat(rows, dim=1)


class _SparseAnchorFreeDetections(nn.Module):
    """Computes the detections of an `AnchorFreeHead` at the selected cells."""

    def __init__(self, head: AnchorFreeHead) -> None:
        super().__init__()
        self.head = head
        self.branches = nn.ModuleList(
            map(sparse.SparseBranches, head.box_branches, head.coefficient_branches)
        )

    def forward(
        self, levels: list[Tensor], score_logits: list[Tensor], cell_masks: list[Tensor]
    ) -> Tensor:
        head = self.head
        outputs = [
            branch(level, cell_mask)
            for branch, level, cell_mask in zip(self.branches, levels, cell_masks, strict=True)
        ]
        split_sizes = [BOX_COLUMN_COUNT * head.bin_count, head.coefficient_count]
        distances, coefficients = torch.split(torch.cat(outputs).T[None], split_sizes, dim=1)
        class_logits = torch.cat(list(map(sparse.gather_cells, score_logits, cell_masks)), dim=2)
        cell_xy = [sparse.get_cell_coordinates(cell_mask) for cell_mask in cell_masks]
        strides = [xy[:1] * 0 + stride for xy, stride in zip(cell_xy, head.strides, strict=True)]
        return head.decode_rows(
            distances, class_logits, coefficients, torch.cat(cell_xy, 1), torch.cat(strides, 1)
        )


class PrunedHead(nn.Module):
    """For one image: the rows of the selected cells, and the prototypes around their boxes.

    The prototypes are computed in one window that covers the boxes, and are zero outside it.
    """

    def __init__(self, head: Head) -> None:
        super().__init__()
        self.head = head
        self.sparse_detections = (
            _SparseAnchorDetections(head)
            if isinstance(head, AnchorHead)
            else _SparseAnchorFreeDetections(head)
        )

    def forward(
        self, min_score: Tensor, margin: Tensor, prototype_input: Tensor, *level_maps: Tensor
    ) -> tuple[Tensor, Tensor]:
        levels, score_logits, cell_masks = _group_level_maps(level_maps)
        cell_masks = [sparse.include_first_cell(cell_mask) for cell_mask in cell_masks]
        detections = self.sparse_detections(levels, score_logits, cell_masks)

        height, width = prototype_input.shape[2:]
        map_size = torch.stack([torch.as_tensor(width), torch.as_tensor(height)])
        start, stop = self._compute_window(detections, min_score, margin, map_size)
        left, top = start.unbind()
        right, bottom = stop.unbind()
        prototypes = self.head.prototype_branch(prototype_input[:, :, top:bottom, left:right])
        # The prototypes have twice the resolution of their input.
        right_padding, bottom_padding = (2 * (map_size - stop)).unbind()
        padding = (2 * left, right_padding, 2 * top, bottom_padding)
        return detections, functional.pad(prototypes, cast(tuple[int, ...], padding))

    def _compute_window(
        self, detections: Tensor, min_score: Tensor, margin: Tensor, map_size: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (x, y) start and stop, in cells of the finest level. It is never empty."""
        family = self.head.family
        stride = self.head.strides[0]
        rows = family.to_row_major(detections)[0]
        scores = family.class_scores(rows, self.head.class_count).amax(1)
        centres = rows[:, :2]
        radii = rows[:, 2:BOX_COLUMN_COUNT] / 2 + margin
        exclusion = (scores < min_score).float()[:, None] * _EXCLUSION_OFFSET_PIXELS
        start = ((centres - radii + exclusion).amin(0) / stride).floor().long().clamp(min=0)
        stop = ((centres + radii - exclusion).amax(0) / stride).ceil().long()
        size = (stop.minimum(map_size) - start).clamp(min=1)
        start = start.minimum(map_size - size)
        return start, start + size
