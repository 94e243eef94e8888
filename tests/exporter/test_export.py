"""The segexport command, its options and its self-check."""

import ast
import json
import os
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import tifffile
import torch
import yaml
from torch import nn

from samples.make_scenes import write_dataset
from segexport.checkpoint import load_checkpoint, save_checkpoint
from segexport.compare import compare_results
from segexport.errors import CheckpointError, ExportError
from segexport.export import export_model
from segexport.input_tensors import to_input_tensor
from segexport.options import ExportOptions
from segexport.rewrites import pruning
from segexport.torch_session import TorchSession
from segexport.train.architecture import build_network
from segrun import OptionError, Segmenter
from segrun.backends import open_session
from segrun.model import Letterbox
from segrun.options import MAX_CHANNELS
from segrun.system import atomic_write
from tests.exporter.bands import write_multiband_checkpoint
from tests.exporter.pickles import create_library_model, save_library_checkpoint
from tests.support import ROOT, SAMPLE, assert_same_instances, run_command


def test_the_command_writes_beside_the_checkpoint_and_prints_a_summary():
    shutil.copy(SAMPLE, "my 모델.pt")
    process = run_command("segexport", "my 모델.pt", "--imgsz", 330, "--opset", 18)
    assert "rounded up to 352x352" in process.stderr
    assert len(process.stderr.splitlines()) == 1
    for expected in ("352x352", "[batch, rows, 24]", "--model 'my 모델.onnx'"):
        assert expected in process.stdout
    assert "\nSelf-check passed: the FP32 graph matches the checkpoint.\nWrote " in process.stdout
    assert "Replaced" not in process.stdout
    model = onnx.load("my 모델.onnx")
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert [entry.version for entry in model.opset_import] == [18]
    assert ast.literal_eval(metadata["names"]) == {0: "washer", 1: "nut", 2: "bolt"}
    assert metadata["task"] == "segment"
    assert metadata["stride"] == "32"
    assert metadata["imgsz"] == "[352, 352]"
    assert [value.name for value in model.graph.input] == ["images", "conf", "reach"]
    assert Segmenter("my 모델.onnx").imgsz == (352, 352)
    assert str(ROOT).encode() not in model.SerializeToString()


def test_verbose_prints_the_figures_and_the_replaced_file(sample):
    shutil.copy(sample, "a.onnx")
    arguments = ["--static", "--imgsz", 64, "-o", "a.onnx", "--verbose"]
    stdout = run_command("segexport", SAMPLE, *arguments).stdout
    assert "weights in segexport's own PyTorch layers" in stdout
    assert "Largest error" in stdout
    size = f"{sample.stat().st_size / 1e6:.1f} MB"
    assert f"Replaced the previous a.onnx (3 classes, image size 320x320, {size})." in stdout


