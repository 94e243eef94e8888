"""TensorRT 11, which runs engine files on CUDA."""

from pathlib import Path

from segrun.backends.session import Session


def open_session(path: Path, argument: str, threads: int) -> Session:
    # Late, because every load imports this package to recognize engine files.
    from segrun.backends.tensorrt.session import TensorRtSession

    return TensorRtSession(path, int(argument or 0))
