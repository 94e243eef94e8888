"""onnxruntime on the CPU, tuned both for one caller and for concurrent callers."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from segrun.backends.ort_session import OrtSession
from segrun.errors import ModelError
from segrun.graph.winograd import is_winograd_faster, load_with_winograd
from segrun.ort import ProviderList, create_ort_session
from segrun.processing import Tensors
from segrun.system.heap import release_freed_memory

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

# Consecutive non-overlapping calls before switching back to the spinning session.
_IDLE_RUN_THRESHOLD = 3


class _Variant(NamedTuple):
    uses_winograd: bool
    is_concurrent: bool


class CpuSession(OrtSession):
    """A single caller is fastest with a pool of threads that spin between nodes.

    Concurrent callers would lose a fifth of the machine to that spinning, so they get a second
    onnxruntime session, with a smaller pool that sleeps. It is loaded when runs first overlap.
    """

    device = "cpu"

    def __init__(self, path: Path, threads: int) -> None:
        self._path = path.absolute()
        self._threads = threads
        self._file_signature = _get_file_signature(path)
        self.winograd_model = load_with_winograd(path)
        super().__init__(create_ort_session(path, threads))
        optional_inputs = self._ort_session.get_overridable_initializers()
        self._input_names = {self.input.name, *(each.name for each in optional_inputs)}
        self.variants = {_Variant(uses_winograd=False, is_concurrent=False): self._ort_session}
        self._lock = threading.Lock()
        self._has_run = False
        self._active_run_count = 0
        self._runs_until_idle = 0

    def execute(self, inputs: Tensors) -> Tensors:
        feeds = {name: inputs[name] for name in inputs.keys() & self._input_names}
        with self._lock:
            ort_session = self._select_variant(feeds[self.input.name].shape)
            self._active_run_count += 1
        try:
            return dict(zip(self._output_names, ort_session.run(None, feeds), strict=True))
        finally:
            with self._lock:
                self._active_run_count -= 1

    def close(self) -> None:
        super().close()
        self.variants = {}
        self.winograd_model = None

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self._active_run_count = 0
        self.variants = {}

    def _select_variant(self, input_shape: tuple[int, ...]) -> "InferenceSession":
        if self._active_run_count:
            self._runs_until_idle = _IDLE_RUN_THRESHOLD
        else:
            self._runs_until_idle = max(self._runs_until_idle - 1, 0)
        # The size of a standalone file's input is not the size at which its network runs.
        is_small = len(input_shape) == 4 and not is_winograd_faster(*input_shape[2:])
        variant = _Variant(
            uses_winograd=self.winograd_model is not None and not is_small,
            is_concurrent=self._runs_until_idle > 0 and self._threads > 1,
        )
        if variant.uses_winograd and not self._has_run:
            # Released first, so that the two sessions' weights are never in memory together.
            self._ort_session = None
            self.variants = {}
        if variant not in self.variants:
            self.variants[variant] = self._load_variant(variant)
        if not self._has_run:
            # Most programs use one input size, so the session from loading may be released.
            self._ort_session = self.variants[variant]
            self.variants = {variant: self._ort_session}
            self._has_run = True
        return self.variants[variant]

    def _load_variant(self, variant: _Variant) -> "InferenceSession":
        # Each caller's thread computes too, so two callers and a smaller pool fill the cores.
        threads = self._threads - 1 if variant.is_concurrent else self._threads
        allow_spinning = not variant.is_concurrent
        if variant.uses_winograd and self.winograd_model:
            ort_session = create_ort_session(
                self.winograd_model, threads, _disable_memory_pattern, allow_spinning
            )
            release_freed_memory()  # Loading frees about twice the size of the weights.
            return ort_session
        # If the file was replaced or removed since loading, the loaded model must keep answering.
        with suppress(OSError, ModelError):
            ort_session = create_ort_session(self._path, threads, allow_spinning=allow_spinning)
            if _get_file_signature(self._path) == self._file_signature:
                return ort_session
        return self._ort_session


def _disable_memory_pattern(options: "SessionOptions") -> ProviderList:
    """Otherwise the second run allocates one more block, as large as all of the first run's."""
    options.enable_mem_pattern = False
    return ["CPUExecutionProvider"]


def _get_file_signature(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
