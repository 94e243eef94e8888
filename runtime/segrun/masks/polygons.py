"""Mask outlines in OpenCV's convention: `cv2.fillPoly` of the rings reproduces the mask."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

_MIN_IOU = 0.99
_MIN_TOLERANCE_PIXELS = 0.45
_TOLERANCE_DECAY = 0.7
_Z_ORDER_CURVE_COUNT = 5
_NEIGHBORS_PER_CURVE = 2


class Ring(np.ndarray[tuple[Any, ...], np.dtype[np.int32]]):
    """An int32 (points, 2) array of (x, y): the outline of a part or, if `is_hole`, of a hole."""

    is_hole = False

    def __reduce__(self) -> tuple[Callable[..., "Ring"], tuple[NDArray[np.int32], bool]]:
        return _create_ring, (np.asarray(self), self.is_hole)


def _create_ring(points: NDArray[np.int32], is_hole: bool) -> Ring:
    ring = points.view(Ring)
    ring.is_hole = is_hole
    return ring


def trace_outlines(
    pixels: NDArray[np.bool_], exact: bool, offset: tuple[int, int] = (0, 0)
) -> list[Ring]:
    """Return the rings of a bool (height, width) array, translated by the (x, y) `offset`.

    The largest part comes first, and each is followed by its holes. Unless `exact`, the rings are
    simplified as far as an IoU of 0.99 with `pixels` allows.
    """
    if not pixels.any():
        return []
    contours, hierarchy = cv2.findContours(
        pixels.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    parent_indices = hierarchy[0, :, 3]
    is_hole = parent_indices >= 0
    areas = np.array([cv2.contourArea(contour) for contour in contours])
    part_indices = np.where(is_hole, parent_indices, np.arange(len(contours)))
    order = np.lexsort((-areas, is_hole, part_indices, -areas[part_indices]))
    sorted_contours = [contours[index] for index in order]
    if not exact:
        sorted_contours = _simplify_within_iou(sorted_contours, pixels)
    translation = np.array(offset, np.int32)
    return [
        _create_ring(contour[:, 0] + translation, contour_is_hole)
        for contour, contour_is_hole in zip(sorted_contours, is_hole[order].tolist(), strict=True)
    ]


def _simplify_within_iou(
    contours: list[NDArray[Any]], pixels: NDArray[np.bool_]
) -> list[NDArray[Any]]:
    """Lower the tolerance until the simplified contours have `_MIN_IOU` with `pixels`."""
    perimeter = sum(cv2.arcLength(contour, closed=True) for contour in contours)
    # Simplification changes an area of about a third of the tolerance times the perimeter.
    tolerance = 4 * (1 - _MIN_IOU) * int(np.count_nonzero(pixels)) / max(perimeter, 1)
    while tolerance > _MIN_TOLERANCE_PIXELS:
        simplified = [simplify_contour(contour, tolerance) for contour in contours]
        filled = cv2.fillPoly(np.zeros(pixels.shape, np.uint8), simplified, (1,)).view(bool)
        if np.count_nonzero(filled & pixels) >= _MIN_IOU * np.count_nonzero(filled | pixels):
            return simplified
        tolerance *= _TOLERANCE_DECAY
    return contours


def simplify_contour(contour: NDArray[Any], tolerance: float) -> NDArray[Any]:
    """Simplify an OpenCV contour by `tolerance` pixels, unless under 3 points would remain."""
    simplified = cv2.approxPolyDP(contour, tolerance, closed=True)
    return simplified if len(simplified) >= 3 else contour


def join_rings(rings: Sequence[NDArray[np.int32]]) -> NDArray[np.int32]:
    """Join (points, 2) rings into one, for formats that have a single polygon per instance.

    The result has at least 3 points. It starts on the largest ring, and reaches each other ring
    along a short bridge of zero width.
    """
    rings = sorted(rings, key=cv2.contourArea, reverse=True)
    joined = np.asarray(rings[0])
    if len(rings) > 1:
        points = np.concatenate(rings)
        ring_indices = np.repeat(np.arange(len(rings)), [len(ring) for ring in rings])
        bridges = _find_bridges(points, ring_indices)
        joined = points[_traverse_rings(ring_indices, bridges)]
    return joined if len(joined) >= 3 else np.resize(joined, (3, 2))


def _find_bridges(
    points: NDArray[np.int32], ring_indices: NDArray[np.intp]
) -> list[tuple[int, int]]:
    """Return pairs of point indices that form a minimum spanning tree of the rings (Kruskal)."""
    pairs = _find_nearby_pairs(points)
    pairs = pairs[ring_indices[pairs[:, 0]] != ring_indices[pairs[:, 1]]]
    squared_lengths = np.square(points[pairs[:, 0]].astype(np.int64) - points[pairs[:, 1]]).sum(1)
    pairs = pairs[squared_lengths.argsort(kind="stable")]
    # Only the shortest bridge between two rings can be used, which keeps the loop below short.
    ring_pair_keys = np.sort(ring_indices[pairs]) @ (len(ring_indices), 1)
    _, first_occurrences = np.unique(ring_pair_keys, return_index=True)
    pairs = pairs[np.sort(first_occurrences)]
    parents = list(range(ring_indices[-1] + 1))

    def find_root(ring_index: int) -> int:
        while parents[ring_index] != ring_index:
            parents[ring_index] = parents[parents[ring_index]]
            ring_index = parents[ring_index]
        return ring_index

    bridges = []
    for (start, end), ring_pair in zip(pairs.tolist(), ring_indices[pairs].tolist(), strict=True):
        start_root, end_root = map(find_root, ring_pair)
        if start_root != end_root:
            parents[start_root] = end_root
            bridges.append((start, end))
    return bridges


def _find_nearby_pairs(points: NDArray[np.int32]) -> NDArray[np.intp]:
    """Return (pairs, 2) indices of points that are probably close, without testing every pair.

    Close points are usually adjacent on a Z-order curve, which interleaves the bits of x and y.
    Several shifted curves cover the pairs that one curve's discontinuities separate.
    """
    coordinates = points.astype(np.int64) - points.min(0)
    shifts = np.arange(_Z_ORDER_CURVE_COUNT) * (coordinates.max() + 1) // _Z_ORDER_CURVE_COUNT
    shifted = coordinates + shifts[:, None, None]
    spaced_bits = np.zeros_like(shifted)
    for bit in range(int(shifted.max()).bit_length()):
        spaced_bits |= (shifted & (1 << bit)) << bit
    curve_orders = (spaced_bits @ (1, 2)).argsort(kind="stable")
    pairs = [
        np.stack([curve_orders[:, :-distance], curve_orders[:, distance:]], 2)
        for distance in range(1, _NEIGHBORS_PER_CURVE + 1)
    ]
    return np.concatenate(pairs, 1).reshape(-1, 2)


def _traverse_rings(ring_indices: NDArray[np.intp], bridges: list[tuple[int, int]]) -> list[int]:
    """Return the point indices of one closed path that crosses each bridge in both directions."""
    point_count = len(ring_indices)
    ring_starts = np.flatnonzero(np.diff(ring_indices, prepend=-1))
    ring_ends = np.append(ring_starts[1:], point_count) - 1
    successors = np.arange(1, point_count + 1)
    successors[ring_ends] = ring_starts
    # Each ring is a circular linked list. A bridge adds a node for both ends, and merges two lists.
    next_nodes = successors.tolist()
    node_points = list(range(point_count))
    for start, end in bridges:
        next_nodes += [next_nodes[end], next_nodes[start]]
        next_nodes[start] = len(node_points)
        next_nodes[end] = len(node_points) + 1
        node_points += [end, start]
    path = []
    node = 0
    for _ in node_points:
        path.append(node_points[node])
        node = next_nodes[node]
    return path
