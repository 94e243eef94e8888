"""The buffers and the transfers around a network that is captured as a CUDA graph."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from functools import partial

import numpy as np

from segrun.backends.context_pool import ContextPool
from segrun.backends.cuda.stream import CudaStream
from segrun.backends.gpu.captured_graph import CapturedGraph, InputWriter, Shape
from segrun.graph.device_processing import download_outputs
from segrun.processing import Tensors

type TensorTypes = Mapping[str, tuple[Shape, np.dtype]]


class CudaGraph(CapturedGraph):
    """Has one set of device buffers, and one set of pinned host buffers per concurrent caller.

    `executor` has one thread, which does all work on `stream`. So runs are serial on the GPU, while
    other callers fill their inputs and read their outputs.
    """

    def __init__(
        self, stream: CudaStream, executor: Executor, input_name: str, tensor_types: TensorTypes
    ) -> None:
        self._stream = stream
        self._executor = executor
        self._input_name = input_name
        self._tensor_types = tensor_types
        self._output_shapes = {
            name: shape for name, (shape, _) in tensor_types.items() if name != input_name
        }
        self._device_buffers = {
            name: stream.allocate_on_device(shape, dtype)
            for name, (shape, dtype) in tensor_types.items()
        }
        self._pinned_buffer_sets: ContextPool[Tensors] = ContextPool(dict)

    @abstractmethod
    def _enqueue_replay(self) -> None:
        """Submit the captured network to the stream. The first call may capture it."""

    @abstractmethod
    def _enqueue_uncaptured(self) -> None:
        """Submit the network to the stream, node by node."""

    @contextmanager
    def replay(self, write_input: InputWriter, conf: float) -> Iterator[Tensors]:
        with self._pinned_buffer_sets.acquire_context() as buffers:
            write_input(self._get_pinned(buffers, self._input_name))
            yield self._executor.submit(
                self._run_on_device, self._enqueue_replay, buffers, conf
            ).result()

    def run_uncaptured(self, tensor: np.ndarray) -> Tensors:
        buffers: Tensors = {}
        np.copyto(self._get_pinned(buffers, self._input_name), tensor)
        future = self._executor.submit(self._run_on_device, self._enqueue_uncaptured, buffers, 0)
        return {name: output.copy() for name, output in future.result().items()}

    def _get_pinned(self, buffers: Tensors, name: str) -> np.ndarray:
        """Allocate on first use, because the full detections are seldom downloaded."""
        if name not in buffers:
            buffers[name] = self._stream.allocate_pinned(*self._tensor_types[name])
        return buffers[name]

    def _run_on_device(self, enqueue: Callable[[], None], buffers: Tensors, conf: float) -> Tensors:
        self._stream.activate_context()
        self._stream.upload(self._device_buffers[self._input_name], buffers[self._input_name])
        enqueue()
        return download_outputs(self._output_shapes, partial(self._download_tensors, buffers), conf)

    def _download_tensors(self, buffers: Tensors, names: list[str]) -> list[np.ndarray]:
        outputs = [self._get_pinned(buffers, name) for name in names]
        for name, output in zip(names, outputs, strict=True):
            self._stream.download(output, self._device_buffers[name])
        self._stream.synchronize()
        return outputs
