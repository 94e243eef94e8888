"""The complete export: builds and checks a file in a temporary directory, then installs it."""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from segexport.errors import ExportError
from segexport.export_engine import export_engine, import_tensorrt
from segexport.onnx_source import changes_graph, open_onnx_source, validate_conversion
from segexport.options import ExportOptions
from segexport.report import BYTES_PER_MEGABYTE, CheckResult, ExportReport
from segrun.backends import PLAN_SUFFIXES, get_metadata_path, import_onnxruntime, is_plan, read_plan
from segrun.errors import OptionError
from segrun.model import parse_names_and_size
from segrun.system import atomic_write, import_optional

_OUT_OF_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_CHECKPOINT_SUFFIXES = (".pt", ".pth")

type _OnnxStep = Callable[[ExportOptions, Path], tuple[Path, ExportReport]]
"""Writes and checks an ONNX file in the given build directory."""


def is_onnx(path: Path) -> bool:
    """Return whether `path` has the suffix of an ONNX file."""
    return path.suffix.lower() == ".onnx"


def export_model(
    source: Path, options: ExportOptions | None = None, output: Path | None = None
) -> tuple[Path, ExportReport]:
    """Export a checkpoint, or convert an ONNX file. Returns the file's path and the report.

    `output` is a file or a directory; the default is the directory of `source`. Raises OptionError,
    CheckpointError, ExportError, MissingExtraError or OSError, and then leaves it unchanged.
    """
    options = options or ExportOptions()
    import_onnxruntime()
    write_onnx = _prepare_onnx_step(source, options)
    output_path = _resolve_output_path(source, options, output)
    if options.format == "engine" and write_onnx:
        import_tensorrt()  # If it is missing, fail before the slow tracing or calibration.

    with _create_build_directory(output_path) as build_directory:
        built_path = source
        graph = None
        checks: list[CheckResult] = []
        if write_onnx:
            built_path, onnx_report = write_onnx(options, build_directory)
            graph = onnx_report.graph
            checks += onnx_report.checks
        if options.format == "engine":
            built_path, engine_check = export_engine(built_path, options.batch, build_directory)
            checks.append(engine_check)
        replaced = _describe_existing_file(output_path) if output_path.is_file() else None
        with atomic_write(output_path) as temporary_path:
            shutil.copyfile(built_path, temporary_path)
            if options.format == "engine":
                with atomic_write(get_metadata_path(output_path)) as temporary_metadata_path:
                    shutil.copyfile(get_metadata_path(built_path), temporary_metadata_path)
        size_bytes = built_path.stat().st_size
    return output_path, ExportReport(output_path, size_bytes, graph, checks, replaced)


def _prepare_onnx_step(source: Path, options: ExportOptions) -> _OnnxStep | None:
    """Return the step that writes the ONNX file, or None if `source` is an engine's graph as is."""
    if not is_onnx(source):
        return partial(_export_checkpoint, source)
    if options.format == "engine" and not changes_graph(options):
        return None
    session, info = open_onnx_source(source)
    validate_conversion(source, info, options)
    for module_name in ("onnx", "onnx_ir"):
        import_optional(module_name, "convert")
    from segexport.convert_onnx import convert_onnx

    return partial(convert_onnx, session, info)


def _export_checkpoint(
    source: Path, options: ExportOptions, build_directory: Path
) -> tuple[Path, ExportReport]:
    for module_name in ("torch", "onnx", "onnxscript", "onnxsim"):
        import_optional(module_name, "export")
    from segexport.export_onnx import export_onnx

    return export_onnx(source, options, build_directory)


def _resolve_output_path(source: Path, options: ExportOptions, output: Path | None) -> Path:
    if output is None:
        output = options.get_default_output_path(source)
    elif output.is_dir():
        output = output / options.get_default_output_path(source).name
    suffix = output.suffix.lower()
    if suffix in _CHECKPOINT_SUFFIXES or output.resolve() == source.resolve():
        raise OptionError(f"-o {output} could replace a model. Name a .{options.format} file.")
    other_format_suffixes = PLAN_SUFFIXES if options.format == "onnx" else (".onnx",)
    if suffix in other_format_suffixes:
        raise OptionError(f"-o {output} has the wrong suffix for --format {options.format}.")
    return output


@contextmanager
def _create_build_directory(output_path: Path) -> Iterator[Path]:
    """Yield a temporary directory. If that one runs out of space, raise an ExportError."""
    try:
        with tempfile.TemporaryDirectory(prefix="segexport-") as directory:
            yield Path(directory)
    except OSError as error:
        destinations = (output_path, get_metadata_path(output_path), *output_path.parents)
        is_at_destination = str(error.filename) in map(str, destinations)
        if error.errno not in _OUT_OF_SPACE_ERRNOS or is_at_destination:
            raise
        raise ExportError(
            f"Cannot make {output_path}: {error.strerror} in {tempfile.gettempdir()}, where it is "
            "built and checked. Free some space there, or set TMPDIR to another directory."
        ) from error


def _describe_existing_file(path: Path) -> str:
    """Return the file's size and, if it is an exported model, its class count and image size."""
    size = f"{path.stat().st_size / BYTES_PER_MEGABYTE:.1f} MB"
    try:
        if is_plan(path):
            _, metadata = read_plan(path)
        else:
            onnx = import_optional("onnx", "convert")
            model = onnx.load(path, "protobuf", load_external_data=False)
            metadata = {entry.key: entry.value for entry in model.metadata_props}
        names, (height, width) = parse_names_and_size(metadata)
    except Exception:  # The file can have any content, which must not stop the export.
        return size
    return f"{len(names)} classes, image size {height}x{width}, {size}" if names else size
