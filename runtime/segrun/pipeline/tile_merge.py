"""Merges the detections of an object that crosses the borders between tiles of one size."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from segrun.boxes import Rect, compute_enclosing_box, intersect_rects, rects_overlap
from segrun.masks import Mask
from segrun.masks import runs as run_ops
from segrun.masks.intervals import count_shared_pixels
from segrun.masks.logits import Logits
from segrun.result import Result

# The mask IoU, or the covered fraction of a clipped mask, above which two detections are linked.
_MIN_MASK_OVERLAP = 0.5
# Masks fade out just before a tile's edge, so a box within this fraction of the tile size from
# the edge counts as clipped.
_EDGE_MARGIN_FRACTION = 0.02
# With few tiles, the overlap is so large that a tile can reach the next but one.
_MAX_NEIGHBOR_DISTANCE_TILES = 2


class Tile(NamedTuple):
    """One tile of the grid for the tile size `size`. All lengths are in pixels."""

    size: int
    row: int
    column: int
    rect: Rect
    image_size: tuple[int, int]
    """(height, width) of the whole image."""

    def crop_image(self, image: np.ndarray) -> np.ndarray:
        """Return this tile's view of the whole `image`."""
        left, top, right, bottom = self.rect
        return image[top:bottom, left:right]

    def translate_boxes(self, xyxy: np.ndarray) -> np.ndarray:
        """Convert boxes [n, 4] from tile coordinates to image coordinates."""
        left, top, _, _ = self.rect
        translated: np.ndarray = xyxy + np.array([left, top, left, top])
        return translated

    def find_clipped_boxes(self, xyxy: np.ndarray) -> np.ndarray:
        """Return bool [n]: which boxes, in image coordinates, touch an edge inside the image."""
        height, width = self.image_size
        is_inner_edge = np.not_equal(self.rect, (0, 0, width, height))
        is_at_edge = abs(xyxy - self.rect) <= _EDGE_MARGIN_FRACTION * self.size
        return np.asarray((is_inner_edge & is_at_edge).any(axis=1))


@dataclass(eq=False)
class TileDetection:
    """An instance as detected in one tile, in image coordinates."""

    xyxy: list[float]
    confidence: float
    class_id: int
    runs: np.ndarray
    logits: Logits
    tile: Tile
    is_clipped: bool


class _Link(NamedTuple):
    """Two detections of the same object, and their mask IoU where their tiles overlap."""

    iou: float
    first: TileDetection
    second: TileDetection


class _BestMatch(NamedTuple):
    iou: float
    covered_fraction: float
    partner: TileDetection


@dataclass(frozen=True)
class MergedInstance:
    """An instance as detected at one tile size, in image coordinates."""

    xyxy: tuple[float, float, float, float]
    confidence: float
    class_id: int
    mask: Mask
    is_clipped: bool
    """Whether it was clipped in every tile that detected it."""

    @cached_property
    def area(self) -> int:
        return self.mask.area

    @property
    def longer_side(self) -> float:
        left, top, right, bottom = self.xyxy
        return max(right - left, bottom - top)


def extract_detections(result: Result, tile: Tile) -> list[TileDetection]:
    """Return the instances of the tile's `result`, except those with an empty mask."""
    left, top, _, _ = tile.rect
    run_offset = np.array([[left], [top], [top]], np.int32)
    xyxy = tile.translate_boxes(result.xyxy)
    is_clipped = tile.find_clipped_boxes(xyxy)
    return [
        TileDetection(
            xyxy=xyxy[index].tolist(),
            confidence=float(result.confidence[index]),
            class_id=int(result.class_id[index]),
            runs=mask.runs + run_offset,
            logits=mask.logits[0].shift_origin(left, top),
            tile=tile,
            is_clipped=bool(is_clipped[index]),
        )
        for index, mask in enumerate(result.masks)
        if mask.runs.size
    ]


def merge_detections(
    detections_by_tile: Mapping[Tile, list[TileDetection]],
    image_size: tuple[int, int],
    agnostic: bool,
) -> list[MergedInstance]:
    """Return one instance per object, best first, from tiles of one size.

    With `agnostic`, detections of different classes can be merged.
    """
    links: list[_Link] = []
    for tile, neighbor in _find_neighbor_pairs(list(detections_by_tile)):
        overlap = intersect_rects(tile.rect, neighbor.rect)
        links += _link_detections(
            detections_by_tile[tile], detections_by_tile[neighbor], overlap, agnostic
        )
    detections = [detection for items in detections_by_tile.values() for detection in items]
    return [_merge_group(group, image_size) for group in _group_detections(detections, links)]


