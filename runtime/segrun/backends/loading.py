"""Chooses the backend for a file and a device, and opens a session on it."""

import importlib
import logging
from pathlib import Path
from typing import Protocol, cast

from segrun.backends import forks
from segrun.backends.session import Session
from segrun.backends.tensorrt.plan import is_plan
from segrun.devices import GPU_DEVICE_TYPES, parse_device
from segrun.errors import DeviceError, MissingExtraError, ModelError, OptionError

log = logging.getLogger(__name__)

_HEADER_BYTES = 64


class _Backend(Protocol):
    """What the package of a backend defines."""

    def open_session(self, path: Path, argument: str, threads: int) -> Session:
        """`argument` is the text after the colon of the device, or empty."""

    def is_auto_candidate(self) -> bool:
        """Only of a GPU: False if its extra is not installed. It may raise `DeviceError`."""


def open_session(path: Path, device: str, threads: int) -> Session:
    """Load an ONNX file or a TensorRT engine on `device`, using at most `threads` CPU threads.

    Raises `OptionError`, `DeviceError`, `MissingExtraError`, `ModelError` or `OSError`.
    """
    device_type, argument = parse_device(device)
    _check_header(path)
    if is_plan(path):
        if device_type not in ("auto", "cuda"):
            raise OptionError(f"A TensorRT engine runs on CUDA only, not on {device}.")
        return _import_backend("tensorrt").open_session(path, argument, threads)
    if device_type == "auto":
        session = _open_on_best_device(path, threads)
    else:
        session = _import_backend(device_type).open_session(path, argument, threads)
    session.onnx_path = path
    forks.OPEN_SESSIONS.add(session)
    return session


def _import_backend(name: str) -> _Backend:
    return cast(_Backend, importlib.import_module(f"segrun.backends.{name}"))


def _check_header(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    if header.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer, not the model. Run: git lfs pull")
    if header.startswith(b"PK"):
        raise ModelError("it is a PyTorch checkpoint. Run segexport on it, and use the ONNX file")


def _open_on_best_device(path: Path, threads: int) -> Session:
    """An install without a GPU extra uses the CPU, and logs nothing."""
    session = None
    reasons = []
    for name in GPU_DEVICE_TYPES:
        backend = _import_backend(name)
        try:
            if backend.is_auto_candidate():
                session = backend.open_session(path, "", threads)
                break
        except (DeviceError, MissingExtraError) as error:
            reasons.append(f"Not {name}: {error}")
    if reasons:
        log.warning("Using %s. %s", session.device if session else "the CPU", " ".join(reasons))
    return session or _import_backend("cpu").open_session(path, "", threads)
