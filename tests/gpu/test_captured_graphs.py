"""The path that CUDA and WebGPU share: on lavapipe in CI, and on a GPU by make test-gpu."""

import ctypes
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from segrun import DeviceError, Segmenter
from segrun.backends.gpu import captured_graph
from segrun.backends.gpu.ort_graph import OrtGraph
from segrun.backends.webgpu import adapters
from segrun.graph.device_processing import TOP_ROW_COUNT
from segrun.info import describe_model
from segrun.model import Letterbox
from tests.support import (
    ROOT,
    SAMPLE,
    SCENE,
    assert_same_instances,
    parse_records,
    run_command,
    run_subprocess,
)

VULKAN = ROOT / ".venv-vulkan"
INT8 = ROOT / "tests/stored/parts-int8-0.1.0.onnx"
SIZE = 192


@pytest.fixture(scope="module")
def lavapipe(tmp_path_factory):
    assert (VULKAN / "ready").exists(), "run: .ci/install-gpu.sh"
    # Only the loader: the directory's other libraries must not replace the system's.
    directory, loader = tmp_path_factory.mktemp("vulkan"), VULKAN / "lib/libvulkan.so.1"
    (directory / loader.name).symlink_to(loader)
    ctypes.CDLL(str(loader))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VK_DRIVER_FILES", str(next(VULKAN.glob("share/vulkan/icd.d/lvp_icd*"))))
        patch.setenv("MESA_SHADER_CACHE_DIR", str(VULKAN / "cache"))
        patch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
        patch.setenv("XDG_RUNTIME_DIR", str(directory))
        patch.setenv("LD_LIBRARY_PATH", str(directory), prepend=os.pathsep)
        adapters.list_vulkan_device_types.cache_clear()
        yield "webgpu"


@pytest.fixture(
    params=[
        pytest.param("lavapipe", marks=pytest.mark.slow),
        pytest.param("webgpu", marks=pytest.mark.gpu),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]
)
def device(request):
    return request.getfixturevalue("lavapipe") if request.param == "lavapipe" else request.param


def load_on_device_and_cpu(path, device, **options):
    return Segmenter(path, device, 2, **options), Segmenter(path, "cpu", 1, **options)


def assert_agree(results, cpu_model, images, **options):
    for result, image in zip(results, images, strict=True):
        assert len(result)
        assert_same_instances(result, cpu_model(image, **options), iou=0.995)


def get_graphs(model):
    """Return the captured graphs by the shape of their uint8 input."""
    return model._predictor.image_session.cache.graphs


def assert_captured(model):
    assert "not captured" not in model.device
    assert get_graphs(model)
    for graph in get_graphs(model).values():
        partitions = graph.ort_session.get_provider_graph_assignment_info()
        [provider_name] = {partition.ep_name for partition in partitions}
        assert provider_name.lower().startswith(model.device_type)


@pytest.fixture
def photos(data):
    first = cv2.imread(str(data / "coco-val/images/000000000139.jpg"))
    return [first, first[:, ::-1]]


@pytest.mark.parametrize("name", ["yolov5n-seg", "yolov8n-seg", "yolo11n-seg", "yolo26n-seg"])
def test_every_family_gives_the_cpus_instances(real, photos, device, name):
    gpu_model, cpu_model = load_on_device_and_cpu(real(name), device, imgsz=256)
    assert_agree([gpu_model(each, conf=0.1) for each in photos], cpu_model, photos, conf=0.1)
    assert_captured(gpu_model)
    letterbox = Letterbox.fit(photos[0].shape[:2], (256, 256), 32)
    with gpu_model._predictor.image_session.infer_images(
        photos[:1], [letterbox], {"conf": 0.1}
    ) as outputs:
        assert TOP_ROW_COUNT in outputs["output0"].shape
    assert len(get_graphs(gpu_model)) == 1


def test_replays_over_images_shapes_batches_and_threads(sample, scene, device):
    gpu_model, cpu_model = load_on_device_and_cpu(sample, device, imgsz=SIZE)
    images = [np.roll(scene, 31 * index, 1) for index in range(11)]
    images[5], images[9] = np.rot90(scene), scene[:200]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(gpu_model, images), *gpu_model.stream(images + images[:4])]
    batch_size = gpu_model._predictor.preferred_batch_size
    full_batch = (images[3::-1] * batch_size)[:batch_size]
    results += gpu_model.stream(full_batch)
    assert_agree(results, cpu_model, images * 2 + images[:4] + full_batch)
    assert sorted(shape[0] for shape in get_graphs(gpu_model)) == [1, 1, 1, batch_size]
    assert_captured(gpu_model)


def test_old_shapes_are_evicted(sample, scene, device, monkeypatch):
    monkeypatch.setattr(captured_graph, "MAX_GRAPH_COUNT", 2)
    gpu_model, cpu_model = load_on_device_and_cpu(sample, device, imgsz=SIZE)
    images = [scene, np.rot90(scene), scene[:200]] * 2
    with ThreadPoolExecutor(3) as pool:
        assert_agree(pool.map(gpu_model, images), cpu_model, images)
    assert len(get_graphs(gpu_model)) == 2


