"""Checkpoints that the real libraries saved, old releases and every scale included."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.peers import OFFLINE_VARIABLES, PEERS_BIN, run_worker
from segexport.checkpoint import load_checkpoint
from segexport.export import export_model
from segrun import Segmenter
from segrun.backends import open_session
from segrun.graph.winograd import load_with_winograd
from segrun.ort import create_ort_session
from tests.support import SCENE, run_command

pytestmark = pytest.mark.peers

# Saves each config as that release's trainer would, with its export-mode outputs beside it.
SAVE_PROGRAM = """
import sys

def block_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise OSError(event)

sys.addaudithook(block_network)
import copy, dill, numpy as np, torch, ultralytics
from pathlib import Path
from ultralytics.nn.tasks import SegmentationModel

assert sys.argv[1] in ("installed", ultralytics.__version__)
torch.manual_seed(0)
for config in sys.argv[2:]:
    config_path = next(Path(ultralytics.__file__).parent.rglob(config), config)
    model = SegmentationModel(str(config_path), nc=3, verbose=False).train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            torch.nn.init.uniform_(layer.weight, 0.2, 0.5)
            torch.nn.init.normal_(layer.bias, 0, 0.3)
    images = torch.rand(2, 3, 128, 192)
    model(images)
    model.eval().half()
    torch.save({"model": model, "train_args": {"imgsz": 96}}, f"{config}.pt")
    torch.save({"ema": model}, f"{config}.dill.pt", pickle_module=dill)
    torch.save({"model": copy.deepcopy(model).float().fuse()}, f"{config}.fused.pt")
    model.model[-1].export, model.model[-1].format = True, "onnx"
    with torch.no_grad():
        np.savez(config, images, *model.float()(images))
"""


def install_packages(target_directory, *arguments):
    options = ["--quiet", "--python", PEERS_BIN / "python", "--target", target_directory]
    run_command("uv", "pip", "install", *options, *arguments)


def assert_outputs_match_library(config):
    images, *expected = np.load(f"{config}.npz").values()
    assert expected[1].std((2, 3)).mean() > 0.01
    for suffix in ("", ".dill", ".fused"):
        with torch.no_grad():
            outputs = load_checkpoint(Path(f"{config}{suffix}.pt")).network(torch.tensor(images))
        for output, reference in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(output, reference, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("release", "config"),
    [
        ("8.0.20", "yolov8n"),
        ("8.0.200", "yolov8n"),
        ("8.2.0", "yolov8n"),
        ("8.3.0", "yolo11n"),
        ("8.3.200", "yolo11n"),
    ],
)
def test_old_releases(peer, release, config):
    install_packages("old", "--no-deps", f"ultralytics=={release}")
    peer(SAVE_PROGRAM, release, f"{config}-seg.yaml", path=[Path("old").resolve()])
    assert_outputs_match_library(f"{config}-seg.yaml")


def assert_loads_as_yolov8n(path, data, imgsz):
    images = torch.rand(1, 3, 64, 64)
    checkpoint = load_checkpoint(Path(path))
    stock = load_checkpoint(data / "models/yolov8n-seg.pt")
    torch.testing.assert_close(checkpoint.network(images), stock.network(images))
    assert (checkpoint.names, checkpoint.imgsz) == (stock.names, (imgsz, imgsz))


@pytest.mark.parametrize(
    ("packages", "options"),
    [
        (
            ["omegaconf==2.3.0", "antlr4-python3-runtime==4.9.3"],
            "from omegaconf import OmegaConf; options = OmegaConf.create({'imgsz': 96})",
        ),
        (
            ["albumentations==2.0.8", "albucore==0.0.24", "simsimd", "stringzilla", "scipy"],
            "import os; os.environ['NO_ALBUMENTATIONS_UPDATE'] = '1'; import albumentations as A\n"
            "options = {'imgsz': 96, 'augmentations': [A.Blur(), A.CLAHE()]}",
        ),
    ],
    ids=["omegaconf", "albumentations"],
)
def test_training_options_that_hold_other_libraries_objects(peer, data, packages, options):
    install_packages("more", "--no-deps", *packages)
    install_packages("more", "pydantic")
    program = f"""
import sys, torch
{options}
model = torch.load(sys.argv[1])["model"]
model.args = options
torch.save({{"model": model, "train_args": options}}, "a.pt")
"""
    peer(program, data / "models/yolov8n-seg.pt", path=[Path("more").resolve()])
    assert_loads_as_yolov8n("a.pt", data, 96)


def test_a_distillation_file_and_a_subclass_from_the_training_script(data):
    Path("train.py").write_text("""
import sys, torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.distill_model import DistillationModel
from ultralytics.nn.tasks import SegmentationModel

class Mine(SegmentationModel):
    pass

student, teacher, mine = (torch.load(sys.argv[1])["model"].float() for _ in range(3))
student.args = mine.args = get_cfg(overrides={"imgsz": 96})
torch.save({"ema": DistillationModel(teacher, student)}, "distilled.pt")
mine.__class__ = Mine
torch.save({"model": mine}, "mine.pt")
""")
    options = {"bin_directory": PEERS_BIN, "env": os.environ | OFFLINE_VARIABLES}
    run_command("python", "train.py", data / "models/yolov8n-seg.pt", **options)
    assert_loads_as_yolov8n("distilled.pt", data, 96)
    assert "same outputs" in run_command("segexport", "distilled.pt", "--trust", **options).stderr
    assert "training script" in run_command("segexport", "mine.pt", status=1, **options).stderr
    run_command("segexport", "mine.pt", "--trust", **options)


@pytest.mark.parametrize("family", ["yolov8", "yolo11", "yolo26"])
def test_every_scale(peer, family):
    configs = [f"{family}{scale}-seg.yaml" for scale in "smlx"]
    configs += ["yolov8n-seg-p6.yaml"] * (family == "yolov8")
    peer(SAVE_PROGRAM, "installed", *configs)
    for config in configs:
        assert_outputs_match_library(config)
    export_model(Path(f"{configs[1]}.pt"))
    for checkpoint in Path().glob("*.pt"):
        checkpoint.unlink()


def test_a_yolo26_file_with_only_its_one_to_one_branch(peer, data):
    program = """
