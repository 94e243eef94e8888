"""Skips inference while a source's image is unchanged, and reuses the previous result."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from segrun.errors import InputError
from segrun.options import PipelineSettings
from segrun.result import Result
from segrun.stages.base import FrameContext, Stage

# A thumbnail pixel covers four pixels of a 640-pixel input: half of the smallest detectable object.
_THUMBNAIL_SIDE_PIXELS = 160
# The change of one thumbnail pixel that counts as motion depends on the noise, within these bounds.
_MIN_THRESHOLD_LEVELS = 14
_MAX_THRESHOLD_LEVELS = 28
# In pure noise, the largest change is about 7 times the median change.
_THRESHOLD_TO_MEDIAN_RATIO = 9
_MAX_BRIGHTNESS_CHANGE_LEVELS = 2.5
_NOISE_SAMPLE_STRIDE = 3


class MotionDetectionStage(Stage):
    """Compares each frame with the last inferred one, so that a slow drift accumulates."""

    def __init__(self, settings: PipelineSettings) -> None:
        super().__init__(settings)
        self._reference_thumbnail: np.ndarray | None = None
        self._reference_outcome: Result | InputError | None = None

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return settings.stages.skip_still

    def before_inference(self, context: FrameContext) -> None:
        image = context.frame.image
        reference = self._reference_thumbnail
        # Without a thumbnail, this frame is inferred and no later frame can be compared with it.
        self._reference_thumbnail = None
        if image.get_planes is None:
            return
        thumbnail = _compute_thumbnail(image.get_planes())
        if reference is None or _has_changed(thumbnail, reference):
            # A propagated frame is no reference, because the model has not seen it.
            self._reference_thumbnail = thumbnail if context.needs_inference else None
        else:
            self._reference_thumbnail = reference
            context.needs_inference = False
            context.is_still = True

    def after_inference(self, context: FrameContext) -> None:
        frame = context.frame
        if context.outcome is not None:
            self._reference_outcome = context.outcome
        elif isinstance(self._reference_outcome, Result):
            context.outcome = replace(
                self._reference_outcome,
                reused=True,
                frame=frame.index,
                time=frame.time,
                gap=frame.live.gap_seconds if frame.live else None,
                timings={"decode": frame.image.read_seconds},
            )
        else:
            context.outcome = self._reference_outcome


def _compute_thumbnail(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Return int16 [planes, height, width], with every plane averaged down to one size."""
    height, width = planes[0].shape
    scale = min(1, _THUMBNAIL_SIDE_PIXELS / max(height, width))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    resized = [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in planes]
    return np.array(resized, np.int16)


def _has_changed(thumbnail: np.ndarray, reference: np.ndarray) -> bool:
    if thumbnail.shape != reference.shape:
        return True
    difference = thumbnail - reference
    magnitude = abs(difference)
    noise = np.median(magnitude[0, ::_NOISE_SAMPLE_STRIDE, ::_NOISE_SAMPLE_STRIDE])
    threshold = np.clip(
        _THRESHOLD_TO_MEDIAN_RATIO * noise, _MIN_THRESHOLD_LEVELS, _MAX_THRESHOLD_LEVELS
    )
    if magnitude.max() > threshold:
        return True
    brightness_change = abs(difference.mean(axis=(1, 2))).max()
    return bool(brightness_change > _MAX_BRIGHTNESS_CHANGE_LEVELS)