def test_more_candidates_than_the_top_rows(sample, scene, device):
    gpu_model, cpu_model = load_on_device_and_cpu(sample, device, imgsz=SIZE)
    # Without suppression, every candidate is an instance.
    options = {"conf": 1e-6, "iou": 1, "max_det": 5000}
    result, expected = gpu_model(scene, **options), cpu_model(scene, **options)
    assert len(result) == len(expected) > TOP_ROW_COUNT
    assert_same_instances(result, expected, iou=0.995)


def test_a_fixed_batch_is_filled(exported, scene, device):
    gpu_model, cpu_model = load_on_device_and_cpu(
        exported(SAMPLE, batch=(2, 2), imgsz="256x320"), device
    )
    assert list(get_graphs(gpu_model)) == [(2, 256, 320, 3)]
    images = [scene, scene[::-1], scene[:, ::-1]]
    assert_agree(gpu_model.stream(images), cpu_model, images)
    assert_captured(gpu_model)


def test_a_file_without_metadata(sample, scene, device):
    graph = onnx.load(sample)
    onnx.helper.set_model_props(graph, {"imgsz": str([SIZE, SIZE])})
    onnx.save(graph, "bare.onnx")
    gpu_model, cpu_model = load_on_device_and_cpu("bare.onnx", device)
    assert_agree(map(gpu_model, [scene, scene[::-1]]), cpu_model, [scene, scene[::-1]])
    assert_captured(gpu_model)


def test_fp16(exported, model, scene, device):
    gpu_model = Segmenter(exported(SAMPLE, precision="fp16"), device)
    for image in (scene, scene[::-1]):
        result, expected = gpu_model(image, conf=0.4), model(image, conf=0.5)
        assert len(expected)
        assert all(max(map(m.iou, result.masks)) > 0.95 for m in expected.masks)
    assert_captured(gpu_model)


@pytest.mark.parametrize("graph_type", ["nms", "standalone"])
def test_a_file_with_nms_inside_says_what_the_cpu_does(exported, scene, device, graph_type, caplog):
    gpu_model, cpu_model = load_on_device_and_cpu(exported(SAMPLE, **{graph_type: True}), device)
    assert "not captured" in gpu_model.device
    assert "the CPU runs" in caplog.text
    assert_agree(map(gpu_model, [scene, scene[:200]]), cpu_model, [scene, scene[:200]])


@pytest.mark.slow
def test_a_graph_that_replays_wrongly_is_not_captured(sample, scene, lavapipe, monkeypatch, caplog):
    assert "not captured" not in Segmenter(sample, lavapipe).device
    # As a provider does that leaves an operator out of its capture.
    monkeypatch.setattr(OrtGraph, "run", lambda graph, tensor: graph.run_uncaptured(tensor * 0))
    gpu_model, cpu_model = load_on_device_and_cpu(sample, lavapipe, imgsz=SIZE)
    assert "wrong outputs" in caplog.text
    assert_agree(map(gpu_model, [scene, scene[::-1]]), cpu_model, [scene, scene[::-1]])


def test_close_releases_the_graphs(sample, scene, device):
    with Segmenter(sample, device, imgsz=SIZE) as model:
        result = model(scene)
        graphs = get_graphs(model)
    assert not graphs
    assert result.masks[0].probabilities().max() > 0.5


def test_int8_is_refused(device):
    with pytest.raises(DeviceError, match="no integer convolution"):
        Segmenter(INT8, device)


def test_a_gpu_that_is_not_there(sample, device):
    with pytest.raises(DeviceError, match="GPU 99"):
        Segmenter(sample, f"{device}:99")


@pytest.mark.slow
def test_auto_skips_a_software_driver_and_says_so(sample, lavapipe, caplog, monkeypatch):
    assert Segmenter(sample).device == "cpu"
    assert "no hardware GPU" in caplog.text
    state = describe_model(sample, 1)["devices"]["webgpu"]
    assert state == {"works": True, "device": "webgpu:0 (a software driver)"}
    monkeypatch.delenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER")
    refused = run_subprocess("segrun", SCENE, "--model", sample, "--device", "webgpu", status=1)
    assert "no hardware GPU" in refused.stderr


@pytest.mark.slow
def test_auto_takes_a_hardware_adapter_but_not_for_int8(sample, lavapipe, caplog, monkeypatch):
    monkeypatch.setattr(adapters, "is_software_adapter", lambda index: False)
    assert Segmenter(sample).device.startswith("webgpu:0")
    assert Segmenter(INT8).device == "cpu"
    assert "no integer convolution" in caplog.text


def test_the_command(sample, model, device):
    Path("in").mkdir()
    for index in range(5):
        shutil.copy(SCENE, f"in/{index}.jpg")
    process = run_command(
        "segrun", "in", "--model", sample, "--device", device, "--imgsz", SIZE, "--json"
    )
    counts = [len(each["instances"]) for each in parse_records(process.stdout)]
    assert f"on {device}:0" in process.stderr
    assert counts == [len(model(SCENE, imgsz=SIZE))] * 5
