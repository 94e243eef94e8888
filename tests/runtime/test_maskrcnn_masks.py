"""A Mask R-CNN's masks are pasted as torchvision pastes them."""

import numpy as np
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.models.detection.roi_heads import paste_masks_in_image

from segrun.masks.lazy import LazyMaskFactory
from segrun.model import Candidates, Letterbox
from segrun.model.maskrcnn import PaddedBoxMasks
from segrun.options import Settings
from segrun.pipeline.assemble import assemble_masks

HEIGHT = 90
WIDTH = 140
IMAGE_SIZE = (HEIGHT, WIDTH)


def paste_masks(grids, xyxy, threshold):
    ones = np.ones(len(grids), int)
    candidates = Candidates(xyxy, ones, ones, PaddedBoxMasks(grids))
    settings = Settings(0.5, None, IMAGE_SIZE, mask_threshold=threshold)
    factory = LazyMaskFactory(settings.mask_logit_threshold)
    return assemble_masks(xyxy, candidates, Letterbox(*[IMAGE_SIZE] * 3), settings, factory)


def draw_interval(length):
    return st.lists(st.floats(0, length, width=32), min_size=2, max_size=2).map(sorted)


@example([0, WIDTH], [0, HEIGHT], 0.5, 0)
@example([WIDTH, WIDTH], [0, 0], 0.5, 0)
@given(draw_interval(WIDTH), draw_interval(HEIGHT), st.floats(0.1, 0.9), st.integers(0, 99))
def test_masks_and_probabilities_equal_torchvisions(x_range, y_range, threshold, seed):
    grids = np.random.default_rng(seed).random((1, 28, 28), np.float32)
    xyxy = np.array([x_range, y_range], np.float32).T.reshape(1, 4)
    pasted = paste_masks_in_image(torch.tensor(grids)[None], torch.tensor(xyxy), IMAGE_SIZE)
    expected = pasted[0, 0].numpy()

    [mask] = paste_masks(grids, xyxy, threshold)
    is_decided = abs(expected - threshold) > 1e-4
    np.testing.assert_array_equal(mask.dense()[is_decided], (expected > threshold)[is_decided])
    left, top, right, bottom = mask.rect
    np.testing.assert_allclose(mask.probabilities(), expected[top:bottom, left:right], atol=1e-4)
    # Tiling shifts them.
    np.testing.assert_array_equal(
        mask.logits[0].shift_origin(3, 5).sample(), mask.logits[0].sample()
    )


def test_a_mask_below_the_threshold_is_empty():
    grids = np.full((2, 28, 28), [[[0.4]], [[0.6]]], np.float32)
    masks = paste_masks(grids, np.array([[10, 10, 80, 80]] * 2, np.float32), threshold=0.5)
    assert [mask.is_empty for mask in masks] == [True, False]
