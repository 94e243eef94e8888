"""Matches predictions to labels by COCO's rules, and computes AP from the matches.

COCO's own tools report only totals. Error types and the bootstrap need each image's matches.
"""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from segexport.evaluate.curve import SCORE_THRESHOLDS, ThresholdCurve
from segexport.evaluate.instances import IOU_TYPES, Instances, IouType

COCO_MAX_PER_CLASS = 100
"""The number of predictions per class and image that COCO scores."""
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
UNMATCHED = -1
MATCHED_CROWD = -2

_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
_MATCH_DTYPE = np.dtype(
    [
        ("image_index", np.int32),
        ("score", np.float32),
        ("rank", np.int32),  # By score, within the prediction's class and image.
        ("mask", np.int32, len(IOU_THRESHOLDS)),
        ("box", np.int32, len(IOU_THRESHOLDS)),
    ]
)


def match_predictions(
    predictions: Instances, labels: Instances, iou: NDArray[np.float64]
) -> NDArray[np.int64]:
    """Match greedily in order of score, given `iou` [predictions, labels].

    Returns [predictions, IOU_THRESHOLDS]: a label index, UNMATCHED or MATCHED_CROWD.
    """
    iou = np.where(predictions.compare_classes(labels), iou, 0)
    crowd_overlap = iou[:, labels.is_crowd].max(axis=1, initial=0)
    matches = np.where(crowd_overlap[:, None] >= IOU_THRESHOLDS, MATCHED_CROWD, UNMATCHED)
    iou[:, labels.is_crowd] = 0

    is_available = np.ones((len(IOU_THRESHOLDS), len(labels)), bool)
    for row in np.flatnonzero(iou.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        available_iou = np.where(is_available, iou[row], 0)
        # COCO resolves a tie in favor of the last label.
        best_labels = len(labels) - 1 - available_iou[:, ::-1].argmax(axis=1)
        is_match = available_iou.max(axis=1) >= IOU_THRESHOLDS
        matches[row, is_match] = best_labels[is_match]
        is_available[is_match, best_labels[is_match]] = False
    return matches


class MatchAccumulator:
    """Collects one model's matches. `label_counts` has each image's labels per class."""

    def __init__(self) -> None:
        self.label_counts: list[Counter[str]] = []
        self._chunks_by_class: dict[str, list[NDArray[np.void]]] = defaultdict(
            lambda: [np.empty(0, _MATCH_DTYPE)]
        )

    def add_image(self, predictions: Instances, labels: Instances) -> None:
        """Match the next image's predictions to its labels."""
        rows = np.zeros(len(predictions), _MATCH_DTYPE)
        rows["image_index"] = len(self.label_counts)
        rows["score"] = predictions.scores
        for iou_type in IOU_TYPES:
            iou = predictions.compute_iou(labels, iou_type)
            rows[iou_type] = match_predictions(predictions, labels, iou)
        for name in set(predictions.names):
            class_rows = rows[predictions.names == name]
            class_rows["rank"] = np.arange(len(class_rows))
            self._chunks_by_class[name].append(class_rows)
        self.label_counts.append(Counter(labels.names[~labels.is_crowd]))

    def count_labels(self) -> Counter[str]:
        """Return the number of labels per class, with 0 for a class that was only predicted."""
        totals = Counter(dict.fromkeys(self._chunks_by_class, 0))
        for counts in self.label_counts:
            totals.update(counts)
        return totals

    def compute_ap(
        self,
        name: str,
        iou_type: IouType,
        image_weights: NDArray[np.float64],
        max_per_class: int = COCO_MAX_PER_CLASS,
    ) -> NDArray[np.float64]:
        """Return a class's AP [resamples, IOU_THRESHOLDS], from 0 to 1, or NaN without labels.

        `image_weights` [resamples, n] says how often each of the first n images is in a resample.
        """
        image_count = image_weights.shape[1]
        rows = self._get_sorted_rows(name)
        rows = rows[(rows["rank"] < max_per_class) & (rows["image_index"] < image_count)]
        # Predictions after the last correct one do not affect AP.
        last_correct = np.flatnonzero((rows[iou_type] >= 0).any(axis=1)).max(initial=-1)
        rows = rows[: last_correct + 1]
        label_counts = image_weights @ [counts[name] for counts in self.label_counts[:image_count]]
        row_weights = image_weights[:, rows["image_index"]]
        ap = np.column_stack(
            [
                _integrate_precision(matches, row_weights, label_counts)
                for matches in rows[iou_type].T
            ]
        )
        return np.where(label_counts[:, None] > 0, ap, np.nan)

    def compute_curves(self) -> dict[str, ThresholdCurve]:
        """Return each class's curve at a mask IoU of 0.5."""
        # Negated for ascending order, and in float32, as the runtime compares scores.
        negated_thresholds = -SCORE_THRESHOLDS.astype(np.float32)
        curves = {}
        for name, label_count in self.count_labels().items():
            rows = self._get_sorted_rows(name)
            matches = rows["mask"][:, 0]
            negated_scores = -rows["score"]
            curves[name] = ThresholdCurve(
                negated_scores[matches != MATCHED_CROWD].searchsorted(negated_thresholds),
                negated_scores[matches >= 0].searchsorted(negated_thresholds),
                label_count,
            )
        return curves

    def _get_sorted_rows(self, name: str) -> NDArray[np.void]:
        """Return a class's predictions from all images, in descending order of score."""
        chunks = self._chunks_by_class[name]
        if len(chunks) > 1:
            rows = np.concatenate(chunks)
            chunks[:] = [rows[np.argsort(-rows["score"], kind="stable")]]
        return chunks[0]


def _integrate_precision(
    matches: NDArray[np.int32], weights: NDArray[np.float64], label_counts: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return 101-point interpolated AP [resamples] at one IoU threshold.

    `matches` is [predictions], `weights` [resamples, predictions] and `label_counts` [resamples].
    """
    is_correct = matches >= 0
    correct_counts = weights[:, is_correct].cumsum(axis=1)
    prediction_counts = np.where(matches == MATCHED_CROWD, 0, weights).cumsum(axis=1)
    precision = correct_counts / np.maximum(prediction_counts[:, is_correct], 1)
    recall = correct_counts / np.maximum(label_counts, 1)[:, None]
    interpolated_precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    recall_steps = np.diff(_RECALL_THRESHOLDS.searchsorted(recall, "right"), prepend=0)
    return np.asarray((interpolated_precision * recall_steps).sum(axis=1) / len(_RECALL_THRESHOLDS))
