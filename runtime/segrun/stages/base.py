"""The interface of a stage: one step that keeps state across the frames of one source."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from segrun.errors import InputError
from segrun.options import PipelineSettings
from segrun.result import Result
from segrun.sources.frames import Frame
from segrun.tracking.global_motion import GlobalMotion
from segrun.tracking.updates import TrackUpdate


class FrameProcessor(Protocol):
    """The stateless steps of the pipeline that a stage can run itself."""

    def infer_frame(self, frame: Frame) -> Result | InputError:
        """Segment `frame` in this thread."""

    def filter_result(self, result: Result) -> Result:
        """Apply the region options, as to an inferred result."""

    def load_result_image(self, frame: Frame) -> np.ndarray:
        """Return the `image` of a result of `frame`. Raises `InputError`."""


@dataclass
class FrameContext:
    """What the stages of a source share about one frame."""

    frame: Frame
    processor: FrameProcessor
    needs_inference: bool = True
    """A stage that clears this before inference must set `outcome` after it."""
    outcome: Result | InputError | None = None
    is_still: bool = False
    """Set before inference if an earlier result will be reused."""
    motion: GlobalMotion | None = None
    """Set before inference for tracking or propagation, except for a blank or first frame."""
    tracks: TrackUpdate | None = None
    """Set by the tracking stage after inference, except for a failed frame or a single image."""


class Stage(ABC):
    """Each source has its own instance, which sees that source's frames in order.

    Both hooks run in the consumer's thread, while inference runs elsewhere. `before_inference`
    may therefore be several frames ahead of `after_inference`: what the first computes for the
    second, or for another stage, belongs in the `FrameContext`.
    """

    def __init__(self, settings: PipelineSettings) -> None:
        self.settings = settings

    @staticmethod
    @abstractmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        """Return whether `settings` asks for this stage."""

    def before_inference(self, context: FrameContext) -> None:  # noqa: B027
        """Inspect the frame. An `InputError` raised here fails this frame only."""

    @abstractmethod
    def after_inference(self, context: FrameContext) -> None:
        """Read or replace `context.outcome`. Also called for failed and skipped frames."""
