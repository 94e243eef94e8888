"""Mask R-CNN against torchvision, with seeded random weights and at a small size."""

import argparse
import json
import shutil
import warnings
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from segexport.checkpoint import load_checkpoint, load_model
from segexport.errors import CheckpointError, ExportError
from segexport.maskrcnn.export import configure_model
from segexport.maskrcnn.network import build_model
from segexport.maskrcnn.verify import check_against_torchvision
from segexport.options import ExportOptions
from segrun import Segmenter
from segrun.errors import OptionError
from tests.maskrcnn_weights import convert_to_tensor, create_model, create_state_dict
from tests.serve.server_process import start_server
from tests.support import SCENE, parse_records, run_command

pytestmark = pytest.mark.slow

IMGSZ = (128, 200)
CLASS_COUNTS = {"v1": 4, "v2": 2}
NAMES = {1: "washer", 2: "nut", 3: "bolt"}
MAX_DET = 12
CONF = 0.1

get_state_dict = cache(lambda version: create_state_dict(version, CLASS_COUNTS[version]))


@cache
def get_reference(version):
    model = create_model(
        version, CLASS_COUNTS[version], IMGSZ, box_score_thresh=CONF, box_detections_per_img=MAX_DET
    )
    model.load_state_dict(get_state_dict(version))
    return model


def export_file(checkpoint, directory, *flags):
    torch.save(checkpoint, directory / "model.pth")
    limits = ("--imgsz", "x".join(map(str, IMGSZ)), "--nms", "--max-det", MAX_DET)
    completed = run_command("segexport", directory / "model.pth", *limits, "--json", *flags)
    return Path(json.loads(completed.stdout)["path"])


@pytest.fixture(scope="module")
def v1_path(tmp_path_factory):
    names = ",".join(NAMES.values())
    return export_file(get_state_dict("v1"), tmp_path_factory.mktemp("v1"), "--names", names)


@pytest.fixture(scope="module")
def v1_model(v1_path):
    with Segmenter(v1_path, "cpu", conf=CONF) as model:
        yield model


def assert_equals_torchvision(result, version, image):
    with torch.no_grad():
        [expected] = get_reference(version)([convert_to_tensor(image)])
    masks = expected["masks"][:, 0].numpy() > 0.5
    has_pixels = masks.any((1, 2))
    assert has_pixels.sum() >= 3
    assert result.class_id.tolist() == expected["labels"][has_pixels].tolist()
    np.testing.assert_allclose(result.confidence, expected["scores"][has_pixels], atol=1e-3)
    np.testing.assert_allclose(result.xyxy, expected["boxes"][has_pixels], atol=0.1)
    pairs = np.stack([result.masks.dense(), masks[has_pixels]])
    assert np.mean(pairs.all(0).sum((1, 2)) / pairs.any(0).sum((1, 2))) >= 0.99


@pytest.mark.parametrize("size", [(640, 480), (201, 777), (90, 70), (1920, 1080)])
def test_instances_equal_torchvisions(v1_model, scene, size):
    image = cv2.resize(scene, size)
    assert_equals_torchvision(v1_model(image), "v1", image)


def test_an_image_without_instances(v1_model, scene):
    conf = float(v1_model(scene).confidence[0]) + 1e-4
    assert v1_model(scene, conf=conf).masks.dense().shape == (0, *scene.shape[:2])


def test_v2_inside_a_training_checkpoint(tmp_path, scene):
    weights = {f"module.{key}": tensor for key, tensor in get_state_dict("v2").items()}
    checkpoint = {"epoch": 3, "args": argparse.Namespace(lr=0.02), "model": weights}
    with Segmenter(export_file(checkpoint, tmp_path), "cpu") as model:
        assert model.names == {1: "class1"}
        assert_equals_torchvision(model(scene, conf=CONF), "v2", scene)


@pytest.mark.parametrize("is_dynamic", [True, False])
def test_a_file_from_torch_onnx_export(scene, is_dynamic):
    """A list of images gives an input with three axes, and a batch one with four."""
    tensor = convert_to_tensor(scene)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            get_reference("v1"),
            ([tensor] if is_dynamic else tensor[None],),
            "theirs.onnx",
            input_names=["x"],
            dynamic_axes={"x": [1, 2]} if is_dynamic else None,
            opset_version=11 if is_dynamic else 17,
            dynamo=False,
        )
    image = scene[:333] if is_dynamic else scene
    with Segmenter("theirs.onnx", "cpu") as model:
        assert list(model.names) == list(NAMES)
        assert (model.info.nms.conf, model.info.max_rows) == (CONF, MAX_DET)
        assert_equals_torchvision(model(image, conf=CONF), "v1", image)
        assert not len(model(image, conf=0.9999))
        with pytest.raises(OptionError, match="imgsz"):
            model(image, imgsz=320)


