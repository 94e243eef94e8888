from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from samples.make_scenes import write_dataset
from segexport.calibration import read_calibration_set
from segexport.compare import compare_results
from segexport.engine_graph import build_engine_graph
from segexport.errors import ExportError
from segexport.export import export_model
from segexport.export_onnx import export_onnx
from segexport.input_tensors import to_input_tensor
from segexport.options import ExportOptions
from segrun import InputError, OptionError, Segmenter
from segrun.backends import open_session
from segrun.model import Letterbox
from segrun.sources import load_image
from tests.support import SAMPLE


def export_int8(directory, **options):
    options = ExportOptions(precision="int8", calib=str(directory), **options)
    return export_model(SAMPLE, options, Path("int8.onnx"))


@pytest.mark.parametrize("static", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_int8_keeps_the_masks_on_both_cpu_backends(model, scene, static):
    path, report = export_int8(
        write_dataset(Path("set"), 10, 9).parent, static=static, imgsz="256x320"
    )
    assert report.checks[-1].metrics["image_count"] == 2
    assert "speed of FP32" in report.format_text()
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators.count("DequantizeLinear") > 100
    for device in ("cpu", "openvino"):
        changes = compare_results(model(scene, conf=0.6), Segmenter(path, device)(scene))
        assert min(change.iou for change in changes if change.verdict != "new") > 0.8


@pytest.mark.slow
def test_int8_keeps_the_prototypes_of_a_transposed_upsampling(data, real):
    # Its bias enters through a map of ones, which can overflow AVX2's kernels.
    path = real("yolo11n-seg", precision="int8", calib=f"{data}/coco64/images/*[04].jpg", imgsz=320)
    image = load_image(data / "coco-val/images/000000000139.jpg")
    images = to_input_tensor(image, Letterbox.fit(image.shape[:2], (320, 320), 32), 3)
    expected = open_session(real("yolo11n-seg"), "cpu", 1).run({"images": images[None]})["output1"]
    for device in ("cpu", "openvino:fp32"):
        prototypes = open_session(path, device, 1).run({"images": images[None]})["output1"]
        assert abs(prototypes - expected).mean() < 0.14 * abs(expected).mean()


@pytest.mark.slow
def test_both_heads_agree_when_calibration_images_are_empty(scene):
    write_dataset(Path("set"), 10, 9)
    for index in (1, 2, 3, 4):
        cv2.imwrite(f"set/images/{index:05}.jpg", np.full((640, 640), 90, np.uint8))
    session = open_session(export_int8("set")[0], "cpu", 1)
    images = to_input_tensor(scene, Letterbox.fit(scene.shape[:2], (320, 320), 32), 3)[None]
    dense = session.run({"images": images})
    pruned = session.run({"images": images, "conf": 0.5})
    assert pruned["output0"].size < dense["output0"].size
    np.testing.assert_allclose(pruned["output1"], dense["output1"], atol=1e-4)


def test_a_collapsed_model_fails_the_export():
    # Every fifth image is held out, so calibration sees only flat grey.
    write_dataset(Path("set"), 10, 9)
    for index in (1, 2, 3, 4, 6, 7, 8, 9):
        cv2.imwrite(f"set/images/{index:05}.jpg", np.full((640, 640), 114, np.uint8))
    with pytest.raises(ExportError, match="INT8 file failed its check"):
        export_int8("set", static=True)
    assert not Path("int8.onnx").exists()


def test_an_int8_engine_keeps_its_other_layers_in_fp16(tmp_path):
    directory = write_dataset(Path("set"), 10, 9).parent
    options = ExportOptions(precision="int8", calib=str(directory), format="engine")
    path, _ = export_onnx(SAMPLE, options, tmp_path)
    model, _ = build_engine_graph(open_session(path, "cpu", 1))
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(model, True, True)).graph
    convs = [node for node in graph if node.op_type == "Conv"]
    assert {conv.outputs[0].dtype for conv in convs} == {ir.DataType.FLOAT16}
    assert ir.DataType.FLOAT16 not in {value.dtype for value in (*graph.inputs, *graph.outputs)}
    # A Cast in between would keep TensorRT from fusing these into an INT8 kernel.
    producer_types = [[node.op_type for node in conv.predecessors()] for conv in convs]
    assert producer_types.count(["DequantizeLinear"] * 2) > 0.8 * len(convs)
    with pytest.raises(OptionError, match="--opset 19"):
        replace(options, opset=17)


def test_held_out_images_are_not_calibrated_on():
    for value in range(200):
        cv2.imwrite(f"{value:03}.png", np.full((8, 8), value, np.uint8))
    calibration = read_calibration_set(".", (32, 32), 32)
    calibration_values = {int(image[0, 0, 0]) for image in calibration.images}
    held_out_values = {int(image[0, 0, 0]) for image in calibration.held_out_images}
    assert len(calibration_values) == 128
    assert len(held_out_values) == 32
    assert calibration_values.isdisjoint(held_out_values)
    assert max(calibration_values) >= 160
    with pytest.raises(ExportError, match="8 images or more"):
        read_calibration_set("00[0-3].png", (32, 32), 32)


def test_an_unreadable_calibration_image_is_an_error():
    for value in range(8):
        cv2.imwrite(f"{value}.png", np.full((8, 8), value, np.uint8))
    Path("truncated.png").write_bytes(Path("0.png").read_bytes()[:40])
    with pytest.raises(InputError, match=r"truncated\.png"):
        read_calibration_set(".", (32, 32), 32)
