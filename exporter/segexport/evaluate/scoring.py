"""Scores one model's results on a dataset's labels."""

import logging
from collections import Counter
from dataclasses import astuple
from functools import partial

import numpy as np
from numpy.typing import NDArray

from segexport.errors import LabelError
from segexport.evaluate.classes import ClassMapping
from segexport.evaluate.error_types import classify_errors
from segexport.evaluate.instances import Instances
from segexport.evaluate.matching import COCO_MAX_PER_CLASS, MatchAccumulator
from segexport.evaluate.report import AveragePrecision, Scores
from segexport.evaluate.review import ImageChanges, VerdictSummary
from segexport.evaluate.thresholds import ScoreFloor, select_thresholds
from segexport.labels import Dataset, Sample
from segrun import Result
from segrun.sources import DecodeOptions, load_image
from segrun.system import import_optional

log = logging.getLogger(__name__)

VALIDATION_MAX_DET = 300


class Scorer:
    """Takes one result per sample, in the dataset's order.

    `max_det` is the predictions' limit per image, and AP counts at most `max_per_class` of them
    per class. `role` names the model in warnings. Raises LabelError if no label can be scored.
    """

    def __init__(
        self,
        dataset: Dataset,
        classes: ClassMapping,
        max_det: int = VALIDATION_MAX_DET,
        max_per_class: int = COCO_MAX_PER_CLASS,
        role: str = "model",
    ) -> None:
        import_optional("faster_coco_eval", "eval")
        self.dataset = dataset
        self.classes = classes
        self.max_per_class = max_per_class
        self.matches = MatchAccumulator()
        self._max_det = max_det
        self._role = role
        self._predictions: list[Instances] = []
        self._labels: list[Instances] = []
        self._unscored_confidences: list[NDArray[np.float32]] = []
        # Over the images that `max_det` truncated, the maximum of the lowest score that was kept.
        self._truncation_conf = 0.0
        self._label_counts = [self._count_labels(sample) for sample in dataset.samples]
        if not any(self._label_counts):
            raise LabelError(
                "The evaluated classes have no labels other than crowds, which are not scored."
            )

    def log_coverage(self) -> None:
        """Warn of what the score will omit or assume. Call it before the inference starts."""
        prefix = "" if self._role == "model" else f"For the {self._role}: "
        if self.classes.matched_by != "name":
            log.warning("%s%s", prefix, self.classes.describe_matching())
        if unscored_classes := self._list_unscored_classes():
            labels = [label for sample in self.dataset.samples for label in sample.labels]
            log.warning(
                "Not scored, since the %s does not predict their class: %d of %d labels (%s).",
                self._role,
                sum(label.name not in self.classes.by_label_name for label in labels),
                len(labels),
                ", ".join(unscored_classes),
            )
        if excess_count := self._count_labels_over_limit():
            log.warning(
                "%sAP is too low: %d labels count as missed, because at most %d instances of an "
                "image are scored, and %d of one class. Give --max-det %d or more.",
                prefix,
                excess_count,
                self._max_det,
                min(self.max_per_class, self._max_det),
                max(VALIDATION_MAX_DET, *(counts.total() for counts in self._label_counts)),
            )

    def add_result(self, result: Result) -> None:
        """Score the next sample's result. Raises LabelError if its size is not the labels'."""
        sample = self.dataset.samples[len(self._labels)]
        sample.check_size(result.image)
        predictions = Instances.from_result(result, self.classes.by_class_id)
        labels = Instances.from_sample(sample, self.classes.by_label_name)
        self._predictions.append(predictions)
        self._labels.append(labels)
        self.matches.add_image(predictions, labels)
        is_scored = np.isin(result.class_id, list(self.classes.by_class_id))
        self._unscored_confidences.append(result.confidence[~is_scored])
        if result.truncated and len(result):
            self._truncation_conf = max(self._truncation_conf, float(result.confidence[-1]))

    def compute_scores(self, model_names: dict[int, str], floor: ScoreFloor) -> Scores:
        """Return AP and the best thresholds, for predictions that were made above `floor`."""
        labelled_names = sorted(+self.matches.count_labels(), key=str.casefold)
        ap_by_class = {name: self._compute_class_ap(name) for name in labelled_names}
        mean_ap = np.mean([astuple(ap) for ap in ap_by_class.values()], axis=0)
        curves = self.matches.compute_curves()
        thresholds = select_thresholds(curves, self.classes.by_class_id, model_names, floor)

        best = thresholds.overall
        min_best_conf = min(point.conf for point in (best, *thresholds.by_class.values()))
        is_truncated = best.metrics.f1 > 0 and self._truncation_conf > min_best_conf
        return Scores(
            ap=AveragePrecision(*mean_ap.tolist()),
            ap_by_class=ap_by_class,
            curves=curves,
            thresholds=thresholds,
            classes_matched_by=self.classes.matched_by,
            unscored_classes=self._list_unscored_classes(),
            unscored_instance_count=self.count_unscored_predictions(best.conf),
            labels_over_limit=self._count_labels_over_limit(),
            is_truncated=is_truncated,
        )

    def count_unscored_predictions(self, conf: float) -> int:
        """Return the number of predictions above `conf` whose class the dataset lacks."""
        return int((np.concatenate(self._unscored_confidences) > conf).sum())

    def log_omitted_predictions(self, scores: Scores) -> None:
        """Warn of predictions above the best threshold that `scores` does not count."""
        if scores.is_truncated:
            message = "The %s has instances above the best threshold that --max-det %d dropped."
            log.warning(message, self._role, self._max_det)
        if scores.unscored_instance_count:
            message = (
                "Instances that the %s predicts above the best threshold, but that are not scored "
                "since the labels have no such class: %d."
            )
            log.warning(message, self._role, scores.unscored_instance_count)

    def review_errors(self, conf: float, decode_options: DecodeOptions) -> VerdictSummary:
        """Classify the errors among the predictions above `conf`, and draw the worst images."""
        classified = []
        for sample, predictions, labels in zip(
            self.dataset.samples, self._predictions, self._labels, strict=True
        ):
            selected = predictions[predictions.scores > conf]
            errors = classify_errors(selected, labels)
            classified.append((ImageChanges(str(sample.path), errors, labels, selected), sample))
        review = VerdictSummary()
        # In descending order of severity, so that only the worst images are decoded again.
        for changes, sample in sorted(classified, key=lambda pair: -pair[0].severity):
            review.add_image(changes, partial(load_image, sample.path, decode_options))
        return review

    def _compute_class_ap(self, name: str) -> AveragePrecision:
        unit_weights = np.ones((1, len(self._labels)))
        [mask_ap] = self.matches.compute_ap(name, "mask", unit_weights, self.max_per_class)
        [box_ap] = self.matches.compute_ap(name, "box", unit_weights, self.max_per_class)
        return AveragePrecision(
            mask_ap=float(mask_ap.mean()),
            mask_ap50=float(mask_ap[0]),
            box_ap=float(box_ap.mean()),
            box_ap50=float(box_ap[0]),
        )

    def _count_labels(self, sample: Sample) -> Counter[str]:
        scored_names = self.classes.by_label_name
        return Counter(
            scored_names[label.name]
            for label in sample.labels
            if label.name in scored_names and not label.is_crowd
        )

    def _list_unscored_classes(self) -> list[str]:
        labelled_names = self.dataset.list_labelled_classes()
        return [name for name in labelled_names if name not in self.classes.by_label_name]

    def _count_labels_over_limit(self) -> int:
        """Return the number of labels that even a perfect model would miss."""
        excess_count = 0
        for counts in self._label_counts:
            within_class_limit = sum(min(count, self.max_per_class) for count in counts.values())
            excess_count += counts.total() - min(self._max_det, within_class_limit)
        return excess_count
