"""Decides which detection continues which track."""

import numpy as np

from segrun import boxes
from segrun.tracking.mask_pairs import measure_mask_pairs
from segrun.tracking.pairs import (
    Pairs,
    compute_group_maxima,
    find_contested_pairs,
    find_overlapping_pairs,
    solve_assignment,
)
from segrun.tracking.parameters import TrackerParameters
from segrun.tracking.state import TENTATIVE_ID, UNMATCHED, Detections


def associate_detections(
    tracks: np.ndarray, detections: Detections, parameters: TrackerParameters
) -> np.ndarray:
    """Return the index of each detection's track, or `UNMATCHED`, as int [detections]."""
    position_std = np.sqrt(tracks["covariance"][:, 0])
    margins = position_std.clip(max=parameters.max_search_margin)
    pairs = compute_similarity(tracks, margins, detections.boxes, detections.class_id, parameters)
    pairs = pairs.select(~detections.is_duplicate[pairs.columns])
    _weight_ambiguous_pairs(pairs, tracks, detections, parameters)

    is_confirmed = tracks["id"][pairs.rows] != TENTATIVE_ID
    is_instance = pairs.columns < detections.instance_count
    has_high_score = is_instance & (detections.scores[pairs.columns] > parameters.high_score)
    # Confirmed tracks and high scores have priority. The remaining pairs must match closely.
    rounds = (
        (is_confirmed & has_high_score, parameters.min_similarity),
        (~is_confirmed & has_high_score, parameters.min_similarity),
        (is_confirmed & ~has_high_score, parameters.min_low_score_similarity),
        (~is_confirmed & is_instance, parameters.min_low_score_similarity),
    )
    track_indices = np.full(len(detections.boxes), UNMATCHED)
    is_track_free = np.ones(len(tracks), bool)
    for is_eligible, min_similarity in rounds:
        is_free = is_track_free[pairs.rows] & (track_indices[pairs.columns] == UNMATCHED)
        is_candidate = is_eligible & is_free & (pairs.similarity > min_similarity)
        if is_candidate.any():
            rows, columns = solve_assignment(pairs.select(is_candidate), min_similarity)
            track_indices[columns] = rows
            is_track_free[rows] = False
    return track_indices


def compute_similarity(
    tracks: np.ndarray,
    margins: np.ndarray | float,
    other_boxes: np.ndarray,
    other_class_id: np.ndarray,
    parameters: TrackerParameters,
) -> Pairs:
    """Return the IoU of each track (row) with each other box (column) that it overlaps.

    Both boxes of a pair are first expanded by the track's margin, which is in object sizes.
    A pair whose classes differ is penalized.
    """
    margin_pixels = margins * tracks["size"].mean(axis=1)
    track_boxes = boxes.create_boxes(tracks["center"], tracks["size"])
    search_boxes = boxes.expand_boxes(track_boxes, 2 * margin_pixels)
    rows, columns = find_overlapping_pairs(search_boxes, other_boxes)
    similarity = boxes.compute_iou(
        boxes.expand_boxes(track_boxes[rows], margin_pixels[rows]),
        boxes.expand_boxes(other_boxes[columns], margin_pixels[rows]),
    )
    is_other_class = tracks["class_id"][rows] != other_class_id[columns]
    similarity[is_other_class] *= parameters.class_mismatch_factor
    return Pairs(rows, columns, similarity)


def _weight_ambiguous_pairs(
    pairs: Pairs, tracks: np.ndarray, detections: Detections, parameters: TrackerParameters
) -> None:
    """Where boxes are ambiguous, as for two rods that cross, weight similarity by mask IoU."""
    if not find_contested_pairs(pairs).any():
        return
    similarity = np.where(pairs.columns < detections.instance_count, pairs.similarity, 0)
    best_similarity = np.maximum(
        compute_group_maxima(pairs.rows, similarity)[pairs.rows],
        compute_group_maxima(pairs.columns, similarity)[pairs.columns],
    )
    threshold = np.maximum(parameters.min_similarity, parameters.ambiguity_ratio * best_similarity)
    [candidates] = (similarity > threshold).nonzero()
    contested = candidates[find_contested_pairs(pairs.select(candidates))]
    if not len(contested):
        return
    rows, columns = pairs.rows[contested], pairs.columns[contested]
    offsets = boxes.compute_centers(detections.boxes[columns]) - tracks["mask_center"][rows]
    track_areas, areas, shared_areas = measure_mask_pairs(
        tracks["mask"][rows].tolist(), detections.masks[columns], offsets
    )
    mask_ious = shared_areas / np.maximum(track_areas + areas - shared_areas, 1)
    pairs.similarity[contested] *= parameters.mask_iou_offset + mask_ious
