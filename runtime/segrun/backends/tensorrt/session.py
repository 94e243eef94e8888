"""Runs a TensorRT engine, with one execution context and one CUDA graph per input shape."""

import logging
import os
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segrun.backends.cuda.graph import CudaGraph
from segrun.backends.cuda.stream import CudaStream, Handle
from segrun.backends.gpu.captured_graph import CapturedGraph, GraphCache, Shape
from segrun.backends.gpu.image_session import BatchedSession, GpuImageSession
from segrun.backends.gpu.provider import check_same_process
from segrun.backends.session import ImageSession, Session
from segrun.backends.tensorrt.library import (
    ErrorLog,
    get_error_log,
    import_tensorrt,
    start_tensorrt,
)
from segrun.backends.tensorrt.plan import read_plan
from segrun.errors import DeviceError, ModelError
from segrun.graph.device_processing import convert_to_pixels
from segrun.processing import PIXELS_INPUT, ProcessingSpec, Tensors, TensorSpec

if TYPE_CHECKING:
    from tensorrt import ICudaEngine

log = logging.getLogger(__name__)


class TensorRtSession(Session):
    """Our engines take `PIXELS_INPUT` and select the top rows. Engines with float input run too."""

    device_type = "cuda"

    def __init__(self, path: Path, index: int) -> None:
        plan, self.metadata = read_plan(path)
        tensorrt = import_tensorrt(index)
        self.device = f"cuda:{index} (TensorRT {tensorrt.__version__})"
        self._index = index
        self._check_process = partial(check_same_process, os.getpid())
        self._stream = CudaStream(index)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="segrun-tensorrt")
        self._cache = GraphCache()
        self._error_log = get_error_log(tensorrt)
        self._runtime = start_tensorrt(tensorrt, "Runtime")
        self._engine = engine = self._runtime.deserialize_cuda_engine(plan)
        if engine is None:
            raise ModelError(
                f"TensorRT {tensorrt.__version__} cannot load it ({self._error_log.pop_errors()}). "
                "An engine only works with the TensorRT version and the GPU that built it. Rebuild "
                "it on this machine: segexport MODEL --format engine"
            )

        names = [engine.get_tensor_name(i) for i in range(engine.num_io_tensors)]
        self._dtypes = {
            name: np.dtype(tensorrt.nptype(engine.get_tensor_dtype(name))) for name in names
        }
        input_mode = tensorrt.TensorIOMode.INPUT
        input_names = [name for name in names if engine.get_tensor_mode(name) == input_mode]
        if len(input_names) != 1:
            raise ModelError(f"it takes {', '.join(input_names)}, not one batch of images")
        [self._input_name] = input_names
        shape = tuple(n if n > 0 else None for n in engine.get_tensor_shape(self._input_name))
        if self._input_name == PIXELS_INPUT:
            batch_size, height, width, channels = shape
            self.input = TensorSpec("images", np.float32, (batch_size, channels, height, width))
        else:
            self.input = TensorSpec(self._input_name, self._dtypes[self._input_name].type, shape)
        min_shape, _, max_shape = engine.get_tensor_profile_shape(self._input_name, 0)
        self._min_batch_size = int(min_shape[0])
        self.preferred_batch_size = int(max_shape[0])

    @property
    def min_batch_size(self) -> int:
        return self._min_batch_size

    def execute(self, inputs: Tensors) -> Tensors:
        self._check_process()
        tensor = inputs[self.input.name]
        if self._input_name == PIXELS_INPUT:
            tensor = convert_to_pixels(tensor)
        with self._cache.acquire_graph(tensor.shape, self._create_graph) as graph:
            return graph.run(tensor, float(inputs.get("conf", 0)))

    def with_processing(self, spec: ProcessingSpec) -> ImageSession:
        if self._input_name == PIXELS_INPUT:
            return GpuImageSession(self, spec, self._cache, self._create_graph, self._check_process)
        return BatchedSession(self, spec)

    def close(self) -> None:
        self._cache.clear()
        self._executor.shutdown()
        self._engine = None

    def _create_graph(self, shape: Shape) -> CapturedGraph:
        self._stream.activate_context()
        auxiliary_streams = [CudaStream(self._index) for _ in range(self._engine.num_aux_streams)]
        return _TensorRtGraph(
            self._engine,
            self._error_log,
            [self._stream, *auxiliary_streams],
            self._executor,
            self._input_name,
            shape,
            self._dtypes,
        )


class _TensorRtGraph(CudaGraph):
    def __init__(
        self,
        engine: "ICudaEngine",
        error_log: ErrorLog,
        streams: list[CudaStream],
        executor: Executor,
        input_name: str,
        input_shape: Shape,
        dtypes: dict[str, np.dtype],
    ) -> None:
        """The first of `streams` is the main one. The others replace TensorRT's auxiliary streams.

        Those would be blocking, so that other CUDA work in the process could break a capture.
        """
        self._error_log = error_log
        self._auxiliary_streams = streams[1:]
        self._context = context = engine.create_execution_context()
        if context is None:
            raise DeviceError(f"TensorRT cannot start the engine: {error_log.pop_errors()}")
        if not context.set_input_shape(input_name, input_shape):
            raise ModelError(f"The engine was not built for inputs of {list(input_shape)}.")
        tensor_types = {}
        for name, dtype in dtypes.items():
            shape = tuple(context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise ModelError(f"The shape of the engine's output {name} depends on the image.")
            tensor_types[name] = shape, dtype
        super().__init__(streams[0], executor, input_name, tensor_types)
        for name, buffer in self._device_buffers.items():
            context.set_tensor_address(name, int(buffer))
        self._graph: Handle | None = None
        self._has_run = False

    def _enqueue_replay(self) -> None:
        if self._graph:
            self._stream.launch_graph(self._graph)
            return
        # The first run does work that cannot be captured.
        self._enqueue_uncaptured()
        if not self._has_run:
            self._has_run = True
            self._stream.synchronize()
            self._graph = self._stream.capture_graph(self._try_enqueue)
            if not self._graph:
                log.warning(
                    "Running TensorRT without a CUDA graph. %s", self._error_log.pop_errors()
                )

    def _enqueue_uncaptured(self) -> None:
        if not self._try_enqueue():
            raise DeviceError(f"TensorRT failed: {self._error_log.pop_errors()}")

    def _try_enqueue(self) -> bool:
        if self._auxiliary_streams:
            # The setting applies to the next enqueue.
            self._context.set_aux_streams([int(each.handle) for each in self._auxiliary_streams])
        return bool(self._context.execute_async_v3(int(self._stream.handle)))
