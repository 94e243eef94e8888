"""Network inputs, from an image or synthetic."""

import cv2
import numpy as np
from numpy.typing import NDArray

from segrun.model import Letterbox
from segrun.processing import preprocess_image

_ELLIPSE_COUNT = 12


def get_image_channel_count(network_channels: int) -> int:
    """Return the channel count of the images for a network. A grayscale one takes color images."""
    return 3 if network_channels == 1 else network_channels


def generate_image(height: int, width: int, seed: int = 0, channels: int = 3) -> NDArray[np.uint8]:
    """Return seeded ellipses on a gradient, which unlike noise give widely varying scores.

    The shape is [height, width, get_image_channel_count(channels)].
    """
    rng = np.random.default_rng(seed)
    band_count = get_image_channel_count(channels)
    layers = []
    for _ in range(0, band_count, 3):
        layer = cv2.resize(rng.integers(0, 256, (3, 3, 3), np.uint8), (width, height))
        for x, y, major_axis, minor_axis, angle in rng.random((_ELLIPSE_COUNT, 5)):
            centre = (x * width, y * height)
            axes = (major_axis * width / 2, minor_axis * height / 3)
            color = rng.integers(0, 256, 3).tolist()
            cv2.ellipse(layer, (centre, axes, angle * 180), color, cv2.FILLED)
        layers.append(layer)
    return np.ascontiguousarray(np.dstack(layers)[..., :band_count], np.uint8)


def to_input_tensor(image: np.ndarray, letterbox: Letterbox, channels: int) -> NDArray[np.float32]:
    """Letterbox a uint8 BGR `image` to float32 RGB in 0..1, [channels, *letterbox.canvas]."""
    tensor = np.empty((channels, *letterbox.canvas), np.float32)
    preprocess_image(image, letterbox, tensor)
    return tensor


def generate_batch(shape: tuple[int, ...]) -> NDArray[np.float32]:
    """Return a float32 input [batch, channels, height, width] of distinct generated images."""
    batch_size, channels, height, width = shape
    identity = Letterbox((height, width), (height, width), (height, width))
    images = (generate_image(height, width, seed, channels) for seed in range(batch_size))
    return np.stack([to_input_tensor(image, identity, channels) for image in images])
