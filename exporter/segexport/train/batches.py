"""Loads labelled images as augmented training batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segexport.input_tensors import to_input_tensor
from segexport.labels import Dataset, Sample
from segexport.labels.rasterize import build_index_map, downsample_masks, rasterize_label
from segrun.model import Letterbox
from segrun.processing import PADDING_VALUE
from segrun.sources import load_image

_BATCH_SIZE = 16
_MIN_BOX_SIDE_PIXELS = 2
_MIN_VISIBLE_FRACTION = 0.2
_ZOOM_RANGE = (0.7, 1.3)
# Where the image's center lands, as a fraction of the canvas.
_CENTER_RANGE = (0.4, 0.6)
_BRIGHTNESS_RANGE = (0.7, 1.3)
_CHANNEL_GAIN_RANGE = (0.9, 1.1)


class Batch(NamedTuple):
    """The network's input, and the ground truth for `compute_losses`."""

    images: Tensor
    """float32 [batch, channels, height, width], from 0 to 1."""
    targets: Tensor
    """float32 [n, 6]: image index, class id, and normalized cx, cy, w and h."""
    index_maps: Tensor
    """int32 [batch, prototype height, prototype width]: k + 1 for an image's k-th target."""


@dataclass(frozen=True)
class BatchLoader:
    """`imgsz` is (height, width), and `prototype_stride` is input pixels per prototype cell."""

    dataset: Dataset
    imgsz: tuple[int, int]
    stride: int
    prototype_stride: int
    channels: int

    def __len__(self) -> int:
        return math.ceil(len(self.dataset.samples) / _BATCH_SIZE)

    def iterate_epoch(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield every sample once, shuffled. Raises InputError or LabelError for a bad image."""
        order = rng.permutation(len(self.dataset.samples))
        for indices in np.array_split(order, len(self)):
            yield self._load_batch([self.dataset.samples[index] for index in indices], rng)

    def _load_batch(self, samples: list[Sample], rng: np.random.Generator) -> Batch:
        letterboxes = [
            Letterbox.fit((sample.height, sample.width), self.imgsz, self.stride)
            for sample in samples
        ]
        height, width = np.max([letterbox.canvas for letterbox in letterboxes], axis=0).tolist()
        images = []
        targets = []
        index_maps = []
        for image_index, (sample, letterbox) in enumerate(zip(samples, letterboxes, strict=True)):
            transform = _draw_transform(sample, letterbox, (height, width), rng)
            images.append(self._augment_image(sample, transform, rng))
            rows, index_map = self._transform_labels(sample, transform)
            targets += [[image_index, *row] for row in rows]
            index_maps.append(index_map)
        return Batch(
            images=torch.from_numpy(np.stack(images)),
            targets=torch.tensor(targets, dtype=torch.float32).reshape(-1, 6),
            index_maps=torch.from_numpy(np.stack(index_maps)),
        )

    def _augment_image(
        self, sample: Sample, transform: "_Transform", rng: np.random.Generator
    ) -> NDArray[np.float32]:
        image = load_image(sample.path)
        sample.check_size(image)
        gains = rng.uniform(*_BRIGHTNESS_RANGE) * rng.uniform(*_CHANNEL_GAIN_RANGE, size=3)
        tinted = np.asarray(cv2.transform(image, np.diag(gains)), np.uint8)
        warped = transform.warp_image(tinted, PADDING_VALUE)
        identity = Letterbox(transform.canvas_size, transform.canvas_size, transform.canvas_size)
        return to_input_tensor(warped, identity, self.channels)

    def _transform_labels(
        self, sample: Sample, transform: "_Transform"
    ) -> tuple[list[list[float]], NDArray[np.int32]]:
        """Return a row of class id and normalized box per visible label, and their index map."""
        canvas_xy = np.array(transform.canvas_size[::-1])
        rows = []
        masks = []
        for label in sample.labels:
            corners = np.reshape(label.get_box(), (2, 2)) * transform.scale + transform.shift
            full_area = abs(corners[1] - corners[0]).prod()
            top_left, bottom_right = np.sort(corners, axis=0).clip(0, canvas_xy)
            visible_size = bottom_right - top_left
            is_visible = visible_size.prod() >= _MIN_VISIBLE_FRACTION * full_area
            if label.is_crowd or not is_visible or visible_size.min() < _MIN_BOX_SIDE_PIXELS:
                continue
            center = (top_left + bottom_right) / 2
            class_id = self.dataset.names.index(label.name)
            rows.append([class_id, *center / canvas_xy, *visible_size / canvas_xy])
            mask = rasterize_label(label, sample.height, sample.width)
            masks.append(transform.warp_image(mask, padding_value=0))
        small_masks = downsample_masks(masks, transform.canvas_size, self.prototype_stride)
        return rows, build_index_map(small_masks)


@dataclass(frozen=True)
class _Transform:
    """Maps source (x, y) to `scale * (x, y) + shift` on a canvas of (height, width) pixels."""

    scale: NDArray[np.float64]
    shift: NDArray[np.float64]
    canvas_size: tuple[int, int]

    def warp_image(self, image: NDArray[np.uint8], padding_value: int) -> NDArray[np.uint8]:
        # OpenCV's coordinates refer to pixel centers, and those of labels to pixel corners.
        matrix = np.column_stack([np.diag(self.scale), self.shift + (self.scale - 1) / 2])
        border = (padding_value,) * 3
        warped = cv2.warpAffine(image, matrix, self.canvas_size[::-1], borderValue=border)
        return np.asarray(warped, np.uint8)


def _draw_transform(
    sample: Sample, letterbox: Letterbox, canvas_size: tuple[int, int], rng: np.random.Generator
) -> _Transform:
    """Draw a random zoom, horizontal flip and shift."""
    zoom = rng.uniform(*_ZOOM_RANGE)
    flip = rng.choice([-1, 1])
    scale = np.array(letterbox.scale[::-1]) * zoom * (flip, 1)
    center = np.array(canvas_size[::-1]) * rng.uniform(*_CENTER_RANGE, size=2)
    return _Transform(scale, center - scale * (sample.width, sample.height) / 2, canvas_size)
