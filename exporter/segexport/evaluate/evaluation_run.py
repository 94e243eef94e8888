"""Runs one model over the images and, given labels, scores its results."""

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

from segexport.errors import LabelError
from segexport.evaluate.classes import match_classes
from segexport.evaluate.excluded_labels import mark_excluded_labels
from segexport.evaluate.matching import COCO_MAX_PER_CLASS
from segexport.evaluate.report import InferenceConditions, ModelReport
from segexport.evaluate.scoring import VALIDATION_MAX_DET, Scorer
from segexport.evaluate.thresholds import ScoreFloor
from segexport.labels import Dataset
from segrun import Result, Segmenter
from segrun.model import ModelInfo
from segrun.options import ImageOptions, parse_options
from segrun.sources import Input

VALIDATION_CONF = 0.001


class EvaluationRun:
    """A model with its `ImageOptions`. `role` names it in warnings.

    With a dataset, the defaults are those of validation. Without one, or without
    `uses_validation_defaults`, they are those of `segrun`.

    Raises OptionError if the model cannot honor an option, and LabelError if no class matches.
    """

    def __init__(
        self,
        model: Segmenter,
        options: Mapping[str, object],
        dataset: Dataset | None,
        role: str = "model",
        uses_validation_defaults: bool = True,
    ) -> None:
        self.model = model
        self.dataset = dataset
        self._given_options = parse_options(ImageOptions, **options)
        is_validation = dataset is not None and uses_validation_defaults
        defaults = _get_validation_defaults(model.info) if is_validation else {}
        self._options = defaults | self._given_options
        self.settings = model.resolve_settings(**self._options).inference
        self.scorer = self._create_scorer(dataset, role) if dataset else None

    def stream_results(self, inputs: list[Input]) -> Generator[Result, None, None]:
        """Yield each result after scoring it. With labels, `inputs` are the dataset's samples.

        Raises InputError for an unreadable input, and LabelError for a labelled multi-frame one.
        """
        with closing(self.model.stream(inputs, **self._options)) as results:
            for index, result in enumerate(results):
                if self.scorer:
                    # A second frame would be scored on the next image's labels.
                    is_expected = index < len(inputs) and result.source == inputs[index].source
                    if result.frame or not is_expected:
                        raise LabelError(
                            f"{result.source} has several pages or frames, and its labels do not "
                            "say which they belong to. Save the labelled one as a file of its own."
                        )
                    self.scorer.add_result(result)
                yield result

    def build_report(self) -> ModelReport:
        """Return the settings and, with labels, the scores. Call it after the last result."""
        settings = self.settings
        names = self.model.names
        floor = ScoreFloor(settings.conf, dict(settings.class_conf))
        scores = self.scorer.compute_scores(names, floor) if self.scorer else None
        return ModelReport(
            conf=settings.conf,
            class_conf={names[class_id]: conf for class_id, conf in settings.class_conf},
            conditions=InferenceConditions(
                settings.iou, settings.max_det, settings.imgsz, self.model.device
            ),
            scores=scores,
            deployment_options=self._get_deployment_options(bool(scores and scores.is_truncated)),
        )

    def _create_scorer(self, dataset: Dataset, role: str) -> Scorer:
        dataset = mark_excluded_labels(dataset, self.settings)
        classes = match_classes(dataset, self.model.names)
        if self.settings.classes is not None:
            classes = classes.select_classes(self.settings.classes)
        max_det = self.settings.max_det
        # An explicit `max_det` asks for all those instances to be scored.
        max_per_class = max_det if "max_det" in self._given_options else COCO_MAX_PER_CLASS
        return Scorer(dataset, classes, max_det, max_per_class, role)

    def _get_deployment_options(self, is_truncated: bool) -> dict[str, object]:
        options = {
            name: value
            for name, value in self._given_options.items()
            if name not in ("conf", "max_det")
        }
        prediction_defaults = self.model.resolve_settings().inference
        # The best threshold is valid only with the NMS IoU at which it was selected.
        if self.settings.iou not in (None, prediction_defaults.iou):
            options["iou"] = self.settings.iou
        if is_truncated or self.settings.max_det > prediction_defaults.max_det:
            options["max_det"] = self.settings.max_det
        return options


def _get_validation_defaults(info: ModelInfo) -> dict[str, Any]:
    """Return the usual options of validation, as far as the file can honor them."""
    return {
        "conf": max(VALIDATION_CONF, info.nms.conf if info.nms else 0),
        "iou": None if info.nms else info.family.eval_iou,
        "max_det": min(VALIDATION_MAX_DET, info.max_rows or VALIDATION_MAX_DET),
    }
