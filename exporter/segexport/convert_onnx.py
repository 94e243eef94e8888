"""Converts an ONNX file to another precision, or adds postprocessing to it, without torch."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from segexport.errors import ExportError
from segexport.finish_onnx import (
    check_int8,
    check_network,
    finish_export,
    read_calibration,
    save_model,
)
from segexport.graph.half import convert_to_half
from segexport.graph.normalize import normalize_graph, normalize_yolo_signature
from segexport.graph.partitions import merge_partitions, split_partitions
from segexport.onnx_source import resolve_source_info
from segexport.options import ExportOptions
from segexport.report import ExportReport
from segrun.backends import Session, detect_precision, get_opset, read_model
from segrun.errors import ModelError
from segrun.model import ModelInfo, RfDetr, Yolo

# Per-channel quantization and the postprocessing graphs need it.
_MIN_OPSET = 13
# Before it, LayerNormalization is separate operators, whose squares overflow FP16.
_MIN_RFDETR_HALF_OPSET = 17


def convert_onnx(
    source: Session, info: ModelInfo, options: ExportOptions, build_directory: Path
) -> tuple[Path, ExportReport]:
    """Write and check the converted file in `build_directory`. Returns its path and the report.

    `source` runs the file that `info` describes. A precision of "fp32" keeps the file's own. Raises
    OptionError, InputError for an unreadable calibration image, or ExportError.
    """
    try:
        return _convert_and_check(source, info, options, build_directory)
    except (ModelError, onnx.checker.ValidationError) as error:
        raise ExportError(f"Cannot convert {source.onnx_path}: {error}") from error


def _convert_and_check(
    source: Session, info: ModelInfo, options: ExportOptions, build_directory: Path
) -> tuple[Path, ExportReport]:
    assert source.onnx_path
    model = read_model(source.onnx_path)
    source_precision = detect_precision(model)
    info = resolve_source_info(source, info, options)
    info = replace(info, precision=source_precision)
    if options.precision != "fp32":
        if source_precision != "fp32":
            raise ExportError(
                f"{source.onnx_path} is {source_precision.upper()} already. "
                f"--precision {options.precision} needs an FP32 file, or the checkpoint."
            )
        info = replace(info, precision=options.precision, symmetric=options.is_symmetric)
    calibration = read_calibration(info, options)
    # The other families are recognized by the metadata that they have.
    saved_info = info if isinstance(info.family, Yolo) else None

    network = _build_network(model, source, info, options)
    model = ir.to_proto(network)
    path = save_model(model, saved_info, build_directory / "network.onnx")
    # An INT8 file is checked in two steps: its FP32 form here, and then itself against that form.
    precision = "fp16" if options.precision == "fp16" else source_precision
    check = check_network(path, info, source, str(source.onnx_path), precision)
    checks = [replace(check, summary=f"the {precision.upper()} graph matches its source")]
    if calibration is not None:
        from segexport.graph.quantize import quantize_partitions  # Slow to import.

        partitions = quantize_partitions(split_partitions(network), calibration, info.symmetric)
        model = merge_partitions(partitions)
        float_path = path
        path = save_model(model, saved_info, build_directory / "int8.onnx")
        checks.append(check_int8(path, float_path, info, calibration))
    return finish_export(model, path, info, options, checks)


def _build_network(
    model: onnx.ModelProto, source: Session, info: ModelInfo, options: ExportOptions
) -> ir.Model:
    """Return the source's graph with the exporter's conventions, in FP16 if that is requested."""
    is_half = options.precision == "fp16"
    is_rfdetr = isinstance(info.family, RfDetr)
    source_opset = get_opset(model)
    if is_half and is_rfdetr and source_opset < _MIN_RFDETR_HALF_OPSET:
        raise ExportError(
            f"{source.onnx_path} has opset {source_opset}, whose layer normalization can overflow "
            f"FP16. Export it again with opset_version={_MIN_RFDETR_HALF_OPSET}."
        )
    min_opset = options.effective_opset if options.is_symmetric else _MIN_OPSET
    opset = options.opset or max(source_opset, min_opset)
    network = normalize_graph(model, opset, keeps_pruned_head=not (is_half or options.nms))
    if not is_rfdetr:
        images = np.zeros((source.min_batch_size, info.channels, *info.imgsz), np.float32)
        outputs = source.run({source.input.name: images})
        normalize_yolo_signature(network, info, outputs)
    if is_half:
        convert_to_half(network)
    return network
