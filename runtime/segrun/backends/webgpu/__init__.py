"""onnxruntime's WebGPU plug-in, which drives any GPU through Vulkan, Direct3D 12 or Metal."""

from importlib.util import find_spec
from pathlib import Path

from segrun.backends.session import Session


def open_session(path: Path, argument: str, threads: int) -> Session:
    # Late, because "auto" imports this package on the way to the CPU.
    from segrun.backends.gpu.session import open_on_gpu
    from segrun.backends.webgpu.provider import WebGpuProvider

    return open_on_gpu(path, WebGpuProvider.get_instance(int(argument or 0)), threads)


def is_auto_candidate() -> bool:
    if not find_spec("onnxruntime_ep_webgpu"):
        return False
    from segrun.backends.webgpu.adapters import require_hardware_adapter

    require_hardware_adapter(0)
    return True