def _find_neighbor_pairs(tiles: list[Tile]) -> Iterator[tuple[Tile, Tile]]:
    """Yield each pair of tiles that may overlap, once."""
    tiles_by_position = {(tile.row, tile.column): tile for tile in tiles}
    distance = _MAX_NEIGHBOR_DISTANCE_TILES
    for (row, column), tile in tiles_by_position.items():
        rows = range(row, row + distance + 1)
        columns = range(column - distance, column + distance + 1)
        for position in product(rows, columns):
            if position > (row, column) and position in tiles_by_position:
                yield tile, tiles_by_position[position]


def _link_detections(
    first_detections: list[TileDetection],
    second_detections: list[TileDetection],
    overlap: Rect,
    agnostic: bool,
) -> Iterator[_Link]:
    """Link the detections of two tiles whose masks agree inside the tiles' `overlap`."""
    first_candidates = _select_overlapping(first_detections, overlap)
    second_candidates = _select_overlapping(second_detections, overlap)
    overlap_runs = {
        detection: run_ops.clip_to_rect(detection.runs, overlap)
        for detection in first_candidates + second_candidates
    }
    areas = {detection: run_ops.compute_area(runs) for detection, runs in overlap_runs.items()}
    best_matches: dict[TileDetection, _BestMatch] = {}
    for first, second, intersection in _find_intersections(
        first_candidates, second_candidates, overlap_runs, agnostic
    ):
        iou = intersection / (areas[first] + areas[second] - intersection)
        for detection, partner in ((first, second), (second, first)):
            if detection not in best_matches or iou > best_matches[detection].iou:
                best_matches[detection] = _BestMatch(iou, intersection / areas[detection], partner)

    for detection, match in best_matches.items():
        # A clipped detection may be a small part of its partner. Others must match mutually.
        is_mutual = best_matches[match.partner].partner is detection
        is_contained = detection.is_clipped and match.covered_fraction > _MIN_MASK_OVERLAP
        if is_contained or (is_mutual and match.iou > _MIN_MASK_OVERLAP):
            yield _Link(match.iou, detection, match.partner)


def _find_intersections(
    first_detections: list[TileDetection],
    second_detections: list[TileDetection],
    runs: Mapping[TileDetection, np.ndarray],
    agnostic: bool,
) -> Iterator[tuple[TileDetection, TileDetection, float]]:
    """Yield each pair of one class whose `runs` intersect, with the area of the intersection."""
    for first in first_detections:
        same_class = [
            second for second in second_detections if agnostic or first.class_id == second.class_id
        ]
        if partners := _select_overlapping(same_class, first.logits.rect):
            height, _ = first.tile.image_size
            areas = count_shared_pixels(runs[first], [runs[second] for second in partners], height)
            for second, area in zip(partners, areas, strict=True):
                if area:
                    yield first, second, area


def _select_overlapping(detections: list[TileDetection], rect: Rect) -> list[TileDetection]:
    return [detection for detection in detections if rects_overlap(detection.logits.rect, rect)]


@dataclass(eq=False)
class _Group:
    members: list[TileDetection]
    unclipped_tiles: set[Tile]
    """The tiles in which a member is not clipped."""


def _group_detections(
    detections: list[TileDetection], links: list[_Link]
) -> list[list[TileDetection]]:
    """Return the connected components. They, and the members of each, come best first."""
    group_by_detection = {
        detection: _Group([detection], set() if detection.is_clipped else {detection.tile})
        for detection in detections
    }
    for link in sorted(links, key=lambda link: -link.iou):
        # Union by size: otherwise an object that spans many tiles would take quadratic time.
        smaller, larger = sorted(
            (group_by_detection[link.first], group_by_detection[link.second]),
            key=lambda group: len(group.members),
        )
        # Two unclipped detections in one tile are two objects, whatever else links them.
        if smaller is not larger and larger.unclipped_tiles.isdisjoint(smaller.unclipped_tiles):
            larger.members += smaller.members
            larger.unclipped_tiles |= smaller.unclipped_tiles
            group_by_detection.update(dict.fromkeys(smaller.members, larger))

    sorted_members: dict[_Group, list[TileDetection]] = {}
    for detection in sorted(detections, key=lambda detection: -detection.confidence):
        sorted_members.setdefault(group_by_detection[detection], []).append(detection)
    return list(sorted_members.values())


def _merge_group(group: list[TileDetection], image_size: tuple[int, int]) -> MergedInstance:
    best = group[0]
    runs = (
        best.runs if len(group) == 1 else run_ops.compute_union(*(member.runs for member in group))
    )
    logits = tuple(member.logits for member in group)
    rect = compute_enclosing_box(member_logits.rect for member_logits in logits)
    return MergedInstance(
        xyxy=compute_enclosing_box(member.xyxy for member in group),
        confidence=best.confidence,
        class_id=best.class_id,
        mask=Mask(runs, rect, image_size, logits),
        is_clipped=all(member.is_clipped for member in group),
    )
