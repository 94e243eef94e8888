"""Options as resolved against a model, grouped by the part of the pipeline that reads them.

A field receives the value or the default of the option of the same name.
"""

import math
from dataclasses import dataclass

from segrun.options.definitions import DEFAULT_MASK_THRESHOLD, DEFAULT_MAX_DET
from segrun.options.parsers import SampleRange
from segrun.options.regions import Regions


@dataclass(frozen=True)
class Settings:
    """Inference settings: how a decoded image becomes instances."""

    conf: float
    iou: float | None
    """None if the runtime applies no NMS."""
    imgsz: tuple[int, int]
    """(height, width) in pixels."""
    class_conf: tuple[tuple[int, float], ...] = ()
    """(class id, score threshold) pairs that override `conf`."""
    low_score_conf: float | None = None
    """With tracking, the minimum score of detections that are kept only for the tracker."""
    agnostic: bool = False
    classes: tuple[int, ...] | None = None
    """The class ids to keep, or None for all."""
    max_det: int = DEFAULT_MAX_DET
    mask_threshold: float = DEFAULT_MASK_THRESHOLD
    mask_margin: float = 0.0
    tile: tuple[int, ...] | None = None
    min_area: float = 0.0
    regions: Regions | None = None
    """The options `roi`, `ignore`, `zones` and `lines`, merged with the regions file."""

    @property
    def lowest_conf(self) -> float:
        """The minimum of all score thresholds."""
        class_thresholds = (conf for _, conf in self.class_conf)
        return min(self.conf, self.low_score_conf or 1, *class_thresholds)

    @property
    def mask_logit_threshold(self) -> float:
        """`mask_threshold` as a logit."""
        return math.log(self.mask_threshold / (1 - self.mask_threshold))


@dataclass(frozen=True)
class DecodeSettings:
    """Which frames and bands are decoded, and how their samples are scaled."""

    sample_range: SampleRange | None
    bands: tuple[int, ...] | None
    every: int | None
    start: float | None
    end: float | None


@dataclass(frozen=True)
class StageSettings:
    """The stateful stages that run on each source."""

    skip_still: bool
    track: bool
    track_buffer: float | None = None
    propagate: int | None = None


@dataclass(frozen=True)
class PipelineSettings:
    """Everything that one call or stream uses."""

    inference: Settings
    decoding: DecodeSettings
    stages: StageSettings
