"""The two-threshold matcher of Mask R-CNN."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

BELOW_LOW_THRESHOLD = -1
BETWEEN_THRESHOLDS = -2


@dataclass(frozen=True)
class Matcher:
    """Assigns each candidate its best reference, so several candidates may share one.

    With `allow_low_quality`, the best candidates of each reference match at any quality above 0.
    Raises ValueError if `low_threshold` exceeds `high_threshold`.
    """

    high_threshold: float
    low_threshold: float
    allow_low_quality: bool = False

    def __post_init__(self) -> None:
        if not self.low_threshold <= self.high_threshold:
            raise ValueError(
                f"low_threshold ({self.low_threshold}) exceeds "
                f"high_threshold ({self.high_threshold})."
            )

    def __call__(self, quality: NDArray[np.float64]) -> NDArray[np.int64]:
        """Match by `quality` [references, candidates]. Both thresholds are inclusive.

        Returns [candidates]: a reference index, BETWEEN_THRESHOLDS or BELOW_LOW_THRESHOLD.
        """
        if not quality.size:
            return np.full(quality.shape[1], BELOW_LOW_THRESHOLD, np.int64)
        best_quality = quality.max(axis=0)
        is_matched = best_quality >= self.high_threshold
        if self.allow_low_quality:
            is_best_candidate = (quality == quality.max(axis=1, keepdims=True)) & (quality > 0)
            is_matched |= is_best_candidate.any(axis=0)
        is_between = best_quality >= self.low_threshold
        unmatched = np.where(is_between, BETWEEN_THRESHOLDS, BELOW_LOW_THRESHOLD)
        return np.where(is_matched, quality.argmax(axis=0), unmatched)
