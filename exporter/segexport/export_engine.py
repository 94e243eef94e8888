"""Builds a TensorRT engine from a static ONNX file. It needs no torch, so it runs on the target."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from segexport.engine_graph import build_engine_graph
from segexport.errors import ExportError
from segexport.onnx_source import open_onnx_source
from segexport.report import CheckResult
from segexport.verify.outputs import check_outputs
from segrun.backends import Session, get_metadata_path, open_session
from segrun.backends.tensorrt.library import get_error_log, start_tensorrt
from segrun.backends.tensorrt.library import import_tensorrt as import_tensorrt
from segrun.errors import OptionError
from segrun.model import RfDetr, Yolo, read_model_info
from segrun.system import atomic_write, get_cache_directory


def export_engine(
    source: Path, batch_range: tuple[int, int] | None, build_directory: Path
) -> tuple[Path, CheckResult]:
    """Write and check the engine and its metadata in `build_directory`. Returns path and check.

    Raises what `open_static_model` and `build_plan` raise, and DeviceError without a usable GPU.
    """
    reference, batch_range = open_static_model(source, batch_range)
    tensorrt = import_tensorrt()
    model, precision = build_engine_graph(reference)
    timing_cache_path = get_cache_directory("tensorrt") / "timing"
    plan = build_plan(tensorrt, model.SerializeToString(), batch_range, timing_cache_path)
    path = build_directory / "model.engine"
    path.write_bytes(plan)
    get_metadata_path(path).write_text(json.dumps(reference.metadata, indent=1))

    result = check_engine(open_session(path, "cuda", 1), reference, batch_range, precision)
    min_batch, max_batch = batch_range
    build_details = f"TensorRT {tensorrt.__version__}, batches of {min_batch} to {max_batch}."
    return path, replace(result, details=f"{build_details}\n{result.details}")


def open_static_model(
    path: Path, batch_range: tuple[int, int] | None
) -> tuple[Session, tuple[int, int]]:
    """Open an ONNX file on the CPU. Also returns its engine's minimum and maximum batch size.

    Raises ExportError if no engine can be built from it, and OptionError for a wrong `batch_range`.
    """
    session, info = open_onnx_source(path)
    fixed_batch, *image_shape = session.input.shape
    if not all(image_shape) or info.nms or not isinstance(info.family, Yolo | RfDetr):
        raise ExportError(
            "An engine needs an RF-DETR, or a YOLO of fixed image size and without NMS, which "
            f"{path} is not. Export its checkpoint with --static."
        )
    if info.precision == "int8" and not info.symmetric:
        raise ExportError(
            f"{path} is quantized for the CPU. TensorRT needs another form: give the checkpoint "
            "or an FP32 file, with --precision int8 --format engine."
        )
    if not fixed_batch:
        return session, batch_range or info.batch or (1, 1)
    if batch_range not in (None, (fixed_batch, fixed_batch)):
        raise OptionError(f"--batch cannot apply: {path} has a fixed batch of {fixed_batch}.")
    return session, (fixed_batch, fixed_batch)


def build_plan(
    tensorrt: ModuleType,
    serialized_graph: bytes,
    batch_range: tuple[int, int],
    timing_cache_path: Path,
    configure: Callable[..., object] | None = None,
) -> bytes:
    """Return a serialized, strongly typed engine, which has the precision of the graph.

    `configure` receives the IBuilderConfig, for instance to target another GPU. Raises ExportError.
    """
    error_log = get_error_log(tensorrt)
    builder = start_tensorrt(tensorrt, "Builder")
    flags = 1 << int(tensorrt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(flags)
    parser = tensorrt.OnnxParser(network, error_log)
    if not parser.parse(serialized_graph):
        causes = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
        raise ExportError(f"TensorRT cannot read the graph: {causes}")

    config = builder.create_builder_config()
    config.clear_flag(tensorrt.BuilderFlag.TF32)  # It would lower the precision of an FP32 graph.
    images = network.get_input(0)
    declared_batch, *image_shape = tuple(images.shape)
    if declared_batch < 0:
        min_shape, max_shape = ((batch_size, *image_shape) for batch_size in batch_range)
        profile = builder.create_optimization_profile()
        profile.set_shape(
            images.name, min_shape, max_shape, max_shape
        )  # Optimized for the maximum.
        config.add_optimization_profile(profile)
    cached_timings = timing_cache_path.read_bytes() if timing_cache_path.exists() else b""
    timing_cache = config.create_timing_cache(cached_timings)
    # TensorRT rejects a cache from another version or GPU, which is then replaced.
    if timing_cache is None or not config.set_timing_cache(timing_cache, ignore_mismatch=False):
        config.set_timing_cache(config.create_timing_cache(b""), ignore_mismatch=False)
    if configure:
        configure(config)

    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise ExportError(f"TensorRT could not build the engine: {error_log.pop_errors()}")
    # The cache only saves time, so a read-only home directory must not fail the build.
    with suppress(OSError), atomic_write(timing_cache_path) as temporary_path:
        temporary_path.write_bytes(bytes(config.get_timing_cache().serialize()))
    return bytes(plan)


def check_engine(
    engine: Session, reference: Session, batch_range: tuple[int, int], precision: str
) -> CheckResult:
    """Compare an engine with the ONNX graph that it was built from. Raises ExportError."""
    info = read_model_info(reference)
    shapes = [(batch_size, info.channels, *info.imgsz) for batch_size in sorted(set(batch_range))]
    result = check_outputs(engine, info, reference, shapes, precision)
    method = f"Checked against the ONNX graph on the CPU, at {precision.upper()} limits."
    return replace(
        result,
        name="engine",
        summary="the engine matches its ONNX graph",
        details=f"{method}\n{result.details}",
    )
