"""Measures a mask's size and shape, in pixels or in physical units."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from segrun.errors import OptionError
from segrun.masks import runs as run_ops

# The four line directions of the Crofton formula, as (x, y) steps in pixels.
_CROFTON_STEPS = np.array([(1, 0), (1, 1), (0, 1), (-1, 1)])
_ANGLE_TOLERANCE_DEGREES = 1e-9


@dataclass(frozen=True)
class Measurements:
    """A mask's dimensions, in the unit of the pixel size. All are 0 for an empty mask."""

    area: float = 0.0
    perimeter: float = 0.0
    """The length of all outlines, including those of holes."""
    major_axis: float = 0.0
    """The full length of the major axis of the ellipse with the mask's second moments."""
    minor_axis: float = 0.0
    angle: float = 0.0
    """The major axis's angle in degrees, from the x axis towards the y axis, in (-90, 90]."""
    max_width: float = 0.0
    """The maximum caliper (Feret) diameter."""
    min_width: float = 0.0
    """The minimum caliper (Feret) diameter."""


def parse_pixel_size(pixel_size: ArrayLike) -> NDArray[np.float64]:
    """Return the 2x2 scale matrix for a positive number or an invertible 2x2 matrix.

    Raises `OptionError` for any other value.
    """
    try:
        scale = np.asarray(pixel_size, np.float64)
    except (TypeError, ValueError):
        scale = np.empty(0)
    if np.isfinite(scale).all():
        if scale.shape == () and scale > 0:
            return scale * np.eye(2)
        if scale.shape == (2, 2) and np.linalg.det(scale) != 0:
            return scale
    raise OptionError(
        f"pixel_size must be a number above 0 or an invertible 2x2 matrix, not {pixel_size!r}. "
        "For pixels that are not square, give [[width, 0], [0, height]]."
    )


def measure_runs(runs: NDArray[np.int32], scale: NDArray[np.float64]) -> Measurements:
    """Measure (3, n) `runs`. `scale` is the 2x2 matrix from an (x, y) step in pixels to units."""
    if not runs.size:
        return Measurements()
    pixel_area = abs(float(np.linalg.det(scale)))
    major_axis, minor_axis, angle = _fit_ellipse(runs, scale)
    max_width, min_width = _compute_caliper_widths(runs, scale)
    return Measurements(
        area=run_ops.compute_area(runs) * pixel_area,
        perimeter=_compute_perimeter(runs, scale, pixel_area),
        major_axis=major_axis,
        minor_axis=minor_axis,
        angle=angle,
        max_width=max_width,
        min_width=min_width,
    )


def _compute_perimeter(
    runs: NDArray[np.int32], scale: NDArray[np.float64], pixel_area: float
) -> float:
    """Apply the Crofton formula, which unlike a sum of pixel edges is unbiased on slopes."""
    steps = _CROFTON_STEPS @ scale.T
    step_lengths = np.hypot(*steps.T)
    angles = np.arctan2(steps[:, 1], steps[:, 0])
    angle_differences = np.diff(angles, append=angles[0] + np.pi)
    angle_gaps = abs((angle_differences + np.pi) % (2 * np.pi) - np.pi)
    # Each direction represents half of the angle to each of its neighbours.
    weights = (angle_gaps + np.roll(angle_gaps, 1)) / 2
    pixel_count = run_ops.compute_area(runs)
    runs = _translate_runs(runs, 1, 0)  # Keeps the columns non-negative after a step to the left.
    perimeter = 0.0
    for (x, y), weight, length in zip(_CROFTON_STEPS.tolist(), weights, step_lengths, strict=True):
        entry_count = pixel_count - run_ops.compute_intersection_area(
            runs, _translate_runs(runs, x, y)
        )
        line_spacing = pixel_area / length
        perimeter += entry_count * weight * line_spacing
    return float(perimeter)


def _translate_runs(runs: NDArray[np.int32], x: int, y: int) -> NDArray[np.int32]:
    return runs + np.array([[x], [y], [y]], np.int32)


def _fit_ellipse(runs: NDArray[np.int32], scale: NDArray[np.float64]) -> tuple[float, float, float]:
    """Return the (major axis, minor axis, angle) of `Measurements`."""
    columns, tops, bottoms = runs.astype(np.float64)
    lengths = bottoms - tops
    covariance = np.cov([columns, (tops + bottoms) / 2], aweights=lengths, ddof=0)
    variance_within_runs = np.average((lengths**2 - 1) / 12, weights=lengths)
    covariance[1, 1] += variance_within_runs
    covariance = scale @ covariance @ scale.T
    minor_axis, major_axis = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(0))
    (xx, xy), (_, yy) = covariance
    angle = math.degrees(math.atan2(2 * xy, xx - yy)) / 2
    if angle <= -90 + _ANGLE_TOLERANCE_DEGREES:
        angle = 90.0
    return float(major_axis), float(minor_axis), angle


def _compute_caliper_widths(
    runs: NDArray[np.int32], scale: NDArray[np.float64]
) -> tuple[float, float]:
    """Return the (maximum, minimum) width of the convex hull of the pixels' corners."""
    columns, tops, bottoms = runs
    corners = [np.column_stack([x, y]) for x in (columns, columns + 1) for y in (tops, bottoms)]
    hull = cv2.convexHull(np.concatenate(corners).astype(np.int32))[:, 0] @ scale.T
    max_width = math.sqrt(np.square(hull[:, None] - hull).sum(2).max())
    # The minimum width is always perpendicular to an edge of the hull.
    edges = np.roll(hull, 1, 0) - hull
    normals = edges[:, ::-1] * (1, -1) / np.hypot(*edges.T)[:, None]
    min_width = float(np.ptp(normals @ hull.T, axis=1).min())
    return max_width, min_width
