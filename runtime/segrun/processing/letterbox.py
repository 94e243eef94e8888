"""The transform between a source image and the network's input."""

from dataclasses import dataclass

import numpy as np


def round_up(length: int, stride: int) -> int:
    return -(-length // stride) * stride


@dataclass(frozen=True)
class Letterbox:
    """`source` is resized to `scaled` and centred on `canvas`. All three are (height, width).

    Coordinates are continuous: pixel i covers [i, i + 1).
    """

    source: tuple[int, int]
    scaled: tuple[int, int]
    canvas: tuple[int, int]

    @classmethod
    def fit(
        cls, source: tuple[int, int], imgsz: tuple[int, int], stride: int | None
    ) -> "Letterbox":
        """Fit `source` into `imgsz`, padded to multiples of `stride`, or without one to `imgsz`."""
        ratio = min(imgsz[0] / source[0], imgsz[1] / source[1])
        height = max(1, round(source[0] * ratio))
        width = max(1, round(source[1] * ratio))
        canvas = (round_up(height, stride), round_up(width, stride)) if stride else imgsz
        return cls(source, (height, width), canvas)

    @property
    def offset(self) -> tuple[int, int]:
        """The (top, left) padding, in canvas pixels."""
        return (self.canvas[0] - self.scaled[0]) // 2, (self.canvas[1] - self.scaled[1]) // 2

    @property
    def scale(self) -> tuple[float, float]:
        """Canvas pixels per source pixel, as (y, x)."""
        return self.scaled[0] / self.source[0], self.scaled[1] / self.source[1]

    def boxes_to_source(self, xyxy: np.ndarray) -> np.ndarray:
        """Return canvas boxes [n, 4] as float32 [n, 4] in source pixels, clipped to the image."""
        top, left = self.offset
        scale_y, scale_x = self.scale
        height, width = self.source
        boxes = (xyxy - (left, top, left, top)) / (scale_x, scale_y, scale_x, scale_y)
        clipped: np.ndarray = np.minimum(np.maximum(boxes, 0), (width, height, width, height))
        return clipped.astype(np.float32)
