"""Applies `roi`, `ignore`, `min_area` and `zones` to single images."""

from dataclasses import replace

import cv2
import numpy as np

from segrun.analytics.layout import get_layout
from segrun.errors import InputError, OptionError
from segrun.masks import Mask, Masks
from segrun.masks import runs as run_ops
from segrun.masks.intervals import RunGroups
from segrun.options import PipelineSettings, Settings
from segrun.processing import PADDING_VALUE
from segrun.result import Result
from segrun.sources.frames import Frame

_MAX_EXCLUDED_FRACTION = 0.5


def check_regions(frame: Frame, settings: Settings) -> None:
    """Check that every region fits `frame`.

    Raises:
        InputError: The frame cannot be decoded, or a region does not fit a still image.
        OptionError: A region does not fit a video, whose other frames would all fail too.
    """
    if settings.regions is None:
        return
    image_size = frame.image.load_size()
    try:
        get_layout(settings.regions, image_size)
    except InputError as error:
        error_type = InputError if frame.time is None else OptionError
        raise error_type(f"Cannot use {frame.source or 'the image'}: {error}") from error


def load_roi(frame: Frame, settings: Settings) -> np.ndarray:
    """Return what the model sees of a frame: uint8 [height, width, channels]. Raises `InputError`.

    That is the bounds of the roi, with padding outside a polygon.
    """
    image = frame.image.load()
    if settings.regions is None or settings.regions.roi is None:
        return image
    layout = get_layout(settings.regions, image.shape[:2])
    left, top, right, bottom = layout.view
    crop = image[top:bottom, left:right]
    if layout.roi_runs is None:
        return crop
    padded = np.full(crop.shape, PADDING_VALUE, np.uint8)
    cv2.copyTo(crop, run_ops.to_pixels(layout.roi_runs, layout.view).view(np.uint8), padded)
    return padded


def restore_from_roi(result: Result, frame: Frame, settings: Settings) -> Result:
    """Convert the result of `load_roi(frame)` to one of the whole frame."""
    if settings.regions is None or settings.regions.roi is None:
        return result
    image_size = frame.image.load_size()
    left, top, _, _ = get_layout(settings.regions, image_size).view
    box_offset = np.array([left, top, left, top], np.float32)
    low_scores = result.low_score_detections
    return replace(
        result,
        xyxy=result.xyxy + box_offset,
        masks=Masks(
            (_shift_mask(mask, left, top, image_size) for mask in result.masks), image_size
        ),
        low_score_detections=low_scores and replace(low_scores, xyxy=low_scores.xyxy + box_offset),
    )


def apply_regions(result: Result, settings: PipelineSettings) -> Result:
    """Drop the excluded instances and, unless a stage will do so, measure the zones."""
    inference = settings.inference
    if inference.regions is None and not inference.min_area:
        return result
    is_excluded = find_excluded_masks(result.masks, inference)
    if is_excluded.any():
        result = result[~is_excluded]
    if inference.regions is None:
        return result
    zones = {}
    if inference.regions.zones and not settings.stages.track:
        masks = RunGroups.from_masks(result.masks)
        layout = get_layout(inference.regions, result.masks.image_size)
        zones = layout.measure_zones(masks, masks.compute_centroids())
    return replace(result, regions=inference.regions, zones=zones)


def find_excluded_masks(masks: Masks, settings: Settings) -> np.ndarray:
    """Return bool [n]: which masks are below `min_area`, or mostly ignored or outside the roi.

    Raises `InputError` if a region does not fit the masks' image.
    """
    excluded_pixels = None
    if settings.regions:
        excluded_pixels = get_layout(settings.regions, masks.image_size).excluded_pixels
    if excluded_pixels is None and not settings.min_area:
        return np.zeros(len(masks), bool)
    groups = RunGroups.from_masks(masks)
    is_excluded: np.ndarray = groups.areas < settings.min_area
    if excluded_pixels:
        is_excluded |= groups.compute_fractions_in(excluded_pixels) > _MAX_EXCLUDED_FRACTION
    return is_excluded


def _shift_mask(mask: Mask, x: int, y: int, image_size: tuple[int, int]) -> Mask:
    left, top, right, bottom = mask.rect
    return Mask(
        mask.runs + np.array([[x], [y], [y]], np.int32),
        (left + x, top + y, right + x, bottom + y),
        image_size,
        tuple(logits.shift_origin(x, y) for logits in mask.logits),
    )
