"""All of the GPU paths that a machine without a GPU can show."""

import json
import os
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.shape_inference import infer_shapes

from segexport.engine_graph import build_engine_graph
from segexport.errors import ExportError
from segexport.export_engine import open_static_model
from segexport.export_onnx import export_onnx
from segexport.options import ExportOptions
from segrun import DeviceError, ModelError, OptionError, Segmenter
from segrun.backends import add_device_processing, open_session, read_model, read_plan
from segrun.backends.cuda import installation
from segrun.backends.cuda.driver import GpuInfo, is_driver_installed
from segrun.backends.tensorrt import library
from segrun.graph.device_processing import TOP_ROW_COUNT, TOP_SUMMARY_OUTPUT, download_outputs
from segrun.graph.specialization import specialize_shapes
from segrun.info import describe_model, format_description
from segrun.model import read_model_info
from segrun.ort import create_ort_session
from tests.support import ROOT, SAMPLE, SCENE, parse_records, run_command

GPU_BIN = ROOT / ".venv-gpu/bin"
no_driver = pytest.mark.skipif(is_driver_installed(), reason="a driver is here")


def test_cuda_with_the_cpu_wheel_names_the_wheel(sample):
    with pytest.raises(DeviceError, match=r'CPU wheel.*"gpu" extra'):
        Segmenter(sample, device="cuda")


@pytest.mark.parametrize(
    ("module", "capability", "driver", "cuda_major", "message"),
    [
        (installation, (8, 6), (12, 4), 13, r'up to CUDA 12\.4.*"gpu-cuda12" extra'),
        (installation, (6, 1), (13, 0), 13, r'Pascal GPU \(6\.1\).*"gpu-cuda12" extra'),
        (installation, (5, 2), (12, 4), 12, r"Maxwell.*--device webgpu"),
        (installation, (8, 6), (11, 8), 12, r"up to CUDA 11\.8.*--device webgpu"),
        (library, (8, 6), (12, 4), 13, r"up to CUDA 12\.4.*tensorrt-cu12"),
        (library, (7, 0), (12, 4), 12, r'Volta.*ONNX file.*"gpu-cuda12" extra'),
    ],
)
def test_an_incompatible_gpu_gets_an_install_hint(module, capability, driver, cuda_major, message):
    with pytest.raises(DeviceError, match=message):
        module.check_compatibility(GpuInfo(capability, driver), cuda_major)
    module.check_compatibility(GpuInfo((7, 5), (cuda_major, 0)), cuda_major)


@pytest.mark.parametrize("batch", [1, 2])
def test_the_specialized_graph_gives_the_files_rows(sample, scene, batch):
    """The GPU's graph, on the CPU."""
    cpu_session = open_session(sample, "cpu", 1)
    pixels = np.stack([scene[100:260, 100:292], scene[:160, :192]])[:batch]
    images = np.float32(pixels[..., ::-1].transpose(0, 3, 1, 2) / 255)
    expected, info = cpu_session.run({"images": images}), read_model_info(cpu_session)
    graph = specialize_shapes(read_model(sample), images.shape, 1)
    assert not {"If", "Shape", "NonZero"} & {node.op_type for node in graph.graph.node}

    # A second time from the cache, and a third with that damaged.
    cache_entries = list(Path(".cache/segexport/shapes").iterdir())
    assert cache_entries
    assert specialize_shapes(read_model(sample), images.shape, 1) == graph
    for path in cache_entries:
        path.write_bytes(path.read_bytes()[:50])
    assert specialize_shapes(read_model(sample), images.shape, 1) == graph

    family = info.family
    add_device_processing(graph, family.describe_processing(info))
    ort_session = create_ort_session(graph.SerializeToString(), 1)
    names = [output.name for output in ort_session.get_outputs()]
    outputs = dict(zip(names, ort_session.run(None, {"pixels": pixels}), strict=True))
    shapes = {name: value.shape for name, value in outputs.items()}

    def download(names):
        return [outputs[name] for name in names]

    for conf, row_count in ((0.25, TOP_ROW_COUNT), (1e-12, 1890), (0, 1890)):
        actual = download_outputs(shapes, download, conf)
        assert actual.keys() == expected.keys()
        assert actual["output0"].shape[1] == row_count
        for pair in zip(family.split_outputs(actual), family.split_outputs(expected), strict=True):
            scores, expected_scores = (
                np.sort(family.decode_outputs(x, info, conf).scores) for x in pair
            )
            assert len(scores)
            assert scores == pytest.approx(expected_scores, abs=1e-4)
    outputs[TOP_SUMMARY_OUTPUT][0, 1] = np.nan
    assert download_outputs(shapes, download, 0.25)["output0"].shape[1] == 1890


