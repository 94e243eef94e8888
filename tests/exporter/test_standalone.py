"""The standalone file, run with plain onnxruntime and with segrun, and its self-check."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from benchmarks.standalone import compute_large_mask_ious, load_standalone_model
from samples.make_scenes import write_dataset
from segexport.checkpoint import load_checkpoint
from segexport.compare import compare_results
from segexport.errors import ExportError
from segexport.input_tensors import to_input_tensor
from segexport.verify.standalone import check_standalone
from segrun import OptionError, Segmenter
from segrun.backends import import_onnxruntime
from segrun.model import Letterbox
from segrun.pipeline import resolve_settings
from tests.exporter.corruption import corrupt_output, create_operation
from tests.support import REAL_MODELS, SAMPLE

onnxruntime = import_onnxruntime()


@pytest.fixture(scope="module")
def standalone(exported):
    return exported(SAMPLE, standalone=True)


def to_rgb(image):
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def test_the_signature_and_empty_outputs(standalone, capfd):
    session = onnxruntime.InferenceSession(standalone)
    model = onnx.load(standalone)
    assert not capfd.readouterr().err
    assert not session.get_overridable_initializers()
    assert standalone.name == "parts-standalone.onnx"
    specs = session.get_inputs() + session.get_outputs()
    assert [(spec.name, spec.type, spec.shape) for spec in specs] == [
        ("image", "tensor(uint8)", ["height", "width", 3]),
        ("boxes", "tensor(float)", ["instances", 4]),
        ("scores", "tensor(float)", ["instances"]),
        ("classes", "tensor(int32)", ["instances"]),
        ("masks", "tensor(float)", ["instances", 96, 96]),
    ]
    assert [entry.domain for entry in model.opset_import] == [""]
    assert "If" in [node.op_type for node in model.graph.node], "the pruned head is kept"
    for size in ((1, 1), (1, 5000), (480, 640)):
        outputs = session.run(None, {"image": np.full((*size, 3), 114, np.uint8)})
        assert [output.shape for output in outputs] == [(0, 4), (0,), (0,), (0, 96, 96)]


@pytest.mark.parametrize("size", [(640, 480), (333, 517), (4000, 3000)])
def test_resized_masks_match_the_runtime(standalone, model, scene, size):
    image = cv2.resize(scene, size)
    ious = compute_large_mask_ious(
        model(image, conf=0.5), load_standalone_model(standalone)(to_rgb(image))
    )
    assert len(ious) > 1
    assert np.mean(ious) > 0.95


@pytest.fixture(scope="module")
def letterbox(standalone):
    model = onnx.shape_inference.infer_shapes(onnx.load(standalone))
    subgraph = onnx.utils.Extractor(model).extract_model(["image"], ["images"])
    return onnxruntime.InferenceSession(subgraph.SerializeToString())


@given(st.integers(1, 900), st.integers(1, 900))
@example(5, 640)  # The scaled height ends in exactly .5.
@example(7, 640)
def test_the_letterbox_matches_the_runtime(letterbox, height, width):
    noise = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    expected = to_input_tensor(noise, Letterbox.fit((height, width), (320, 320), 32), 3)
    [[images]] = letterbox.run(None, {"image": to_rgb(noise)})
    np.testing.assert_allclose(images, expected, atol=2.1 / 255)


@pytest.mark.parametrize("device", ["cpu", pytest.param("openvino:fp32", marks=pytest.mark.slow)])
def test_segrun_runs_it(standalone, model, scene, device):
    standalone_model = Segmenter(standalone, device)
    images = [scene, np.rot90(scene), scene[:1, :1]]
    assert standalone_model.names == model.names
    assert standalone_model.info.describe()["kind"] == "standalone"
    for result, image in zip(standalone_model.stream(images, conf=0.5), images, strict=True):
        changes = compare_results(model(image, conf=0.5), result)
        assert {change.verdict for change in changes} <= {"same"}
    for invalid_options in ({"conf": 0.1}, {"iou": 0.9}, {"imgsz": 640}, {"mask_margin": 2}):
        with pytest.raises(OptionError):
            standalone_model(scene, **invalid_options)


def test_a_corrupted_file_fails_its_check(standalone):
    info = load_checkpoint(SAMPLE).info
    model = onnx.load(standalone)
    settings = resolve_settings(info)
    # NMS keeps 141 instances, and the runtime drops those whose masks are empty.
    assert check_standalone(standalone, info, 16, settings).metrics["instance_count"] == 77
    for output, corruption in (
        ("boxes", create_operation("Add", 0.5)),
        ("scores", create_operation("Mul", 0.99)),
        ("masks", create_operation("Gather", np.arange(96)[::-1], axis=2)),
        ("masks", create_operation("Gather", np.arange(2, 98).clip(max=95), axis=1)),
        ("masks", create_operation("Mul", 0)),
    ):
        onnx.save(corrupt_output(model, output, corruption), "a.onnx")
        with pytest.raises(ExportError, match="standalone file failed its check"):
            check_standalone(Path("a.onnx"), info, 16, settings)
    with pytest.raises(ExportError, match="letterbox"):
        check_standalone(standalone, replace(info, stride=64, imgsz=(384, 384)), 16, settings)
    # A file whose graph has a higher threshold than its metadata states.
    metadata = str(model.metadata_props[-1].value).replace('"conf": 0.25', '"conf": 0.1')
    model.metadata_props[-1].value = metadata
    onnx.save(model, "a.onnx")
    with pytest.raises(ExportError, match="boxes do not match"):
        check_standalone(Path("a.onnx"), info, 16, replace(settings, conf=0.1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8"},
        {"precision": "fp16", "opset": 20, "imgsz": "256x320"},
        {"opset": 13, "conf": 0.0, "max_det": 5, "iou": 0.3},
    ],
)
def test_other_options(exported, model, scene, options):
    if options.get("precision") == "int8":
        options = options | {"calib": str(write_dataset(Path("set"), 10, 9).parent.resolve())}
    instances = load_standalone_model(exported(SAMPLE, standalone=True, **options))(to_rgb(scene))
    expected = model(scene, conf=0.6, max_det=options.get("max_det"))
    assert len(instances) == options.get("max_det", len(instances))
    assert np.mean(compute_large_mask_ious(expected, instances)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in REAL_MODELS if name.startswith("yolo")])
def test_every_family(data, real, name):
    model = Segmenter(real(name))
    run_standalone = load_standalone_model(real(name, standalone=True))
    images = [cv2.imread(str(path)) for path in sorted(data.glob("coco-val/images/*"))[:24]]
    ious = [
        iou
        for image in images
        for iou in compute_large_mask_ious(model(image), run_standalone(to_rgb(image)))
    ]
    assert len(ious) > 40
    assert np.mean(ious) >= 0.97
