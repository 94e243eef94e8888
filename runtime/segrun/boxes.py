"""Geometry of axis-aligned boxes.

A box is (left, top, right, bottom) in pixels. The array functions take [..., 4] and broadcast
their arguments, so `compute_iou(a[:, None], b)` compares every box of `a` with every box of `b`.
The `rect` functions take single integer boxes, on which they are much faster than NumPy.
"""

from collections.abc import Iterable, Sequence

import numpy as np

Rect = tuple[int, int, int, int]
"""A box of whole pixels. `right` and `bottom` are exclusive."""


def compute_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (x, y) centers, shaped [..., 2]."""
    centers: np.ndarray = (boxes[..., :2] + boxes[..., 2:]) / 2
    return centers


def compute_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the (width, height) pairs, shaped [..., 2]."""
    sizes: np.ndarray = boxes[..., 2:] - boxes[..., :2]
    return sizes


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the areas in square pixels, shaped [...]."""
    areas: np.ndarray = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return areas


def create_boxes(centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return boxes [..., 4] from (x, y) centers and (width, height) sizes, both [..., 2]."""
    half_sizes = sizes / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], axis=-1)


def expand_boxes(boxes: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return the boxes with every edge moved outwards by `margins` [...], in pixels."""
    expanded: np.ndarray = boxes + margins[..., None] * (-1, -1, 1, 1)
    return expanded


def compute_intersection_areas(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the area that each pair of boxes shares, in square pixels."""
    left = np.maximum(boxes[..., 0], others[..., 0])
    top = np.maximum(boxes[..., 1], others[..., 1])
    right = np.minimum(boxes[..., 2], others[..., 2])
    bottom = np.minimum(boxes[..., 3], others[..., 3])
    areas: np.ndarray = np.maximum(right - left, 0) * np.maximum(bottom - top, 0)
    return areas


def compute_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return each pair's intersection over union, from 0 to 1. It is 0 if both are empty."""
    intersections = compute_intersection_areas(boxes, others)
    unions = compute_areas(boxes) + compute_areas(others) - intersections
    iou: np.ndarray = intersections / np.where(unions > 0, unions, 1)
    return iou


def compute_enclosing_box[Number: (int, float)](
    boxes: Iterable[Sequence[Number]],
) -> tuple[Number, Number, Number, Number]:
    """Return the smallest box that contains all of `boxes`, of which there is at least one."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def intersect_rects(rect: Rect, other: Rect) -> Rect:
    """Return the shared part. If there is none, its width or height is 0 or negative."""
    return (
        max(rect[0], other[0]),
        max(rect[1], other[1]),
        min(rect[2], other[2]),
        min(rect[3], other[3]),
    )


def rects_overlap(rect: Rect, other: Rect) -> bool:
    """Return whether the two share at least one pixel."""
    left, top, right, bottom = intersect_rects(rect, other)
    return left < right and top < bottom
