"""Runs, RLE and polygons, against plain arrays and pycocotools."""

import pickle

import cv2
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco

from segrun import InputError, Mask
from segrun.masks import Masks, runs
from segrun.masks.lazy import LazyMaskFactory
from segrun.masks.logits import Logits, SampleAxis
from segrun.masks.polygons import join_rings

BITMAPS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=14), fill=st.nothing())
BITMAP_PAIRS = arrays(bool, (2, 9, 7), fill=st.nothing())


def create_mask(pixels):
    return Mask(runs.from_pixels(pixels), (0, 0, *pixels.shape[::-1]), pixels.shape)


def fill_rings(rings, shape):
    return cv2.fillPoly(np.zeros(shape, np.uint8), rings, 1).astype(bool)


@given(BITMAPS)
@example(np.ones((3, 4), bool))
@example(np.zeros((3, 4), bool))
@example(np.pad(np.ones((700, 3), bool), ((5, 2000), (1500, 9))))
def test_rle_equals_pycocotools_and_round_trips(pixels):
    encoded = create_mask(pixels).rle()
    assert encoded["counts"].encode() == coco.encode(np.asfortranarray(pixels, np.uint8))["counts"]
    assert (Mask.from_rle(encoded).dense() == pixels).all()


@given(st.lists(arrays(bool, (3, 2)), max_size=6))
@example([np.ones((3, 2), bool), np.zeros((3, 2), bool)] * 2)
def test_masks_that_are_encoded_together_each_equal_pycocotools(bitmaps):
    encoded = Masks(map(create_mask, bitmaps), (3, 2)).encode_rles()
    expected = [coco.encode(np.asfortranarray(pixels, np.uint8))["counts"] for pixels in bitmaps]
    assert [each["counts"].encode() for each in encoded] == expected


@pytest.mark.parametrize(
    "counts", ["532", b"532", [5, 3, 2], (5, 1, 0, 2.0, 2), np.array([5, 3, 2])]
)
def test_rle_counts_may_be_text_bytes_or_numbers(counts):
    mask = Mask.from_rle({"size": [2, 5], "counts": counts})
    assert mask.dense().astype(int).tolist() == [[0, 0, 0, 1, 0], [0, 0, 1, 1, 0]]


@pytest.mark.parametrize(
    ("size", "counts", "cause"),
    [
        *(([2, 5], c, "add up") for c in ("", "53", "533", "<N", [], [5, 3, 3], "0PPPPPP4")),
        *(([2, 5], c, "truncated or damaged") for c in ("532P", "5" + "P" * 13 + "15")),
        *(([2, 5], c, "character") for c in ("53 2", "53r", "53\xe9", "\ud800")),
        *(([2, 5], c, "list of numbers") for c in (None, [12, -2], [5.5, 4.5], [[10]], [2**64])),
        *((size, ":", "size") for size in (None, [10], [-2, -5], [2.5, 4], "25", [2**20] * 2)),
        ([0, 0], "", "add up"),
        ([1, 400_000_000], [0, 400_000_000], "wide"),
    ],
)
def test_a_bad_rle_is_refused(size, counts, cause):
    with pytest.raises(InputError, match=cause):
        Mask.from_rle({"size": size, "counts": counts})


@pytest.mark.parametrize("encoded", [None, "532", [[0, 0, 1, 0, 1, 1]], {"size": [2, 5]}])
def test_a_value_that_is_not_an_rle_is_refused(encoded):
    with pytest.raises(InputError, match="dict with"):
        Mask.from_rle(encoded)


@given(BITMAP_PAIRS)
def test_set_operations_equal_those_on_arrays(pair):
    first, second = map(runs.from_pixels, pair)
    union = Mask(runs.compute_union(first, second), (0, 0, 7, 9), (9, 7))
    assert (union.pixels == pair.any(0)).all()
    assert union.rle() == create_mask(pair.any(0)).rle()
    assert runs.compute_intersection_area(first, second) == pair.all(0).sum()
    assert runs.compute_area(runs.clip_to_rect(first, (2, 3, 5, 8))) == pair[0, 3:8, 2:5].sum()


@given(BITMAPS)
def test_exact_polygons_fill_to_the_mask_and_joining_loses_nothing(pixels):
    if rings := create_mask(pixels).polygons(exact=True):
        assert (fill_rings(rings, pixels.shape) == pixels).all()
        assert len(join_rings(rings)) >= 3
        assert fill_rings([join_rings(rings)], pixels.shape)[pixels].all()
    else:
        assert not pixels.any()


