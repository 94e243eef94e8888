"""Classifies each incorrect prediction and each unmatched label by its type of error."""

import numpy as np
from numpy.typing import NDArray

from segexport.compare import Change
from segexport.evaluate.instances import Instances
from segexport.evaluate.matching import IOU_THRESHOLDS, UNMATCHED, match_predictions

_CORRECT_IOU = float(IOU_THRESHOLDS[0])
_POOR_MASK_IOU = 0.1
ERROR_TYPES = {
    "correct": f"same class, mask IoU of {_CORRECT_IOU} or more",
    "missed": "a label with no prediction",
    "false": "a prediction with no label",
    "duplicate": "a second prediction on one label",
    "wrong class": "the right mask, in another class",
    "poor mask": f"same class, mask IoU from {_POOR_MASK_IOU} to {_CORRECT_IOU}",
}


def classify_errors(predictions: Instances, labels: Instances) -> list[Change]:
    """Return a key of ERROR_TYPES for each prediction and label, except crowds and their content.

    A prediction and the label that it got wrong are one error, not a false one and a missed one.
    """
    iou = predictions.compute_iou(labels)
    matches = match_predictions(predictions, labels, iou)[:, 0].tolist()
    iou = np.where(labels.is_crowd, 0, iou)
    changes = [
        Change("correct", label_index, index, iou[index, label_index])
        for index, label_index in enumerate(matches)
        if label_index >= 0
    ]
    unmatched_indices = [index for index, match in enumerate(matches) if match == UNMATCHED]
    is_label_available = ~labels.is_crowd & ~np.isin(np.arange(len(labels)), matches)

    def pair_unmatched(error_type: str, pair_iou: NDArray[np.float64], min_iou: float) -> None:
        for index in list(unmatched_indices):
            available_iou = np.where(is_label_available, pair_iou[index], 0)
            if available_iou.max(initial=0) >= min_iou:
                label_index = int(available_iou.argmax())
                changes.append(Change(error_type, label_index, index, available_iou[label_index]))
                is_label_available[label_index] = False
                unmatched_indices.remove(index)

    pair_unmatched("wrong class", iou, _CORRECT_IOU)
    # A prediction that fits a matched label is its duplicate, not a neighbor's poor mask.
    is_duplicate = iou.max(axis=1, initial=0) >= _CORRECT_IOU
    can_be_poor_mask = predictions.compare_classes(labels) & ~is_duplicate[:, None]
    pair_unmatched("poor mask", np.where(can_be_poor_mask, iou, 0), _POOR_MASK_IOU)
    for index in unmatched_indices:
        changes.append(Change("duplicate" if is_duplicate[index] else "false", None, index))
    for label_index in np.flatnonzero(is_label_available).tolist():
        changes.append(Change("missed", label_index, None))
    return changes
