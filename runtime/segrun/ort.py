"""Imports onnxruntime, and creates its sessions with the settings that all backends share."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from segrun.errors import ModelError
from segrun.system import import_optional, telemetry

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

type ProviderList = list[str | tuple[str, dict[str, object]]]

NOT_ONNX_MESSAGE = "it is not an ONNX file, or it is truncated"
CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_FATAL_ONLY = 4


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    """Return the module, or raise a `MissingExtraError` that names `extra`."""
    onnxruntime = import_optional("onnxruntime", extra)
    if telemetry.ONNXRUNTIME_OFF:
        # The variable has no effect if the application imported onnxruntime before segrun.
        onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_ort_session(
    model: Path | bytes,
    threads: int,
    configure: "Callable[[SessionOptions], ProviderList | None] | None" = None,
    allow_spinning: bool = True,
) -> "InferenceSession":
    """Load `model`, by default on the CPU. Raises `ModelError`.

    `configure` may change the session's options, and returns its execution providers.
    """
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Errors still arrive as exceptions. The log would warn of our optional inputs at every load.
    options.log_severity_level = _LOG_FATAL_ONLY
    # Between runs the cores are needed for decoding and masks.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(allow_spinning)))
    providers = configure(options) if configure else ["CPUExecutionProvider"]
    source = model if isinstance(model, bytes) else str(model)
    try:
        return onnxruntime.InferenceSession(source, options, providers=providers, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no base class.
        if "INVALID_PROTOBUF" in str(error) or "does not have a graph" in str(error):
            raise ModelError(NOT_ONNX_MESSAGE) from error
        raise ModelError(f"onnxruntime cannot load it: {str(error).strip()}") from error
