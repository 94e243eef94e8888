"""`segexport model.onnx`, on the sample's files and on small graphs with other tools' layouts."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper

from samples.make_scenes import write_dataset
from segexport import convert_onnx, finish_onnx
from segexport.compare import compare_results
from segexport.errors import ExportError
from segexport.export import export_model
from segexport.export_engine import check_engine, open_static_model
from segexport.options import ExportOptions
from segrun import ModelError, Segmenter
from segrun.backends import detect_precision, get_metadata, open_session
from tests.exporter.corruption import corrupt_output, create_operation, list_corruptions
from tests.support import SAMPLE, run_command, run_subprocess, write_constant_graph

slow = pytest.mark.slow
RFDETR_SHAPES = {"dets": (1, 16, 4), "labels": (1, 16, 3), "masks": (1, 16, 8, 8)}
RFDETR_CORRUPTIONS = {
    "shifted boxes": ("dets", create_operation("Add", 0.1)),
    "zeroed scores": ("labels", create_operation("Add", -200)),
    "lowered scores": ("labels", create_operation("Add", -1)),
    "false detections": ("labels", create_operation("Max", [9, -1e9, -1e9])),
    "swapped classes": ("labels", create_operation("Gather", [1, 2, 0], axis=2)),
    "NaN scores": ("labels", create_operation("Mul", np.nan)),
    "negated masks": ("masks", create_operation("Mul", -1)),
    "reordered masks": ("masks", create_operation("Gather", np.arange(16)[::-1], axis=1)),
    "NaN masks": ("masks", create_operation("Mul", np.nan)),
}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return str(write_dataset(tmp_path_factory.mktemp("scenes"), 10, 9).parent)


@pytest.fixture
def foreign(exported):
    """The sample with a fixed size, other names, a third output, and none of our metadata."""
    model = ir.load(exported(SAMPLE, static=True))
    graph = model.graph
    graph.inputs[0].name = "input"
    for output, name in zip(graph.outputs, ("scores", "masks"), strict=True):
        output.name = name
    conv_outputs = [node.outputs[0] for node in graph if node.op_type == "Conv"]
    *_, raw_level = (value for value in conv_outputs if value.shape and value.shape[2] == 10)
    graph.outputs[:] = [*reversed(graph.outputs), raw_level]
    for node in graph:
        node.name = ""
    del model.metadata_props["segexport"]
    model.metadata_props["license"] = "theirs"
    ir.save(model, "theirs.onnx")
    return Path("theirs.onnx")


def write_rfdetr_graph(shapes=RFDETR_SHAPES):
    """Write a file with RF-DETR's signature and no metadata. Each output is one convolution."""
    rng = np.random.default_rng(0)
    nodes, constants, outputs = [], [], []
    for name, shape in shapes.items():
        weights = rng.normal(0, 0.1, (np.prod(shape[2:], dtype=int), 3, 8, 8)).astype(np.float32)
        constants.append(numpy_helper.from_array(weights, f"{name}/weights"))
        constants.append(numpy_helper.from_array(np.array(shape), f"{name}/shape"))
        nodes += [
            helper.make_node("Conv", ["input", f"{name}/weights"], [f"{name}/0"], strides=[8, 8]),
            helper.make_node("Transpose", [f"{name}/0"], [f"{name}/1"], perm=[0, 2, 3, 1]),
            helper.make_node("Reshape", [f"{name}/1", f"{name}/shape"], [f"{name}/2"]),
            helper.make_node("Sigmoid" if name == "dets" else "Identity", [f"{name}/2"], [name]),
        ]
        outputs.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    images = helper.make_tensor_value_info("input", TensorProto.FLOAT, (1, 3, 32, 32))
    graph = helper.make_graph(nodes, "rfdetr", [images], outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, "detr.onnx")
    return Path("detr.onnx")


def assert_same_masks(path, source, scene, min_iou):
    model = Segmenter(path, "cpu")
    expected = Segmenter(source, "cpu", imgsz=model.imgsz)(scene, conf=0.6)
    changes = compare_results(expected, model(scene))
    assert len(expected) > 3
    assert min(change.iou for change in changes if change.verdict != "new") > min_iou


