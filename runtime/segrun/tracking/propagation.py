"""Moves a keyframe's instances to a later frame by dense optical flow."""

from dataclasses import replace
from functools import cached_property, lru_cache

import cv2
import numpy as np

from segrun import boxes
from segrun.masks import Mask, Masks
from segrun.masks import runs as run_ops
from segrun.masks.lazy import LazyMaskFactory
from segrun.result import Result
from segrun.tracking.mask_warping import COVERAGE_THRESHOLD, MaskTemplate

FLOW_SIDE_PIXELS = 320
"""The longer side of the thumbnails on which the flow is computed."""

# A pixel has changed if it differs by this much, after the median difference is subtracted.
_MIN_CHANGE_LEVELS = 24
_MEDIAN_SAMPLE_STRIDE = 4
# Changes that are thinner than this kernel are noise, or misaligned edges.
_NOISE_KERNEL = np.ones((3, 3), np.uint8)
# Changes within this kernel's reach of a mask belong to its object, such as its shadow.
_MASK_MARGIN_KERNEL = np.ones((13, 13), np.uint8)
# Changes away from the outlines, as a fraction of the image, at which an object may have appeared.
_MAX_UNEXPLAINED_FRACTION = 0.01
# The fraction of the masks' pixels that may still differ from the keyframe after warping.
_MAX_MISMATCH_FRACTION = 0.15


class Keyframe:
    """An inferred frame, and its thumbnail with a longer side of at most `FLOW_SIDE_PIXELS`."""

    def __init__(self, result: Result, thumbnail: np.ndarray) -> None:
        self.image_size = result.masks.image_size
        self._result = result
        self._thumbnail = thumbnail
        # Image pixels per thumbnail pixel, as (x, y).
        self._scale = np.divide(result.masks.image_size, thumbnail.shape)[::-1]
        self._coverage = _draw_coverage(result.masks, self._scale, thumbnail.shape)
        self._latest_thumbnail = thumbnail
        # The motion from the latest frame back to the keyframe, in thumbnail pixels.
        self._flow: np.ndarray | None = None
        self._total_shift = np.zeros(2)

    def propagate(self, thumbnail: np.ndarray, shift: np.ndarray) -> Result | None:
        """Return the instances at the next frame, or None if that frame needs inference.

        Args:
            thumbnail: The next frame's.
            shift: The image's motion since the previous frame, as fractions of width and height.
        """
        result = self._result
        pixel_shift = shift * thumbnail.shape[::-1]
        self._total_shift += pixel_shift
        if not len(result):
            return None if self._has_unexplained_change(thumbnail, self._coverage) else result

        # Flow is more reliable over one frame than over several, so the steps are composed.
        flow = _compute_flow(thumbnail, self._latest_thumbnail, -pixel_shift)
        if self._flow is not None:
            flow = flow + _warp_image(self._flow, flow)
        self._flow = flow
        self._latest_thumbnail = thumbnail
        coverage = _warp_image(self._coverage, flow, cv2.INTER_NEAREST)
        if self._has_mismatch(thumbnail, flow, coverage):
            return None
        if self._has_unexplained_change(thumbnail, coverage):
            return None
        return self._move_instances(cv2.multiply(flow, tuple(self._scale)))

    @cached_property
    def _templates(self) -> list[MaskTemplate]:
        return [MaskTemplate(mask, self._scale) for mask in self._result.masks]

    def _has_mismatch(self, thumbnail: np.ndarray, flow: np.ndarray, coverage: np.ndarray) -> bool:
        """Return whether the flow failed in the masks, or an object appeared in front of one."""
        is_mismatch = _find_changes(thumbnail, _warp_image(self._thumbnail, flow)) & coverage
        if cv2.countNonZero(is_mismatch) > _MAX_MISMATCH_FRACTION * cv2.countNonZero(coverage):
            return True
        is_mismatch &= cv2.erode(coverage, _MASK_MARGIN_KERNEL)
        return cv2.countNonZero(is_mismatch) > _MAX_UNEXPLAINED_FRACTION * thumbnail.size

    def _has_unexplained_change(self, thumbnail: np.ndarray, coverage: np.ndarray) -> bool:
        """Return whether something outside the masks moved, other than with the whole image."""
        is_changed = _find_changes(thumbnail, self._thumbnail) & (1 - self._coverage)
        if self._total_shift.any():
            # The part that has newly come into view differs from the replicated border.
            matrix = np.column_stack([np.eye(2), self._total_shift])
            shifted = cv2.warpAffine(
                self._thumbnail, matrix, thumbnail.shape[::-1], borderMode=cv2.BORDER_REPLICATE
            )
            is_changed &= _find_changes(thumbnail, shifted)
        is_changed &= 1 - cv2.dilate(coverage | self._coverage, _MASK_MARGIN_KERNEL)
        return cv2.countNonZero(is_changed) > _MAX_UNEXPLAINED_FRACTION * thumbnail.size

    def _move_instances(self, flow: np.ndarray) -> Result:
        """`flow` has the thumbnail's shape, and its values are in image pixels."""
        result = self._result
        height, width = result.masks.image_size
        # For each thumbnail pixel, the keyframe's image coordinates that it came from.
        sources = cv2.multiply(_create_grid(*flow.shape[:2]) + 0.5, tuple(self._scale)) + flow
        max_motion = cv2.norm(flow, cv2.NORM_INF)
        factory = LazyMaskFactory(COVERAGE_THRESHOLD)
        warped_masks = {
            index: factory.create_mask(cells, (height, width))
            for index, template in enumerate(self._templates)
            if (cells := template.warp_cells(flow, sources, max_motion))
        }
        masks = {
            index: Mask(mask.runs, run_ops.compute_rect(mask.runs), (height, width))
            for index, mask in warped_masks.items()
            if mask.runs.size
        }
        edge_shifts = [
            np.subtract(masks[index].rect, self._templates[index].rect) for index in masks
        ]
        moved = replace(
            result[np.array(list(masks), int)], masks=Masks(masks.values(), (height, width))
        )
        xyxy = (moved.xyxy + np.reshape(edge_shifts, (-1, 4))).clip(0, (width, height) * 2)
        xyxy[:, 2:] = np.maximum(xyxy[:, 2:], xyxy[:, :2])

        low_scores = result.low_score_detections
        if low_scores:
            cells = (boxes.compute_centers(low_scores.xyxy) / self._scale).astype(int)
            x, y = cells.clip(0, np.subtract(self._thumbnail.shape[::-1], 1)).T
            low_scores = replace(low_scores, xyxy=low_scores.xyxy - np.tile(flow[y, x], 2))
        return replace(moved, xyxy=xyxy.astype(np.float32), low_score_detections=low_scores)