def test_json_prints_one_object():
    arguments = ["--static", "--nms", "--imgsz", "64x96", "-o", "a.onnx", "--json"]
    report = json.loads(run_command("segexport", SAMPLE, *arguments).stdout)
    assert report["path"] == "a.onnx"
    assert report["size_bytes"] == Path("a.onnx").stat().st_size
    assert report["replaced"] is None
    assert report["graph"]["inputs"] == {"images": [1, 3, 64, 96]}
    assert report["graph"]["outputs"]["masks"] == [1, 100, 16, 24]
    outputs_check, nms_check = report["checks"]
    assert 0 < outputs_check["metrics"]["boxes"] < 0.05
    assert outputs_check["warnings"] == []
    assert nms_check["metrics"]["instance_count"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("option", ["nms", "standalone"])
@pytest.mark.parametrize(("name", "expected_iou"), [("yolov5n-seg", 0.45), ("yolov8n-seg", 0.5)])
def test_nms_in_the_graph_has_the_default_iou_of_its_family(real, option, name, expected_iou):
    assert Segmenter(real(name, **{option: True})).info.nms.iou == expected_iou


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("writer", ["segexport", "segtrain"])
def test_a_full_disk_names_the_destination(monkeypatch, writer):
    monkeypatch.setattr(os, "urandom", bytes)
    with atomic_write(Path("a.out")) as temporary_path:
        temporary_path.write_text("previous")
    temporary_path.symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: 'a\.out'$"):
        if writer == "segexport":
            export_model(SAMPLE, ExportOptions(static=True, imgsz=64), Path("a.out"))
        else:
            save_checkpoint(load_checkpoint(SAMPLE), Path("a.out"))
    assert [path.read_text() for path in Path().iterdir()] == ["previous"]


def test_a_full_temporary_directory_names_the_destination_and_tmpdir():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(ExportError, match=r"Cannot make a\.onnx: File too large in .*TMPDIR"):
            export_model(SAMPLE, ExportOptions(static=True, imgsz=64), Path("a.onnx"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_each_type_of_file_has_a_distinct_name():
    variants = [{}, {"static": True}, {"nms": True}, {"precision": "fp16"}, {"format": "engine"}]
    names = [
        ExportOptions(**variant).get_default_output_path(Path("a.b.pt")).name
        for variant in variants
    ]
    assert names == ["a.b.onnx", "a.b-static.onnx", "a.b-nms.onnx", "a.b-fp16.onnx", "a.b.engine"]


@pytest.mark.parametrize(
    "options",
    [
        "--opset 9",
        "--conf 0.5",
        "--batch 4:2",
        "--budget 2",
        "--json --tune data.yaml",
        "--standalone --static",
        "--precision int8",
        "--calib x",
        "--imgsz big",
        "-o a.pt",
        "-o a.engine",
    ],
)
def test_invalid_options_are_usage_errors(options):
    process = run_command("segexport", SAMPLE, *options.split(), status=2)
    assert options.split()[0].strip("-") in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("failure", ["prototypes", "lost rows", "interrupt"])
def test_a_failed_export_leaves_the_previous_file(monkeypatch, failure):
    def corrupt_branch(branch):
        if failure == "interrupt":
            raise KeyboardInterrupt
        branch.output_conv.conv.bias.data += 0.1

    if failure == "lost rows":
        monkeypatch.setattr(pruning, "_THRESHOLD_FACTOR", 50)
    else:
        monkeypatch.setattr("segexport.rewrites.network.apply_polyphase_upsampling", corrupt_branch)
    Path("a.onnx").write_text("previous")
    with pytest.raises(KeyboardInterrupt if failure == "interrupt" else ExportError):
        export_model(
            SAMPLE, ExportOptions(static=failure != "lost rows", imgsz=160), Path("a.onnx")
        )
    assert [path.read_text() for path in Path().iterdir()] == ["previous"]


def test_an_unusual_network_is_read_from_its_checkpoint():
    """Four levels, one class, one input channel and another activation."""
    architecture = yaml.safe_load((ROOT / "samples/parts.yaml").read_text())
    architecture["anchors"].append([100, 100, 150, 150, 200, 200])
    architecture["head"][-1:] = [
        [-1, 1, "Conv", [256, 3, 2]],
        [[17, 20, 23, 24], 1, "Segment", [1, 0, 16, 64]],
    ]
    Path("p6.yaml").write_text(yaml.safe_dump(architecture))
    torch.manual_seed(0)
    network = build_network(Path("p6.yaml"), 1)
    network.layers[0].conv = nn.Conv2d(1, 8, 6, 2, 2, bias=False)
    for block in list(network.modules()):
        if hasattr(block, "activation"):
            block.activation = nn.LeakyReLU(0.2)
    images = torch.rand(1, 1, 128, 192)
    expected = network(images)[0].detach()
    save_library_checkpoint(
        {"model": create_library_model(network, names=["cell"]), "opt": {"imgsz": 200}}, "p6.pt"
    )

    path, _ = export_model(Path("p6.pt"))
    np.testing.assert_allclose(
        open_session(path, "cpu", 1).run({"images": images.numpy()})["output0"],
        expected,
        atol=1e-3,
    )
    model = Segmenter(path)
    assert (model.imgsz, model.names) == ((256, 256), {0: "cell"})
    assert len(model(np.zeros((100, 300, 3), np.uint8), conf=0, max_det=5)) == 5


@pytest.mark.parametrize(
    ("band_count", "options"),
    [
        (7, {}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                (7, {"precision": "fp16", "standalone": True}),
                (1, {"standalone": True}),
                (2, {"nms": True}),
                (4, {"static": True}),
                (MAX_CHANNELS, {"precision": "fp16"}),
            )
        ),
    ],
)
def test_any_number_of_channels(scene, band_count, options):
    source = write_multiband_checkpoint(band_count)
    path, _ = export_model(source, ExportOptions(**options))
    bands = (
        scene if band_count == 1 else np.dstack([scene[..., ::-1]] * band_count)[..., :band_count]
    )
    expected = Segmenter(TorchSession(load_checkpoint(source)))(bands, conf=0.6)
    changes = compare_results(expected, Segmenter(path)(bands))
    assert all(change.iou > 0.85 for change in changes if change.verdict != "new")
    assert len(expected) or band_count == 2


@pytest.mark.slow
def test_int8_calibrates_on_images_of_many_bands():
    rng = np.random.default_rng(0)
    for path in write_dataset(Path("set"), 10, 9).parent.glob("images/*"):
        noise = rng.integers(0, 256, (*(bgr := cv2.imread(str(path))).shape[:2], 4), np.uint8)
        bands = np.dstack([bgr[..., ::-1], noise])
        tifffile.imwrite(f"{path.stem}.tif", bands, photometric="minisblack", planarconfig="contig")
    options = ExportOptions(precision="int8", calib="*.tif", standalone=True)
    path, report = export_model(write_multiband_checkpoint(7), options)
    assert report.checks[1].name == "int8"
    assert len(Segmenter(path)("00000.tif"))


def test_a_batch_range(exported, model, scene):
    session = open_session(exported(SAMPLE, batch=(2, 4), imgsz="256x320"), "cpu", 1)
    assert session.input.shape == (None, 3, 256, 320)
    # As on a GPU, where images share a batch.
    session.preferred_batch_size = 4
    batched_model = Segmenter(session)
    images = [np.roll(scene, 50 * index, 1) for index in range(6)]
    for image, result in zip(images, batched_model.stream(images), strict=True):
        assert_same_instances(result, model(image))


@pytest.mark.parametrize("options", [{}, {"batch": (3, 3), "imgsz": "256x320", "max_det": 20}])
def test_nms_inside_the_graph(exported, model, scene, options):
    path = exported(SAMPLE, nms=True, conf=0.4, **options)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    expected = model(scene, conf=0.4)
    assert_same_instances(Segmenter(path)(scene), expected)
    with pytest.raises(OptionError, match=r"below the graph's own 0\.4"):
        Segmenter(path)(scene, conf=0.3)

    full = to_input_tensor(scene, Letterbox.fit((480, 640), (320, 320), 32), 3)
    session = open_session(path, "cpu", 1)
    empty = np.full_like(full, 0.25)
    outputs = session.run({"images": np.stack([full, empty, full])})
    assert outputs["counts"].tolist() == [len(expected), 0, len(expected)]
    assert (outputs["classes"][1] == -1).all()
    assert not outputs["masks"][1].any()
    np.testing.assert_allclose(outputs["masks"][2], outputs["masks"][0], atol=1e-4)
    assert session.run({"images": np.stack([empty] * 3)})["counts"].tolist() == [0, 0, 0]


def test_fp16_halves_the_convolutions_but_not_the_decoding(exported, model, scene):
    path = exported(SAMPLE, precision="fp16")
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), strict_mode=True).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    is_half = {v.name: v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for v in values}
    assert all(is_half[node.output[0]] for node in graph.node if node.op_type == "Conv")
    assert not any(is_half[node.output[0]] for node in graph.node if node.op_type == "Split")
    assert not any(is_half[name] for name in ("images", "output0", "output1"))
    np.testing.assert_allclose(
        np.sort(Segmenter(path)(scene).xyxy, 0), np.sort(model(scene).xyxy, 0), atol=0.5
    )


