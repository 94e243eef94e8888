"""Converts labels to the dense masks that the training loss reads."""

import cv2
import numpy as np
from numpy.typing import NDArray

from segexport.labels.dataset import Label
from segrun import Mask

_FOREGROUND = np.uint8(255)


def rasterize_label(label: Label, height: int, width: int) -> NDArray[np.uint8]:
    """Return the label's mask as [height, width], with values 0 and 255."""
    mask = Mask.from_rle(label.to_rle(height, width)).dense()
    return np.asarray(mask.view(np.uint8) * _FOREGROUND)


def downsample_masks(
    masks: list[NDArray[np.uint8]], size: tuple[int, int], factor: int
) -> NDArray[np.bool_]:
    """Reduce masks of `size` (height, width) to [n, height // factor, width // factor].

    A cell is set if at least half of its pixels were.
    """
    height = size[0] // factor
    width = size[1] // factor
    resized = [cv2.resize(mask, (width, height), interpolation=cv2.INTER_AREA) for mask in masks]
    return np.array(resized, np.uint8).reshape(-1, height, width) >= _FOREGROUND // 2


def build_index_map(masks: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Merge masks [n, height, width] into one map: k + 1 for instance k, 0 for the background.

    Where masks overlap, the smaller one takes the pixel.
    """
    index_map = np.zeros(masks.shape[1:], np.int32)
    areas = masks.sum(axis=(1, 2))
    for index in np.argsort(-areas, kind="stable"):
        index_map[masks[index]] = index + 1
    return index_map
