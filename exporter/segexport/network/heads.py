"""The segmentation heads: feature maps (finest level first) in, (detections, prototypes) out.

All tensors are float32. Boxes are centre x, centre y, width and height, in input pixels.

`max_sparse_fraction` is the fraction of cells above the score threshold at which gathering them
costs as much as the dense head. At the n scale it is 0.4 for YOLOv5, and between 0.1 (YOLO26) and
0.3 (YOLOv8) for the later families.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from segexport.network.prototypes import PrototypeBranch
from segrun.model import YOLOV5, YOLOV8

BOX_COLUMN_COUNT = 4
OBJECTNESS_COLUMN = 4


def create_cell_grid(level: Tensor) -> Tensor:
    """Return the (x, y) of each cell of a feature map, row by row: float32 [2, height * width]."""
    height, width = level.shape[2:]
    x = torch.arange(width, dtype=torch.float32)[None]
    y = torch.arange(height, dtype=torch.float32)[:, None]
    # Broadcast by addition, because onnxsim does not constant-fold an Expand.
    return torch.stack([x + 0 * y, y + 0 * x]).flatten(1)


class AnchorHead(nn.Module):
    """YOLOv5's head. Detections are [batch, rows, box + objectness + classes + coefficients].

    `anchors` is [levels, anchors, (width, height)], in cells of each level, and `strides` gives
    each level's input pixels per cell. Rows are ordered by level, then anchor, then cell.
    """

    __call__: Callable[..., tuple[Tensor, Tensor]]
    family = YOLOV5
    max_sparse_fraction = 0.4
    anchors: Tensor

    def __init__(
        self,
        output_convs: nn.ModuleList,
        prototype_branch: PrototypeBranch,
        anchors: Tensor,
        strides: list[int],
        class_count: int,
        coefficient_count: int,
    ) -> None:
        super().__init__()
        self.output_convs = output_convs
        self.prototype_branch = prototype_branch
        self.register_buffer("anchors", anchors)
        self.strides = strides
        self.class_count = class_count
        self.coefficient_count = coefficient_count
        self.anchor_count = anchors.shape[1]
        self.column_count = BOX_COLUMN_COUNT + 1 + class_count + coefficient_count

    def decode_rows(self, logits: Tensor, cell_xy: Tensor, level_index: int) -> Tensor:
        """Decode one level's `logits` [batch, anchors, cells, columns] at `cell_xy` [cells, 2].

        Returns [batch, anchors * cells, columns].
        """
        split_sizes = [2, 2, 1 + self.class_count, self.coefficient_count]
        offset, size, scores, coefficients = torch.split(logits, split_sizes, dim=3)
        stride = self.strides[level_index]
        centre = (offset.sigmoid() * 2 + (cell_xy - 0.5)) * stride
        size = size.sigmoid().square() * (4 * stride * self.anchors[level_index, :, None])
        return torch.cat([centre, size, scores.sigmoid(), coefficients], dim=3).flatten(1, 2)

    def compute_detections(
        self, levels: list[Tensor], score_logits: list[Tensor] | None = None
    ) -> Tensor:
        """Return every row. `score_logits` is unused: one convolution computes all the columns."""
        rows = []
        for index, (conv, level) in enumerate(zip(self.output_convs, levels, strict=True)):
            logits = conv(level).reshape(level.shape[0], self.anchor_count, self.column_count, -1)
            rows.append(self.decode_rows(logits.transpose(2, 3), create_cell_grid(level).T, index))
        return torch.cat(rows, dim=1)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        detections = self.compute_detections(levels)
        return detections, self.prototype_branch(self.prototype_branch.merge_levels(levels))


class AnchorFreeHead(nn.Module):
    """The head since YOLOv8. Detections are [batch, box + classes + coefficients, rows].

    Each list of branches has one per level. A box branch predicts the distance from the cell to
    each of the box's four edges, as a distribution over `bin_count` bins of one cell each. Rows
    are ordered by level, then cell.
    """

    __call__: Callable[..., tuple[Tensor, Tensor]]
    family = YOLOV8
    max_sparse_fraction = 0.2

    def __init__(
        self,
        box_branches: nn.ModuleList,
        class_branches: nn.ModuleList,
        coefficient_branches: nn.ModuleList,
        prototype_branch: PrototypeBranch,
        strides: list[int],
        class_count: int,
        coefficient_count: int,
        bin_count: int,
    ) -> None:
        super().__init__()
        self.box_branches = box_branches
        self.class_branches = class_branches
        self.coefficient_branches = coefficient_branches
        self.prototype_branch = prototype_branch
        self.strides = strides
        self.class_count = class_count
        self.coefficient_count = coefficient_count
        self.bin_count = bin_count

    def decode_rows(
        self,
        distances: Tensor,
        class_logits: Tensor,
        coefficients: Tensor,
        cell_xy: Tensor,
        stride: Tensor | int,
    ) -> Tensor:
        """Decode the branches' outputs, each [batch, channels, cells], to [batch, columns, cells].

        `cell_xy` is [2, cells], and `stride` a number or [1, cells], in input pixels per cell.
        """
        if self.bin_count > 1:
            bins = distances.reshape(distances.shape[0], BOX_COLUMN_COUNT, self.bin_count, -1)
            probabilities = bins.transpose(2, 3).softmax(3)
            distances = (probabilities * torch.arange(self.bin_count, dtype=torch.float32)).sum(3)
        to_top_left, to_bottom_right = torch.split(distances, 2, dim=1)
        centre = (to_bottom_right - to_top_left) * 0.5 + (cell_xy + 0.5)
        boxes = torch.cat([centre, to_top_left + to_bottom_right], dim=1)
        return torch.cat([boxes * stride, class_logits.sigmoid(), coefficients], dim=1)

    def compute_detections(self, levels: list[Tensor], score_logits: list[Tensor]) -> Tensor:
        """Return every row. `score_logits` holds the output of each level's class branch."""
        rows = []
        for index, (level, logits) in enumerate(zip(levels, score_logits, strict=True)):
            distances = self.box_branches[index](level).flatten(2)
            coefficients = self.coefficient_branches[index](level).flatten(2)
            cell_xy = create_cell_grid(level)
            stride = self.strides[index]
            rows.append(
                self.decode_rows(distances, logits.flatten(2), coefficients, cell_xy, stride)
            )
        return torch.cat(rows, dim=2)

    def forward(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        logits = [branch(level) for branch, level in zip(self.class_branches, levels, strict=True)]
        detections = self.compute_detections(levels, logits)
        return detections, self.prototype_branch(self.prototype_branch.merge_levels(levels))


Head = AnchorHead | AnchorFreeHead