def test_info_describes_the_file_and_every_device(sample):
    description = json.loads(json.dumps(describe_model(sample, 1)))
    assert (description["family"], description["kind"], description["precision"]) == (
        "yolov5",
        "dynamic",
        "fp32",
    )
    assert description["devices"]["cpu"] == {"works": True, "device": "cpu"}
    text = "\n".join(format_description(description))
    assert "3: washer, nut, bolt" in text
    assert re.search(r"cuda +no: .*CPU wheel", text)

    Path("a.engine").write_bytes(b"ftrt plan")
    description = describe_model("a.engine")
    assert "CUDA only" in description["devices"]["cpu"]["reason"]
    assert len(format_description(description)) == 5
    Path("a.onnx").write_text("no model")
    for name, message in (("a.onnx", "not an ONNX file"), ("absent.onnx", "Cannot read")):
        with pytest.raises(ModelError, match=message):
            describe_model(name)


def test_auto_does_not_import_onnx_on_the_way_to_the_cpu(sample):
    program = (
        "import sys, segrun; print(segrun.Segmenter(sys.argv[1]).device, 'onnx' in sys.modules)"
    )
    assert run_command("python", "-c", program, sample).stdout == "cpu False\n"


def test_engine_files_in_both_forms():
    Path("bare.engine").write_bytes(b"ftrt plan")
    assert read_plan(Path("bare.engine")) == (b"ftrt plan", {})
    Path("bare.engine.json").write_text('{"stride": "32"}')
    assert read_plan(Path("bare.engine")) == (b"ftrt plan", {"stride": "32"})
    header = json.dumps({"names": {0: "a"}, "imgsz": [640, 640]}).encode()
    Path("theirs.bin").write_bytes(len(header).to_bytes(4, "little") + header + b"ftrt plan")
    assert read_plan(Path("theirs.bin")) == (
        b"ftrt plan",
        {"names": "{'0': 'a'}", "imgsz": "[640, 640]"},
    )
    with pytest.raises(OptionError, match="CUDA only"):
        Segmenter("theirs.bin", device="cpu")


def test_an_engine_needs_a_static_graph_and_takes_its_batch_range(exported, sample):
    assert open_static_model(exported(SAMPLE, batch=(2, 4), imgsz="256x320"), None)[1] == (2, 4)
    with pytest.raises(ExportError, match="--static"):
        open_static_model(sample, None)


@pytest.mark.slow
@no_driver
def test_the_gpu_wheel_never_runs_cuda_on_the_cpu(sample):
    arguments = ["segrun", SCENE, "--engine", sample, "--json"]
    refused = run_command(*arguments, "--device", "cuda", status=1, bin_directory=GPU_BIN)
    assert "NVIDIA driver" in refused.stderr
    assert not refused.stdout
    automatic = run_command(*arguments, bin_directory=GPU_BIN)
    assert "Using the CPU" in automatic.stderr
    assert "on cpu" in automatic.stderr
    assert parse_records(automatic.stdout)[0]["instances"]

    # Past the driver check, onnxruntime itself would fall back without a word.
    program = """
from segrun import DeviceError
from segrun.backends.cuda import driver, installation, provider
installation.check_installation = lambda index: driver.GpuInfo((8, 9), (13, 0))
try:
    provider.CudaProvider(0)
except DeviceError as error:
    print(error)
"""
    assert (
        "could not start CUDA"
        in run_command("python", "-c", program, sample, bin_directory=GPU_BIN).stdout
    )


