"""Stateful per-source stages, which run before and after inference."""

from segrun.errors import InputError
from segrun.events import Event
from segrun.options import PipelineSettings
from segrun.result import Result
from segrun.sources.frames import Frame
from segrun.stages.base import FrameContext, FrameProcessor, Stage
from segrun.stages.events import EventStage
from segrun.stages.global_motion import GlobalMotionStage
from segrun.stages.motion_detection import MotionDetectionStage
from segrun.stages.propagation import PropagationStage
from segrun.stages.timestamp import TimestampStage
from segrun.stages.tracking import TrackingStage

__all__ = [
    "STAGE_TYPES",
    "EventStage",
    "FrameContext",
    "PropagationStage",
    "Stage",
    "StageChain",
    "TrackingStage",
]

STAGE_TYPES: tuple[type[Stage], ...] = (
    GlobalMotionStage,
    PropagationStage,
    MotionDetectionStage,
    TrackingStage,
    EventStage,
    TimestampStage,
)
"""Every stage, in the order in which both of its hooks run."""


class StageChain:
    """The enabled stages of one source."""

    def __init__(self, settings: PipelineSettings, processor: FrameProcessor) -> None:
        self._processor = processor
        self._stages = [
            stage_type(settings) for stage_type in STAGE_TYPES if stage_type.is_enabled(settings)
        ]

    def begin_frame(self, frame: Frame) -> FrameContext:
        """Run the hooks that precede inference."""
        context = FrameContext(frame, self._processor)
        try:
            for stage in self._stages:
                stage.before_inference(context)
        except InputError as error:
            context.needs_inference = False
            context.outcome = error
        return context

    def finish_frame(self, context: FrameContext) -> Result | InputError:
        """Run the hooks that follow inference, and return the frame's final outcome."""
        for stage in self._stages:
            stage.after_inference(context)
        assert context.outcome is not None, "A stage skipped inference and set no outcome."
        return context.outcome

    def end_source(self) -> list[Event]:
        """Return the events of the open tracks, if no frame was marked as the source's last."""
        event_stages = (stage for stage in self._stages if isinstance(stage, EventStage))
        return [event for stage in event_stages for event in stage.end_source()]
