"""YOLOv5-seg's loss: boxes, masks, objectness and classes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from segexport.network.heads import AnchorHead
from segexport.train.architecture import OBJECTNESS_COLUMN
from segexport.train.assign import assign_targets

_GAINS = {"box": 0.05, "mask": 0.05, "objectness": 1.0, "classes": 0.5}
# Finer levels weigh more, because their few objects are averaged over more cells.
_OBJECTNESS_WEIGHTS_3_LEVELS = (4.0, 1.0, 0.4)
_OBJECTNESS_WEIGHTS_5_LEVELS = (4.0, 1.0, 0.25, 0.06, 0.02)
_EPSILON = 1e-7


def compute_losses(
    head: AnchorHead, features: list[Tensor], targets: Tensor, index_maps: Tensor
) -> dict[str, Tensor]:
    """Return the scalar terms "box", "mask", "objectness" and "classes", times their gains.

    `features` has one [batch, channels, height, width] per level. `targets` and `index_maps` are
    as in `Batch`.
    """
    branch = head.prototype_branch
    prototypes = branch(branch.merge_levels(features)).unbind()
    target_images = targets[:, 0].long()
    target_classes = targets[:, 1].long()
    target_boxes = targets[:, 2:]
    # Each target's value in its image's index map: its 1-based rank among that image's targets.
    target_values = (target_images[:, None] == target_images).tril().sum(dim=1)
    weights = _OBJECTNESS_WEIGHTS_3_LEVELS if len(features) == 3 else _OBJECTNESS_WEIGHTS_5_LEVELS
    terms = {name: torch.zeros(()) for name in _GAINS}

    levels = zip(head.output_convs, features, head.anchors, weights, strict=False)
    for conv, feature_map, anchors, objectness_weight in levels:
        output = conv(feature_map).unflatten(1, (head.anchor_count, head.column_count))
        output = output.permute(0, 1, 3, 4, 2)  # [batch, anchors, height, width, columns]
        height, width = feature_map.shape[2:]
        assignments = assign_targets(target_boxes, anchors, (width, height))
        target_indices = assignments.target_indices
        image_indices = target_images[target_indices]
        objectness_logits = output[..., OBJECTNESS_COLUMN]
        objectness_targets = torch.zeros_like(objectness_logits)

        if len(target_indices):
            cell_x, cell_y = assignments.cells.T
            index = (image_indices, assignments.anchor_indices, cell_y, cell_x)
            column_counts = [4, 1, head.class_count, head.coefficient_count]
            box_logits, _, class_logits, coefficients = output[index].split(column_counts, dim=1)
            boxes = _decode_boxes(box_logits, anchors[assignments.anchor_indices])
            iou = _compute_complete_iou(boxes, assignments.boxes)
            terms["box"] += (1 - iou).mean()
            objectness_targets[index] = iou.detach().clamp(min=0)
            class_targets = one_hot(target_classes[target_indices], head.class_count).float()
            terms["classes"] += binary_cross_entropy_with_logits(class_logits, class_targets)
            for image_index in sorted(set(image_indices.tolist())):
                is_in_image = image_indices == image_index
                rows = target_indices[is_in_image]
                masks = index_maps[image_index] == target_values[rows, None, None]
                mask_loss = _compute_mask_loss(
                    coefficients[is_in_image], prototypes[image_index], masks, target_boxes[rows]
                )
                terms["mask"] += mask_loss / len(index_maps)
        objectness_loss = binary_cross_entropy_with_logits(objectness_logits, objectness_targets)
        terms["objectness"] += objectness_weight * objectness_loss
    return {name: _GAINS[name] * term for name, term in terms.items()}


def _decode_boxes(logits: Tensor, anchors: Tensor) -> Tensor:
    """Convert logits [m, 4] to cx, cy, w and h in cells, relative to each cell's corner."""
    centers = 2 * logits[:, :2].sigmoid() - 0.5
    sizes = (2 * logits[:, 2:].sigmoid()).square() * anchors
    return torch.cat([centers, sizes], dim=1)


def _compute_corners(cxcywh: Tensor) -> tuple[Tensor, Tensor]:
    half_sizes = cxcywh[:, 2:] / 2
    return cxcywh[:, :2] - half_sizes, cxcywh[:, :2] + half_sizes


def _compute_complete_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the row-wise CIoU of cx, cy, w, h boxes: IoU less distance and aspect penalties."""
    first_min, first_max = _compute_corners(first)
    second_min, second_max = _compute_corners(second)
    overlap_sizes = first_max.minimum(second_max) - first_min.maximum(second_min)
    intersection = overlap_sizes.clamp(min=0).prod(dim=1)
    union = first[:, 2:].prod(dim=1) + second[:, 2:].prod(dim=1) - intersection
    iou = intersection / (union + _EPSILON)

    enclosing_sizes = first_max.maximum(second_max) - first_min.minimum(second_min)
    squared_diagonal = enclosing_sizes.square().sum(dim=1) + _EPSILON
    distance_penalty = (first[:, :2] - second[:, :2]).square().sum(dim=1) / squared_diagonal
    angle_difference = first[:, 2].atan2(first[:, 3]) - second[:, 2].atan2(second[:, 3])
    aspect_penalty = (angle_difference * 2 / math.pi).square()
    aspect_weight = (aspect_penalty / (1 - iou + aspect_penalty + _EPSILON)).detach()
    return iou - distance_penalty - aspect_weight * aspect_penalty


def _compute_mask_loss(
    coefficients: Tensor, prototypes: Tensor, target_masks: Tensor, cxcywh: Tensor
) -> Tensor:
    """Return the mean, over one image's m assignments, of cross-entropy per unit of box area.

    `coefficients` is [m, k], `prototypes` [k, height, width], `target_masks` bool
    [m, height, width] and `cxcywh` [m, 4], normalized. Only cells inside a box count.
    """
    height, width = prototypes.shape[1:]
    top_left, bottom_right = _compute_corners(cxcywh * torch.tensor([width, height, width, height]))
    columns = torch.arange(width)
    rows = torch.arange(height)
    is_column_inside = (columns >= top_left[:, :1]) & (columns < bottom_right[:, :1])
    is_row_inside = (rows >= top_left[:, 1:]) & (rows < bottom_right[:, 1:])
    is_inside = is_row_inside[:, :, None] & is_column_inside[:, None]
    cell_indices = is_inside.flatten().nonzero()[:, 0]

    logits = torch.tensordot(coefficients, prototypes, 1).flatten().index_select(0, cell_indices)
    cell_targets = target_masks.flatten()[cell_indices].float()
    box_weights = 1 / (len(cxcywh) * height * width * cxcywh[:, 2:].prod(dim=1))
    cell_weights = box_weights[cell_indices // (height * width)]
    return binary_cross_entropy_with_logits(logits, cell_targets, cell_weights, reduction="sum")
