"""Checkpoints load as users save them, and no code in them is executed."""

import argparse
import copy
import datetime
import http
import os
import pathlib
import pickle
import random
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from segexport.checkpoint import load_checkpoint, save_checkpoint
from segexport.errors import CheckpointError
from segexport.rewrites.convs import fold_batch_norm
from tests.exporter.pickles import PickledCall, create_library_model, save_library_checkpoint
from tests.support import SAMPLE

IMAGES = torch.rand(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def network():
    return load_checkpoint(SAMPLE).network


@pytest.fixture
def path(tmp_path):
    return tmp_path / "best.pt"


def assert_equals_sample(checkpoint):
    torch.testing.assert_close(
        checkpoint.network(IMAGES), load_checkpoint(SAMPLE).network(IMAGES), atol=1e-3, rtol=1e-4
    )
    assert checkpoint.names == ["washer", "nut", "bolt"]


@pytest.mark.parametrize(
    "module_name", ["models.common", "yolov5.models.yolo", "ultralytics.nn.modules", "__main__"]
)
def test_classes_under_any_known_prefix(network, path, module_name):
    save_library_checkpoint({"model": create_library_model(network, module_name)}, path)
    Path("models").mkdir()
    Path("models/__init__.py").write_text("raise SystemExit('imported')")
    import_state = list(sys.path), set(sys.modules)
    checkpoint = load_checkpoint(path)
    assert import_state == (sys.path, set(sys.modules))
    assert_equals_sample(checkpoint)


def test_a_mid_training_file_from_windows_gives_the_ema(network, path):
    ema = create_library_model(network)
    stale = copy.deepcopy(ema)
    nn.init.zeros_(stale.model[0].conv.weight)
    ema.names = {index: np.str_(name) for index, name in enumerate(ema.names)}
    content = {
        "model": stale,
        "ema": ema,
        "optimizer": torch.optim.SGD(ema.parameters(), 0.1).state_dict(),
        "best_fitness": np.array([0.5]),
        "updates": np.float64(3),
        "opt": argparse.Namespace(
            imgsz=np.int64(1024), data=PickledCall(pathlib.WindowsPath, "C:\\d")
        ),
    }
    checkpoint = load_checkpoint(save_library_checkpoint(content, path))
    assert_equals_sample(checkpoint)
    assert checkpoint.imgsz == (1024, 1024)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (640, 640)),
        ({"opt": {"imgsz": 320}}, (320, 320)),
        ({"train_args": {"imgsz": [384, 640]}}, (384, 640)),
    ],
)
def test_the_training_size_is_read(network, path, options, size):
    assert (
        load_checkpoint(
            save_library_checkpoint({"model": create_library_model(network), **options}, path)
        ).imgsz
        == size
    )


def test_an_already_fused_model(network, path):
    fold_batch_norm(network)
    model = create_library_model(network)
    model.model[0].forward = PickledCall(getattr, model.model[0], "forward_fuse")
    assert_equals_sample(load_checkpoint(save_library_checkpoint({"model": model}, path)))


@pytest.mark.parametrize(
    ("call", "expected_name"),
    [
        (PickledCall(os.mkdir, "ran"), "mkdir"),
        (PickledCall(exec, "open('ran', 'w')"), "builtins.exec"),
        (PickledCall(getattr, nn.Conv2d, "mro"), "getattr.*Conv2d, 'mro'"),
    ],
)
def test_unknown_code_is_named_and_never_run(network, path, call, expected_name):
    model = create_library_model(network)
    model.model[2].note = call
    save_library_checkpoint({"model": model}, path)
    with pytest.raises(CheckpointError, match=f"{expected_name}.*--trust"):
        load_checkpoint(path)
    assert not Path("ran").exists()


def test_a_system_call_outside_the_network_is_refused(network, path):
    save_library_checkpoint(
        {"model": create_library_model(network), "note": PickledCall(os.mkdir, "ran")}, path
    )
    with pytest.raises(CheckpointError, match=r"no training stores: \w+\.mkdir"):
        load_checkpoint(path)
    assert not Path("ran").exists()


class Augmentation:
    def __setstate__(self, state):
        Path("ran").touch()


def test_unknown_objects_outside_the_network_are_ignored(network, path):
    model = create_library_model(network)
    augmentation = Augmentation()
    augmentation.state = np.random.default_rng(0), random.Random(0), http.HTTPStatus.OK
    augmentation.more = datetime.date.today(), np.datetime64("2024"), re.compile("a")
    model.args = options = {
        "imgsz": 96,
        "augmentations": [augmentation, PickledCall(Path.touch, "ran")],
    }
    model.criterion = nn.BCELoss()
    checkpoint = load_checkpoint(
        save_library_checkpoint({"model": model, "train_args": options}, path)
    )
    assert_equals_sample(checkpoint)
    assert checkpoint.imgsz == (96, 96)
    assert not Path("ran").exists()


@pytest.mark.parametrize("location", ["hook", "layer's hook", "forward"])
def test_unknown_code_that_the_network_would_call_is_refused(network, path, location):
    model = create_library_model(network)
    if location == "forward":
        model.forward = Augmentation()
    else:
        (model if location == "hook" else model.model[3]).register_forward_hook(Augmentation())
    with pytest.raises(CheckpointError, match=r"Augmentation.*--trust"):
        load_checkpoint(save_library_checkpoint({"model": model}, path))


