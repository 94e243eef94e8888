"""Masks whose runs are computed when they are first read, several masks at a time."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from segrun.masks.crossings import compute_runs
from segrun.masks.logits import Logits
from segrun.masks.mask import Mask

# Bounds the temporary arrays, and the work that reading one mask can cause.
_MAX_GROUP_PIXEL_COLUMNS = 8192
_MAX_GROUP_SIZE = 32


class _MaskGroup:
    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self.members: list[Logits] = []
        self.pixel_column_count = 0

    @cached_property
    def runs(self) -> list[np.ndarray]:
        return compute_runs(self.members, self.threshold)


class LazyMask(Mask):
    """The pixels whose logits exceed a threshold. Once read or pickled, it leaves its group."""

    def __init__(self, group: _MaskGroup, index: int, image_size: tuple[int, int]) -> None:
        self.logits = (group.members[index],)
        self.rect = self.logits[0].rect
        self.image_size = image_size
        self._threshold = group.threshold
        self._group: _MaskGroup | None = group
        self._index = index

    def __reduce__(self) -> tuple[type[Mask], tuple[object, ...]]:
        return Mask, (self.runs, self.rect, self.image_size, self.logits)

    @cached_property
    def runs(self) -> NDArray[np.int32]:  # type: ignore[override]
        group, self._group = self._group, None
        # Without a group, another thread is reading this mask.
        return group.runs[self._index].copy() if group else self._compute_runs_alone()

    @property
    def is_empty(self) -> bool:
        """Whether it has no pixel. This does not compute the runs of its group."""
        if self.logits[0].has_certain_pixel(self._threshold):
            return False
        return not self._compute_runs_alone().size

    def _compute_runs_alone(self) -> NDArray[np.int32]:
        return compute_runs(self.logits, self._threshold)[0]


class LazyMaskFactory:
    """Groups consecutive masks, also of different images. Create all before reading any `runs`."""

    def __init__(self, threshold: float) -> None:
        self._group = _MaskGroup(threshold)

    def create_mask(self, logits: Logits, image_size: tuple[int, int]) -> LazyMask:
        group = self._group
        width = logits.x.stop - logits.x.start
        is_too_wide = group.pixel_column_count + width > _MAX_GROUP_PIXEL_COLUMNS
        if is_too_wide or len(group.members) == _MAX_GROUP_SIZE:
            group = self._group = _MaskGroup(group.threshold)
        group.members.append(logits)
        group.pixel_column_count += width
        return LazyMask(group, len(group.members) - 1, image_size)
