import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from segrun import Mask, Segmenter
from segrun.drawing import draw_overlay, get_class_color
from segrun.drawing.captions import _render_caption
from tests.support import write_boxes_graph


def draw_captions(image_size, xyxy, colors):
    """Return a black image with only the captions of the boxes."""
    count = len(xyxy)
    empty_masks = [Mask(np.zeros((3, 0), np.int32), (0, 0, 0, 0), image_size)] * count
    image = np.zeros((*image_size, 3), np.uint8)
    return draw_overlay(
        image, np.array(xyxy, float), empty_masks, colors, ["chair 0.66"] * count, ()
    )


def predict_boxes(xyxy, side, names=("thing",)):
    """Return a result for a black square image, in which each box is filled by its mask."""
    logits = np.ones((side // 4, side // 4))
    model = Segmenter(write_boxes_graph("a.onnx", xyxy, logits, names))
    return model(np.zeros((side, side), np.uint8))


def test_the_overlay_tints_only_the_masks():
    result = predict_boxes([100, 100, 200, 200], 320)
    overlay = result.plot()
    assert overlay[150, 150] == pytest.approx(np.multiply(get_class_color(0), 0.45), abs=1)
    assert not overlay[210:].any()
    assert not result.image.any()


def test_colors_and_line_width_can_be_given():
    result = predict_boxes([100, 100, 200, 200], 320)
    row = result.plot("boxes", colors=(1, 2, 3), line_width=1)[150]
    wide_row = result.plot("boxes", colors=(1, 2, 3), line_width=9)[150]
    assert row[100].tolist() == [1, 2, 3]
    assert wide_row.any(axis=1).sum() > 3 * row.any(axis=1).sum()


@pytest.mark.parametrize("characters", ["사람", "人犬", "ひと", "αβ", "жд", "คน", "कम", "شب", "אב"])
def test_captions_have_glyphs_for_every_script(characters):
    first, second = (predict_boxes([9, 30, 60, 60], 64, [name]).plot() for name in characters)
    # A font without these glyphs would draw the same placeholder for both.
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("font_size", [12, 17, 36])
@pytest.mark.parametrize("caption", ["#17 traffic light 0.87", "T A V. j_ f("])
def test_a_caption_composed_of_words_equals_the_whole_text(caption, font_size):
    font = ImageFont.load_default(font_size)
    padding = font_size // 4
    size = (round(font.getlength(caption)) + 2 * padding, font_size + 2 * padding)
    expected = Image.new("RGB", size, (90, 20, 60))
    ImageDraw.Draw(expected).text((padding, size[1] / 2), caption, "white", font, anchor="lm")
    np.testing.assert_array_equal(_render_caption(caption, (90, 20, 60), font_size), expected)


def test_adjacent_instances_differ_in_color():
    result = predict_boxes([[40, 100, 120, 200], [120, 100, 200, 200], [240, 100, 300, 200]], 320)
    first, adjacent, distant = result.plot()[150, [80, 160, 270]].astype(int)
    assert abs(first - adjacent).max() > 25
    assert (first == distant).all()


def test_parts_can_be_selected():
    result = predict_boxes([40, 100, 120, 200], 320)
    assert not result.plot("masks")[:100].any()
    assert result.plot("labels")[:100].any()
    assert not result.plot(masks=False)[150, 80].any()
    assert result.plot(masks=False)[150, 40].any()


def test_captions_are_sized_for_small_instances_and_never_overlap():
    xyxy = [[1000, 1000, 1040, 1040], [1010, 1002, 1050, 1042]]
    colors = [(255, 0, 0), (0, 255, 0)]
    first_only = draw_captions((3000, 3000), xyxy[:1], colors[:1])
    both = draw_captions((3000, 3000), xyxy, colors)
    is_first_caption = first_only.any(axis=2)
    assert 12 < np.ptp(is_first_caption.nonzero()[0]) < 30
    assert np.array_equal(both[is_first_caption], first_only[is_first_caption])
    assert both.any(axis=2).sum() > 1.9 * is_first_caption.sum()


def test_captions_cover_neither_small_instances_nor_most_of_a_small_image():
    def compute_coverage(image_size, xyxy):
        return draw_captions(image_size, xyxy, [(255, 255, 0)] * len(xyxy)).any(axis=2)

    at_top_edge = (20, 0, 34, 14)
    large = (200, 200, 260, 300)
    above_large = (205, 186, 217, 198)
    coverage = compute_coverage((480, 640), [at_top_edge, large, above_large])
    assert coverage.sum() == 3 * compute_coverage((480, 640), [at_top_edge]).sum() > 0
    for left, top, right, bottom in (at_top_edge, above_large):
        assert not coverage[top:bottom, left:right].any()
    rows = [(0, top, 90, top + 20) for top in (0, 20, 40)]
    assert 0 < compute_coverage((64, 96), rows).mean() <= 0.25
