"""`segexport model.onnx` on the files that ultralytics exports."""

import json
import shutil

import numpy as np
import pytest

from segexport.compare import compare_results
from segrun import Segmenter
from tests.support import run_command

pytestmark = pytest.mark.peers

PROGRAM = """
import json, shutil, sys
from ultralytics import YOLO
path = YOLO("model.pt").export(format="onnx", imgsz=320, **json.loads(sys.argv[1]))
shutil.move(path, "theirs.onnx")
"""


@pytest.mark.parametrize(
    ("name", "export_options", "conversions"),
    [
        ("yolo11n-seg", {"dynamic": True, "opset": 12}, ["fp16", "int8", "standalone"]),
        ("yolo26n-seg", {"nms": False, "dynamic": True, "simplify": False}, ["fp16", "standalone"]),
    ],
)
def test_a_converted_file_gives_the_instances_of_its_source(
    peer, data, name, export_options, conversions
):
    shutil.copy(data / f"models/{name}.pt", "model.pt")
    peer(PROGRAM, json.dumps(export_options))
    images = sorted(data.glob("coco-val/images/*"))[:8]
    expected = list(Segmenter("theirs.onnx", "cpu").stream(images, conf=0.5))
    for conversion in conversions:
        arguments, min_iou = {
            "fp16": (["--precision", "fp16"], 0.99),
            "int8": (["--precision", "int8", "--calib", data / "coco64/images"], 0.85),
            "standalone": (["--standalone"], 0.95),
        }[conversion]
        run_command("segexport", "theirs.onnx", *arguments)
        results = Segmenter(f"theirs-{conversion}.onnx", "cpu").stream(images)
        ious = [
            change.iou
            for pair in zip(expected, results, strict=True)
            for change in compare_results(*pair)
            if change.verdict != "new"
        ]
        assert len(ious) > 5
        assert np.mean(ious) > min_iou, conversion