def list_op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def test_conversions_never_import_torch(foreign, scenes, scene):
    program = """
import sys
from segexport.cli import main
for options in (["fp16", "--nms"], ["int8", "--calib", sys.argv[1], "--standalone"]):
    main(["theirs.onnx", "--json", "--precision", *options], standalone_mode=False)
assert not {"torch", "onnxscript", "onnxsim"} & set(sys.modules)
"""
    output = run_subprocess("python", "-c", program, scenes).stdout
    half, int8 = map(json.loads, output.splitlines())
    assert [check["name"] for check in half["checks"]] == ["outputs", "nms"]
    assert [check["name"] for check in int8["checks"]] == ["outputs", "int8", "standalone"]
    assert (half["path"], int8["path"]) == ("theirs-nms-fp16.onnx", "theirs-standalone-int8.onnx")
    for report, precision, min_iou in ((half, "fp16", 0.98), (int8, "int8", 0.8)):
        model = onnx.load(report["path"])
        assert detect_precision(model) == report["graph"]["precision"] == precision
        assert get_metadata(model)["license"] == "theirs"
        assert_same_masks(report["path"], foreign, scene, min_iou)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp16"},
        pytest.param({"precision": "int8"}, marks=slow),
        pytest.param({"standalone": True, "imgsz": 256}, marks=slow),
        pytest.param({"nms": True, "opset": 19}, marks=slow),
    ],
)
def test_our_default_file_converts_as_its_checkpoint_exports(sample, scenes, scene, options):
    calib = scenes if options.get("precision") == "int8" else None
    path, report = export_model(sample, ExportOptions(calib=calib, **options), Path("a.onnx"))
    assert "graph matches its source" in report.format_text()
    assert ("If" in list_op_types(path)) == bool(calib or options.get("standalone"))
    assert Segmenter(path).imgsz == (options.get("imgsz", 320),) * 2
    assert_same_masks(path, sample, scene, 0.8)


@slow
def test_a_stored_int8_file_becomes_standalone(scene):
    source = Path(__file__).parents[1] / "stored/parts-int8-0.1.0.onnx"
    path, _ = export_model(source, ExportOptions(standalone=True), Path("a.onnx"))
    assert Segmenter(path).info.precision == "int8"
    assert_same_masks(path, source, scene, 0.9)


@pytest.mark.parametrize(
    "precision",
    [
        "fp16",
        pytest.param("fp32", marks=slow),
        pytest.param("int8", marks=slow),
    ],
)
def test_a_corrupted_conversion_fails(exported, scenes, monkeypatch, precision):
    source = exported(SAMPLE, static=True, imgsz=320 if precision == "int8" else 64)
    calib = scenes if precision == "int8" else None
    options = ExportOptions(precision=precision, calib=calib, standalone=precision == "fp32")
    for name in ("shifted boxes", "swapped classes", "reordered prototypes"):

        def save_corrupted_model(model, info, path, name=name):
            if path.stem == ("int8" if calib else "network"):
                model = corrupt_output(model, *list_corruptions()[name])
            return finish_onnx.save_model(model, info, path)

        monkeypatch.setattr(convert_onnx, "save_model", save_corrupted_model)
        with pytest.raises(ExportError, match=f"{precision.upper()} file failed its check"):
            export_model(source, options, Path("a.onnx"))
    assert not Path("a.onnx").exists()


def test_a_file_with_an_nms_free_head_becomes_standalone():
    rows = np.full((1, 300, 8), 0.01)
    # The two overlap, and both stay.
    rows[0, :2] = [10, 20, 30, 50, 0.9, 1, 1, 1], [10, 20, 30, 52, 0.8, 1, 1, 1]
    source = write_constant_graph("a.onnx", [rows, np.ones((1, 2, 16, 16))])
    run_command("segexport", source, "--standalone")
    result = Segmenter("a-standalone.onnx", "cpu")(np.zeros((128, 128, 3), np.uint8))
    assert result.xyxy.tolist() == [[20, 40, 60, 100], [20, 40, 60, 104]]
    assert (result.class_id.tolist(), result.area.tolist()) == ([1, 1], [2400, 2560])
    error = run_command("segexport", source, "--standalone", "--iou", 0.5, status=2).stderr
    assert "NMS-free head" in error


def test_an_rfdetr_file_without_metadata_runs_and_converts_to_fp16(scene):
    source = write_rfdetr_graph()
    run_command("segexport", source, "--precision", "fp16")
    assert detect_precision(onnx.load("detr-fp16.onnx")) == "fp16"
    model = Segmenter("detr-fp16.onnx")
    assert (model.info.family.name, model.names[2]) == ("rf-detr", "class2")
    expected = Segmenter(source)(scene, max_det=5)
    assert len(expected) == 5
    assert model(scene, max_det=5).confidence == pytest.approx(expected.confidence, abs=2e-3)


