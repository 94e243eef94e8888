"""For an NVIDIA GPU: make test-gpu, which also runs test_captured_graphs.py on it."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from segexport.compare import compare_results
from segexport.export_engine import build_plan, import_tensorrt
from segrun import DeviceError, ModelError, Segmenter
from segrun.backends.cuda.stream import CudaStream
from tests.support import SAMPLE, run_command

pytestmark = pytest.mark.gpu


def assert_agrees_with_the_cpu(gpu_model, cpu_model, scene):
    images = [np.roll(scene, 31 * index, 1) for index in range(11)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(gpu_model, images), *gpu_model.stream(images)]
    for result, image in zip(results, images * 2, strict=True):
        verdicts = [
            change.verdict for change in compare_results(cpu_model(image, conf=0.5), result)
        ]
        assert "same" in verdicts
        assert set(verdicts) <= {"same", "new"}


def test_auto_takes_cuda(sample):
    assert Segmenter(sample).device == "cuda:0"


def test_a_gpu_that_is_not_there(sample):
    with pytest.raises(DeviceError, match="no GPU 99"):
        Segmenter(sample, device="cuda:99")


def test_a_stream_captures_and_replays_its_copies():
    """TensorRT's graphs are captured by this code."""
    stream = CudaStream(0)
    tensor_type = (1000,), np.dtype(np.int32)
    source = stream.allocate_pinned(*tensor_type)
    target = stream.allocate_pinned(*tensor_type)
    device_buffer = stream.allocate_on_device(*tensor_type)

    def enqueue_copies():
        stream.upload(device_buffer, source)
        stream.download(target, device_buffer)
        return True

    graph = stream.capture_graph(enqueue_copies)
    for value in (3, 7):
        source[:] = value
        stream.launch_graph(graph)
        stream.synchronize()
        assert (target == value).all()
    assert stream.capture_graph(lambda: False) is None


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensorrt(exported, model, scene, precision):
    static = shutil.copy(
        exported(SAMPLE, batch=(1, 4), imgsz="256x320", precision=precision), "a.onnx"
    )
    run_command("segexport", static, "--format", "engine")
    assert_agrees_with_the_cpu(Segmenter("a.engine"), model, scene)

    assert len(Segmenter("a.engine")(scene, conf=1e-9, iou=1)) == 1000

    # An engine with the file's own input and outputs, as earlier releases and other tools build.
    trt, graph = import_tensorrt(), Path(static).read_bytes()
    Path("plain.engine").write_bytes(build_plan(trt, graph, (1, 4), Path("timing")))
    shutil.copy("a.engine.json", "plain.engine.json")
    assert_agrees_with_the_cpu(Segmenter("plain.engine"), model, scene)

    plan = Path("a.engine").read_bytes()
    Path("a.engine").write_bytes(plan[:8] + bytes(32) + plan[40:])
    with pytest.raises(ModelError, match="Rebuild"):
        Segmenter("a.engine")
