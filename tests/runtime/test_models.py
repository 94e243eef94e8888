"""Recognizing what a model file is, and refusing what it is not."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from segrun import ModelError, OptionError, Segmenter
from tests.support import SAMPLE, assert_same_instances, write_constant_graph

CELLS = 84  # At 64x64, over strides 8, 16 and 32.
PROTOS = np.ones((1, 2, 16, 16))


def build_detections(layout, cells=CELLS):
    """One instance of class 1 (of three), in the box 10, 20, 30, 50."""
    row, count = {
        "yolov5": ([20, 35, 20, 30, 0.9, 0, 1, 0, 1, 1], 3 * cells),
        "yolov8": ([20, 35, 20, 30, 0, 0.9, 0, 1, 1], cells),
        "nms": ([10, 20, 30, 50, 0.9, 1, 1, 1], 300),
        "nms-free": ([10, 20, 30, 50, 0.9, 1, 1, 1], 300),
    }[layout]
    rows = np.full((1, count, len(row)), 0.01 * (layout == "nms-free"))
    rows[0, 0] = row
    return rows.transpose(0, 2, 1) if layout == "yolov8" else rows


def assert_finds_the_instance(path, size=(64, 64)):
    result = Segmenter(path)(np.zeros(size, np.uint8))
    assert result.xyxy.tolist() == [[10, 20, 30, 50]]
    assert (result.labels, result.masks[0].area) == (["class1"], 600)


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "nms", "nms-free"])
@pytest.mark.parametrize("order", [1, -1])
def test_layouts_are_recognised_by_shape_alone(layout, order):
    assert_finds_the_instance(
        write_constant_graph("renamed.bin", [build_detections(layout), PROTOS][::order])
    )


def test_half_input_and_a_fixed_batch():
    outputs = [each.repeat(4, 0) for each in (build_detections("yolov8"), PROTOS)]
    path = write_constant_graph("a.onnx", outputs, (4, 3, 64, 64), None, onnx.TensorProto.FLOAT16)
    assert_finds_the_instance(path)


@pytest.mark.parametrize("size", [(384, 640), (1376, 1376)])
def test_a_fixed_size_is_read_and_no_other_is_accepted(size):
    outputs = [build_detections("yolov8", size[0] * size[1] * 21 // 1024), PROTOS]
    path = write_constant_graph("a.onnx", outputs, (1, 3, *size))
    assert_finds_the_instance(path, size)
    with pytest.raises(OptionError, match=f"fixed at {size[0]}x{size[1]}"):
        Segmenter(path, imgsz=320)


def test_our_file_runs_without_its_metadata(sample, model, scene):
    stripped = onnx.load(sample)
    del stripped.metadata_props[:]
    onnx.save(stripped, "stripped.onnx")
    assert_same_instances(Segmenter("stripped.onnx", imgsz=model.imgsz)(scene), model(scene))


def test_an_ambiguous_shape_needs_metadata():
    outputs = [np.zeros((1, 3 * CELLS, 8)), PROTOS]
    with pytest.raises(ModelError, match="more than one layout"):
        Segmenter(write_constant_graph("a.onnx", outputs))
    named = write_constant_graph("b.onnx", outputs, metadata={"names": "['only']"})
    assert Segmenter(named).info.family.name == "yolov5"


@pytest.mark.parametrize(
    "options", [{"conf": 0.1}, {"iou": 0.3}, {"agnostic": True}, {"max_det": 301}]
)
def test_options_that_a_built_in_nms_cannot_honour_are_refused(options):
    model = Segmenter(write_constant_graph("a.onnx", [build_detections("nms"), PROTOS]))
    with pytest.raises(OptionError, match="Export it again"):
        model(np.zeros((64, 64), np.uint8), **options)


@pytest.mark.parametrize(
    ("metadata", "outputs", "message"),
    [
        ({}, 1, "no masks"),
        ({"task": "pose"}, 1, "a pose model"),
        ({"names": "open('ran', 'w')"}, 2, "not plain data"),
        ({"segexport": json.dumps({"version": 2})}, 2, "version 2.*Upgrade"),
    ],
)
def test_other_models_are_refused(metadata, outputs, message):
    path = write_constant_graph(
        "a.onnx", [build_detections("yolov8"), PROTOS][:outputs], metadata=metadata
    )
    with pytest.raises(ModelError, match=message):
        Segmenter(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize("layout", ["yolov5", "yolov8", "nms"])
@pytest.mark.parametrize("part", ["scores", "coefficients", "protos"])
def test_nan_is_an_error_and_not_an_empty_image(layout, part):
    rows, protos = build_detections(layout), PROTOS.copy()
    table = rows[0].T if layout == "yolov8" else rows[0]
    views = {"scores": table[:, 4], "coefficients": table[:, -1], "protos": protos}
    views[part][:] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        Segmenter(write_constant_graph("a.onnx", [rows, protos]))(np.zeros((64, 64), np.uint8))


@pytest.mark.parametrize("box", [[10, 20, 30, 50], [10.6, 20, 11.4, 50]])
def test_a_candidate_whose_mask_is_empty_is_not_an_instance(box):
    rows = build_detections("nms")
    # The first has negative logits, or a box that contains no pixel centre.
    rows[0, 1] = rows[0, 0]
    rows[0, 0, :4] = box
    rows[0, 0, 6:] = -1 if box[0] == 10 else 1
    assert_finds_the_instance(write_constant_graph("a.onnx", [rows, PROTOS]))


def test_a_mask_has_the_pixels_whose_centres_are_in_its_box():
    rows = build_detections("nms")
    rows[0, 0, :4] = 10.4, 20.6, 30.4, 50.6
    result = Segmenter(write_constant_graph("a.onnx", [rows, PROTOS]))(np.zeros((64, 64), np.uint8))
    assert result.masks[0].rect == (10, 21, 30, 51)
    assert result.masks[0].area == 600


def test_scores_that_are_not_probabilities_are_an_error():
    logits = build_detections("yolov8") - 9
    with pytest.raises(ModelError, match="0 to 1"):
        Segmenter(write_constant_graph("a.onnx", [logits, PROTOS]))(np.zeros((64, 64), np.uint8))


def test_transposed_detections_are_read_by_their_names_or_refused():
    outputs = [build_detections("yolov8").transpose(0, 2, 1), PROTOS]
    names = {"names": "['class0', 'class1', 'class2']"}
    assert_finds_the_instance(write_constant_graph("a.onnx", outputs, metadata=names))
    ours = names | {"stride": "32", "segexport": '{"version": 1, "layout": "yolov8"}'}
    for metadata in ({}, {"names": str(list("abcdefg"))}, ours):
        with pytest.raises(ModelError, match="layout"):
            assert_finds_the_instance(write_constant_graph("b.onnx", outputs, metadata=metadata))


@pytest.mark.parametrize(
    ("layout", "raw"), [("yolov5", (1, 3, 8, 8, 10)), ("yolov8", (1, 67, 8, 8))]
)
def test_raw_levels_beside_the_usual_outputs_are_ignored(layout, raw):
    outputs = [build_detections(layout), np.zeros(raw), PROTOS]
    assert_finds_the_instance(write_constant_graph("a.onnx", outputs))


def test_deepstreams_layout_is_sent_back_to_the_checkpoint():
    with pytest.raises(ModelError, match=r"another tool.*export the \.pt"):
        Segmenter(write_constant_graph("a.onnx", [np.zeros((1, 100, 6 + 16 * 16))]))


def test_other_files_are_refused(sample):
    contents = {
        "Run segexport": SAMPLE.read_bytes(),
        "not an ONNX file": b"hello",
        "truncated": sample.read_bytes()[:5000],
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "ONNX": b"",
    }
    for message, content in contents.items():
        Path("a.onnx").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            Segmenter("a.onnx")
    with pytest.raises(ModelError, match="No such file"):
        Segmenter("absent.onnx")
