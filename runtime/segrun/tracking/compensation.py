"""Corrects the tracks for a motion that they share, such as a belt's or a camera's jump.

The image only proposes translations, because it cannot tell whether the objects follow the
background. The detections decide between the proposals and no correction.
"""

import numpy as np

from segrun import boxes
from segrun.tracking.global_motion import GlobalMotion
from segrun.tracking.pairs import compute_best_ious
from segrun.tracking.parameters import TrackerParameters
from segrun.tracking.state import Detections


def compute_track_ious(
    tracks: np.ndarray, detections: Detections, offset: np.ndarray | float = 0
) -> np.ndarray:
    """Return each track's best IoU with a detection, once it is moved by (x, y) pixels."""
    track_boxes = boxes.create_boxes(tracks["center"] + offset, tracks["size"])
    return compute_best_ious(track_boxes, detections.boxes)


def estimate_shared_offset(
    tracks: np.ndarray,
    detections: Detections,
    motion: GlobalMotion,
    elapsed_frames: float,
    previous_offset: np.ndarray,
    parameters: TrackerParameters,
) -> np.ndarray:
    """Return the (x, y) pixels by which the predictions of `tracks` are off, or zeros."""
    best_offset = np.zeros(2)
    if not len(tracks) or not len(detections.boxes):
        return best_offset
    predicted_score = _score_offset(tracks, detections, best_offset)
    if predicted_score >= parameters.min_predicted_score:
        return best_offset
    shifts = motion.shifts * detections.masks.image_size[::-1]
    predicted_shift = compute_median(tracks["velocity"]) * elapsed_frames
    best_score = predicted_score + parameters.min_compensation_gain
    # The objects move with a part of the image, or move independently while the camera jumps.
    # A blurred image shows neither, so they may also have stopped, or repeated the last offset.
    for offset in (*(shifts - predicted_shift), shifts[0], -predicted_shift, previous_offset):
        score = _score_offset(tracks, detections, offset)
        if score > best_score:
            best_score, best_offset = score, offset
    return best_offset


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return `np.median(values, axis=0)`, several times faster for few rows."""
    ordered = np.sort(values, axis=0)
    median: np.ndarray = (ordered[len(values) // 2] + ordered[(len(values) - 1) // 2]) / 2
    return median


def align_velocities(
    tracks: np.ndarray, steady_rows: np.ndarray, parameters: TrackerParameters
) -> None:
    """If the steady tracks move together, draw each similar velocity towards theirs, in place.

    Their median is more accurate than the velocity of one track, above all a hidden one. An object
    that rests, or moves in another direction, keeps its own.
    """
    velocities = tracks["velocity"]
    shared_velocity = compute_median(velocities[steady_rows])
    differences = shared_velocity - velocities
    distances = np.hypot(*differences.T)
    speed = np.hypot(*shared_velocity)
    is_similar = distances < parameters.max_velocity_deviation * speed
    if np.count_nonzero(is_similar[steady_rows]) <= parameters.min_similar_fraction * len(
        steady_rows
    ):
        return
    is_new = tracks["hit_count"] <= parameters.new_track_max_hits
    is_similar |= is_new & (distances < parameters.new_track_max_velocity_deviation * speed)
    rates = np.where(is_new, parameters.new_track_alignment_rate, parameters.alignment_rate)
    rates[tracks["missed_updates"] > 0] = 1
    rates[~is_similar] = 0
    velocities += differences * rates[:, None]


def _score_offset(tracks: np.ndarray, detections: Detections, offset: np.ndarray) -> float:
    """Return the mean squared IoU. Squaring discounts overlaps that arise by chance."""
    return float(np.square(compute_track_ious(tracks, detections, offset)).mean())
