"""Measures an object's motion and size from a box that may show only a part of it."""

from dataclasses import dataclass

import numpy as np

from segrun import boxes
from segrun.tracking.parameters import TrackerParameters

# A box edge within this distance of the image's border may be clipped.
_BORDER_PIXELS = 1


@dataclass(frozen=True)
class BoxMeasurement:
    """What n detections show about their predicted tracks."""

    center_error: np.ndarray
    """[n, 2], in pixels: how far the whole object is from its prediction."""
    mismatch: np.ndarray
    """[n]: the largest relative difference in size that the image's border does not explain."""
    size_change: np.ndarray
    """[n, 2], in pixels, to add to the track's size."""
    center_change: np.ndarray
    """[n, 2], in pixels, to add to its center, so that resizing keeps the reliable edge."""
    hidden_offset: np.ndarray
    """[n, 2], in pixels: from the center of the visible part to that of the whole object."""


def measure_boxes(
    centers: np.ndarray,
    sizes: np.ndarray,
    detected_boxes: np.ndarray,
    image_size: tuple[int, int],
    elapsed_frames: float,
    parameters: TrackerParameters,
) -> BoxMeasurement:
    """Compare the tracks' predicted `centers` and `sizes` [n, 2] with `detected_boxes` [n, 4].

    A box whose size changes is partly occluded. Only the edge that is nearer to its prediction,
    and not at the image's border, then shows how the object has moved.
    """
    center_error = boxes.compute_centers(detected_boxes) - centers
    size_error = boxes.compute_sizes(detected_boxes) - sizes
    relative_error = size_error / sizes
    is_low_edge_clipped = detected_boxes[:, :2] <= _BORDER_PIXELS
    is_high_edge_clipped = detected_boxes[:, 2:] > np.subtract(image_size[::-1], _BORDER_PIXELS)
    is_clipped = is_low_edge_clipped | is_high_edge_clipped
    is_low_edge_nearer = center_error * size_error > 0
    is_low_edge_reliable = (is_low_edge_nearer & ~is_low_edge_clipped) | is_high_edge_clipped
    occlusion = np.minimum(abs(relative_error) / parameters.occlusion_size_change, 1)
    # How far the center moves per pixel of change in size, from -0.5 to 0.5.
    center_shift = occlusion * (is_low_edge_reliable - 0.5)

    growth_rate = 1 - (1 - parameters.size_growth_per_frame) ** elapsed_frames
    shrink_rate = 1 - (1 - parameters.size_shrink_per_frame) ** elapsed_frames
    # Perspective shrinks both axes alike, and an occluder mostly one.
    scale_error = relative_error.max(axis=1, keepdims=True).clip(-parameters.max_scale_error, 0)
    is_occluded = relative_error.min(axis=1) < -parameters.max_receding_size_error
    scale_error[is_occluded] = 0
    size_change = np.where(
        size_error > 0,
        growth_rate * size_error,
        np.minimum(shrink_rate * size_error, growth_rate * scale_error * sizes),
    )
    is_partial = relative_error < np.where(is_clipped, 0, -parameters.occlusion_size_change)
    visible_shift = center_shift * size_error
    return BoxMeasurement(
        center_error=center_error - visible_shift,
        mismatch=(abs(relative_error) * ~is_clipped).max(axis=1),
        size_change=size_change,
        center_change=center_shift * size_change,
        hidden_offset=np.where(is_partial, -visible_shift, 0),
    )