def _draw_coverage(masks: Masks, scale: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return a uint8 thumbnail that is 1 in each pixel that a mask touches, and 0 elsewhere."""
    if not len(masks):
        return np.zeros(shape, np.uint8)
    columns, tops, bottoms = np.concatenate([mask.runs for mask in masks], axis=1)
    bottoms = np.minimum(np.ceil(bottoms / scale[1]), shape[0])
    runs = run_ops.pack_runs(columns / scale[0], np.floor(tops / scale[1]), bottoms)
    return run_ops.to_pixels(run_ops.compute_union(runs), (0, 0, shape[1], shape[0])).view(np.uint8)


def _compute_flow(image: np.ndarray, target: np.ndarray, initial_shift: np.ndarray) -> np.ndarray:
    """Return the (x, y) offset of each pixel of `image` to its match in `target`."""
    flow = np.empty((*image.shape, 2), np.float32)
    flow[..., 0], flow[..., 1] = initial_shift
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    return np.asarray(estimator.calc(image, target, flow))


@lru_cache(maxsize=8)
def _create_grid(height: int, width: int) -> np.ndarray:
    """Return float32 [height, width, 2]: the (x, y) index of each pixel."""
    return np.dstack(np.meshgrid(np.arange(width), np.arange(height))).astype(np.float32)


def _warp_image(
    image: np.ndarray, flow: np.ndarray, interpolation: int = cv2.INTER_LINEAR
) -> np.ndarray:
    """Return the pixel of `image` at each position plus `flow`. Its border extends outwards."""
    x, y = cv2.split(flow + _create_grid(*flow.shape[:2]))
    return cv2.remap(image, x, y, interpolation, borderMode=cv2.BORDER_REPLICATE)


def _find_changes(image: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Return a uint8 image that is 1 where the two differ by more than noise and exposure."""
    difference = cv2.subtract(image, reference, dtype=cv2.CV_16S)
    samples = difference[::_MEDIAN_SAMPLE_STRIDE, ::_MEDIAN_SAMPLE_STRIDE].ravel()
    difference -= np.sort(samples)[len(samples) // 2]
    is_changed = (abs(difference) > _MIN_CHANGE_LEVELS).view(np.uint8)
    return cv2.morphologyEx(is_changed, cv2.MORPH_OPEN, _NOISE_KERNEL)