import sys, torch
model = torch.load(sys.argv[1])["model"].float()
model.model[-1].end2end = True
torch.save({"model": model.fuse()}, "fused.pt")
"""
    peer(program, data / "models/yolo26n-seg.pt")
    reference = np.load(data / "reference/yolo26n-seg.npz")
    with torch.no_grad():
        detections, _ = load_checkpoint(Path("fused.pt")).network(
            torch.tensor(reference["image"]) / 255
        )
    # In this checkpoint the two branches differ only in the class bias, and in rounding.
    lowered = (torch.tensor(reference["detections"][:, 4:84]).double().logit() - 0.25).sigmoid()
    np.testing.assert_allclose(detections[:, 4:84], lowered, atol=2e-3)
    np.testing.assert_allclose(detections[:, :4], reference["detections"][:, :4], atol=0.2)


def test_a_checkpoint_from_a_real_training_run(peer, sample):
    """On the dataset that segrun wrote, so this also shows that ultralytics trains on that."""
    run_command("segrun", SCENE.parent, "--model", sample, "--save", "yolo", "-o", "out")
    program = """
import shutil, pathlib
from ultralytics_worker import YOLO
model = YOLO("yolo11n-seg.yaml")
model.add_callback("on_model_save", lambda trainer: shutil.copy(trainer.last, "midway.pt"))
model.train(data=str(pathlib.Path("out/yolo/data.yaml").resolve()), epochs=1, imgsz=96, plots=False,
            amp=False, workers=0, project=str(pathlib.Path.cwd()))
print(sum(len(each["segments"]) for each in model.trainer.train_loader.dataset.labels))
"""
    label_count = sum(
        len(path.read_text().splitlines()) for path in Path("out/yolo/labels").iterdir()
    )
    assert int(peer(program)) == label_count > 20
    for path in (Path("midway.pt"), Path("train/weights/best.pt")):
        checkpoint = load_checkpoint(path)
        assert (checkpoint.names, checkpoint.imgsz) == (["washer", "nut", "bolt"], (96, 96))


def test_a_model_with_other_layers_needs_trust(peer):
    program = """
import pathlib, ultralytics
from ultralytics_worker import save_random_checkpoint
stock = next(pathlib.Path(ultralytics.__file__).parent.rglob("yolov8-seg.yaml")).read_text()
pathlib.Path("ghost-seg.yaml").write_text(stock.replace("C2f, [128", "C3Ghost, [128"))
save_random_checkpoint("ghost-seg.yaml", "fork.pt")
"""
    peer(program)
    options = {"bin_directory": PEERS_BIN, "env": os.environ | OFFLINE_VARIABLES}
    assert "--trust" in run_command("segexport", "fork.pt", status=1, **options).stderr
    assert (
        "Self-check passed"
        in run_command("segexport", "fork.pt", "--trust", "--imgsz", 160, **options).stdout
    )
    assert len(Segmenter("fork.onnx")(np.zeros((90, 200), np.uint8), conf=0, max_det=7)) == 7
    assert "Install it" in run_command("segexport", "fork.pt", "--trust", status=1).stderr


def test_a_fused_yolov5_checkpoint(peer, data):
    program = """
import sys, torch, yolov5_worker
torch.save({"model": yolov5_worker.load_fused_model(sys.argv[1])}, "fused.pt")
"""
    peer(program, data / "models/custom4-v5n-seg.pt")
    path, _ = export_model(Path("fused.pt"))
    assert Segmenter(path)(data / "models/custom4-v5n-seg.jpg").class_id.tolist() == [0, 1, 0]


def test_trust_notices_a_fork_that_keeps_the_stock_names(peer, data):
    program = """
import sys, pathlib
from segexport.checkpoint import load_checkpoint
from ultralytics.nn.modules import Bottleneck
stock = type(load_checkpoint(pathlib.Path(sys.argv[1]), trust=True).network).__name__
Bottleneck.forward = lambda self, x: self.cv2(self.cv1(x))
print(stock, type(load_checkpoint(pathlib.Path(sys.argv[1]), trust=True).network).__name__)
"""
    assert peer(program, data / "models/yolov8n-seg.pt") == "Network TrustedNetwork"


def test_a_wide_model_keeps_its_outputs_under_winograd_on_both_backends():
    run_worker(
        "ultralytics",
        "save_random_checkpoint",
        config="yolov8s-seg.yaml",
        target="wide.pt",
        force_detections=True,
    )
    run_command("segexport", "wide.pt")
    images = np.random.default_rng(0).random((1, 3, 384, 640), np.float32)
    inputs = {"images": images, "conf": np.array(0.25, np.float32)}
    assert load_with_winograd(Path("wide.onnx"))
    expected = create_ort_session(Path("wide.onnx"), 2).run(None, inputs)
    for device in ("cpu", "openvino:fp32"):
        outputs = open_session(Path("wide.onnx"), device, 2).run(inputs).values()
        for output, reference in zip(outputs, expected, strict=True):
            np.testing.assert_allclose(output, reference, atol=2e-5 * abs(reference).max())
