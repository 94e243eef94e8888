"""OpenVINO on the CPU, from the same ONNX file."""

from pathlib import Path

from segrun.backends.openvino.session import OpenVinoSession
from segrun.backends.session import Session


def open_session(path: Path, argument: str, threads: int) -> Session:
    return OpenVinoSession(path, threads, force_fp32=argument == "fp32")
