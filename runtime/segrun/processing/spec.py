"""The data with which a family tells a backend what to do before and after the network."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

PIXEL_SCALE = 1 / 255
"""A network's input is its pixels times this, before any mean and deviation apply."""
PADDING_VALUE = 114
"""The uint8 value of the letterbox's padding."""
PIXELS_INPUT = "pixels"
"""The input of a graph that normalizes on the device: uint8 [batch, height, width, channels]."""
OPTIONAL_INPUTS = {"conf": 0.0, "reach": 1e6}
"""The default file's other inputs, with the defaults that request every row and prototype."""

type Tensors = dict[str, np.ndarray]


def get_channel_order(channel_count: int) -> list[int]:
    """Return the image channel of each network channel: BGR becomes RGB, other bands stay."""
    return [2, 1, 0] if channel_count == 3 else list(range(channel_count))


@dataclass(frozen=True)
class TensorSpec:
    """A graph input or output. `shape` has None for a dynamic axis."""

    name: str
    dtype: type[np.generic]
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Preprocessing:
    """How a uint8 BGR image becomes the network's input. The defaults are YOLO's."""

    input_format: Literal["float_nchw", "float_chw", "uint8_hwc"] = "float_nchw"
    """The last two are one image with no batch axis. "uint8_hwc" is RGB, and is not resized."""
    interpolation: Literal["uint8", "float", "antialias"] = "uint8"
    """Bilinear resizing rounds to uint8, stays in float32, or stays in float32 and antialiases."""
    means: tuple[float, ...] = ()
    """Per network channel, subtracted after `PIXEL_SCALE`. Empty for none."""
    deviations: tuple[float, ...] = ()
    """Per network channel, the divisor after `means`."""

    @property
    def allows_uint8_input(self) -> bool:
        """Whether a device may take resized uint8 pixels, and apply `PIXEL_SCALE` itself."""
        return self == Preprocessing()


@dataclass(frozen=True)
class TopKSpec:
    """How to score a row of the detections, which are the first output with three axes.

    A row's score is the maximum of its `class_columns`, times its `objectness_column` if any.
    """

    row_axis: int
    class_columns: range
    objectness_column: int | None


@dataclass(frozen=True)
class ProcessingSpec:
    """What a backend must do before the network, and what it may do after it."""

    channels: int
    preprocessing: Preprocessing
    top_k: TopKSpec | None = None
    """If set, a backend may leave out rows that do not score above the `conf` input."""
