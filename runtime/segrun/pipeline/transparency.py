"""Keeps instances out of an image's fully transparent pixels."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from segrun.masks import Mask, Masks, runs
from segrun.result import Result

# An instance with less of its mask visible is the silhouette of an erased region.
_MIN_VISIBLE_FRACTION = 0.1


def exclude_transparent_pixels(result: Result, is_transparent: NDArray[np.bool_] | None) -> Result:
    """Remove the pixels of `is_transparent` (height, width) from the masks of `result`.

    An instance whose mask is over 90% transparent is dropped.
    """
    if is_transparent is None:
        return result
    visible_masks = []
    is_kept = np.zeros(len(result), bool)
    for index, mask in enumerate(result.masks):
        left, top, right, bottom = mask.rect
        visible_pixels = mask.pixels & ~is_transparent[top:bottom, left:right]
        visible_runs = runs.from_pixels(visible_pixels, left, top)
        visible_mask = Mask(visible_runs, mask.rect, mask.image_size, mask.logits)
        visible_masks.append(visible_mask)
        is_kept[index] = visible_mask.area >= _MIN_VISIBLE_FRACTION * mask.area
    masks = Masks(visible_masks, result.masks.image_size)
    return replace(result, masks=masks)[is_kept]