@pytest.mark.slow
def test_cudnn_is_found_once_it_is_preloaded():
    program = "from segrun.backends.cuda.installation import *; load_libraries(); print('loaded')"
    assert run_command("python", "-c", program, bin_directory=GPU_BIN).stdout == "loaded\n"


@pytest.mark.slow
def test_both_wheels_at_once_are_named(sample):
    # The CPU wheel's installation record, which is what an environment with both would hold.
    [record] = Path(onnxruntime.__file__).parents[1].glob("onnxruntime-*.dist-info")
    shutil.copytree(record, Path("cpu", record.name))
    environment = os.environ | {"PYTHONPATH": "cpu"}
    process = run_command(
        "segrun",
        SCENE,
        "--engine",
        sample,
        "--device",
        "cuda",
        status=1,
        bin_directory=GPU_BIN,
        env=environment,
    )
    assert "both onnxruntime and onnxruntime-gpu" in process.stderr


@pytest.mark.slow
def test_an_engine_from_onnx_asks_for_tensorrt_and_not_for_torch(exported):
    static = shutil.copy(exported(SAMPLE, batch=(2, 4), imgsz="256x320"), "a.onnx")
    process = run_command(
        "segexport", static, "--format", "engine", status=1, bin_directory=GPU_BIN
    )
    assert '"tensorrt" extra' in process.stderr or "driver" in process.stderr


BUILD = """
import sys
from pathlib import Path
import tensorrt_rtx_bindings as trt
from segexport.engine_graph import build_engine_graph
from segexport.export_engine import build_plan, open_static_model

def target_ada(config):
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)

graph = build_engine_graph(open_static_model(Path(sys.argv[1]), None)[0])[0]
assert graph.graph.input[0].name == "pixels" and len(graph.graph.output) == 4
for attempt in ("without the timing cache", "with it"):
    plan = build_plan(trt, graph.SerializeToString(), (1, 4), Path("timing"), target_ada)
Path("a.plan").write_bytes(plan)
assert "torch" not in sys.modules
"""


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["yolov5n-seg", "yolov8n-seg", "yolo11n-seg", "yolo26n-seg"])
def test_tensorrt_rtx_builds_every_family(real, name, precision):
    path = real(name, batch=(1, 4), precision=precision)
    run_command("python", "-c", BUILD, path, bin_directory=GPU_BIN)
    plan, _ = read_plan(Path("a.plan"))
    assert plan[1:4] == b"trt"
    assert len(plan) > path.stat().st_size / 2


@pytest.mark.slow
def test_tensorrt_rtx_builds_the_symmetric_int8_form(data, tmp_path):
    options = ExportOptions(
        precision="int8",
        calib=str(data / "coco64/images"),
        format="engine",
        batch=(1, 4),
        imgsz=320,
    )
    path, _ = export_onnx(data / "models/yolov8n-seg.pt", options, tmp_path)
    graph = onnx.load(path).graph
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    zero_points = [
        constants[node.input[2]] for node in graph.node if node.op_type == "DequantizeLinear"
    ]
    assert len(zero_points) > 50
    assert all(z.dtype == np.int8 and not z.any() for z in zero_points)
    run_command("python", "-c", BUILD, path, bin_directory=GPU_BIN)

    # Its other layers are FP16, and it still scores as the file does.
    cpu_session = open_session(path, "cpu", 1)
    halved, _ = build_engine_graph(cpu_session)
    types = {x.name: x.type.tensor_type.elem_type for x in infer_shapes(halved).graph.value_info}
    convolutions = [node for node in halved.graph.node if node.op_type == "Conv"]
    assert {types[node.output[0]] for node in convolutions} == {onnx.TensorProto.FLOAT16}
    pixels = cv2.resize(cv2.imread(str(data / "coco-val/images/000000000139.jpg")), (320, 320))
    images = np.float32(pixels[None, ..., ::-1].transpose(0, 3, 1, 2) / 255)
    session = create_ort_session(halved.SerializeToString(), 1)
    [ours] = session.run(["output0"], {"pixels": pixels[None]})
    ours, theirs = (
        x[0, 4:84].max(1) for x in (ours, cpu_session.run({"images": images})["output0"])
    )
    assert theirs.max() > 0.3
    assert abs(ours - theirs).max() < 0.1
