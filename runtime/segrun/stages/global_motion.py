"""Provides the stages that follow with an estimate of each frame's motion."""

import numpy as np

from segrun.options import PipelineSettings
from segrun.stages.base import FrameContext, Stage
from segrun.tracking.global_motion import GlobalMotion, create_thumbnail, has_contrast


class GlobalMotionStage(Stage):
    """Compares each frame with the latest earlier one that was not blank."""

    def __init__(self, settings: PipelineSettings) -> None:
        super().__init__(settings)
        self._previous_thumbnail: np.ndarray | None = None

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return settings.stages.track or bool(settings.stages.propagate)

    def before_inference(self, context: FrameContext) -> None:
        get_planes = context.frame.image.get_planes
        if get_planes is None:
            return
        thumbnail = create_thumbnail(get_planes())
        if has_contrast(thumbnail):
            if self._previous_thumbnail is not None:
                context.motion = GlobalMotion(self._previous_thumbnail, thumbnail)
            self._previous_thumbnail = thumbnail

    def after_inference(self, context: FrameContext) -> None:
        pass
