import numpy as np
import pytest

from segexport.compare import compare_results
from segexport.matcher import Matcher
from segrun import Segmenter
from tests.support import write_boxes_graph

QUALITY = np.array([[0.7, 0.3, 0.29, 0.1, 0.8, 0.0], [0.1, 0.0, 0.2, 0.2, 0.1, 0.0], [0.0] * 6])


def test_thresholds_are_inclusive_and_matches_many_to_one():
    assert Matcher(0.7, 0.3)(QUALITY).tolist() == [0, -2, -1, -1, 0, -1]


def test_low_quality_matches_include_ties_but_not_zeros():
    assert Matcher(0.7, 0.3, allow_low_quality=True)(QUALITY).tolist() == [0, -2, 0, 1, 0, -1]


@pytest.mark.parametrize(("shape", "expected"), [((0, 2), [-1, -1]), ((2, 0), []), ((0, 0), [])])
def test_no_references_or_no_candidates(shape, expected):
    assert Matcher(0.7, 0.3, True)(np.zeros(shape)).tolist() == expected


def test_every_instance_gets_one_verdict():
    def predict_boxes(*boxes):
        model = Segmenter(write_boxes_graph("a.onnx", boxes, np.ones((16, 16))))
        return model(np.zeros((64, 64), np.uint8), iou=1)

    reference = predict_boxes([0, 0, 20, 20], [30, 0, 50, 20], [0, 40, 10, 50])
    candidate = predict_boxes([0, 0, 20, 19], [0, 0, 20, 20], [30, 0, 50, 14], [50, 50, 60, 60])
    verdicts = {
        (change.reference, change.candidate): change.verdict
        for change in compare_results(reference, candidate)
    }
    assert verdicts == {
        (0, 1): "same",
        (None, 0): "new",
        (1, 2): "drifted",
        (None, 3): "new",
        (2, None): "missing",
    }
    assert [change.verdict for change in compare_results(predict_boxes(), reference[0])] == ["new"]