FORK_SOURCE = """
import torch
from torch import nn

class Head(nn.Module):
    export = False

    def __init__(self):
        super().__init__()
        self.nc, self.stride = 1, torch.tensor([8.0])
        self.rows, self.prototypes = nn.Conv2d(3, 7, 8, 8), nn.Conv2d(3, 2, 4, 4)

    def forward(self, x):
        scale = torch.tensor([[64]] * 4 + [[1]] * 3)
        outputs = self.rows(x).sigmoid().flatten(2) * scale, self.prototypes(x).sigmoid()
        return outputs if self.export else (*outputs, "for the loss")

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.model, self.names = nn.Sequential(Head()), ["thing"]

    def forward(self, x):
        return self.model(x)
"""


def test_a_fork_runs_its_own_code_only_with_trust():
    Path("fork.py").write_text(FORK_SOURCE + "open('imported', 'w')")
    run_command(
        "python", "-c", "import fork, torch; torch.save({'model': fork.Model()}, 'fork.pt')"
    )
    Path("imported").unlink()
    assert "fork.Head" in run_command("segexport", "fork.pt", status=1).stderr
    assert not Path("imported").exists()
    process = run_command("segexport", "fork.pt", "--trust", "--imgsz", 64, "--verbose")
    assert "against the checkpoint's own code" in process.stdout
    assert Segmenter("fork.onnx")(np.zeros((64, 64), np.uint8), conf=0.01).labels[0] == "thing"


TRAINING_SCRIPT = f"""{FORK_SOURCE}
GAIN = 3

class Brighter(Model):
    def forward(self, x):
        return super().forward(x * GAIN)

model = Brighter()
model.names = ["part"]
torch.save({{"model": model}}, "best.pt")
torch.save(model(torch.ones(1, 3, 16, 16))[1], "prototypes.pt")
"""


def test_a_subclass_from_the_training_script_loads_with_trust():
    Path("train.py").write_text(TRAINING_SCRIPT)
    run_command("python", "train.py")
    path = Path("best.pt")
    expected = torch.load("prototypes.pt")
    Path("prototypes.pt").unlink()
    with pytest.raises(
        CheckpointError, match=r"Brighter.*--trust.*directory of the training script"
    ):
        load_checkpoint(path)
    network = load_checkpoint(path, trust=True).network
    torch.testing.assert_close(network(torch.ones(1, 3, 16, 16))[1], expected)
    assert not Path("prototypes.pt").exists(), "the script trained again"
    Path("train.py").unlink()
    with pytest.raises(
        CheckpointError, match=r"Brighter comes from the training script.*no script"
    ):
        load_checkpoint(path, trust=True)
