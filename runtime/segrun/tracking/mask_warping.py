"""Warps masks by a flow field, at a cost that does not follow their area."""

import cv2
import numpy as np

from segrun.masks import Mask
from segrun.masks import runs as run_ops
from segrun.masks.logits import Logits, SampleAxis

COVERAGE_THRESHOLD = 127.5
"""The value of a template, and of its warped cells, at the mask's outline."""

# As many as a model's prototypes have across the whole image.
_MAX_TEMPLATE_SIDE_CELLS = 160
# Where the border cuts off an object, its mask often ends a few pixels short of it. That gap is at
# most this many cells of the flow, and this fraction of the mask's side.
_BORDER_CELLS = 2
_MAX_BORDER_FRACTION = 0.25


class MaskTemplate:
    """A mask that has pixels, as the covered fraction of each cell of a grid under it."""

    def __init__(self, mask: Mask, flow_scale: np.ndarray) -> None:
        """`flow_scale` is the (x, y) image pixels per cell of the flow."""
        self.rect = run_ops.compute_rect(mask.runs)
        self._flow_scale = flow_scale
        self._image_size = np.array(mask.image_size[::-1])
        low, high = np.reshape(self.rect, (2, 2))
        self._stride = int(np.ceil(max(high - low) / _MAX_TEMPLATE_SIDE_CELLS))
        # Empty cells end the mask. At the border the object continues, so its edge is replicated.
        margin = np.minimum(_BORDER_CELLS * flow_scale, _MAX_BORDER_FRACTION * (high - low))
        self._is_clipped = np.array([low <= margin, high >= self._image_size - margin])
        self._low = np.where(self._is_clipped[0], low, low - self._stride)
        self._high = np.where(self._is_clipped[1], high, high + self._stride)
        rect = (*self._low.tolist(), *self._high.tolist())
        pixels = run_ops.to_pixels(mask.runs, rect)
        size = -((self._low - self._high) // self._stride)
        self._cell_size = (self._high - self._low) / size
        self._cells = cv2.resize(
            pixels.view(np.uint8) * np.uint8(255), size.tolist(), interpolation=cv2.INTER_AREA
        )

    def warp_cells(self, flow: np.ndarray, sources: np.ndarray, max_motion: float) -> Logits | None:
        """Return the cells that came from the mask, or None if it has left the image.

        Args:
            flow: float32 [rows, columns, 2]: each cell's offset to its source, in image pixels.
            sources: Like `flow`, but the sources' coordinates.
            max_motion: The largest absolute value in `flow`.
        """
        scale = self._flow_scale
        low = np.where(self._is_clipped[0], -max_motion, self._low) - scale
        high = np.where(self._is_clipped[1], self._image_size + max_motion, self._high) + scale
        search_left, search_top = ((low - max_motion) / scale).astype(int).clip(0)
        search_right, search_bottom = ((high + max_motion) / scale).astype(int) + 1
        window = sources[search_top:search_bottom, search_left:search_right]
        x, y, column_count, row_count = cv2.boundingRect(cv2.inRange(window, low, high))
        if not column_count:
            return None

        x, y = x + search_left, y + search_top
        corners = np.round([(x, y), (x + column_count, y + row_count)] * scale).astype(int)
        size = -((corners[0] - corners[1]) // self._stride)
        cell_size = (corners[1] - corners[0]) / size
        maps = cv2.split(cv2.resize(flow[y : y + row_count, x : x + column_count], size.tolist()))
        axes = []
        gaps = []
        for axis, offsets in enumerate(maps):
            start, stop = corners[:, axis].tolist()
            centers = start + (np.arange(size[axis]) + 0.5) * cell_size[axis]
            if self._is_clipped[:, axis].any():
                gaps.append(self._find_border_gap(axis, np.expand_dims(centers, axis), offsets))
            # From image coordinates to indices of the template's cells.
            centers -= self._low[axis] + self._cell_size[axis] / 2
            offsets += np.expand_dims(centers.astype(np.float32), axis)
            np.divide(offsets, np.float32(self._cell_size[axis]), out=offsets)
            step = 1 / cell_size[axis]
            axes.append(SampleAxis(start, stop, (step - 1) / 2, step))
        cells = cv2.remap(
            self._cells, maps[0], maps[1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )
        for is_in_gap in gaps:
            cells[is_in_gap] = 0
        return Logits(cells.T.astype(np.float32), *axes)

    def _find_border_gap(self, axis: int, centers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return the cells beyond the mask's ends on `axis` whose sources are beyond them too.

        They stay empty, so that a stationary object near the border does not grow towards it.
        """
        low, high = self.rect[axis::2]
        sources = centers + offsets
        is_in_gap: np.ndarray = np.maximum(centers, sources) < low
        is_in_gap |= np.minimum(centers, sources) > high
        return is_in_gap
