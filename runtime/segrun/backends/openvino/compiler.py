"""One ONNX model in OpenVINO: reading, compiling, caching and running it."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from segrun import disk_cache
from segrun.backends.context_pool import ContextPool
from segrun.backends.openvino import passes
from segrun.errors import DeviceError, ModelError
from segrun.processing import Tensors, TensorSpec
from segrun.system import import_optional

if TYPE_CHECKING:
    from openvino import CompiledModel, InferRequest, Model, Output

type _InputShapes = tuple[tuple[int, ...], ...]

_MAX_COMPILED_MODELS = 4
# Kernels are cached per shape. The default, 5,000 of each type, grows past 800 MB.
_KERNEL_CACHE_CAPACITY = 500
_PROCESS_IDS_WITH_THREADS: set[int] = set()


class Compiler:
    def __init__(self, threads: int, force_fp32: bool) -> None:
        openvino = passes.import_openvino()
        self._core = openvino.Core()
        fastest_precision = self._core.get_property("CPU", "INFERENCE_PRECISION_HINT")
        self.precision: str = "f32" if force_fp32 else fastest_precision.get_type_name()
        self._config = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_NUM_THREADS": threads,
            "INFERENCE_PRECISION_HINT": self.precision,
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": _KERNEL_CACHE_CAPACITY,
        }
        processor = [
            self._core.get_property("CPU", name)
            for name in ("FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES")
        ]
        environment = repr((openvino.__version__, processor, self._config)).encode()
        self._cache_salt = environment + Path(passes.__file__).read_bytes()

    def read_model(self, content: bytes) -> "Model":
        with _translate_errors():
            return self._core.read_model(content)

    def compile_model(self, model: "Model", identity: str) -> "CompiledModel":
        """`identity` must differ between any two models, because it is the key of the disk cache.

        OpenVINO's own cache has no checksum, so a damaged entry would give wrong results.
        """
        key = disk_cache.compute_key(self._cache_salt, identity.encode())
        if cached := disk_cache.read_entry("openvino", key):
            with suppress(RuntimeError):
                return self._core.import_model(io.BytesIO(cached), "CPU", self._config)
        with _translate_errors():
            compiled = self._core.compile_model(model, "CPU", self._config)
        with suppress(RuntimeError):  # Not every operator can be serialized.
            compiled.export_model(blob := io.BytesIO())
            disk_cache.write_entry("openvino", key, blob.getvalue())
        return compiled


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = " ".join(line for line in str(error).splitlines() if " src/" not in line)
        raise ModelError(f"OpenVINO cannot load it: {cause.strip()}") from error


class LazyModel:
    """Compiled when first run: once for dynamic shapes, and once for each static shape."""

    def __init__(self, model: "Model", compiler: Compiler, identity: str) -> None:
        self.model = model
        self.identity = identity
        self.inputs = _get_tensor_specs(model.inputs)
        self.outputs = _get_tensor_specs(model.outputs)
        self._compiler = compiler
        self._lock = threading.Lock()
        cachetools = import_optional("cachetools", "openvino")
        self._request_pools: dict[_InputShapes, ContextPool[InferRequest]] = cachetools.LRUCache(
            _MAX_COMPILED_MODELS
        )

    def run(self, values: Tensors, is_static: bool = False) -> Tensors:
        with self.run_in_place(values, is_static) as outputs:
            return {name: output.copy() for name, output in outputs.items()}

    @contextmanager
    def run_in_place(self, values: Tensors, is_static: bool) -> Iterator[Tensors]:
        """Yield the outputs in OpenVINO's own memory, valid until the block ends."""
        inputs = [values[name] for name in self.inputs]
        shapes = tuple(tensor.shape for tensor in inputs) if is_static else ()
        with self._get_request_pool(shapes).acquire_context() as request:
            outputs = request.infer(inputs, share_inputs=True, share_outputs=True)
            yield dict(zip(self.outputs, outputs.values(), strict=True))

    def _get_request_pool(self, shapes: _InputShapes) -> "ContextPool[InferRequest]":
        if _PROCESS_IDS_WITH_THREADS - {os.getpid()}:  # It would use one core, and could hang.
            raise DeviceError(
                "OpenVINO's threads do not survive a fork. Load the model after forking."
            )
        _PROCESS_IDS_WITH_THREADS.add(os.getpid())
        with self._lock:
            if shapes not in self._request_pools:
                model = self.model.clone()
                if shapes:
                    model.reshape(dict(enumerate(shapes)))
                compiled = self._compiler.compile_model(model, f"{self.identity} {shapes}")
                self._request_pools[shapes] = ContextPool(compiled.create_infer_request)
            return self._request_pools[shapes]


def _get_tensor_specs(values: "list[Output]") -> dict[str, TensorSpec]:
    specs = {}
    for value in values:
        dimensions = value.partial_shape if value.partial_shape.rank.is_static else ()
        shape = tuple(size.get_length() if size.is_static else None for size in dimensions)
        specs[value.any_name] = TensorSpec(
            value.any_name, value.element_type.to_dtype().type, shape
        )
    return specs
