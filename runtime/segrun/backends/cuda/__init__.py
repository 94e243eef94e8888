"""onnxruntime's CUDA provider: it runs on the GPU, or says why not and what to install."""

from pathlib import Path

from segrun.backends.session import Session
from segrun.ort import CUDA_PROVIDER, import_onnxruntime


def open_session(path: Path, argument: str, threads: int) -> Session:
    # Late, because "auto" imports this package on the way to the CPU.
    from segrun.backends.cuda.provider import CudaProvider
    from segrun.backends.gpu.session import open_on_gpu

    return open_on_gpu(path, CudaProvider.get_instance(int(argument or 0)), threads)


def is_auto_candidate() -> bool:
    return CUDA_PROVIDER in import_onnxruntime().get_available_providers()
