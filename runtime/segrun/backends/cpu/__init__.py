"""onnxruntime on the CPU."""

from pathlib import Path

from segrun.backends.cpu.session import CpuSession
from segrun.backends.session import Session


def open_session(path: Path, argument: str, threads: int) -> Session:
    return CpuSession(path, threads)
