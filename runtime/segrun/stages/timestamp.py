"""Adds the wall-clock time to the results of a live source."""

from dataclasses import replace
from datetime import UTC, datetime

from segrun.options import PipelineSettings
from segrun.result import Result
from segrun.stages.base import FrameContext, Stage


class TimestampStage(Stage):
    """It follows the stages that reuse an earlier frame's result."""

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return True

    def after_inference(self, context: FrameContext) -> None:
        if context.frame.live and isinstance(context.outcome, Result):
            arrival = datetime.fromtimestamp(context.frame.live.arrival_time, UTC)
            timestamp = arrival.isoformat(timespec="milliseconds")
            context.outcome = replace(context.outcome, timestamp=timestamp)
