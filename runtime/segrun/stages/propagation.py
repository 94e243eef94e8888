"""Runs the model on keyframes only, and moves their masks to the frames in between."""

import time
from dataclasses import replace

import numpy as np

from segrun.errors import InputError
from segrun.options import PipelineSettings
from segrun.result import Result
from segrun.stages.base import FrameContext, Stage
from segrun.tracking.global_motion import create_thumbnail
from segrun.tracking.propagation import FLOW_SIDE_PIXELS, Keyframe


class PropagationStage(Stage):
    """Schedules every Nth frame for inference, and infers others if propagation fails.

    An early keyframe depends on the previous keyframe's masks, so it is known only after inference.
    It leaves the schedule unchanged, so that results do not depend on the depth of read-ahead.
    """

    def __init__(self, settings: PipelineSettings) -> None:
        super().__init__(settings)
        self._remaining_frame_count = 0
        self._keyframe: Keyframe | None = None

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return (settings.stages.propagate or 1) > 1

    def before_inference(self, context: FrameContext) -> None:
        frame = context.frame
        is_after_gap = frame.live is not None and frame.live.gap_seconds is not None
        if self._remaining_frame_count and frame.image.get_planes and not is_after_gap:
            context.needs_inference = False
        else:
            self._remaining_frame_count = self.settings.stages.propagate or 1
        self._remaining_frame_count -= 1

    def after_inference(self, context: FrameContext) -> None:
        get_planes = context.frame.image.get_planes
        if context.is_still:
            return
        if get_planes is None or isinstance(context.outcome, InputError):
            self._keyframe = None
            return
        thumbnail = create_thumbnail(get_planes(), FLOW_SIDE_PIXELS)
        if context.outcome is None:
            context.outcome = self._propagate_keyframe(context, thumbnail)
            if context.outcome is not None:
                return
            context.outcome = context.processor.infer_frame(context.frame)
        result = context.outcome
        self._keyframe = Keyframe(result, thumbnail) if isinstance(result, Result) else None

    def _propagate_keyframe(self, context: FrameContext, thumbnail: np.ndarray) -> Result | None:
        start_time = time.perf_counter()
        motion = context.motion
        if self._keyframe is None or (motion and motion.is_cut):
            return None
        frame = context.frame
        try:
            image = context.processor.load_result_image(frame)
        except InputError:
            return None  # Inference reports it.
        if image.shape[:2] != self._keyframe.image_size:
            return None
        # Transparent pixels must stay out of the masks, which only inference ensures.
        if frame.image.load_transparency() is not None:
            return None
        flow_start_time = time.perf_counter()
        result = self._keyframe.propagate(
            thumbnail, motion.dominant_shift if motion else np.zeros(2)
        )
        if result is None:
            return None
        return replace(
            context.processor.filter_result(result),
            propagated=True,
            image=image,
            frame=frame.index,
            time=frame.time,
            gap=None,
            timings={
                "decode": frame.image.read_seconds + flow_start_time - start_time,
                "propagate": time.perf_counter() - flow_start_time,
            },
        )
