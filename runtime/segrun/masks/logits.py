"""An instance's mask logits under its box, and their bilinear sampling at source pixels."""

import math
from typing import NamedTuple

import numpy as np

from segrun.boxes import Rect
from segrun.errors import ModelError

# Far above the rounding errors of `compute_runs`.
_CERTAIN_LOGIT_MARGIN = 0.01
_MAX_PROBABILITY_MARGIN = 1 - 1e-6


def check_finite(*outputs: np.ndarray) -> None:
    """Raise a `ModelError` if any value is NaN or infinite."""
    if not all(np.isfinite(values).all() for values in outputs):
        raise ModelError(
            "The model returned values that are NaN or infinite. If the file is FP16, it has "
            "overflowed: export it in FP32."
        )


def convert_to_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return the inverse of the sigmoid, kept finite at 0 and 1."""
    margins = (2 * probabilities - 1).clip(-_MAX_PROBABILITY_MARGIN, _MAX_PROBABILITY_MARGIN)
    logits: np.ndarray = 2 * np.arctanh(margins)
    return logits


class SampleAxis(NamedTuple):
    """Source pixels `start` to `stop`. The i-th is centred on cell `first_cell + i * step`."""

    start: int
    stop: int
    first_cell: float
    step: float

    def crop_cells(self, cell_count: int) -> tuple[slice, "SampleAxis"]:
        """Return the cells that these pixels read, and this axis relative to those cells."""
        start, stop, first_cell, step = self
        last_cell = first_cell + max(stop - start - 1, 0) * step
        low = min(max(math.floor(first_cell), 0), cell_count - 1)
        high = min(max(math.floor(last_cell) + 2, low + 1), cell_count)
        return slice(low, high), SampleAxis(start, stop, first_cell - low, step)

    def expand_to_cells(self, is_set: np.ndarray, start: int, stop: int) -> tuple[int, int]:
        """Return pixels `start` to `stop`, widened to all pixels that read a cell that `is_set`."""
        cells = np.flatnonzero(is_set)
        if not len(cells):
            return start, stop
        low = math.ceil(self.start + (cells[0] - 1 - self.first_cell) / self.step)
        high = math.ceil(self.start + (cells[-1] + 1 - self.first_cell) / self.step)
        return min(start, max(low, self.start)), max(stop, min(high, self.stop))

    def locate_nearest_pixel(self, cell: int, cell_count: int) -> tuple[int, int, float]:
        """Return the two cells that the pixel nearest to `cell` reads, and the second's weight.

        The axis must have pixels.
        """
        index = round((cell - self.first_cell) / self.step)
        position = self.first_cell + min(max(index, 0), self.stop - self.start - 1) * self.step
        position = min(max(position, 0), cell_count - 1)
        low = int(position)
        return low, min(low + 1, cell_count - 1), position - low

    def shift(self, offset: int) -> "SampleAxis":
        return SampleAxis(self.start + offset, self.stop + offset, self.first_cell, self.step)

    def interpolate(self, values: np.ndarray) -> np.ndarray:
        """Interpolate [cells, n] to [pixels, n]. The end cells extend outwards."""
        positions = np.arange(self.stop - self.start) * self.step + self.first_cell
        positions = np.minimum(np.maximum(positions, 0), len(values) - 1)
        cells = positions.astype(np.intp)
        slopes = np.zeros(values.shape, values.dtype)
        np.subtract(values[1:], values[:-1], out=slopes[:-1])
        result = slopes.take(cells, 0)
        result *= (positions - cells).astype(values.dtype)[:, None]
        result += values.take(cells, 0)
        return result


class Logits(NamedTuple):
    """`cells` is float32 [columns, rows]: transposed, because runs go down the columns."""

    cells: np.ndarray
    x: SampleAxis
    y: SampleAxis

    @classmethod
    def from_prototypes(
        cls, x: SampleAxis, y: SampleAxis, coefficients: np.ndarray, prototypes: np.ndarray
    ) -> "Logits":
        """Combine `prototypes` [k, rows, columns] in only the cells that the axes' pixels read."""
        rows, y = y.crop_cells(prototypes.shape[1])
        columns, x = x.crop_cells(prototypes.shape[2])
        # One small product per row: a large one would wake BLAS's threads, which then spin.
        cells = coefficients @ prototypes[:, rows, columns].transpose(1, 0, 2)
        check_finite(cells)
        return cls(cells.T, x, y)

    @property
    def rect(self) -> Rect:
        return self.x.start, self.y.start, self.x.stop, self.y.stop

    def shift_origin(self, right: int, down: int) -> "Logits":
        return Logits(self.cells, self.x.shift(right), self.y.shift(down))

    def sample(self) -> np.ndarray:
        """Return the logit at every pixel of the box: float32 [height, width]."""
        return self.y.interpolate(self.x.interpolate(self.cells).T)

    def convert_threshold(self, threshold: float) -> float:
        """Return the logit `threshold` in the unit of `cells`."""
        return threshold

    def has_certain_pixel(self, threshold: float) -> bool:
        """Return whether the pixel at the peak is clearly above `threshold`. Others may be too."""
        if self.x.start == self.x.stop or self.y.start == self.y.stop:
            return False
        column_count, row_count = self.cells.shape
        row, column = divmod(int(self.cells.T.argmax()), column_count)
        left, right, x_weight = self.x.locate_nearest_pixel(column, column_count)
        top, bottom, y_weight = self.y.locate_nearest_pixel(row, row_count)
        get_cell = self.cells.item
        upper = get_cell(left, top) * (1 - x_weight) + get_cell(right, top) * x_weight
        lower = get_cell(left, bottom) * (1 - x_weight) + get_cell(right, bottom) * x_weight
        value: float = upper * (1 - y_weight) + lower * y_weight
        return value > self.convert_threshold(threshold) + _CERTAIN_LOGIT_MARGIN
