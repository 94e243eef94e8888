"""Pairs the instances that two models predict for one image."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segexport.matcher import BELOW_LOW_THRESHOLD, Matcher
from segrun import Result

SAME_IOU = 0.9
DRIFTED_IOU = 0.5
_MATCHER = Matcher(high_threshold=SAME_IOU, low_threshold=DRIFTED_IOU)
_TIE_BREAK_WEIGHT = 1e-9


@dataclass(frozen=True)
class Change:
    """A verdict on an instance of the reference, of the candidate, or on a pair of them.

    `reference` and `candidate` are instance indices, and `iou` is the pair's mask IoU.
    """

    verdict: str
    reference: int | None
    candidate: int | None
    iou: float = 0.0


def compare_results(reference: Result, candidate: Result) -> list[Change]:
    """Return one change per instance or matched pair: "same", "drifted", "new" or "missing"."""
    iou = _compute_same_class_iou(reference, candidate)
    # Equal IoUs, as of two empty masks, are resolved in favor of the nearest score rank.
    rank_distance = abs(np.arange(len(reference))[:, None] - np.arange(len(candidate)))
    quality = np.where(iou > 0, iou + _TIE_BREAK_WEIGHT / (1 + rank_distance), 0)
    matches = _MATCHER(quality)

    changes = []
    matched_rows = set()
    # The matcher is many-to-one: a reference keeps its best candidate, and the others are new.
    for column in np.argsort(-quality.max(axis=0, initial=0), kind="stable").tolist():
        row = None if matches[column] == BELOW_LOW_THRESHOLD else int(quality[:, column].argmax())
        if row is None or row in matched_rows:
            changes.append(Change("new", None, column))
            continue
        matched_rows.add(row)
        verdict = "same" if matches[column] >= 0 else "drifted"
        changes.append(Change(verdict, row, column, float(iou[row, column])))
    missing_rows = [row for row in range(len(reference)) if row not in matched_rows]
    return changes + [Change("missing", row, None) for row in missing_rows]


def _compute_same_class_iou(reference: Result, candidate: Result) -> NDArray[np.float64]:
    """Return mask IoU [references, candidates]: 0 if classes differ or boxes are disjoint."""
    row_boxes = reference.xyxy[:, None]
    column_boxes = candidate.xyxy[None]
    # Boxes that only touch count too: a degenerate box has no area, but its mask can match.
    starts_before_end = row_boxes[..., :2] <= column_boxes[..., 2:]
    ends_after_start = row_boxes[..., 2:] >= column_boxes[..., :2]
    is_same_class = np.array(reference.labels, str)[:, None] == np.array(candidate.labels, str)
    can_match = (starts_before_end & ends_after_start).all(axis=2) & is_same_class
    iou = np.zeros(can_match.shape)
    for row, column in zip(*can_match.nonzero(), strict=True):
        iou[row, column] = reference.masks[row].iou(candidate.masks[column])
    return iou
