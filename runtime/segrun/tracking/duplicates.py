"""Recognizes instances that show the same object as another instance."""

import numpy as np

from segrun import boxes
from segrun.masks import Masks
from segrun.tracking.mask_pairs import measure_mask_pairs
from segrun.tracking.pairs import find_overlapping_pairs
from segrun.tracking.parameters import TrackerParameters


def find_duplicates(
    xyxy: np.ndarray, scores: np.ndarray, masks: Masks, parameters: TrackerParameters
) -> np.ndarray:
    """Return whether each instance repeats earlier ones, which have a higher confidence.

    A duplicate typically has another class, or spans two objects. The boxes of neighbors overlap
    too, as in a crowd, but their masks do not.
    """
    rows, columns = find_overlapping_pairs(xyxy, xyxy)
    is_later = rows > columns
    rows, columns = rows[is_later], columns[is_later]
    if len(rows):
        is_overlap = boxes.compute_iou(xyxy[rows], xyxy[columns]) >= parameters.duplicate_iou
        rows, columns = rows[is_overlap], columns[is_overlap]
    if not len(rows):
        return np.zeros(len(xyxy), bool)
    areas, _, shared_areas = measure_mask_pairs(masks[rows], masks[columns])
    coverages = np.bincount(rows, shared_areas / np.maximum(areas, 1), len(xyxy))
    max_coverages = np.minimum(
        scores + parameters.duplicate_coverage_offset, parameters.max_distinct_coverage
    )
    is_duplicate: np.ndarray = coverages > max_coverages
    return is_duplicate
