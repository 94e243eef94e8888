"""Segments a large image in overlapping tiles, at each scale from the tile to the whole image."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import product

import numpy as np

from segrun import boxes
from segrun.errors import InputError
from segrun.masks import Masks
from segrun.options import Settings
from segrun.pipeline.nms import apply_nms
from segrun.pipeline.scales import select_across_scales
from segrun.pipeline.tile_merge import Tile, TileDetection, extract_detections, merge_detections
from segrun.result import LowScoreDetections, Result

MAX_TILE_COUNT = 20_000

_MIN_OVERLAP_FRACTION = 0.2
# A scale detects objects from about a tenth to a half of its tile size.
_MAX_SCALE_RATIO = 4.5
# A sparse sample rejects most non-blank tiles without reading all of their pixels.
_BLANK_SAMPLE_STRIDE = 37
# Two boxes from different tiles with a higher IoU are the same object.
_DUPLICATE_IOU = 0.5


def compute_tile_offsets(length: int, tile_size: int) -> list[int]:
    """Return evenly spaced offsets of tiles that cover `length` pixels and overlap by 20%."""
    last_offset = max(length - tile_size, 0)
    max_stride = tile_size * (1 - _MIN_OVERLAP_FRACTION)
    tile_count = math.ceil(last_offset / max_stride) + 1
    return [round(offset) for offset in np.linspace(0, last_offset, tile_count).tolist()]


def compute_tile_sizes(requested_sizes: Sequence[int], longer_side: int) -> list[int]:
    """Return ascending tile sizes in pixels, the last of which is the image's `longer_side`.

    A single requested size is extended with intermediate sizes, in equal ratios.
    """
    sizes = sorted({size for size in requested_sizes if size < longer_side})
    if len(requested_sizes) == 1 and sizes:
        scale_count = math.ceil(math.log(longer_side / sizes[0], _MAX_SCALE_RATIO))
        progression = np.geomspace(sizes[0], longer_side, scale_count, endpoint=False)
        sizes = [round(size) for size in progression.tolist()]
    return [*sizes, longer_side]


def predict_tiled(
    predict_images: Callable[[list[np.ndarray]], Iterable[Result]],
    image: np.ndarray,
    settings: Settings,
) -> Result:
    """Return one result for the uint8 [height, width, channels] `image`.

    `predict_images` is called once, with all tiles that are not blank. Raises `InputError` if
    one scale needs more than `MAX_TILE_COUNT` tiles.
    """
    image_size = image.shape[:2]
    tile_sizes = compute_tile_sizes(settings.tile or (), max(image_size))
    all_tiles = [tile for size in tile_sizes for tile in _create_tiles(image_size, size)]
    tiles = [tile for tile in all_tiles if not _is_blank(tile.crop_image(image))]

    detections_by_size: dict[int, dict[Tile, list[TileDetection]]] = {
        size: {} for size in tile_sizes
    }
    low_score_parts = []
    names: dict[int, str] = {}
    timings: Counter[str] = Counter()
    is_truncated = False
    tile_results = predict_images([tile.crop_image(image) for tile in tiles])
    for tile, result in zip(tiles, tile_results, strict=True):
        detections_by_size[tile.size][tile] = extract_detections(result, tile)
        if result.low_score_detections:
            low_score_parts.append(_extract_low_scores(result.low_score_detections, tile))
        names |= result.names
        timings.update(result.timings)
        is_truncated |= result.truncated

    instances_by_size = {
        size: merge_detections(detections, image_size, settings.agnostic)
        for size, detections in detections_by_size.items()
    }
    selected = select_across_scales(instances_by_size, settings.agnostic)
    instances = selected[: settings.max_det]
    xyxy = np.array([instance.xyxy for instance in instances], np.float32).reshape(-1, 4)
    class_id = np.array([instance.class_id for instance in instances], np.int64)
    return Result(
        xyxy=xyxy,
        confidence=np.array([instance.confidence for instance in instances], np.float32),
        class_id=class_id,
        masks=Masks((instance.mask for instance in instances), image_size),
        names=names,
        image=image,
        truncated=is_truncated or len(selected) > len(instances),
        timings=dict(timings),
        low_score_detections=_merge_low_scores(low_score_parts, xyxy, class_id, settings),
    )


def _create_tiles(image_size: tuple[int, int], tile_size: int) -> list[Tile]:
    height, width = image_size
    tops = compute_tile_offsets(height, tile_size)
    lefts = compute_tile_offsets(width, tile_size)
    tile_count = len(tops) * len(lefts)
    if tile_count > MAX_TILE_COUNT:
        raise InputError(
            f"An image of {width}x{height} needs {tile_count:,} tiles of {tile_size} pixels, and "
            f"the limit is {MAX_TILE_COUNT:,}. Give a larger --tile."
        )
    tiles = []
    for (row, top), (column, left) in product(enumerate(tops), enumerate(lefts)):
        rect = (left, top, min(left + tile_size, width), min(top + tile_size, height))
        tiles.append(Tile(tile_size, row, column, rect, image_size))
    return tiles


def _is_blank(pixels: np.ndarray) -> bool:
    """Return whether `pixels` has a single color, like the no-data margin of a map."""
    sample = pixels[::_BLANK_SAMPLE_STRIDE, ::_BLANK_SAMPLE_STRIDE]
    return all(
        (part == part[0]).all() and (part[0] == part[0, 0]).all() for part in (sample, pixels)
    )


def _extract_low_scores(detections: LowScoreDetections, tile: Tile) -> LowScoreDetections:
    """Return them in image coordinates, except clipped ones: a coarser scale sees those whole."""
    xyxy = tile.translate_boxes(detections.xyxy)
    translated = LowScoreDetections(xyxy, detections.confidence, detections.class_id)
    return translated.select(~tile.find_clipped_boxes(xyxy))


def _merge_low_scores(
    parts: list[LowScoreDetections],
    instance_boxes: np.ndarray,
    instance_class_id: np.ndarray,
    settings: Settings,
) -> LowScoreDetections | None:
    """Return one low-score detection for each object that is not among the instances."""
    if not parts:
        return None
    merged = LowScoreDetections.concatenate(parts)
    groups = np.zeros_like(merged.class_id) if settings.agnostic else merged.class_id
    kept_indices = apply_nms(
        merged.xyxy, merged.confidence, groups, _DUPLICATE_IOU, settings.max_det
    )
    merged = merged.select(kept_indices)
    is_duplicate = boxes.compute_iou(merged.xyxy[:, None], instance_boxes) > _DUPLICATE_IOU
    if not settings.agnostic:
        is_duplicate &= merged.class_id[:, None] == instance_class_id
    return merged.select(~is_duplicate.any(axis=1))
