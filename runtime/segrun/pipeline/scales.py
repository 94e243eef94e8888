"""Selects each object once, from the tile size that suits it, and drops fragments of larger ones.

An object's preferred scale is the smallest tile size at which it covers at most 60% of a tile's
side. Instances from other scales compete with a reduced score.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product

from segrun.boxes import Rect, rects_overlap
from segrun.masks.intervals import count_shared_pixels
from segrun.pipeline.tile_merge import MergedInstance

_MAX_TILE_FRACTION = 0.6
# An unclipped instance below this fraction of its scale's minimum length is discarded.
_MIN_LENGTH_FRACTION = 0.7
_OVERSIZED_SCORE_FACTOR = 0.3
_UNDERSIZED_SCORE_FACTOR = 0.6
# The mask IoU above which instances from two scales are the same object.
_DUPLICATE_IOU = 0.3
_CROSS_CLASS_DUPLICATE_IOU = 0.8
# A fragment has this fraction of its area inside a coarser instance...
_MIN_CONTAINED_FRACTION = 0.6
# ...whose score is at least this fraction of the fragment's.
_MIN_CONTAINER_SCORE_RATIO = 0.7
_GRID_CELLS_PER_TILE_SIDE = 4

# Tile size, column and row.
type _GridCell = tuple[int, int, int]


@dataclass(eq=False)
class _Candidate:
    instance: MergedInstance
    tile_size: int
    score: float
    """The confidence, reduced outside the instance's preferred scale."""
    better_duplicates: list["_Candidate"] = field(default_factory=list)
    is_fragment: bool = False
    is_suppressed: bool = False


def select_across_scales(
    instances_by_tile_size: Mapping[int, list[MergedInstance]], agnostic: bool
) -> list[MergedInstance]:
    """Return one instance per object, best first. The tile sizes must be in ascending order."""
    candidates = list(_create_candidates(instances_by_tile_size))
    finer_by_coarse: dict[_Candidate, list[_Candidate]] = defaultdict(list)
    for fine, coarse in _find_overlapping_pairs(candidates, list(instances_by_tile_size)):
        finer_by_coarse[coarse].append(fine)
    for coarse, finer in finer_by_coarse.items():
        mask = coarse.instance.mask
        finer_runs = [fine.instance.mask.runs for fine in finer]
        intersections = count_shared_pixels(mask.runs, finer_runs, mask.image_size[0])
        for fine, intersection in zip(finer, intersections, strict=True):
            _compare_candidates(fine, coarse, intersection, agnostic)
    for candidate in sorted(candidates, key=lambda candidate: -candidate.score):
        candidate.is_suppressed = not all(
            duplicate.is_suppressed for duplicate in candidate.better_duplicates
        )
    selected = (
        candidate.instance
        for candidate in candidates
        if not (candidate.is_suppressed or candidate.is_fragment)
    )
    return sorted(selected, key=lambda instance: -instance.confidence)


def _create_candidates(
    instances_by_tile_size: Mapping[int, list[MergedInstance]],
) -> Iterator[_Candidate]:
    largest_tile_size = max(instances_by_tile_size)
    min_length = 0.0
    for tile_size, instances in instances_by_tile_size.items():
        max_length = math.inf if tile_size == largest_tile_size else _MAX_TILE_FRACTION * tile_size
        for instance in instances:
            length = instance.longer_side
            score = instance.confidence
            if length < min_length:
                if instance.is_clipped or length < _MIN_LENGTH_FRACTION * min_length:
                    continue  # If it exists, a finer scale detects it much better.
                score *= _UNDERSIZED_SCORE_FACTOR
            elif length > max_length:
                score *= _OVERSIZED_SCORE_FACTOR
            yield _Candidate(instance, tile_size, score)
        min_length = max_length


def _compare_candidates(
    fine: _Candidate, coarse: _Candidate, intersection: float, agnostic: bool
) -> None:
    """Record whether the two are duplicates, or `fine` is a fragment of `coarse`."""
    union = fine.instance.area + coarse.instance.area - intersection
    is_same_class = agnostic or fine.instance.class_id == coarse.instance.class_id
    duplicate_iou = _DUPLICATE_IOU if is_same_class else _CROSS_CLASS_DUPLICATE_IOU
    if intersection / union > duplicate_iou:
        if fine.score >= coarse.score:
            coarse.better_duplicates.append(fine)
        else:
            fine.better_duplicates.append(coarse)
    elif (
        (is_same_class or fine.instance.is_clipped)
        and intersection > _MIN_CONTAINED_FRACTION * fine.instance.area
        and coarse.score > _MIN_CONTAINER_SCORE_RATIO * fine.score
    ):
        fine.is_fragment = True


def _find_overlapping_pairs(
    candidates: list[_Candidate], tile_sizes: list[int]
) -> Iterator[tuple[_Candidate, _Candidate]]:
    """Yield each (finer, coarser) pair whose boxes overlap, using a spatial grid for each scale."""
    indices_by_cell: dict[_GridCell, list[int]] = defaultdict(list)
    for index, candidate in enumerate(candidates):
        if candidate.tile_size != tile_sizes[0]:
            for cell in _list_grid_cells(candidate.instance.mask.rect, candidate.tile_size):
                indices_by_cell[cell].append(index)

    for candidate in candidates:
        rect = candidate.instance.mask.rect
        nearby_indices: set[int] = set()
        for tile_size in tile_sizes:
            if tile_size > candidate.tile_size:
                for cell in _list_grid_cells(rect, tile_size):
                    nearby_indices.update(indices_by_cell.get(cell, ()))
        for index in sorted(nearby_indices):
            if rects_overlap(rect, candidates[index].instance.mask.rect):
                yield candidate, candidates[index]


def _list_grid_cells(rect: Rect, tile_size: int) -> Iterator[_GridCell]:
    left, top, right, bottom = (edge * _GRID_CELLS_PER_TILE_SIDE // tile_size for edge in rect)
    return product([tile_size], range(left, right + 1), range(top, bottom + 1))
