"""What onnxruntime's CUDA and WebGPU execution providers share."""

import os
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segrun.backends.gpu.captured_graph import CapturedGraph
from segrun.backends.gpu.locking import CAPTURE_LOCK
from segrun.backends.gpu.ort_graph import OrtGraph
from segrun.errors import DeviceError
from segrun.graph.editing import TENSOR_TYPES
from segrun.graph.inspection import import_onnx
from segrun.graph.protos import ModelProto, ValueInfoProto
from segrun.ort import ProviderList, create_ort_session

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue, SessionOptions

_INSTANCES: "dict[tuple[type[Provider], int], Provider]" = {}
_INSTANCES_LOCK = threading.Lock()


class Provider(ABC):
    """One GPU, for which a process has one instance. Creating it checks that the GPU works."""

    name: str
    """onnxruntime's name of the execution provider."""
    device_type: str
    preferred_batch_size = 4

    def __init__(self, index: int, remarks: tuple[str, ...] = ()) -> None:
        self.index = index
        self._remarks = remarks
        self._download_sessions: dict[int, InferenceSession] = {}
        self._process_id = os.getpid()
        # onnxruntime replays a graph only in the thread that captured it.
        self.executor = ThreadPoolExecutor(1, thread_name_prefix=f"segrun-{self.device_type}")
        try:
            self._run_self_test()
        except Exception as error:  # onnxruntime's errors share no base class.
            raise DeviceError(self.explain_failure(str(error).strip())) from error

    @classmethod
    def get_instance(cls, index: int) -> "Provider":
        with _INSTANCES_LOCK:
            if (cls, index) not in _INSTANCES:
                _INSTANCES[cls, index] = cls(index)
            return _INSTANCES[cls, index]

    @abstractmethod
    def configure_session(
        self, options: "SessionOptions", is_captured: bool, is_fp16: bool
    ) -> ProviderList | None:
        """Add this GPU to `options`, or return the session's list of providers."""

    @abstractmethod
    def allocate_buffer(self, ort_session: "InferenceSession", value: ValueInfoProto) -> "OrtValue":
        """Return GPU memory for a graph input or output of static shape."""

    @abstractmethod
    def explain_failure(self, cause: str) -> str:
        """Return a message, with a hint, for a GPU that failed the self-test."""

    def capture_graph(self, model: ModelProto, is_fp16: bool) -> CapturedGraph:
        """Raises `ModelError` if a node has no kernel on this GPU."""
        return OrtGraph(self, model, is_fp16)

    def describe_device(self, *remarks: str) -> str:
        text = "; ".join((*self._remarks, *remarks))
        return (
            f"{self.device_type}:{self.index} ({text})"
            if text
            else f"{self.device_type}:{self.index}"
        )

    def check_process(self) -> None:
        check_same_process(self._process_id)

    def create_session(
        self, model: Path | bytes, is_captured: bool, is_fp16: bool = False, threads: int = 1
    ) -> "InferenceSession":
        """If `is_captured`, every node must run on the GPU, or this raises `ModelError`."""

        def configure(options: "SessionOptions") -> ProviderList | None:
            options.add_session_config_entry(
                "session.disable_cpu_ep_fallback", str(int(is_captured))
            )
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
            options.enable_mem_pattern = False
            return self.configure_session(options, is_captured, is_fp16)

        ort_session = create_ort_session(model, threads, configure, allow_spinning=False)
        # A session whose provider cannot start silently becomes a CPU session.
        if self.name not in ort_session.get_providers():
            raise DeviceError(f"onnxruntime could not start {self.name}")
        return ort_session

    def get_download_session(self, data_type: int) -> "InferenceSession":
        """Return an Identity session. A direct download would hold the GIL while it waits."""
        if data_type not in self._download_sessions:
            content = _create_single_node_model("Identity", data_type).SerializeToString()
            self._download_sessions[data_type] = self.create_session(content, is_captured=False)
        return self._download_sessions[data_type]

    def _run_self_test(self) -> None:
        ones = np.ones((1, 4, 4, 4), np.float32)
        model = _create_single_node_model("Conv", TENSOR_TYPES["float32"], ones)
        with CAPTURE_LOCK.exclusive():
            total = self.capture_graph(model, is_fp16=False).run(ones)["y"].item()
        if total != ones.size:
            raise DeviceError(f"a convolution returned {total}, not {ones.size}")


def check_same_process(process_id: int) -> None:
    if os.getpid() != process_id:
        raise DeviceError("A GPU cannot be used across a fork. Load the model after forking.")


def _create_single_node_model(
    op_type: str, data_type: int, weights: np.ndarray | None = None
) -> ModelProto:
    """Return y = op(x). With 4-D `weights`, x has their shape and y has one element."""
    onnx = import_onnx()
    helper = onnx.helper
    constants = [] if weights is None else [onnx.numpy_helper.from_array(weights, "w")]
    x = helper.make_tensor_value_info("x", data_type, None if weights is None else weights.shape)
    y = helper.make_tensor_value_info("y", data_type, None if weights is None else [1] * 4)
    node = helper.make_node(op_type, ["x", *(constant.name for constant in constants)], ["y"])
    graph = helper.make_graph([node], op_type, [x], [y], constants)
    model: ModelProto = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8
    )
    return model
