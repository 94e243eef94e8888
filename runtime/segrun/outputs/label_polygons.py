"""Polygons for labelling tools, in which a person edits every shape and every point."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from segrun.masks import Mask
from segrun.masks.polygons import Ring, join_rings, simplify_contour, trace_outlines
from segrun.result import Result

MIN_IOU = 0.97
"""Of each instance's polygons with its mask, unless a tolerance is given."""

# Specks are the smallest parts and holes, up to this fraction of the mask's area in total.
_MAX_SPECK_FRACTION = 0.02
# Below this, simplification removes no point from an outline on the pixel grid.
_MIN_TOLERANCE_PIXELS = 0.45
_TOLERANCE_DECAY = 0.8

# One part of a mask: its outline and then its holes, each as (points, 2) of (x, y).
type _Component = list[NDArray[Any]]


@dataclass(frozen=True)
class LabelPolygon:
    """One connected component of a mask. `points` is [n, 2], the x and y of boundary pixels."""

    instance_index: int
    label: str
    score: float
    points: np.ndarray


def extract_label_polygons(result: Result, tolerance: float | None) -> Iterator[LabelPolygon]:
    """Yield a polygon per connected component. A hole is joined to its outline by a cut.

    Specks are dropped, and outlines are simplified by `tolerance` pixels or, with None, as far as
    `MIN_IOU` allows. With 0, nothing is dropped or simplified.
    """
    for index, (label, mask) in enumerate(zip(result.labels, result.masks, strict=True)):
        score = round(float(result.confidence[index]), 5)
        for points in _trace_mask(mask, tolerance):
            yield LabelPolygon(index, label, score, points + np.array((mask.x, mask.y)))


def _trace_mask(mask: Mask, tolerance: float | None) -> list[NDArray[np.int32]]:
    """Return the polygons, relative to the top left corner of the mask's rectangle."""
    pixels = mask.pixels
    rings = trace_outlines(pixels, exact=True)
    if not rings:
        return []
    max_speck_area = 0 if tolerance == 0 else _MAX_SPECK_FRACTION * mask.area
    components = _group_rings(rings, max_speck_area)
    if tolerance is None:
        components = _simplify_within_iou(components, pixels)
    elif tolerance:
        components = _simplify_components(components, tolerance)
    return [join_rings(component) for component in components]


def _count_enclosed_pixels(ring: Ring) -> float:
    """Apply Pick's theorem. A part includes the pixels on its ring, and a hole excludes them."""
    boundary_count = float(np.abs(np.asarray(ring) - np.roll(ring, 1, 0)).max(1).sum())
    return cv2.contourArea(ring) + (-boundary_count if ring.is_hole else boundary_count) / 2 + 1


def _group_rings(rings: list[Ring], max_speck_area: float) -> list[_Component]:
    """Group `rings` by part, without the smallest, whose areas sum to at most `max_speck_area`."""
    if len(rings) == 1:
        return [[np.asarray(rings[0])]]
    areas = np.maximum([_count_enclosed_pixels(ring) for ring in rings], 1)
    order = areas.argsort(kind="stable")
    speck_indices = set(order[areas[order].cumsum() <= max_speck_area].tolist())
    components: list[_Component] = []
    is_part_kept = False
    for index, ring in enumerate(rings):
        if not ring.is_hole:
            is_part_kept = index not in speck_indices
            if is_part_kept:
                components.append([])
        if is_part_kept and index not in speck_indices:
            components[-1].append(np.asarray(ring))
    return components


def _simplify_components(components: list[_Component], tolerance: float) -> list[_Component]:
    return [
        [simplify_contour(ring, tolerance).reshape(-1, 2) for ring in component]
        for component in components
    ]


def _simplify_within_iou(
    components: list[_Component], pixels: NDArray[np.bool_]
) -> list[_Component]:
    """Lower the tolerance until the simplified components have `MIN_IOU` with `pixels`."""
    perimeter = sum(cv2.arcLength(ring, closed=True) for rings in components for ring in rings)
    # Simplification changes an area of about a third of the tolerance times the perimeter.
    tolerance = 4 * (1 - MIN_IOU) * int(np.count_nonzero(pixels)) / max(perimeter, 1)
    while tolerance > _MIN_TOLERANCE_PIXELS:
        simplified = _simplify_components(components, tolerance)
        filled = np.zeros(pixels.shape, np.uint8)
        for component in simplified:
            cv2.fillPoly(filled, [join_rings(component)], (1,))
        is_set = filled.view(bool)
        if np.count_nonzero(is_set & pixels) >= MIN_IOU * np.count_nonzero(is_set | pixels):
            return simplified
        tolerance *= _TOLERANCE_DECAY
    return components
