import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from segrun import boxes

CANVAS_SIDE = 12
intervals = st.lists(st.integers(0, CANVAS_SIDE), min_size=2, max_size=2).map(sorted)
rects = st.builds(lambda x, y: (x[0], y[0], x[1], y[1]), intervals, intervals)


def rasterize_rect(rect):
    left, top, right, bottom = rect
    pixels = np.zeros((CANVAS_SIDE, CANVAS_SIDE), bool)
    pixels[top:bottom, left:right] = True
    return pixels


@given(st.lists(rects, min_size=1, max_size=3), st.lists(rects, min_size=1, max_size=3))
def test_pairwise_overlap_equals_counting_pixels(first_rects, second_rects):
    first, second = np.array(first_rects)[:, None], np.array(second_rects)
    areas = boxes.compute_intersection_areas(first, second)
    iou = boxes.compute_iou(first, second)
    for row, column in np.ndindex(areas.shape):
        rect, other = first_rects[row], second_rects[column]
        intersection = (rasterize_rect(rect) & rasterize_rect(other)).sum()
        union = (rasterize_rect(rect) | rasterize_rect(other)).sum()
        assert areas[row, column] == intersection
        assert iou[row, column] == pytest.approx(intersection / max(union, 1))
        assert boxes.rects_overlap(rect, other) == (intersection > 0)


def test_conversions_and_enclosing_box():
    xyxy = np.array([[1.0, 2.0, 5.0, 10.0]])
    centers, sizes = boxes.compute_centers(xyxy), boxes.compute_sizes(xyxy)
    assert centers.tolist() == [[3, 6]]
    assert sizes.tolist() == [[4, 8]]
    assert boxes.create_boxes(centers, sizes).tolist() == xyxy.tolist()
    assert boxes.expand_boxes(xyxy, np.array([1.0])).tolist() == [[0, 1, 6, 11]]
    assert boxes.compute_enclosing_box([(1, 2, 5, 10), (0, 3, 4, 11)]) == (0, 2, 5, 11)
