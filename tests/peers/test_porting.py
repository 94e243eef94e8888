"""Every line of the table in docs/ultralytics.md, run on both sides and compared."""

import json
import os
import pickle
import re
import shutil

import av
import cv2
import numpy as np
import pytest

from benchmarks.peers import OFFLINE_VARIABLES, PEERS_BIN
from tests.support import BIN, ROOT, run_subprocess

pytestmark = pytest.mark.peers

PAGE = (ROOT / "docs/ultralytics.md").read_text()
ROWS = re.findall(r"^\| `(.*)` \| `(.*)` \|$", PAGE, re.MULTILINE)

# Saves each line's value or, for a line that writes a file, that file's content.
PROGRAM = """
import json, os, pickle, re, sys, types, cv2, numpy as np

def to_builtin(value):
    if hasattr(value, "boxes"):
        return value.boxes.data.numpy()
    if hasattr(value, "confidence"):
        return np.column_stack([value.xyxy, value.confidence, value.class_id])
    if hasattr(value, "names"):
        return value.names
    if isinstance(value, list | types.GeneratorType):
        return [to_builtin(each) for each in value]
    return value.numpy() if hasattr(value, "numpy") else value

exec(sys.argv[1], namespace := {})
values = []
for line in json.loads(sys.argv[2]):
    name, expression = re.fullmatch(r"(?:(\\w+) = )?(.*)", line).groups()
    before = set(os.listdir())
    namespace[name] = value = eval(expression, namespace)
    if ".save" in line:
        [file] = set(os.listdir()) - before
        value = open(file).read() if file.endswith(".txt") else cv2.imread(file)
    values.append(to_builtin(value))
    namespace["model"].predictor = None  # ultralytics may keep a call's options for the next.
pickle.dump(values, open("values", "wb"))
"""


def write_lossless_video(path, frames):
    """In RGB, so that OpenCV's decoder and PyAV's give the same pixels."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264rgb", 10, options={"qp": "0"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = "rgb24"
        for pixels in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), "bgr24")))
        container.mux(stream.encode())


@pytest.fixture(scope="module")
def photo(data):
    return cv2.imread(str(data / "coco-val/images/000000000139.jpg"))


@pytest.fixture(scope="module")
def values(data, real, photo, tmp_path_factory):
    """For each row, the value from ultralytics and the value from segrun."""
    columns = [(PEERS_BIN, "from ultralytics import YOLO"), (BIN, "from segrun import Segmenter")]
    column_values = []
    for column_index, (bin_directory, import_statement) in enumerate(columns):
        directory = tmp_path_factory.mktemp("column")
        (directory / "photos").mkdir()
        shutil.copy(data / "models/yolo11n-seg.pt", directory / "model.pt")
        shutil.copy(real("yolo11n-seg"), directory / "model.onnx")
        for name, pixels in {"photo": photo, "photos/a": photo, "photos/b": photo[:, ::-1]}.items():
            cv2.imwrite(str(directory / f"{name}.jpg"), pixels)
        # Equal pairs of frames, because `vid_stride` starts one frame later than `every`.
        frames = [photo[:416, left : left + 608] for left in (0, 0, 8, 8)]
        write_lossless_video(directory / "clip.mp4", frames)
        lines = json.dumps([row[column_index] for row in ROWS])
        run_subprocess(
            *("python", "-c", PROGRAM, import_statement, lines),
            bin_directory=bin_directory,
            cwd=directory,
            env=os.environ | OFFLINE_VARIABLES,
        )
        column_values.append(pickle.loads((directory / "values").read_bytes()))
    return dict(zip(ROWS, zip(*column_values, strict=True), strict=True))


def compute_iou(a, b):
    return np.logical_and(a, b).sum() / np.logical_or(a, b).sum()


def fill_outlines(outlines, size, scale=1):
    rings = (np.multiply(each, scale).round().astype(np.int32) for each in outlines)
    return [cv2.fillPoly(np.zeros(size, np.uint8), [ring], 1) for ring in rings]


def parse_label_file(text, size):
    rows = [line.split() for line in text.splitlines()]
    outlines = [np.array(row[1:], float).reshape(-1, 2) for row in rows]
    return [row[0] for row in rows], fill_outlines(outlines, size, size[::-1])


def assert_same_masks(expected, actual, min_iou=0.8, min_mean_iou=0.93):
    ious = [compute_iou(*pair) for pair in zip(expected, actual, strict=True)]
    assert min(ious) > min_iou
    assert np.mean(ious) > min_mean_iou


def assert_close(expected, actual):
    if isinstance(expected, list):
        assert len(expected) == len(actual) > 0
        for pair in zip(expected, actual, strict=True):
            assert_close(*pair)
    elif isinstance(expected, np.ndarray):
        assert expected.shape == actual.shape
        assert expected.size
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)
    else:
        assert expected == actual


def test_no_line_of_the_table_is_skipped():
    assert len(ROWS) == len(re.findall(r"^\|", PAGE, re.MULTILINE)) - 2 > 20


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row[1])
def test_both_sides_agree(values, photo, row):
    expected, actual = values[row]
    line = row[1]
    size = photo.shape[:2]
    if "dense" in line:
        assert_same_masks(expected, actual, min_iou=0.99, min_mean_iou=0.999)
    elif "masks.xy" in line:
        scale = size[::-1] if "xyn" in line else 1
        assert_same_masks(fill_outlines(expected, size, scale), fill_outlines(actual, size, scale))
    elif "save_txt" in line:
        expected_class_ids, expected_masks = parse_label_file(expected, size)
        class_ids, masks = parse_label_file(actual, size)
        assert_close(expected_class_ids, class_ids)
        assert_same_masks(expected_masks, masks)
    elif "track_id" in line:
        # The trackers confirm new tracks at different frames, so check the first frame's objects.
        assert_close(expected[0], actual[0])
        assert len(expected) == len(actual) == 4
        assert all(set(actual[0]) <= set(ids) for ids in (*expected, *actual))
    elif "plot" in line or "save" in line:
        # Colours and fonts differ, so compare where each has drawn.
        source = values["r.orig_img", "r.image"][1]
        drawn = [cv2.absdiff(each, source).max(2) > 2 for each in (expected, actual)]
        assert compute_iou(*drawn) > (0.95 if "masks" in line else 0.5)
    else:
        assert_close(expected, actual)
