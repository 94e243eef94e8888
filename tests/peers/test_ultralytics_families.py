"""Every segmentation configuration that ultralytics ships, against ultralytics itself."""

import json
import os
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch

from benchmarks.peers import OFFLINE_VARIABLES, PEERS_BIN, WORKERS_DIRECTORY
from segexport import export_onnx
from segexport.checkpoint import load_checkpoint
from segexport.errors import CheckpointError, ExportError
from segexport.export import export_model
from segexport.graph.build import build_graphs
from segexport.network.gelan import RepConv
from segexport.options import ExportOptions
from segexport.rewrites.network import apply_rewrites
from segexport.rewrites.pruning import can_prune_head
from segrun import Mask, Segmenter
from tests.exporter.corruption import corrupt_output, list_corruptions
from tests.support import SCENE, run_subprocess

pytestmark = pytest.mark.peers

EXPORTED_NAMES = ["yolo12-seg", "yolov9c-seg", "yoloe-26-seg"]
OTHER_TASKS = {
    "yolo26n": "a detection model",
    "yoloe-11n": "a detection model",
    "yolo26n-pose": "a pose model",
    "yolo26n-obb": "an oriented-box model",
    "yolo26n-cls": "a classification model",
    "yolo26n-sem": "a semantic segmentation model",
    "yolo26n-depth": "a depth model",
}
# None needs padding. Where that ends inside a prototype cell, ultralytics clamps its samples and we
# interpolate, which changes the border pixels, where most of a random network's masks are.
IMAGE_SIZES = [(320, 240), (200, 400), (520, 130)]
CONF = 0.15