@pytest.mark.parametrize("layer", ["cls_score", "conv5_mask"])
def test_the_self_check_fails_on_a_damaged_export(v1_path, layer):
    graph = onnx.load(v1_path)
    biases = [each for each in graph.graph.initializer if f"{layer}.bias" in each.name]
    [bias] = [each for each in biases if "roi_heads" in each.name]
    values = numpy_helper.to_array(bias).copy()
    values[1:] += 0.1
    bias.CopyFrom(numpy_helper.from_array(values, bias.name))
    onnx.save(graph, "damaged.onnx")
    with pytest.raises(ExportError, match="failed its check"):
        check_against_torchvision(Path("damaged.onnx"), get_reference("v1"))


@pytest.mark.parametrize(
    "options",
    [{"mask_margin": 2}, {"iou": 0.7}, {"agnostic": True}, {"conf": 0.01}, {"max_det": 13}],
)
def test_prediction_options_that_cannot_apply_are_refused(v1_model, scene, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        v1_model(scene, **options)


@pytest.mark.parametrize(
    "flags", ["--static", "--standalone", "--precision fp16", "--names a,b", "--names a,,b"]
)
def test_export_options_that_cannot_apply_are_refused(v1_path, flags):
    completed = run_command("segexport", v1_path.with_name("model.pth"), *flags.split(), status=2)
    assert flags.split()[0] in completed.stderr


def test_names_may_include_the_background_and_default_to_cocos():
    model = create_model("v1", 91)
    names = configure_model(model, ExportOptions()).names
    assert (names[1], names[12], names[90], len(names)) == ("person", "class12", "toothbrush", 90)
    given = tuple(f"id{class_id}" for class_id in range(91))
    assert configure_model(model, ExportOptions(names=given)).names[1] == "id1"


def test_the_format_and_the_keys_of_old_releases():
    renamed = {"rpn.head.conv.0.0.": "rpn.head.conv."}
    for index in range(4):
        renamed[f"mask_head.{index}.0."] = f"mask_head.mask_fcn{index + 1}."
        renamed[f"_blocks.{index}.0."] = f"_blocks.{index}."
    old_weights = {}
    for key, tensor in get_state_dict("v1").items():
        for new, old in renamed.items():
            key = key.replace(new, old)
        if not key.endswith("num_batches_tracked"):
            old_weights[key] = tensor
    torch.save(old_weights, "old.pth", _use_new_zipfile_serialization=False)
    loaded = build_model(load_model(Path("old.pth")).tensors).named_parameters()
    assert all(torch.equal(tensor, get_state_dict("v1")[key]) for key, tensor in loaded)


def test_other_models_are_named(v1_path):
    heads = {key: value for key, value in get_state_dict("v1").items() if "backbone" not in key}
    with pytest.raises(CheckpointError, match=r"not torchvision's .*\(Missing key"):
        build_model(heads)
    torch.save({key: heads[key] for key in heads if key.startswith("rpn")}, "boxes.pth")
    with pytest.raises(CheckpointError, match="Faster R-CNN, which has no masks"):
        load_model(Path("boxes.pth"))
    torch.save(get_reference("v1").roi_heads.mask_predictor, "pickled.pth")
    with pytest.raises(CheckpointError, match=r"state_dict\(\)"):
        load_model(Path("pickled.pth"))
    with pytest.raises(CheckpointError, match="take the exported file"):
        load_checkpoint(v1_path.with_name("model.pth"))


def test_tiles_find_each_tiles_instances(v1_model, scene):
    image = scene[:300]
    result = v1_model(image, tile=400)
    assert len(result)
    tiles = (image[:, :400], image[:, 240:], image)
    tile_scores = np.concatenate([v1_model(tile).confidence for tile in tiles])
    assert np.isin(result.confidence, tile_scores).all()
    for mask in result.masks:
        assert np.mean((mask.probabilities() > 0.5) == mask.pixels) > 0.999


def test_tracking_keeps_ids(v1_model, scene):
    *_, previous, last = v1_model.stream([scene] * 4, track=True, conf=0.3)
    assert len(last)
    assert last.track_id.tolist() == previous.track_id.tolist()


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_saved_outputs_score_perfectly(v1_path, label_format):
    flags = ("--model", v1_path, "--device", "cpu", "--conf", CONF)
    formats = f"overlay,json,csv,masks,crops,labelme,{label_format}"
    run_command("segrun", shutil.copy(SCENE, "a.jpg"), *flags, "--save", formats, "-o", "out")
    [record] = parse_records(Path("out/results.jsonl").read_text())
    assert all(NAMES[each["class_id"]] == each["name"] for each in record["instances"])
    labels = {"coco": "out/coco", "yolo": "out/yolo/data.yaml"}[label_format]
    # YOLO's polygons only approximate the masks.
    min_ap = {"coco": 99, "yolo": 70}[label_format]
    run_command("segeval", "--model", v1_path, "--data", labels, "--min-ap", min_ap)


def test_the_server_gives_the_librarys_instances(v1_path, v1_model):
    with start_server(v1_path) as server:
        status, record = server.post_image(SCENE.read_bytes(), f"conf={CONF}")
    assert status == 200
    assert [each["name"] for each in record["instances"]] == list(v1_model(SCENE).labels)
