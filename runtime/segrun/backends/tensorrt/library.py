"""Imports and starts TensorRT, for the runtime and for the exporter."""

from collections import deque
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Literal, Protocol

from segrun.backends.cuda.driver import TURING, GpuInfo, query_gpu
from segrun.backends.cuda.installation import get_install_hint, is_installed
from segrun.errors import DeviceError
from segrun.system import import_optional

if TYPE_CHECKING:
    from tensorrt import Builder, Runtime

_MAX_LOGGED_ERRORS = 10
_CUDA_12_HINT = (
    "Update the driver, or uninstall tensorrt, tensorrt-cu13, tensorrt-cu13-libs and "
    'tensorrt-cu13-bindings, and install "tensorrt-cu12" and "cuda-bindings<13".'
)


class ErrorLog(Protocol):
    def pop_errors(self) -> str:
        """Return the errors that TensorRT has logged since the last call."""


def import_tensorrt(index: int = 0) -> ModuleType:
    """Return TensorRT, if it suits GPU `index`. Raises `MissingExtraError` or `DeviceError`."""
    tensorrt = import_optional("tensorrt", "tensorrt")
    check_compatibility(query_gpu(index), 13 if is_installed("tensorrt-cu13-libs") else 12)
    return tensorrt


def check_compatibility(gpu: GpuInfo, cuda_major: int) -> None:
    """Raise a `DeviceError` unless `gpu` runs a TensorRT built for `cuda_major`."""
    if incompatibility := gpu.find_incompatibility(cuda_major, TURING):
        if gpu.find_incompatibility(12, TURING):
            hint = f"Run the ONNX file instead. {get_install_hint(gpu)}"
        else:
            hint = _CUDA_12_HINT
        raise DeviceError(f"This TensorRT {incompatibility}. {hint}")


@cache  # TensorRT keeps the first logger that it is given, for the whole process.
def get_error_log(tensorrt: ModuleType) -> ErrorLog:
    class Logger(tensorrt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            tensorrt.ILogger.__init__(self)
            self._errors: deque[str] = deque(maxlen=_MAX_LOGGED_ERRORS)

        def log(self, severity: int, message: str) -> None:
            if int(severity) <= int(tensorrt.ILogger.ERROR):
                self._errors.append(message.strip())

        def pop_errors(self) -> str:
            text = " ".join(self._errors)
            self._errors.clear()
            return text

    return Logger()


def start_tensorrt(
    tensorrt: ModuleType, class_name: Literal["Builder", "Runtime"]
) -> "Builder | Runtime":
    """Return an instance of `class_name`. Raises `DeviceError`."""
    error_log = get_error_log(tensorrt)
    error_log.pop_errors()
    try:
        return getattr(tensorrt, class_name)(error_log)
    except TypeError as error:  # The bindings raise this when TensorRT returns a null pointer.
        raise DeviceError(
            f"TensorRT {tensorrt.__version__} could not start ({error_log.pop_errors() or error}). "
            f"The NVIDIA driver may be too old for it. {_CUDA_12_HINT}"
        ) from error
