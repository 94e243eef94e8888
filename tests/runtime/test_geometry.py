"""The positions of masks and boxes, checked with graphs whose outputs are known."""

import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from segrun import Segmenter
from segrun.graph.device_processing import convert_to_pixels
from segrun.masks.lazy import LazyMaskFactory
from segrun.model import Candidates, Letterbox, PrototypeMasks
from segrun.options import Settings
from segrun.pipeline.assemble import assemble_masks
from segrun.processing import preprocess_image, preprocess_to_uint8
from tests.support import write_boxes_graph


def create_blank_image(height, width):
    return np.zeros((height, width, 3), np.uint8)


def compute_cell_centers(height, width):
    """Each prototype cell's centre, in input pixels."""
    return (np.mgrid[: height // 4, : width // 4] + 0.5) * 4


def segment_known_boxes(xyxy, logits, image, **options):
    return Segmenter(write_boxes_graph("known.onnx", xyxy, logits))(image, **options)


def test_letterbox_pads_evenly_with_the_odd_pixel_last():
    letterbox = Letterbox.fit((427, 640), (640, 640), 32)
    tensor = np.empty((3, *letterbox.canvas), np.float32)
    preprocess_image(np.full((427, 640, 3), (255, 0, 51), np.uint8), letterbox, tensor)
    assert (letterbox.canvas, letterbox.offset) == ((448, 640), (10, 0))
    assert np.allclose(tensor[:, :10], 114 / 255)
    assert np.allclose(tensor[:, -11:], 114 / 255)
    assert np.allclose(tensor[:, 10:-11].transpose(1, 2, 0), (0.2, 0, 1))


@given(
    st.sampled_from([(96, 192), (192, 99), (160, 320), (128, 256), (64, 20), (75, 41)]),
    st.sampled_from([1, 3, 5]),
    st.booleans(),
    st.sampled_from([32, None]),
)
def test_pixels_and_floats_both_hold_the_bilinear_resize(size, channels, is_strided, stride):
    image = np.random.default_rng(0).integers(0, 256, (*size, max(channels, 3)), np.uint8)
    image = image[:, ::-1] if is_strided else image
    letterbox = Letterbox.fit(size, (64, 64), stride)
    height, width = letterbox.scaled
    top, left = letterbox.offset
    source = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if channels == 1 else image
    expected = np.full((*letterbox.canvas, channels), 114, np.uint8)
    resized = cv2.resize(source, (width, height))
    expected[top : top + height, left : left + width] = np.atleast_3d(resized)

    pixels = np.empty_like(expected)
    floats = np.empty((channels, *letterbox.canvas), np.float32)
    preprocess_to_uint8(image, letterbox, pixels)
    preprocess_image(image, letterbox, floats)
    assert (pixels == expected).all()
    assert (convert_to_pixels(floats[None]) == expected).all()


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**32 - 1), st.floats(0.05, 0.95))
@example(height=108, width=192, seed=0, threshold=0.5)
@example(height=144, width=192, seed=1, threshold=0.5)
def test_masks_equal_bilinear_sampling_at_pixel_centers(height, width, seed, threshold):
    rng = np.random.default_rng(seed)
    letterbox = Letterbox.fit((height, width), (96, 96), 32)
    protos = rng.normal(size=(3, *np.array(letterbox.canvas) // 4)).astype(np.float32)
    coefficients = rng.normal(size=(2, 3)).astype(np.float32)
    xyxy = np.sort(rng.uniform(-0.2, 1.2, (2, 2, 2)), 1).reshape(2, 4).clip(0, 1) * (
        [width, height] * 2
    )
    candidates = Candidates(xyxy, None, None, PrototypeMasks(coefficients, protos))
    settings = Settings(0, None, (0, 0), mask_threshold=threshold)
    factory = LazyMaskFactory(settings.mask_logit_threshold)
    masks = assemble_masks(xyxy, candidates, letterbox, settings, factory)

    y, x = np.mgrid[:height, :width]
    grid = (np.dstack([x, y]) + 0.5) * letterbox.scale[::-1] + letterbox.offset[::-1]
    if not np.mod([letterbox.offset, letterbox.scaled], 4).any():
        # The padding is whole cells, so samples stop at the centres of the image's outer cells.
        first_center = np.add(letterbox.offset[::-1], 2)
        grid = grid.clip(first_center, first_center + letterbox.scaled[::-1] - 4)
    logits = torch.nn.functional.grid_sample(
        torch.tensor(np.tensordot(coefficients, protos, 1)).double()[None],
        torch.tensor(grid / letterbox.canvas[::-1] * 2 - 1)[None],
        padding_mode="border",
        align_corners=False,
    )[0]
    for mask, expected, (x1, y1, x2, y2) in zip(masks, logits.sigmoid().numpy(), xyxy, strict=True):
        inside = (x1 <= x + 0.5) & (x + 0.5 < x2) & (y1 <= y + 0.5) & (y + 0.5 < y2)
        is_unambiguous = abs(expected - threshold) > 1e-5
        assert (mask.dense() == (inside & (expected > threshold)))[is_unambiguous].all()
        np.testing.assert_allclose(mask.probabilities().ravel(), expected[inside], atol=1e-5)


@pytest.mark.parametrize(
    ("size", "canvas", "offset", "scale"),
    [
        ((427, 640), (448, 640), (10, 0), 1),
        ((640, 427), (640, 448), (0, 10), 1),
        ((396, 600), (224, 320), (6, 0), (211 / 396, 320 / 600)),
    ],
)
def test_an_edge_is_within_half_a_pixel_on_odd_padding(size, canvas, offset, scale):
    edge = np.array([101.3, 150.7])
    logits = np.minimum(*(edge[:, None, None] - compute_cell_centers(*canvas)))
    mask = (
        segment_known_boxes([0, 0, *canvas[::-1]], logits, create_blank_image(*size))
        .masks[0]
        .dense()
    )
    assert [mask[:, 5].sum(), mask[5].sum()] == pytest.approx((edge - offset) / scale, abs=0.5)


def test_a_disc_at_4k_is_smooth():
    y, x = compute_cell_centers(384, 640)
    [mask] = segment_known_boxes(
        [0, 0, 640, 384], 100 - np.hypot(x - 320, y - 192), create_blank_image(2160, 3840)
    ).masks
    [ring] = mask.polygons(exact=True)
    assert np.ptp(np.hypot(*(ring + 0.5 - (1920, 1080)).T)) < 1.5


@pytest.mark.parametrize(
    ("box", "clamped", "rect"),
    [
        ([0, 0, 64, 64], [0, 0, 64, 64], (0, 0, 64, 64)),
        ([-3, 10.2, 20.5, 70], [0, 10.2, 20.5, 64], (0, 10, 20, 64)),
        ([5, 5, 7, 7], [5, 5, 7, 7], (5, 5, 7, 7)),
    ],
)
def test_positive_logits_fill_exactly_the_clamped_box(box, clamped, rect):
    result = segment_known_boxes(box, np.ones((16, 16)), create_blank_image(64, 64))
    expected = np.zeros((64, 64), bool)
    expected[rect[1] : rect[3], rect[0] : rect[2]] = True
    assert result.xyxy[0] == pytest.approx(clamped, abs=1e-4)
    assert result.masks[0].rect == rect
    assert result.masks[0].pixels.all()
    assert (result.masks[0].dense() == expected).all()


@pytest.mark.parametrize(("box", "logit"), [([4, 4, 30, 20], -1), ([70, 5, 80, 9], 1)])
def test_negative_logits_or_a_box_outside_the_image_give_no_instance(box, logit):
    result = segment_known_boxes(box, np.full((16, 16), logit), create_blank_image(64, 64))
    assert len(result) == len(result.masks) == 0


@pytest.mark.parametrize(("margin", "rect"), [(0.25, (15, 18, 45, 30)), (4, (16, 16, 44, 32))])
def test_a_margin_grows_the_mask_but_not_the_box(margin, rect):
    result = segment_known_boxes(
        [20, 20, 40, 28], np.ones((16, 16)), create_blank_image(64, 64), mask_margin=margin
    )
    assert result.masks[0].rect == rect
    assert result.masks[0].pixels.all()
    assert result.xyxy.tolist() == [[20, 20, 40, 28]]


def create_box_grid(count):
    corners = np.mgrid[:40, :40].reshape(2, -1).T[:count] * 16
    return np.hstack([corners, corners + 15])


@pytest.mark.parametrize("count", [0, 1, 513, 1000, 1001])
def test_any_number_of_instances(count):
    result = segment_known_boxes(
        create_box_grid(count), np.ones((160, 160)), create_blank_image(64, 64)
    )
    expected_count = min(count, 1000)
    assert (result.xyxy.shape, result.class_id.shape) == ((expected_count, 4), (expected_count,))
    assert result.masks.dense().shape == (expected_count, 64, 64)
    assert result.truncated == result.to_dict().get("truncated", False) == (count > 1000)


def test_masks_of_a_large_image_stay_small():
    model = Segmenter(write_boxes_graph("known.onnx", create_box_grid(1000), np.ones((160, 160))))
    image = create_blank_image(3456, 3456)
    tracemalloc.start()
    record = model(image).to_dict()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(record["instances"]) == 1000
    assert peak < 2 * image.nbytes


def test_polygons_of_a_large_photo_have_tens_of_points():
    y, x = compute_cell_centers(480, 640)
    logits = 1 - np.hypot((x - 320) / 250, (y - 240) / 150)
    [mask] = segment_known_boxes([0, 0, 640, 480], logits, create_blank_image(3000, 4000)).masks
    [ring] = mask.polygons()
    [exact] = mask.polygons(exact=True)
    filled = cv2.fillPoly(np.zeros((3000, 4000), np.uint8), [ring], 1) > 0
    assert len(ring) < 100 < 1000 < len(exact)
    assert (filled & mask.dense()).sum() / (filled | mask.dense()).sum() >= 0.99