@pytest.mark.parametrize("name", RFDETR_CORRUPTIONS)
def test_a_corrupted_rfdetr_conversion_or_engine_fails(monkeypatch, name):
    source = write_rfdetr_graph()

    def save_corrupted_model(model, info, path):
        return finish_onnx.save_model(corrupt_output(model, *RFDETR_CORRUPTIONS[name]), info, path)

    monkeypatch.setattr(convert_onnx, "save_model", save_corrupted_model)
    with pytest.raises(ExportError, match="FP16 file failed its check"):
        export_model(source, ExportOptions(precision="fp16"))
    # onnxruntime substitutes for TensorRT, which needs a GPU.
    engine = save_corrupted_model(onnx.load(source), None, Path("engine.onnx"))
    with pytest.raises(ExportError, match="FP32 file failed its check"):
        check_engine(open_session(engine, "cpu", 1), *open_static_model(source, None), "fp32")


def test_reordered_rfdetr_queries_pass():
    source = write_rfdetr_graph()
    model = onnx.load(source)
    order = numpy_helper.from_array(np.arange(16)[::-1].copy(), "order")
    model.graph.initializer.append(order)
    for output in model.graph.output:
        next(node for node in model.graph.node if output.name in node.output).output[0] += "/3"
        inputs = [f"{output.name}/3", "order"]
        model.graph.node.append(helper.make_node("Gather", inputs, [output.name], axis=1))
    onnx.save(model, "engine.onnx")
    engine = open_session(Path("engine.onnx"), "cpu", 1)
    result = check_engine(engine, *open_static_model(source, None), "fp32")
    assert max(result.metrics.values()) < 1e-5


@pytest.mark.parametrize(
    ("source", "arguments", "status", "message"),
    [
        ("static", [], 2, "exported already. Convert it with"),
        ("static", ["--static"], 2, "need the checkpoint"),
        ("static", ["--standalone", "--trust"], 2, "only for checkpoints"),
        ("static", ["--standalone", "--imgsz", 128], 2, "fixed at 64x64"),
        ("static", ["--standalone", "-o", "a.onnx"], 2, "could replace a model"),
        ("fp16", ["--precision", "int8", "--calib", "."], 1, "FP16 already"),
        ("nms", ["--precision", "fp16"], 1, "has NMS inside"),
        ("batch", ["--standalone"], 1, "fixed batch of 2"),
        ("rfdetr", ["--standalone"], 1, "RF-DETR model, which converts only with"),
    ],
)
def test_what_cannot_be_converted_is_refused(source, arguments, status, message):
    rows, prototypes = np.zeros((2, 9, 84)), np.zeros((2, 2, 16, 16))
    if source == "rfdetr":
        shutil.move(write_rfdetr_graph(), "a.onnx")
    elif source == "nms":
        outputs = [np.zeros((1, 300, 8)), prototypes[:1]]
        write_constant_graph("a.onnx", outputs)
    else:
        batch_size = 2 if source == "batch" else 1
        element_type = TensorProto.FLOAT16 if source == "fp16" else TensorProto.FLOAT
        outputs = [rows[:batch_size], prototypes[:batch_size]]
        write_constant_graph("a.onnx", outputs, (batch_size, 3, 64, 64), None, element_type)
    assert message in run_command("segexport", "a.onnx", *arguments, status=status).stderr
    assert [path.name for path in Path().glob("*.onnx")] == ["a.onnx"]


@pytest.mark.parametrize(
    ("task", "shape", "message"),
    [
        ("detect", (1, 84, 84), "it is a detection model"),
        ("pose", (1, 56, 84), "it is a pose model"),
        ("obb", (1, 20, 84), "it is an oriented-box model"),
        ("semantic", (1, 19, 8, 8), "it is a semantic segmentation model"),
        ("depth", (1, 1, 64, 64), "it is a depth model"),
        ("classify", (1, 10), "it is a classification model"),
        (None, (1, 252, 85), "seems to be a detection, pose or oriented-box model"),
        (None, (1, 19, 8, 8), "seems to be a semantic segmentation or depth model"),
        (None, (1, 10), "seems to be a classification model"),
    ],
)
def test_another_task_is_named(task, shape, message):
    write_constant_graph("a.onnx", [np.zeros(shape)], metadata=task and {"task": task})
    error = run_command("segexport", "a.onnx", status=1).stderr
    assert message in error
    assert "Use a -seg model" in error
    with pytest.raises(ModelError, match=message):
        Segmenter("a.onnx")


def test_an_rfdetr_detector_without_metadata_is_named():
    path = write_rfdetr_graph({name: RFDETR_SHAPES[name] for name in ("dets", "labels")})
    with pytest.raises(ModelError, match=r"a detection model.*RF-DETR-Seg"):
        Segmenter(path)