def run_in_peer_environment(statements, directory):
    python_path = os.pathsep.join(map(str, [Path(__file__).parent, WORKERS_DIRECTORY]))
    environment = os.environ | OFFLINE_VARIABLES | {"PYTHONPATH": python_path}
    program = f"import os; os.chdir({str(directory)!r}); from ultralytics_models import *\n"
    run_subprocess("python", "-c", program + statements, bin_directory=PEERS_BIN, env=environment)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A directory with the files of ultralytics_models.py, and the images 0.png, 1.png, ..."""
    directory = tmp_path_factory.mktemp("models")
    scene_paths = sorted(SCENE.parent.iterdir())
    image_names = [f"{index}.png" for index in range(len(IMAGE_SIZES))]
    for name, path, size in zip(image_names, scene_paths, IMAGE_SIZES, strict=True):
        cv2.imwrite(str(directory / name), cv2.resize(cv2.imread(str(path)), size))
    run_in_peer_environment(
        f"save_other_tasks({list(OTHER_TASKS)})\n"
        f"save_families({image_names}, {EXPORTED_NAMES}, {CONF})",
        directory,
    )
    return directory


@torch.no_grad()
def assert_outputs_match(network, reference_path):
    images, detections, prototypes = np.load(reference_path).values()
    assert prototypes.std((2, 3)).mean() > 0.01
    actual_detections, actual_prototypes = network(torch.tensor(images))
    for actual, expected, tolerance in (
        (actual_detections[:, :4], detections[:, :4], 0.05),
        (actual_detections[:, 4:], detections[:, 4:], 1e-3),
        (actual_prototypes, prototypes, 1e-3),
    ):
        np.testing.assert_allclose(actual, expected, atol=tolerance, err_msg=reference_path.stem)


def export_and_reject_damaged_copy(checkpoint_path, monkeypatch):
    """Return the result of `export_model`, whose check must fail the same graph once damaged."""
    traced_graphs = []

    def build_and_record_graphs(*arguments):
        traced_graphs.append(build_graphs(*arguments))
        return traced_graphs[0]

    monkeypatch.setattr(export_onnx, "build_graphs", build_and_record_graphs)
    path, report = export_model(checkpoint_path, output=Path("model.onnx"))
    [graphs] = traced_graphs
    corruptions = list_corruptions("yolov8", report.graph.class_count, prototype_count=32)
    model = corrupt_output(graphs.float_model, *corruptions["swapped classes"])
    monkeypatch.setattr(export_onnx, "build_graphs", lambda *_: replace(graphs, float_model=model))
    with pytest.raises(ExportError, match="failed its check"):
        export_model(checkpoint_path, output=Path("damaged.onnx"))
    return path, report


def test_every_configuration_loads_without_trust_and_gets_the_rewrites(models):
    reference_paths = sorted(models.glob("*.npz"))
    assert {"yolov9e-seg", "yoloe-v8-seg"} < {path.stem for path in reference_paths}
    for path in reference_paths:
        checkpoint = load_checkpoint(path.with_suffix(".pt"))
        assert checkpoint.names == ["washer", "nut", "bolt"]
        network = checkpoint.network
        assert_outputs_match(network, path)
        apply_rewrites(network)
        assert_outputs_match(network, path)
        assert can_prune_head(network.head), path.stem
        assert not any(isinstance(layer, RepConv) for layer in network.modules())


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_a_checkpoint_that_the_library_fused(models, name):
    network = load_checkpoint(models / f"{name}.fused.pt").network
    assert_outputs_match(network, models / f"{name}.npz")


@pytest.mark.parametrize("name", EXPORTED_NAMES)
def test_an_export_finds_the_same_instances_and_a_damaged_one_fails(models, name, monkeypatch):
    path, _ = export_and_reject_damaged_copy(models / f"{name}.pt", monkeypatch)
    assert onnx.load(path).graph.node[-1].op_type == "If"

    segmenter = Segmenter(path, "cpu")
    ious = []
    for index, instances in enumerate(json.loads((models / f"{name}.json").read_text())):
        result = segmenter(models / f"{index}.png", conf=CONF)
        assert result.class_id.tolist() == [instance["class_id"] for instance in instances]
        expected_scores = [instance["confidence"] for instance in instances]
        np.testing.assert_allclose(result.confidence, expected_scores, atol=1e-3)
        for mask, instance in zip(result.masks, instances, strict=True):
            ious.append(mask.iou(Mask.from_rle(instance["rle"])))
        higher_conf = (max(expected_scores, default=CONF) + 1) / 2
        assert len(segmenter(models / f"{index}.png", conf=higher_conf)) == 0
    print(f"{name}: {len(ious)} masks, mean IoU {np.mean(ious):.5f}")
    assert len(ious) >= 5
    assert np.mean(ious) >= 0.99


def test_a_quantization_aware_checkpoint_exports_with_its_trained_scales(data, monkeypatch):
    image_paths = list(map(str, sorted((data / "coco-val/images").iterdir())[:6]))
    checkpoint_path = str(data / "models/yolo11n-seg.pt")
    run_in_peer_environment(f"save_quantized({checkpoint_path!r}, {image_paths}, 320)", Path.cwd())
    with pytest.raises(ExportError, match=r"quantization-aware.*Leave out --precision"):
        export_model(Path("qat.pt"), ExportOptions(precision="fp16"))
    path, report = export_and_reject_damaged_copy(Path("qat.pt"), monkeypatch)
    assert report.graph.precision == "int8"
    assert path.stat().st_size < 0.7 * Path("qat.pt").stat().st_size  # Which is FP16.

    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    scales = {
        float(constants[node.input[1]]) for node in graph.node if node.op_type == "QuantizeLinear"
    }
    assert scales == set(np.load("scales.npy").tolist())

    # A difference in the last bit can round an activation to the next step, and that spreads.
    segmenter = Segmenter(path, "cpu")
    ious = []
    score_errors = []
    for source, instances in zip(
        image_paths, json.loads(Path("qat.json").read_text()), strict=True
    ):
        result = segmenter(source, conf=0.1)
        for instance in instances:
            candidates = result[result.class_id == instance["class_id"]]
            overlaps = [mask.iou(Mask.from_rle(instance["rle"])) for mask in candidates.masks]
            ious.append(max(overlaps))
            score = candidates.confidence[np.argmax(overlaps)]
            score_errors.append(abs(score - instance["confidence"]))
    print(f"{len(ious)} masks, mean IoU {np.mean(ious):.4f}, scores {np.mean(score_errors):.4f}")
    assert len(ious) > 20
    assert np.mean(ious) >= 0.95
    assert np.mean(score_errors) < 0.05


@pytest.mark.parametrize("trust", [False, True])
def test_yoloe_without_classes_is_refused_with_the_call_that_sets_them(models, trust):
    with pytest.raises(CheckpointError, match=r"classes are not set.*set_classes"):
        load_checkpoint(models / "without-classes.pt", trust)


@pytest.mark.parametrize(("name", "description"), OTHER_TASKS.items())
def test_other_tasks_are_named(models, name, description):
    with pytest.raises(CheckpointError, match=f"it is {description}.*Use a -seg model"):
        load_checkpoint(models / f"{name}.pt")
