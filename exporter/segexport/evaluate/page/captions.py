"""Numbers an image's errors, as markers on the previews and as a list of text."""

import math
from dataclasses import dataclass
from itertools import product

from segexport.compare import Change
from segexport.evaluate.instances import Instances
from segexport.evaluate.review import ImageChanges, WorstImage

type Position = tuple[float, float]
"""x and y, as fractions of the image's width and height."""

_MAX_CAPTIONS = 30
# Markers snap to distinct cells of a grid, so that they do not overlap on a phone either.
_GRID_COLUMN_COUNT = 15
_MAX_GRID_ROW_COUNT = 60


@dataclass(frozen=True)
class Caption:
    """One error. A position is None on the side that has no instance."""

    verdict: str
    text: str
    reference_position: Position | None
    candidate_position: Position | None


def build_captions(image: WorstImage) -> list[Caption]:
    """Return captions for up to 30 errors: unpaired instances, then pairs by ascending IoU."""
    changes = image.changes
    errors = sorted(changes.errors, key=lambda error: error.iou)[:_MAX_CAPTIONS]
    reference_grid = _MarkerGrid(image.size, changes.reference)
    candidate_grid = _MarkerGrid(image.size, changes.candidate)
    return [
        Caption(
            verdict=error.verdict,
            text=_describe_error(error, changes),
            reference_position=reference_grid.allocate_position(error.reference),
            candidate_position=candidate_grid.allocate_position(error.candidate),
        )
        for error in errors
    ]


def _describe_error(error: Change, changes: ImageChanges) -> str:
    names = dict.fromkeys(filter(None, changes.get_classes(error)))
    text = " predicted as ".join(names)
    if error.candidate is not None:
        text += f", score {changes.candidate.scores[error.candidate]:.2f}"
    if error.iou:
        text += f", IoU {error.iou:.2f}"
    return text


class _MarkerGrid:
    def __init__(self, size: tuple[int, int], instances: Instances) -> None:
        self._height, self._width = size
        self._instances = instances
        row_count = max(1, _GRID_COLUMN_COUNT * self._height // self._width)
        row_count = min(row_count, _MAX_GRID_ROW_COUNT)
        self._cell_centers = [
            ((column + 0.5) / _GRID_COLUMN_COUNT, (row + 0.5) / row_count)
            for column, row in product(range(_GRID_COLUMN_COUNT), range(row_count))
        ]
        self._free_centers = list(self._cell_centers)

    def allocate_position(self, index: int | None) -> Position | None:
        """Return the free cell that is nearest to the top edge's center of instance `index`."""
        if index is None:
            return None
        x1, y1, x2, _ = self._instances.xyxy[index].tolist()
        anchor = (x1 + x2) / 2, y1
        if not self._free_centers:
            self._free_centers = list(self._cell_centers)
        position = min(
            self._free_centers,
            key=lambda cell: math.dist((cell[0] * self._width, cell[1] * self._height), anchor),
        )
        self._free_centers.remove(position)
        return position
