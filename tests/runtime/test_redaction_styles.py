"""`--redact-style` and `--redact-background`."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrun.outputs.redact import REDACTION_FILTERS, Redactor, fill_image, pixelate_image
from tests.support import SCENE, run_command


def test_pixelation_leaves_one_color_per_cell(scene):
    cells = pixelate_image(scene, 80).reshape(6, 80, 8, 80, 3)
    assert (cells == cells[:, :1, :, :1]).all()
    expected = scene.reshape(6, 80, 8, 80, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(cells[:, 0, :, 0], expected, atol=1)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 80))
def test_uneven_cells_keep_the_shape_and_the_mean_color(height, width, cell_size):
    crop = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)[:height, :width]
    for redaction_filter in REDACTION_FILTERS.values():
        assert redaction_filter(crop, cell_size).shape == crop.shape
    pixelated = pixelate_image(crop, cell_size)
    np.testing.assert_allclose(pixelated.mean(axis=(0, 1)), crop.mean(axis=(0, 1)), atol=0.501)


@pytest.mark.parametrize("style", REDACTION_FILTERS)
def test_the_background_is_all_but_the_current_masks(model, scene, style):
    result = model(scene)
    redactor = Redactor(REDACTION_FILTERS[style], covers_background=True)
    is_instance = result.masks.dense().any(axis=0)
    redacted = redactor.redact_image(result)
    covered = redactor.redact_image(result[:0])
    np.testing.assert_array_equal(redacted, np.where(is_instance[..., None], scene, covered))
    np.testing.assert_array_equal(covered, REDACTION_FILTERS[style](scene, 48))


def test_the_flags_reach_the_output_and_must_match_on_resuming(model, sample):
    arguments = ["segrun", SCENE, "--model", sample, "--save", "redacted", "--redact-style", "fill"]
    for directory, flags in (("instances", []), ("background", ["--redact-background"])):
        run_command(*arguments, *flags, "-o", directory)
        expected = Redactor(fill_image, covers_background=bool(flags)).redact_image(model(SCENE))
        assert cv2.PSNR(cv2.imread(f"{directory}/redacted/{SCENE.name}"), expected) > 30
    stderr = run_command(*arguments[:-2], "-o", "instances", "--resume", status=2).stderr
    assert "redact_style fill, not blur" in stderr
