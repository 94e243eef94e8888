"""Checks that the installed wheels suit each other and the GPU, and says what to install."""

import sys
from contextlib import redirect_stdout
from importlib import metadata

from segrun.backends.cuda.driver import PASCAL, TURING, GpuInfo, can_load_library, query_gpu
from segrun.errors import DeviceError, MissingExtraError
from segrun.ort import CUDA_PROVIDER, import_onnxruntime
from segrun.system.extras import build_install_command

_CUDNN_WHEELS = ("nvidia-cudnn-cu12", "nvidia-cudnn-cu13")


def is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def get_install_hint(gpu: GpuInfo | None) -> str:
    extra = gpu.suitable_extra if gpu else "gpu"
    if extra == "webgpu":
        return f'Use --device webgpu, from the "webgpu" extra. Run: {build_install_command(extra)}'
    return (
        f"Uninstall onnxruntime, onnxruntime-gpu, {' and '.join(_CUDNN_WHEELS)}, and install the "
        f'"{extra}" extra. Run: {build_install_command(extra)}'
    )


def check_compatibility(gpu: GpuInfo, cuda_major: int) -> None:
    """Raise a `DeviceError` unless `gpu` runs an onnxruntime built for `cuda_major`."""
    min_capability = TURING if cuda_major >= 13 else PASCAL
    if incompatibility := gpu.find_incompatibility(cuda_major, min_capability):
        raise DeviceError(f"This onnxruntime-gpu {incompatibility}. {get_install_hint(gpu)}")


def check_installation(index: int) -> GpuInfo:
    """Return GPU `index`. Raises a `DeviceError` that names the first cause, with a hint."""
    onnxruntime = import_onnxruntime("gpu")
    gpu = None
    query_error = ""
    try:
        gpu = query_gpu(index)
    except (DeviceError, MissingExtraError) as error:
        query_error = str(error)
    if is_installed("onnxruntime") and is_installed("onnxruntime-gpu"):
        raise DeviceError(
            "CUDA cannot work while both onnxruntime and onnxruntime-gpu are installed: "
            f"they overwrite each other. {get_install_hint(gpu)}"
        )
    if CUDA_PROVIDER not in onnxruntime.get_available_providers():
        hint = get_install_hint(gpu) if gpu else f'It comes with the "gpu" extra. {query_error}'
        raise DeviceError(f"CUDA needs onnxruntime-gpu, but this is the CPU wheel. {hint}")
    if all(map(is_installed, _CUDNN_WHEELS)):
        raise DeviceError(
            f"CUDA cannot work while both {' and '.join(_CUDNN_WHEELS)} are installed: they "
            "overwrite each other. torch brings one of them, so export in another environment, or "
            f"with torch's CPU build. {get_install_hint(gpu)}"
        )
    if not gpu:
        raise DeviceError(query_error)
    if version := getattr(onnxruntime, "cuda_version", None):
        check_compatibility(gpu, int(version.partition(".")[0]))
    return gpu


def load_libraries(gpu: GpuInfo | None = None) -> None:
    """Load CUDA and cuDNN from their wheels, which are not on the system's library path."""
    with redirect_stdout(sys.stderr):  # Standard output is for results.
        import_onnxruntime("gpu").preload_dlls()
    if not can_load_library("libcudnn.so.9", "cudnn64_9.dll"):
        raise DeviceError(f"CUDA needs cuDNN 9, which is not installed. {get_install_hint(gpu)}")