def test_a_distillation_file_gives_the_student(network, path):
    wrapper = type("DistillationModel", (nn.Module,), {"__module__": "ultralytics.nn.distill"})()
    wrapper.student_model = create_library_model(network)
    wrapper.projector = nn.Linear(2, 2)
    assert_equals_sample(
        load_checkpoint(save_library_checkpoint({"model": None, "ema": wrapper}, path))
    )


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("is_zip_file", [True, False])
def test_trust_without_the_code_to_compare_with_is_an_error(network, path, is_zip_file):
    content = {"model": create_library_model(network, "fork.models.common")}
    save_library_checkpoint(content, path, _use_new_zipfile_serialization=is_zip_file)
    with pytest.raises(CheckpointError, match=r"code cannot be imported.*fork.*leave out --trust"):
        load_checkpoint(path, trust=True)


@pytest.mark.parametrize("extra", [nn.Conv2d(8, 8, 1), nn.Parameter(torch.ones(1))])
def test_an_extra_trained_layer_is_refused(network, path, extra):
    model = create_library_model(network)
    model.model[2].gate = extra
    with pytest.raises(CheckpointError, match=r"model\.2\.gate"):
        load_checkpoint(save_library_checkpoint({"model": model}, path))


@pytest.mark.parametrize(
    ("head", "task"), [("Detect", "detection"), ("Pose", "pose"), ("Classify", "classification")]
)
def test_other_tasks_are_named(network, path, head, task):
    model = create_library_model(network)
    type(model.model[-1]).__name__ = type(model.model[-1]).__qualname__ = head
    with pytest.raises(CheckpointError, match=f"a {task} model"):
        load_checkpoint(save_library_checkpoint({"model": model}, path))


def test_detectron2_checkpoints_are_named(path):
    names = ["backbone.fpn_lateral2.weight", "proposal_generator.rpn_head.conv.weight"]
    torch.save({"model": dict.fromkeys(names, torch.zeros(1)), "iteration": 9}, path)
    zoo_path = Path("model_final.pkl")
    zoo_path.write_bytes(pickle.dumps({"model": dict.fromkeys(names, np.zeros(1))}))
    for checkpoint_path in (path, zoo_path):
        with pytest.raises(CheckpointError, match=r"a Detectron2 checkpoint.*Mask R-CNN"):
            load_checkpoint(checkpoint_path)


def test_a_real_detector_is_refused(data):
    with pytest.raises(CheckpointError, match="a detection model"):
        load_checkpoint(data / "models/yolov5n-detect.pt")


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
def test_the_format_before_zip_files_loads_and_its_truncation_is_reported(network, path):
    content = {"model": create_library_model(network)}
    save_library_checkpoint(content, path, _use_new_zipfile_serialization=False)
    assert_equals_sample(load_checkpoint(path))
    whole_file = path.read_bytes()
    for length in (20, 5000, len(whole_file) - 1):
        path.write_bytes(whole_file[:length])
        with pytest.raises(CheckpointError, match="truncated"):
            load_checkpoint(path)


def test_files_that_are_not_checkpoints(network, path, sample):
    torch.save(network.state_dict(), path)
    contents = {
        "bare state dict": path.read_bytes(),
        "truncated": SAMPLE.read_bytes()[:100_000],
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
        "not a PyTorch checkpoint": sample.read_bytes(),
        "empty": b"",
    }
    for message, content in contents.items():
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match=message):
            load_checkpoint(path)


def test_saving_the_sample_reproduces_its_stored_names_and_values(path):
    def assert_equal_specs(actual, expected):
        assert actual["kind"] == expected["kind"]
        assert actual["settings"] == expected["settings"]
        torch.testing.assert_close(actual["tensors"], expected["tensors"], rtol=0, atol=0)
        assert actual["children"].keys() == expected["children"].keys()
        for name, child in expected["children"].items():
            assert_equal_specs(actual["children"][name], child)

    save_checkpoint(load_checkpoint(SAMPLE), path)
    assert_equal_specs(torch.load(path)["network"], torch.load(SAMPLE)["network"])


@pytest.mark.parametrize("name", ["yolo11n-seg", "yolo26n-seg"])
def test_later_families_survive_a_round_trip(data, path, name):
    original = load_checkpoint(data / f"models/{name}.pt")
    save_checkpoint(original, path)
    torch.testing.assert_close(load_checkpoint(path).network(IMAGES), original.network(IMAGES))


def test_diverged_weights_are_refused(network, path):
    nn.init.constant_(network.layers[0].conv.weight, float("nan"))
    with pytest.raises(CheckpointError, match="NaN"):
        load_checkpoint(save_library_checkpoint({"model": create_library_model(network)}, path))


def test_the_native_format_is_plain_versioned_data(path):
    save_checkpoint(load_checkpoint(SAMPLE), path)
    assert_equals_sample(load_checkpoint(path))
    content = torch.load(path, weights_only=True)
    torch.save(content | {"version": 2}, path)
    with pytest.raises(CheckpointError, match=r"version 2.*Upgrade"):
        load_checkpoint(path)
