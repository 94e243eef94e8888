"""Exports of the real checkpoints against the training libraries' own outputs."""

import json

import cv2
import numpy as np
import onnx
import pytest

from segrun import Mask, Segmenter
from segrun.backends import open_session
from tests.support import REAL_MODELS, assert_same_instances


def mark_slow_except(quick_names, names):
    return [
        pytest.param(name, marks=() if name in quick_names else pytest.mark.slow) for name in names
    ]


@pytest.mark.parametrize("name", mark_slow_except(["yolov5n-seg", "yolo26n-seg"], REAL_MODELS))
def test_static_outputs_in_onnxruntime_and_opencv(data, real, name):
    reference = np.load(data / f"reference/{name}.npz")
    images = reference["image"] / np.float32(255)
    path = real(name, static=True, imgsz="128x160")
    op_types = {node.op_type for node in onnx.load(path).graph.node}
    assert op_types.isdisjoint({"If", "Loop", "NonZero", "Shape"})
    opencv_network = cv2.dnn.readNetFromONNX(str(path))
    opencv_network.setInput(images)
    outputs = open_session(path, "cpu", 1).run({"images": images})
    for detections, prototypes in (outputs.values(), opencv_network.forward(list(outputs))):
        errors = abs(detections - reference["detections"])
        if "v5" not in name:
            errors = errors.transpose(0, 2, 1)
        assert errors[..., :4].max() < 0.02
        assert errors[..., 4:].max() < 1e-3
        np.testing.assert_allclose(prototypes, reference["protos"], atol=1e-3)


@pytest.mark.parametrize("name", REAL_MODELS)
def test_every_reference_instance_is_found_and_no_other(data, real, name):
    model = Segmenter(real(name), "cpu")
    references = json.loads((data / f"reference/8.4.277/{name}.json").read_text())
    ious = []
    for source, instances in references.items():
        result = model(data / source)
        assert result.class_id.tolist() == [instance["class_id"] for instance in instances]
        for index, instance in enumerate(instances):
            assert result.confidence[index] == pytest.approx(instance["confidence"], abs=1e-3)
            assert result.xyxy[index] == pytest.approx(instance["box"], abs=0.02)
            ious.append(result.masks[index].iou(Mask.from_rle(instance["rle"])))
    print(f"{name}: {len(ious)} masks, mean IoU {np.mean(ious):.5f}, minimum {min(ious):.4f}")
    assert np.mean(ious) >= 0.999


@pytest.mark.parametrize(
    "name",
    mark_slow_except(["yolov5n-seg", "yolo26n-seg"], ["yolov5n-seg", "yolov8n-seg", "yolo26n-seg"]),
)
def test_default_and_static_files_agree(data, real, name):
    static = Segmenter(real(name, static=True, imgsz="128x160"), "cpu")
    default = Segmenter(real(name), "cpu", imgsz="128x160")
    instance_count = 0
    for path in sorted((data / "coco-val/images").iterdir())[:16]:
        image = cv2.resize(cv2.imread(str(path)), (640, 512))
        for conf in (0.25, 0.001):
            result = default(image, conf=conf)
            instance_count += len(result)
            assert_same_instances(result, static(image, conf=conf))
    assert instance_count > 300


@pytest.mark.parametrize(
    ("name", "row_count", "row_axis"), [("yolov5n-seg", 25200, 1), ("yolov8n-seg", 8400, 2)]
)
def test_the_default_file_prunes_only_when_asked(real, name, row_count, row_axis):
    session = open_session(real(name), "cpu", 2)
    images = np.zeros((2, 3, 640, 640), np.float32)
    assert session.run({"images": images[:1]})["output0"].shape[row_axis] == row_count
    assert session.run({"images": images[:1], "conf": 0.25})["output0"].shape[row_axis] < 20
    assert session.run({"images": images, "conf": 0.25})["output0"].shape[row_axis] == row_count
