"""An ONNX file on a GPU, the same way for CUDA and WebGPU."""

import logging
from functools import partial
from pathlib import Path

import numpy as np

from segrun.backends.gpu.captured_graph import CapturedGraph, GraphCache, Shape
from segrun.backends.gpu.image_session import BatchedSession, GpuImageSession
from segrun.backends.gpu.locking import CAPTURE_LOCK
from segrun.backends.gpu.provider import Provider
from segrun.backends.ort_session import OrtSession, get_input_spec
from segrun.backends.session import ImageSession, Session
from segrun.errors import DeviceError, ModelError
from segrun.graph.device_processing import add_device_processing
from segrun.graph.editing import get_metadata
from segrun.graph.inspection import (
    detect_precision,
    get_required_inputs,
    get_tensor_spec,
    read_model,
)
from segrun.graph.protos import ModelProto
from segrun.graph.specialization import DataDependentGraphError, specialize_shapes
from segrun.ort import create_ort_session
from segrun.processing import Letterbox, ProcessingSpec, Tensors

log = logging.getLogger(__name__)

# Small, yet a multiple of every stride, and with the 300 cells that NMS-free heads rank.
_SELF_TEST_SIDE_PIXELS = 128
_REPLAY_TOLERANCE = 0.01
_COMPUTE_BOUND_OP_TYPES = {"Conv", "ConvTranspose", "FusedConv", "Gemm", "MatMul"}


class CapturedSession(Session):
    """Every node runs on the GPU, in one captured graph per input shape."""

    def __init__(self, model: ModelProto, provider: Provider, threads: int, is_fp16: bool) -> None:
        [images] = get_required_inputs(model.graph)
        self.input = get_tensor_spec(images)
        shape = self.input.shape
        if not issubclass(self.input.dtype, np.floating) or len(shape) != 4 or not shape[1]:
            raise DataDependentGraphError("it takes whole images, of any size")
        self.metadata = get_metadata(model)
        self.device = provider.describe_device()
        self.device_type = provider.device_type
        self.preferred_batch_size = shape[0] or provider.preferred_batch_size
        self._model = model
        self._provider = provider
        self._threads = threads
        self._is_fp16 = is_fp16
        self._cache = GraphCache()
        self._check_replay()

    def execute(self, inputs: Tensors) -> Tensors:
        self._provider.check_process()
        images = inputs[self.input.name]
        with self._cache.acquire_graph(images.shape, self._capture_graph) as graph:
            return graph.run(images)

    def with_processing(self, spec: ProcessingSpec) -> ImageSession:
        if not spec.preprocessing.allows_uint8_input:
            return BatchedSession(self, spec)
        self._cache.clear()
        capture = partial(self._capture_with_processing, spec)
        session = GpuImageSession(self, spec, GraphCache(), capture, self._provider.check_process)
        _, _, height, width = self.input.shape
        if height and width:
            # The only shape is known, so the first call need not wait for its capture.
            image = np.zeros((height, width, 3 if spec.channels == 1 else spec.channels), np.uint8)
            with session.infer_images(
                [image], [Letterbox.fit((height, width), (height, width), None)], {}
            ):
                pass
        return session

    def close(self) -> None:
        self._cache.clear()

    def _check_replay(self) -> None:
        """Check, while another device can still be chosen, that a replay follows its input."""
        sides = (side or _SELF_TEST_SIDE_PIXELS for side in self.input.shape[2:])
        shape = (self.min_batch_size, self.input.shape[1] or 0, *sides)
        noise = np.random.default_rng(0).random(shape).astype(self.input.dtype)
        with self._cache.acquire_graph(shape, self._capture_graph) as graph:
            expected = graph.run_uncaptured(noise)
            graph.run(np.zeros_like(noise))
            actual = graph.run(noise)
        for name, output in actual.items():
            tolerance = _REPLAY_TOLERANCE
            if not np.allclose(output, expected[name], tolerance, tolerance, equal_nan=True):
                raise DataDependentGraphError("its replay gives wrong outputs")

    def _capture_with_processing(self, spec: ProcessingSpec, pixels_shape: Shape) -> CapturedGraph:
        batch_size, height, width, channels = pixels_shape
        return self._capture_graph((batch_size, channels, height, width), spec)

    def _capture_graph(self, shape: Shape, spec: ProcessingSpec | None = None) -> CapturedGraph:
        declared_shape = self.input.shape
        if any(
            size not in (None, actual) for size, actual in zip(declared_shape, shape, strict=True)
        ):
            raise ModelError(f"The model takes {list(declared_shape)}, not {list(shape)}.")
        model = specialize_shapes(self._model, shape, self._threads)
        if spec:
            add_device_processing(model, spec)
        return self._provider.capture_graph(model, self._is_fp16)


class UncapturedSession(OrtSession):
    """For a file that cannot be captured. Its network runs on the GPU, other nodes may not."""

    def __init__(self, path: Path, provider: Provider, threads: int, is_fp16: bool) -> None:
        with CAPTURE_LOCK.exclusive():
            super().__init__(provider.create_session(path, False, is_fp16, threads))
        self.device = provider.describe_device("not captured")
        self.device_type = provider.device_type
        self._provider = provider
        partitions = self._ort_session.get_provider_graph_assignment_info()
        cpu_partitions = (part for part in partitions if part.ep_name != provider.name)
        self.cpu_op_types = {node.op_type for part in cpu_partitions for node in part.get_nodes()}
        if op_types := self.cpu_op_types & _COMPUTE_BOUND_OP_TYPES:
            raise DeviceError(f"{self.device} would leave this file's {min(op_types)} to the CPU.")

    def execute(self, inputs: Tensors) -> Tensors:
        self._provider.check_process()
        # No optional inputs: the pruned head's changing shapes would stall the GPU.
        feeds = {self.input.name: inputs[self.input.name]}
        with CAPTURE_LOCK.shared():
            outputs = self._provider.executor.submit(self._ort_session.run, None, feeds).result()
        return dict(zip(self._output_names, outputs, strict=True))

    def close(self) -> None:
        with CAPTURE_LOCK.exclusive():
            super().close()


def open_on_gpu(path: Path, provider: Provider, threads: int) -> Session:
    """Raises `DeviceError` if the file is valid but this GPU cannot run it, else `ModelError`."""
    provider.check_process()
    model = read_model(path)
    precision = detect_precision(model)
    if precision == "int8":
        raise DeviceError(
            f"{provider.device_type} has no integer convolution, so an INT8 file is slower there "
            "than FP32. Use --device cpu, or export with --precision fp16 for a GPU."
        )
    is_fp16 = precision == "fp16"
    reason = "it does not take one batch of images"
    try:
        if len(get_required_inputs(model.graph)) == 1:
            return CapturedSession(model, provider, threads, is_fp16)
    except DataDependentGraphError as error:
        reason = str(error)
    except ModelError as error:
        lacks_kernel = "fallback to CPU" in str(error) or "graph capture" in str(error)
        reason = "the GPU lacks one of its operators" if lacks_kernel else str(error)

    try:
        session = UncapturedSession(path, provider, threads, is_fp16)
    except ModelError as error:
        # This raises the same error if the file is at fault. Otherwise, the GPU is.
        get_input_spec(create_ort_session(path, threads))
        raise DeviceError(
            f"{provider.describe_device()} may be out of memory, or too old: {error}"
        ) from error
    log.warning(
        "%s cannot be captured on %s, which is slower: %s. Its network runs on the GPU, but the "
        "CPU runs: %s.",
        path.name,
        provider.device_type,
        reason,
        ", ".join(sorted(session.cpu_op_types)) or "any other operators",
    )
    return session
