import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from segrun.pipeline.nms import apply_nms


def compute_reference_nms(xyxy, scores, groups, iou):
    kept, areas = [], (xyxy[:, 2:] - xyxy[:, :2]).prod(1)
    for index in np.argsort(-scores, kind="stable"):
        low = np.maximum(xyxy[kept, :2], xyxy[index, :2])
        high = np.minimum(xyxy[kept, 2:], xyxy[index, 2:])
        intersections = (high - low).clip(0).prod(1) * (groups[kept] == groups[index])
        if not (intersections > iou * (areas[kept] + areas[index] - intersections)).any():
            kept.append(index)
    return kept


@given(st.integers(0, 200), st.integers(0, 2**32 - 1), st.floats(0, 1), st.integers(1, 300))
@example(5000, 0, 0.3, 5000)
@example(3000, 0, 0.01, 120)
def test_equals_the_definition(count, seed, iou, limit):
    rng = np.random.default_rng(seed)
    xyxy = np.sort(rng.uniform(-50, 100, (count, 2, 2)), 1).reshape(-1, 4)
    scores, groups = rng.random(count).round(2), rng.integers(0, 3, count)
    assert (
        apply_nms(xyxy, scores, groups, iou, limit).tolist()
        == compute_reference_nms(xyxy, scores, groups, iou)[:limit]
    )


def test_empty_boxes_far_apart_are_both_kept():
    xyxy = np.array([[1, 1, 1, 1], [9, 9, 9, 9]], np.float32)
    assert apply_nms(xyxy, np.array([0.9, 0.8]), np.zeros(2, int), 0.5, 10).tolist() == [0, 1]
