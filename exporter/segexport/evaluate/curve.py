"""Precision, recall and F1 as functions of the score threshold."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

SCORE_THRESHOLDS = np.arange(1000) / 1000
# Every tenth threshold has only two decimals.
_ROUND_THRESHOLD_INTERVAL = 10


@dataclass(frozen=True)
class Metrics:
    """Precision, recall and F1 at one threshold, each from 0 to 1."""

    precision: float
    recall: float
    f1: float


@dataclass(frozen=True)
class ThresholdCurve:
    """The number of predictions, and of correct ones, above each of `SCORE_THRESHOLDS`.

    The properties are arrays of the same length, from 0 to 1.
    """

    prediction_counts: NDArray[np.int64]
    correct_counts: NDArray[np.int64]
    label_count: int

    @property
    def precision(self) -> NDArray[np.float64]:
        return self.correct_counts / np.maximum(self.prediction_counts, 1)

    @property
    def recall(self) -> NDArray[np.float64]:
        return self.correct_counts / max(self.label_count, 1)

    @property
    def f1(self) -> NDArray[np.float64]:
        return 2 * self.correct_counts / np.maximum(self.prediction_counts + self.label_count, 1)

    def get_metrics(self, index: int) -> Metrics:
        """Return the metrics at `SCORE_THRESHOLDS[index]`."""
        return Metrics(
            float(self.precision[index]), float(self.recall[index]), float(self.f1[index])
        )

    def fix_threshold(self, index: int) -> "ThresholdCurve":
        """Return a constant curve with the counts at `index`, to sum per-class thresholds."""
        return ThresholdCurve(
            np.full_like(self.prediction_counts, self.prediction_counts[index]),
            np.full_like(self.correct_counts, self.correct_counts[index]),
            self.label_count,
        )

    def find_best_index(self, min_conf: float) -> int:
        """Return the threshold index with the highest F1, for predictions made above `min_conf`.

        On a plateau, it prefers a round threshold near the center, which is the least sensitive.
        """
        start = int(SCORE_THRESHOLDS.searchsorted(min_conf, "right")) - 1
        f1 = self.f1
        if not f1[start:].any():
            return start
        first = start + int(f1[start:].argmax())
        last = first
        while last + 1 < len(f1) and f1[last + 1] == f1[first]:
            last += 1
        center = (first + last) / 2
        return min(
            range(first, last + 1),
            key=lambda index: (index % _ROUND_THRESHOLD_INTERVAL > 0, abs(index - center)),
        )


def sum_curves(curves: Iterable[ThresholdCurve]) -> ThresholdCurve:
    """Return the curve of all these classes together, in which every instance weighs the same."""
    prediction_counts = np.zeros(len(SCORE_THRESHOLDS), np.int64)
    correct_counts = np.zeros_like(prediction_counts)
    label_count = 0
    for curve in curves:
        prediction_counts += curve.prediction_counts
        correct_counts += curve.correct_counts
        label_count += curve.label_count
    return ThresholdCurve(prediction_counts, correct_counts, label_count)
