"""Accumulates the differences between two models' predictions, for `--against`."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from segexport.compare import DRIFTED_IOU, SAME_IOU, Change, compare_results
from segexport.evaluate.error_types import classify_errors
from segexport.evaluate.instances import Instances
from segexport.evaluate.matching import MatchAccumulator
from segexport.evaluate.review import ImageChanges, VerdictSummary
from segrun import Result

VERDICTS = {
    "same": f"same class, mask IoU of {SAME_IOU} or more",
    "drifted": f"same class, mask IoU from {DRIFTED_IOU} to {SAME_IOU}",
    "reclassed": f"another class, mask IoU of {DRIFTED_IOU} or more",
    "missing": "only the reference has it",
    "new": "only the model has it",
}


class ModelComparison:
    """Compares the instances that score above `conf`. `shared_names` override both models' names.

    Attributes:
        review: The counts of VERDICTS, and the images that differ most.
        matches: The model's matches, with the reference's instances as labels.
        errors: The counts of ERROR_TYPES, with the reference's instances as labels.
        truncated_image_count: Images in which `max_det` dropped instances above `conf`.
    """

    def __init__(self, conf: float, shared_names: dict[int, str]) -> None:
        self.conf = conf
        self.review = VerdictSummary()
        self.matches = MatchAccumulator()
        self.errors = VerdictSummary()
        self.truncated_image_count = 0
        self._shared_names = shared_names
        self._iou_sum = 0.0

    @property
    def mean_iou(self) -> float | None:
        """The mean mask IoU of the "same" and "drifted" pairs, or None if there are none."""
        pair_count = self.review.counts["same"] + self.review.counts["drifted"]
        return self._iou_sum / pair_count if pair_count else None

    def add_image(self, reference: Result, candidate: Result) -> None:
        """Compare the two models' results for one image."""
        if self._is_truncated(reference) or self._is_truncated(candidate):
            self.truncated_image_count += 1
        reference = self._select_instances(reference)
        candidate = self._select_instances(candidate)
        labels = Instances.from_result(reference, reference.names)
        predictions = Instances.from_result(candidate, candidate.names)

        changes = compare_results(reference, candidate)
        self._iou_sum += sum(change.iou for change in changes)
        is_same_class = predictions.compare_classes(labels)
        cross_class_iou = np.where(is_same_class, 0, predictions.compute_iou(labels))
        changes = _merge_class_changes(changes, cross_class_iou.T)

        source = str(candidate.source)
        if candidate.frame is not None:
            source += f", frame {candidate.frame}"
        image_changes = ImageChanges(source, changes, labels, predictions)
        self.review.add_image(image_changes, lambda: candidate.image)
        self.matches.add_image(predictions, labels)
        self.errors.add_image(replace(image_changes, changes=classify_errors(predictions, labels)))

    def _is_truncated(self, result: Result) -> bool:
        return result.truncated and bool((result.confidence > self.conf).all())

    def _select_instances(self, result: Result) -> Result:
        selected = result[result.confidence > self.conf]
        return replace(selected, names=result.names | self._shared_names)


def _merge_class_changes(changes: list[Change], iou: NDArray[np.float64]) -> list[Change]:
    """Replace each missing instance and a new one that overlaps it by one "reclassed" change.

    `iou` [references, candidates] is the mask IoU, and 0 where the class is the same.
    """
    missing = {change.reference: change for change in changes if change.verdict == "missing"}
    new = {change.candidate: change for change in changes if change.verdict == "new"}
    paired = [change for change in changes if change.verdict not in ("missing", "new")]
    overlapping_pairs = np.argwhere(iou >= DRIFTED_IOU).tolist()
    for row, column in sorted(overlapping_pairs, key=lambda pair: -iou[tuple(pair)]):
        if row in missing and column in new:
            del missing[row]
            del new[column]
            paired.append(Change("reclassed", row, column, float(iou[row, column])))
    return [*paired, *new.values(), *missing.values()]
