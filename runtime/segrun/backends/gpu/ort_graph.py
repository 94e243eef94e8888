"""A graph that onnxruntime captures and replays, on buffers that stay on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from segrun.backends.context_pool import ContextPool
from segrun.backends.gpu.captured_graph import CapturedGraph, InputWriter
from segrun.graph.device_processing import download_outputs
from segrun.graph.inspection import get_dtype, get_static_shape
from segrun.graph.protos import ModelProto
from segrun.ort import import_onnxruntime
from segrun.processing import Tensors

if TYPE_CHECKING:
    from onnxruntime import RunOptions

    from segrun.backends.gpu.provider import Provider

_NO_CAPTURE_GRAPH_ID = -1


class OrtGraph(CapturedGraph):
    """The first replay captures. Runs are serial, but overlap with other callers' host work."""

    def __init__(self, provider: "Provider", model: ModelProto, is_fp16: bool) -> None:
        graph = model.graph
        [images] = graph.input
        self.ort_session = provider.create_session(model.SerializeToString(), True, is_fp16)
        self._executor = provider.executor
        self._output_shapes = {output.name: get_static_shape(output) for output in graph.output}
        self._download_sessions = {
            output.name: provider.get_download_session(output.type.tensor_type.elem_type)
            for output in graph.output
        }
        shape, dtype = get_static_shape(images), get_dtype(images)
        self._host_inputs = ContextPool(lambda: np.empty(shape, dtype))
        self._input = provider.allocate_buffer(self.ort_session, images)
        self._outputs = {
            output.name: provider.allocate_buffer(self.ort_session, output)
            for output in graph.output
        }
        self._binding = self.ort_session.io_binding()
        self._binding.bind_ortvalue_input(images.name, self._input)
        for name, buffer in self._outputs.items():
            self._binding.bind_ortvalue_output(name, buffer)
        self._replay_options = _create_run_options(graph_id=0)

    @contextmanager
    def replay(self, write_input: InputWriter, conf: float) -> Iterator[Tensors]:
        with self._host_inputs.acquire_context() as tensor:
            write_input(tensor)
            outputs = self._executor.submit(
                self._run_on_device, tensor, self._replay_options, conf
            ).result()
        yield outputs

    def run_uncaptured(self, tensor: np.ndarray) -> Tensors:
        return self._executor.submit(
            self._run_on_device, tensor, _create_run_options(_NO_CAPTURE_GRAPH_ID), 0
        ).result()

    def _run_on_device(self, tensor: np.ndarray, run_options: "RunOptions", conf: float) -> Tensors:
        self._input.update_inplace(tensor)
        self.ort_session.run_with_iobinding(self._binding, run_options)
        return download_outputs(self._output_shapes, self._download_tensors, conf)

    def _download_tensors(self, names: list[str]) -> list[np.ndarray]:
        sessions = self._download_sessions
        return [sessions[name].run(None, {"x": self._outputs[name]})[0] for name in names]


def _create_run_options(graph_id: int) -> "RunOptions":
    options = import_onnxruntime().RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options