def test_polygons_keep_parts_holes_and_islands():
    distance = np.hypot(*(np.mgrid[:200, :300] - 100))
    pixels = ((distance < 90) & (distance > 50)) | (distance < 20)
    pixels[20:60, 240:290] = True
    rings = create_mask(pixels).polygons()
    windings = [np.sign(cv2.contourArea(ring, oriented=True)) for ring in rings]
    assert sorted(windings) == [-1, -1, -1, 1]
    for filled in (fill_rings(rings, pixels.shape), fill_rings([join_rings(rings)], pixels.shape)):
        assert (filled & pixels).sum() / (filled | pixels).sum() > 0.985


def test_thousands_of_rings_are_joined_by_the_shortest_bridges():
    cell = np.pad(np.ones((3, 3), bool), (0, 3))
    pixels = np.tile(cell, (28, 83))
    rings = create_mask(pixels).polygons(exact=True)
    joined = join_rings(rings)
    assert len(rings) == 2324
    assert len(joined) == 4 * 2324 + 2 * 2323
    # Each bridge crosses one gap of three pixels.
    assert np.count_nonzero(fill_rings([joined], pixels.shape) != pixels) == 3 * 2323


def test_area_centroid_border_and_iou():
    pixels = np.zeros((6, 8), bool)
    pixels[1:3, 2:6] = True
    mask = create_mask(pixels)
    assert (mask.area, mask.centroid, mask.touches_border) == (8, (4, 2), False)
    assert all(
        create_mask(np.roll(pixels, *step)).touches_border for step in ((-1, 0), (3, 0), (2, 1))
    )
    assert mask.iou(create_mask(np.roll(pixels, 1, 0))) == pytest.approx(1 / 3)


@given(BITMAP_PAIRS)
def test_numpy_converts_masks_to_dense_arrays(pair):
    masks = Masks(map(create_mask, pair), (9, 7))
    np.testing.assert_array_equal(np.array(masks), pair, strict=True)
    np.testing.assert_array_equal(np.array(list(masks)), pair, strict=True)
    np.testing.assert_array_equal(np.asarray(masks[[1]], float), pair[1:] * 1.0, strict=True)
    assert np.array(masks[:0]).shape == (0, 9, 7)
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(masks, copy=False)


@given(seed=st.integers(0, 2**32 - 1))
def test_lazy_masks_of_any_sizes_equal_their_sampled_logits(seed):
    generator = np.random.default_rng(seed)
    factory = LazyMaskFactory(0.3)
    masks = []
    for _ in range(40):  # More than one group.
        x, y = (
            SampleAxis(
                3, 3 + int(generator.integers(12)), *generator.uniform((-2, 0.1), 3).tolist()
            )
            for _ in range(2)
        )
        maps = generator.normal(generator.normal(), 1, (1, 6, 7)).astype(np.float32)
        logits = Logits.from_prototypes(x, y, np.ones(1, np.float32), maps)
        masks.append(factory.create_mask(logits, (15, 15)))
    for mask in masks:
        margins = mask.logits[0].sample() - 0.3
        is_clear = abs(margins) > 1e-5
        np.testing.assert_array_equal(mask.pixels[is_clear], margins[is_clear] > 0)
        assert mask.is_empty == (mask.area == 0)


def test_a_pickled_lazy_mask_has_no_data_of_its_group():
    axis = SampleAxis(0, 8, 0, 0.25)
    factory = LazyMaskFactory(0)
    other_cells = np.full((3, 3), 7, np.float32)
    factory.create_mask(Logits(other_cells, axis, axis), (8, 8))
    data = pickle.dumps(factory.create_mask(Logits(other_cells / 7, axis, axis), (8, 8)))
    assert other_cells.tobytes() not in data
    assert pickle.loads(data).area == 64


def test_a_lazy_mask_with_a_clear_peak_computes_its_runs_only_when_read():
    axis = SampleAxis(0, 8, 0, 0.25)
    mask = LazyMaskFactory(0).create_mask(Logits(np.ones((3, 3), np.float32), axis, axis), (8, 8))
    assert not mask.is_empty
    assert "runs" not in vars(mask)
    assert mask.area == 64
