"""Adds track ids to a source's results."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from segrun.errors import OptionError
from segrun.options import PipelineSettings, Settings
from segrun.result import NO_TRACK_ID, Result
from segrun.stages.base import FrameContext, Stage
from segrun.tracking.updates import TrackRegistry

if TYPE_CHECKING:
    from segrun.tracking.class_thresholds import ClassThresholdTracker
    from segrun.tracking.tracker import Tracker


class TrackingStage(Stage):
    """Runs one tracker on the source's results. A failed frame does not update it."""

    def __init__(self, settings: PipelineSettings) -> None:
        super().__init__(settings)
        self._tracker = _create_tracker(settings.inference, settings.stages.track_buffer)
        self._registry = TrackRegistry()

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return settings.stages.track

    def after_inference(self, context: FrameContext) -> None:
        result = context.outcome
        if not isinstance(result, Result):
            return
        is_single_image = context.frame.input is not None and context.frame.index is None
        if is_single_image:
            track_id = np.full(len(result), NO_TRACK_ID, np.int64)
        else:
            if self.settings.stages.track_buffer and result.time is None:
                raise OptionError("track_buffer is in seconds, but pages and arrays have no times.")
            assignment = self._tracker.assign_tracks(result, context.motion)
            context.tracks = self._registry.update(assignment)
            track_id = assignment.ids
        context.outcome = replace(result, track_id=track_id, low_score_detections=None)


def _create_tracker(
    settings: Settings, track_buffer: float | None
) -> "Tracker | ClassThresholdTracker":
    # Slow to import, and most runs do not track.
    from segrun.tracking.class_thresholds import ClassThresholdTracker
    from segrun.tracking.parameters import TrackerParameters
    from segrun.tracking.tracker import Tracker

    class_conf = dict(settings.class_conf)
    parameters = TrackerParameters(max_age_seconds=track_buffer)
    if any(conf < settings.conf for conf in class_conf.values()):
        return ClassThresholdTracker(
            settings.conf, class_conf, settings.low_score_conf or 0, parameters
        )
    return Tracker(settings.conf, class_conf, parameters)
