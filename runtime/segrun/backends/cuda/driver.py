"""The NVIDIA driver: which GPUs it sees, and which builds of CUDA libraries they can run."""

import ctypes
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from segrun.errors import DeviceError
from segrun.system import import_optional

TURING = (7, 5)
PASCAL = (6, 0)
_ARCHITECTURE_NAMES = {3: "Kepler", 5: "Maxwell", 6: "Pascal", 7: "Volta"}


@dataclass(frozen=True)
class GpuInfo:
    """Both versions are (major, minor). `cuda_version` is the newest that the driver supports."""

    compute_capability: tuple[int, int]
    cuda_version: tuple[int, int]
    multiprocessor_count: int = 0

    def find_incompatibility(self, cuda_major: int, min_capability: tuple[int, int]) -> str | None:
        """Return why it cannot run a library built for `cuda_major` and `min_capability`, if so."""
        if self.compute_capability < min_capability:
            architecture = _ARCHITECTURE_NAMES.get(self.compute_capability[0], "Fermi")
            return (
                f"needs compute capability {_format_version(min_capability)} or more, and this is "
                f"a {architecture} GPU ({_format_version(self.compute_capability)})"
            )
        if self.cuda_version[0] < cuda_major:
            return (
                f"is built for CUDA {cuda_major}, and the NVIDIA driver supports up to "
                f"CUDA {_format_version(self.cuda_version)}"
            )
        return None

    @property
    def suitable_extra(self) -> str:
        """The extra with which ONNX files run on it."""
        if not self.find_incompatibility(13, TURING):
            return "gpu"
        return "webgpu" if self.find_incompatibility(12, PASCAL) else "gpu-cuda12"


def _format_version(version: tuple[int, int]) -> str:
    return f"{version[0]}.{version[1]}"


def can_load_library(linux_name: str, windows_name: str) -> bool:
    try:
        ctypes.CDLL(windows_name if sys.platform == "win32" else linux_name)
    except OSError:
        return False
    return True


def is_driver_installed() -> bool:
    return can_load_library("libcuda.so.1", "nvcuda.dll")


def import_driver() -> ModuleType:
    return import_optional("cuda.bindings.driver", "gpu")


def check_status(result: tuple[Any, ...]) -> Any:
    """Return the value in a driver call's (status, value), if any. Raises `DeviceError`."""
    status, *values = result
    if int(status):
        raise DeviceError(f"A call to the NVIDIA driver failed with {status.name}.")
    return values[0] if values else None


def query_gpu(index: int) -> GpuInfo:
    """Raises a `DeviceError` with a hint, unless the driver sees GPU `index`."""
    if not is_driver_installed():
        raise DeviceError(
            "CUDA needs the NVIDIA driver, which is not installed. Install it and check with "
            "nvidia-smi; in Docker, add --gpus all."
        )
    driver = import_driver()
    [status] = driver.cuInit(0)
    gpu_count = 0 if int(status) else check_status(driver.cuDeviceGetCount())
    if index >= gpu_count:
        raise DeviceError(
            f"There is no GPU {index}: the NVIDIA driver sees {gpu_count} ({status.name}). "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    device = check_status(driver.cuDeviceGet(index))

    def get_attribute(name: str) -> int:
        attribute = driver.CUdevice_attribute[f"CU_DEVICE_ATTRIBUTE_{name}"]
        return int(check_status(driver.cuDeviceGetAttribute(attribute, device)))

    major, remainder = divmod(check_status(driver.cuDriverGetVersion()), 1000)
    return GpuInfo(
        (get_attribute("COMPUTE_CAPABILITY_MAJOR"), get_attribute("COMPUTE_CAPABILITY_MINOR")),
        (major, remainder // 10),
        get_attribute("MULTIPROCESSOR_COUNT"),
    )
