"""RF-DETR's own export in our runtime, against its own predict(). The weights are random."""

import json
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from segrun import Mask, Segmenter
from segrun.backends import read_plan
from tests.support import ROOT, SCENE, parse_records, run_command

pytestmark = pytest.mark.peers

PROGRAM = """
import glob, json, shutil, sys, numpy as np, torch
from rfdetr import RFDETRSegNano
from faster_coco_eval.core import mask as coco_mask
torch.manual_seed(0)
model = RFDETRSegNano(pretrain_weights=None, device="cpu")
shape = tuple(json.loads(sys.argv[1]))
# Random weights rank their proposals in near ties, which rounding breaks either way, even between
# RF-DETR's own two backends. With one query for all ranks, their order no longer matters.
for table in (model.model.model.query_feat, model.model.model.refpoint_embed):
    table.weight.data[:] = table.weight.data[0].clone()
shutil.move(model.export(output_dir="export", shape=shape), "a.onnx")
torch.save({"model": model.model.model.state_dict()}, "checkpoint_best_total.pth")
expected = {}
for name in glob.glob("*.png"):
    for antialias in (False, True):
        detections = model.predict(name, threshold=0, shape=shape, antialias=antialias)[:20]
        rles = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in detections.mask]
        rles = [rle | {"counts": rle["counts"].decode()} for rle in rles]
        arrays = detections.class_id, detections.confidence, detections.xyxy
        columns = *(array.tolist() for array in arrays), rles
        expected[f"{name} {antialias}"] = list(zip(*columns))
json.dump(expected, open("expected.json", "w"))
"""


@pytest.mark.parametrize("shape", [(312, 312), (240, 384)])
def test_the_instances_equal_those_of_rfdetr(peer, data, shape):
    photo = cv2.imread(str(data / "coco-val/images/000000000139.jpg"))
    for size in (shape[::-1], (640, 426), (97, 201), (1920, 1080)):
        cv2.imwrite(f"{size[0]}.png", cv2.resize(photo, size))
    peer(PROGRAM, json.dumps(shape))
    graph = onnx.load("a.onnx")
    [entry] = graph.metadata_props
    entry.value = json.dumps(json.loads(entry.value) | {"resize_antialias": True})
    onnx.save(graph, "antialias.onnx")
    models = {"False": Segmenter("a.onnx"), "True": Segmenter("antialias.onnx")}

    expected = json.loads(Path("expected.json").read_text())
    area_fractions = []
    assert len(expected) == 8
    for case, instances in expected.items():
        name, antialias = case.split()
        result = models[antialias](name, conf=0)
        assert len(result) == 100
        assert result.confidence[:20] == pytest.approx([each[1] for each in instances], abs=1e-3)
        for class_id, score, box, rle in instances:
            # Instances with nearly equal scores may be in either order.
            box_errors = abs(result.xyxy - box).max(axis=1)
            candidates = result[(result.class_id == class_id) & (box_errors < 0.5)]
            mask = Mask.from_rle(rle)
            best = candidates[int(np.argmax([mask.iou(each) for each in candidates.masks]))]
            assert mask.iou(best.masks[0]) >= 0.99
            assert abs(best.confidence[0] - score) < 1e-3
            area_fractions.append(mask.area / np.prod(rle["size"]))
    assert 0.02 < np.median(area_fractions) < 0.98

    options = ["--model", "a.onnx", "--conf", 0.001, "--max-det", 5]
    completed = run_command(
        "segrun", "640.png", *options, "--json", "-o", "out", "--save", "coco,overlay"
    )
    assert len(parse_records(completed.stdout)[0]["instances"]) == 5
    evaluation = run_command(
        "segeval", *options, "--data", "out/coco/annotations/instances_default.json", "--json"
    )
    assert json.loads(evaluation.stdout)["mask_ap"] > 0.99
    message = run_command("segexport", "checkpoint_best_total.pth", status=1).stderr
    assert "RF-DETR" in message
    assert ".export()" in message


EXPORT = """
import shutil, torch
from rfdetr import RFDETRSegNano
torch.manual_seed(0)
model = RFDETRSegNano(pretrain_weights=None, device="cpu")
shutil.move(model.export(output_dir="export", shape=(144, 144)), "a.onnx")
"""
# TensorRT-RTX builds for a given GPU without one. Its environment has no torch.
CONVERT_AND_BUILD = """
from pathlib import Path
import tensorrt_rtx_bindings as trt
from segexport.engine_graph import build_engine_graph
from segexport.export import export_model
from segexport.export_engine import build_plan, open_static_model
from segexport.options import ExportOptions

def target_ada(config):
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)

path, _ = export_model(Path("a.onnx"), ExportOptions(precision="fp16"))
session, batch_range = open_static_model(path, None)
graph, precision = build_engine_graph(session)
assert precision == "fp16"
plan = build_plan(trt, graph.SerializeToString(), batch_range, Path("timing"), target_ada)
Path("a.plan").write_bytes(plan)
"""


def test_a_file_runs_without_metadata_and_converts_to_an_fp16_engine(peer):
    peer(EXPORT)
    graph = onnx.load("a.onnx")
    del graph.metadata_props[:]
    onnx.save(graph, "old.onnx")
    result, expected = (
        Segmenter(name, "cpu")(SCENE, conf=0, max_det=20) for name in ("old.onnx", "a.onnx")
    )
    assert len(expected) == 20
    assert result.xyxy.tolist() == expected.xyxy.tolist()
    assert result.confidence.tolist() == expected.confidence.tolist()
    assert result.class_id.tolist() == expected.class_id.tolist()
    assert result.area.tolist() == expected.area.tolist()

    run_command("python", "-c", CONVERT_AND_BUILD, bin_directory=ROOT / ".venv-gpu/bin")
    half_bytes = Path("a-fp16.onnx").stat().st_size
    assert half_bytes < 0.75 * Path("a.onnx").stat().st_size
    assert Segmenter("a-fp16.onnx", "cpu").names[1] == "person"
    plan, _ = read_plan(Path("a.plan"))
    assert plan[1:4] == b"trt"
    assert len(plan) > half_bytes / 2
