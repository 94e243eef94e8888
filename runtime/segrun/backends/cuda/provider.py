"""The CUDA execution provider."""

from typing import TYPE_CHECKING

from segrun.backends.cuda import installation
from segrun.backends.gpu.provider import Provider
from segrun.graph.inspection import get_dtype, get_static_shape
from segrun.graph.protos import ValueInfoProto
from segrun.ort import CUDA_PROVIDER, ProviderList, import_onnxruntime
from segrun.system import import_optional

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, OrtValue, SessionOptions

# An estimate of how much of a GPU one image of a small model occupies.
_MULTIPROCESSORS_PER_IMAGE = 16
_MIN_BATCH_SIZE = 2
_MAX_BATCH_SIZE = 8


class CudaProvider(Provider):
    name = CUDA_PROVIDER
    device_type = "cuda"

    def __init__(self, index: int) -> None:
        self._gpu = installation.check_installation(index)
        import_optional("onnx", self._gpu.suitable_extra)
        installation.load_libraries(self._gpu)
        batch_size = self._gpu.multiprocessor_count // _MULTIPROCESSORS_PER_IMAGE
        self.preferred_batch_size = min(max(batch_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)
        super().__init__(index)

    def configure_session(
        self, options: "SessionOptions", is_captured: bool, is_fp16: bool
    ) -> ProviderList:
        provider_options: dict[str, object] = {
            "device_id": self.index,
            # The default search takes about a second for each new input shape.
            "cudnn_conv_algo_search": "HEURISTIC",
            # TF32 would lower the precision of an FP32 file. But without it, convolutions of any
            # type lose the Tensor Cores.
            "use_tf32": int(is_fp16),
            "enable_cuda_graph": int(is_captured),
            # A captured graph's shapes are static, so its arena needs no room to grow.
            "arena_extend_strategy": "kSameAsRequested" if is_captured else "kNextPowerOfTwo",
        }
        return [(self.name, provider_options)]

    def allocate_buffer(self, ort_session: "InferenceSession", value: ValueInfoProto) -> "OrtValue":
        return import_onnxruntime("gpu").OrtValue.ortvalue_from_shape_and_type(
            list(get_static_shape(value)), get_dtype(value).type, self.device_type, self.index
        )

    def explain_failure(self, cause: str) -> str:
        return (
            "onnxruntime-gpu could not start CUDA: the GPU is out of memory, or its CUDA libraries "
            f"are missing or do not suit it ({cause}). {installation.get_install_hint(self._gpu)}"
        )
