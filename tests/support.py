"""What the tests share: paths, assertions, and graphs with known outputs."""

import csv
import json
import os
import socket
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from segrun.masks import runs
from tests.commands import BIN as BIN
from tests.commands import run_command as run_command
from tests.commands import run_subprocess as run_subprocess

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("SEG_TEST_DATA", ROOT / "../shared/data")).resolve()
SAMPLE = ROOT / "samples/parts.pt"
SCENE = ROOT / "samples/pictures/belt-1.jpg"
ALL_OUTPUT_FORMATS = "overlay,json,csv,coco,yolo,masks,crops,redacted,geojson,labelme,label-studio"
REAL_MODELS = ["yolov5n-seg", "custom4-v5n-seg", "yolov8n-seg", "yolo11n-seg", "yolo26n-seg"]


def read_output_files(directory):
    """Return each file's content by its relative path, without the run's internal state."""
    contents = {}
    for path in Path(directory).rglob("*"):
        relative_path = path.relative_to(directory)
        if path.is_file() and relative_path.parts[0] != ".segrun":
            contents[relative_path.as_posix()] = path.read_bytes()
    return contents


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def parse_records(text):
    return [json.loads(line) for line in text.splitlines()]


def assert_same_instances(result, expected, iou=0.99):
    assert len(result) == len(expected)
    np.testing.assert_allclose(result.confidence, expected.confidence, atol=1e-3)
    for index, expected_mask in enumerate(expected.masks):
        # Instances with nearly equal scores may be in either order, so match by class and box.
        box_errors = abs(result.xyxy - expected.xyxy[index]).max(axis=1)
        box_errors = np.where(result.class_id == expected.class_id[index], box_errors, np.inf)
        match_index = box_errors.argmin()
        assert box_errors[match_index] < 0.1
        # Rounding can move a box's edge across a pixel, so only pixels inside both boxes count.
        mask = result.masks[match_index]
        actual_runs = runs.clip_to_rect(mask.runs, expected_mask.rect)
        expected_runs = runs.clip_to_rect(expected_mask.runs, mask.rect)
        union_area = runs.compute_area(runs.compute_union(actual_runs, expected_runs))
        differing_area = union_area - runs.compute_intersection_area(actual_runs, expected_runs)
        assert differing_area <= max((1 - iou) * union_area, 2)


def write_constant_graph(
    path, outputs, shape=(1, 3, 64, 64), metadata=None, element_type=TensorProto.FLOAT
):
    """Write an ONNX file that returns `outputs` for any input."""
    nodes = []
    output_infos = []
    for index, output in enumerate(outputs):
        name = f"output{index}"
        array = np.asarray(output, helper.tensor_dtype_to_np_dtype(element_type))
        nodes.append(helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array)))
        output_infos.append(helper.make_tensor_value_info(name, element_type, array.shape))
    input_info = helper.make_tensor_value_info("images", element_type, shape)
    graph = helper.make_graph(nodes, "constant", [input_info], output_infos)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def write_boxes_graph(path, xyxy, logits, names=("thing",)):
    """Write a file in YOLOv5's layout that detects `xyxy`, with descending scores.

    The classes cycle through `names`, and every mask has `logits`, at a quarter of the input size.
    """
    height, width = (4 * side for side in logits.shape)
    xyxy = np.reshape(xyxy, (-1, 4))
    indices = np.arange(len(xyxy))
    # Centre, size, objectness, class scores, and one mask coefficient.
    detections = np.zeros((1, max(len(xyxy), 1), 6 + len(names)))
    rows = detections[0, : len(xyxy)]
    rows[:, :2] = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    rows[:, 2:4] = xyxy[:, 2:] - xyxy[:, :2]
    rows[:, 4] = np.linspace(0.9, 0.5, len(xyxy))
    rows[indices, 5 + indices % len(names)] = 1
    rows[:, -1] = 1
    metadata = {
        "names": str(list(names)),
        "stride": "32",
        "segexport": json.dumps({"version": 1, "layout": "yolov5"}),
    }
    outputs = [detections, logits[None, None]]
    return write_constant_graph(path, outputs, (1, 3, height, width), metadata)


def write_video(path, frames, times=None, rotation=0):
    """Write BGR `frames` as H.264, at 10 frames a second or at `times` in seconds.

    `rotation` is the display rotation, in degrees counterclockwise.
    """
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 10, options={"crf": "12"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "bgr24")
            frame.pts = round(1000 * times[index]) if times else 100 * index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for_port(port, process, timeout_seconds=120):
    """Wait until `process` accepts connections on the loopback `port`."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        assert process.poll() is None, f"{process.args} exited with status {process.returncode}."
        assert time.monotonic() < deadline, f"{process.args} is not listening on port {port}."
        time.sleep(0.05)
