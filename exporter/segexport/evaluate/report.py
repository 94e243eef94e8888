"""The results of an evaluation, from which the text, the JSON and the page are rendered."""

from dataclasses import dataclass

from segexport.evaluate.comparison import ModelComparison
from segexport.evaluate.curve import ThresholdCurve
from segexport.evaluate.review import VerdictSummary
from segexport.evaluate.thresholds import Thresholds
from segexport.labels import Dataset


@dataclass(frozen=True)
class AveragePrecision:
    """COCO's AP over IoUs from 0.5 to 0.95, and at 0.5. Each is from 0 to 1."""

    mask_ap: float
    mask_ap50: float
    box_ap: float
    box_ap50: float


@dataclass(frozen=True)
class Scores:
    """How one model's predictions score on the labels."""

    ap: AveragePrecision
    ap_by_class: dict[str, AveragePrecision]
    """For the classes that have labels, in alphabetical order."""
    curves: dict[str, ThresholdCurve]
    thresholds: Thresholds
    classes_matched_by: str
    unscored_classes: list[str]
    """Labelled classes that the model lacks."""
    unscored_instance_count: int
    """Predictions above the best threshold, of classes that the dataset lacks."""
    labels_over_limit: int
    """Labels that count as missed because their image has too many."""
    is_truncated: bool
    """Whether `max_det` dropped predictions above a best threshold."""

    @property
    def label_count(self) -> int:
        return sum(curve.label_count for curve in self.curves.values())


@dataclass(frozen=True)
class InferenceConditions:
    """The resolved settings with which a model ran."""

    iou: float | None
    max_det: int
    imgsz: tuple[int, int]
    """(height, width) in pixels."""
    device: str


@dataclass(frozen=True)
class ModelReport:
    """One model's, or one file of saved predictions', part of a report."""

    conf: float
    class_conf: dict[str, float]
    conditions: InferenceConditions | None
    """None for saved predictions."""
    scores: Scores | None
    """None without labels."""
    deployment_options: dict[str, object]
    """The parsed options, besides `conf`, with which the runtime predicts the same instances."""


@dataclass(frozen=True)
class Report:
    """Everything that segeval reports."""

    model: ModelReport
    image_count: int
    ms_per_image: float
    unsupported_file_count: int
    dataset: Dataset | None
    errors: VerdictSummary | None
    """The model's errors on the labels, at the best threshold."""
    reference: ModelReport | None = None
    comparison: ModelComparison | None = None
