"""The WebGPU execution provider."""

import os
from typing import TYPE_CHECKING

from segrun.backends.gpu.provider import (
    Provider,
)
from segrun.backends.webgpu import adapters
from segrun.graph.inspection import get_dtype, get_static_shape
from segrun.graph.protos import ValueInfoProto

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue, SessionOptions

_ALLOW_SOFTWARE_VARIABLE = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"


class WebGpuProvider(Provider):
    name = adapters.PROVIDER_NAME
    device_type = "webgpu"

    def __init__(self, index: int) -> None:
        if os.environ.get(_ALLOW_SOFTWARE_VARIABLE) != "1":
            adapters.require_hardware_adapter(index)
        super().__init__(
            index, ("a software driver",) if adapters.is_software_adapter(index) else ()
        )

    def configure_session(
        self, options: "SessionOptions", is_captured: bool, is_fp16: bool
    ) -> None:
        provider_options = {
            "adapterIndex": str(self.index),
            "enableInt64": "1",
            "enableGraphCapture": str(int(is_captured)),
        }
        options.add_provider_for_devices(adapters.list_ep_devices()[:1], provider_options)

    def allocate_buffer(self, ort_session: "InferenceSession", value: ValueInfoProto) -> "OrtValue":
        return ort_session.create_ortvalue_from_shape_and_type(
            list(get_static_shape(value)), get_dtype(value).type, self.device_type
        )

    def explain_failure(self, cause: str) -> str:
        if "already initialized" in cause:
            return "WebGPU uses one GPU per process, and this process has used another already."
        return f"WebGPU could not start on GPU {self.index}. Update the GPU's driver. {cause}"
