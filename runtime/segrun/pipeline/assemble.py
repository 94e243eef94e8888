"""Turns a network's coarse mask logits into masks at source size, each inside its own box."""

from functools import lru_cache

import numpy as np

from segrun.boxes import Rect, compute_sizes
from segrun.masks import Masks
from segrun.masks.lazy import LazyMaskFactory
from segrun.masks.logits import Logits, SampleAxis
from segrun.model import BoxMasks, Candidates, Letterbox, PastedMasks
from segrun.options import Settings

_MIN_BOX_SIDE_PIXELS = 1e-6


def assemble_masks(
    xyxy: np.ndarray,
    candidates: Candidates,
    letterbox: Letterbox,
    settings: Settings,
    factory: LazyMaskFactory,
    crop: bool = True,
) -> Masks:
    """Return the masks of `candidates`, whose boxes in source pixels are `xyxy` [n, 4].

    Unless `crop`, a mask may extend beyond its box. Raises `ModelError` for NaN logits.
    """
    height, width = letterbox.source
    if margin := settings.mask_margin:
        margins = compute_sizes(xyxy) * margin if margin < 1 else margin
        xyxy = np.concatenate([xyxy[:, :2] - margins, xyxy[:, 2:] + margins], 1)
        xyxy = xyxy.clip(0, (width, height, width, height))
    # A pixel belongs to a box if its centre does.
    rects = np.ceil(xyxy - 0.5).astype(int).tolist()
    threshold = settings.mask_logit_threshold
    masks = []
    for index, rect in enumerate(rects):
        if isinstance(candidates.masks, PastedMasks):
            logits = candidates.masks.paste(index, xyxy[index], letterbox.source)
        else:
            coefficients, maps = candidates.masks.get_terms(index)
            if isinstance(candidates.masks, BoxMasks):
                x, y = _map_to_box_cells(rect, xyxy[index].tolist(), maps.shape[1:])
            else:
                rows, columns, grid_letterbox = _find_image_cells(maps.shape[1:], letterbox)
                maps = maps[:, rows, columns]
                if not crop:
                    is_set = np.tensordot(coefficients, maps, 1) > threshold
                    rect = _expand_to_cells(rect, is_set, grid_letterbox)
                x, y = _map_to_canvas_cells(rect, grid_letterbox, maps.shape[1:])
            logits = Logits.from_prototypes(x, y, coefficients, maps)
        masks.append(factory.create_mask(logits, letterbox.source))
    return Masks(masks, letterbox.source)


@lru_cache(maxsize=32)
def _find_image_cells(
    grid_size: tuple[int, int], letterbox: Letterbox
) -> tuple[slice, slice, Letterbox]:
    """Return the rows and columns of the grid to sample, and `letterbox` relative to them.

    If the padding is whole cells, they are left out. As in ultralytics, their logits then do not
    blend into the image's border.
    """
    top, left = letterbox.offset
    height, width = letterbox.scaled
    stride = letterbox.canvas[0] // grid_size[0]
    is_uniform = letterbox.canvas == (stride * grid_size[0], stride * grid_size[1])
    if not is_uniform or any(length % stride for length in (top, left, height, width)):
        return slice(None), slice(None), letterbox
    rows = slice(top // stride, (top + height) // stride)
    columns = slice(left // stride, (left + width) // stride)
    return rows, columns, Letterbox(letterbox.source, letterbox.scaled, letterbox.scaled)


def _map_to_canvas_cells(
    rect: Rect, letterbox: Letterbox, grid_size: tuple[int, ...]
) -> tuple[SampleAxis, SampleAxis]:
    """Return the (x, y) axes of `rect` on a grid of (rows, columns) that spans the canvas."""
    left, top, right, bottom = rect
    scale_y, scale_x = letterbox.scale
    offset_y, offset_x = letterbox.offset
    density_y = grid_size[0] / letterbox.canvas[0]
    density_x = grid_size[1] / letterbox.canvas[1]
    return (
        _create_axis(left, right, scale_x * density_x, offset_x * density_x),
        _create_axis(top, bottom, scale_y * density_y, offset_y * density_y),
    )


def _map_to_box_cells(
    rect: Rect, box: list[float], grid_size: tuple[int, ...]
) -> tuple[SampleAxis, SampleAxis]:
    """Return the (x, y) axes of `rect` on a grid of (rows, columns) that spans `box`."""
    left, top, right, bottom = rect
    x1, y1, x2, y2 = box
    step_x = grid_size[1] / max(x2 - x1, _MIN_BOX_SIDE_PIXELS)
    step_y = grid_size[0] / max(y2 - y1, _MIN_BOX_SIDE_PIXELS)
    return (
        _create_axis(left, right, step_x, -x1 * step_x),
        _create_axis(top, bottom, step_y, -y1 * step_y),
    )


def _create_axis(start: int, stop: int, step: float, origin: float) -> SampleAxis:
    """Source coordinate s is at `origin + s * step` on the grid, whose cell i covers [i, i + 1)."""
    return SampleAxis(start, max(start, stop), origin + (start + 0.5) * step - 0.5, step)


def _expand_to_cells(rect: Rect, is_set: np.ndarray, letterbox: Letterbox) -> Rect:
    height, width = letterbox.source
    x, y = _map_to_canvas_cells((0, 0, width, height), letterbox, is_set.shape)
    left, right = x.expand_to_cells(is_set.max(0), rect[0], rect[2])
    top, bottom = y.expand_to_cells(is_set.max(1), rect[1], rect[3])
    return left, top, right, bottom
