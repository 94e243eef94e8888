"""The colors and line widths that a caller chooses for an overlay."""

import numpy as np
import pytest

from segrun import Segmenter
from segrun.drawing import get_class_color
from segrun.errors import OptionError
from tests.support import write_boxes_graph

RED = (0, 0, 255)
GREEN = (0, 255, 0)


@pytest.fixture
def result():
    boxes = [[8, 8, 24, 56], [40, 8, 56, 56]]
    path = write_boxes_graph("model.onnx", boxes, np.ones((16, 16)), names=("left", "right"))
    return Segmenter(path, "cpu")(np.zeros((64, 64, 3), np.uint8))


@pytest.mark.parametrize(
    ("colors", "expected"),
    [
        (RED, [RED, RED]),
        ([RED, GREEN], [RED, GREEN]),
        (np.array([RED, GREEN], np.uint8), [RED, GREEN]),
        ({"left": GREEN, 1: RED}, [GREEN, RED]),
        ({"right": RED}, [get_class_color(0), RED]),
    ],
)
def test_colors(result, colors, expected):
    overlay = result.plot("boxes", colors=colors)
    assert [tuple(overlay[30, x]) for x in (8, 40)] == expected


@pytest.mark.parametrize("line_width", [1, 4])
def test_line_width(result, line_width):
    row = result.plot("boxes", line_width=line_width)[30, :16]
    # OpenCV centres a line on a pixel, so an even width gains one.
    assert row.any(1).sum() == line_width | 1


@pytest.mark.parametrize(
    "options",
    [{"colors": "red"}, {"colors": (0, 0, 256)}, {"colors": [RED]}, {"line_width": 0}],
    ids=str,
)
def test_invalid_options_are_refused(result, options):
    with pytest.raises(OptionError, match=r"color|line_width"):
        result.plot(**options)
