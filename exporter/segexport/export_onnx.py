"""Exports a checkpoint to a verified ONNX file."""

from dataclasses import replace
from pathlib import Path

from segexport.checkpoint import Checkpoint, load_model
from segexport.checkpoint.maskrcnn import MaskRcnnWeights
from segexport.errors import ExportError
from segexport.finish_onnx import (
    check_int8,
    check_network,
    finish_export,
    read_calibration,
    save_model,
)
from segexport.graph.build import build_graphs
from segexport.network.model import Network
from segexport.network.quantized import is_quantized
from segexport.options import ExportOptions
from segexport.report import CheckResult, ExportReport
from segexport.torch_session import TorchSession
from segrun.errors import OptionError
from segrun.model import ModelInfo
from segrun.options import parse_size
from segrun.pipeline import round_size_to_stride
from segrun.system import import_optional

# That of an INT8 engine, so that one can be built from the file.
_TRAINED_SCALES_OPSET = 19


def export_onnx(
    source: Path, options: ExportOptions, build_directory: Path
) -> tuple[Path, ExportReport]:
    """Write and check the file in `build_directory`. Returns its path and the report.

    Raises OptionError, CheckpointError, InputError for a calibration image, or ExportError.
    """
    checkpoint = load_model(source, options.trust)
    if isinstance(checkpoint, MaskRcnnWeights):
        import_optional("torchvision", "maskrcnn")
        from segexport.maskrcnn.export import export_maskrcnn

        return export_maskrcnn(source, checkpoint, options, build_directory)
    if options.names is not None:
        raise OptionError(f"--names is only for a Mask R-CNN: {source} has its own class names.")
    imgsz = checkpoint.imgsz if options.imgsz is None else parse_size(options.imgsz)
    checkpoint = replace(checkpoint, imgsz=round_size_to_stride(imgsz, checkpoint.stride))
    info = replace(
        checkpoint.info,
        fixed_size=options.is_static,
        precision=options.precision,
        symmetric=options.is_symmetric,
        batch=options.batch_range if options.is_static else None,
    )
    if is_quantized(checkpoint.network):
        options = _resolve_options_for_trained_scales(source, options)
        info = replace(info, precision="int8", symmetric=True)
    calibration = read_calibration(info, options)

    graphs = build_graphs(checkpoint, options, calibration)
    model = graphs.float_model
    path = save_model(model, info, build_directory / "network.onnx")
    checks = [_check_against_checkpoint(path, info, checkpoint, options)]
    if calibration is not None and graphs.int8_model is not None:
        float_path = path
        model = graphs.int8_model
        path = save_model(model, info, build_directory / "int8.onnx")
        checks.append(check_int8(path, float_path, info, calibration))
    return finish_export(model, path, info, options, checks)


def _resolve_options_for_trained_scales(source: Path, options: ExportOptions) -> ExportOptions:
    """A quantization-aware network is traced like an FP32 one: its layers add the Q/DQ nodes."""
    opset = options.opset or _TRAINED_SCALES_OPSET
    if options.precision != "fp32" or opset < _TRAINED_SCALES_OPSET:
        raise ExportError(
            f"{source} is quantization-aware, so it exports as INT8 with its trained scales, at "
            f"opset {_TRAINED_SCALES_OPSET} or later. Leave out --precision, --calib and --opset."
        )
    return replace(options, opset=opset)


def _check_against_checkpoint(
    path: Path, info: ModelInfo, checkpoint: Checkpoint, options: ExportOptions
) -> CheckResult:
    # A calibrated INT8 file is checked in two steps: its FP32 form here, then itself against that.
    precision = "fp32" if options.precision == "int8" else options.precision
    if is_quantized(checkpoint.network):
        precision = "int8"
    reference_name = "the checkpoint's own code"
    if isinstance(checkpoint.network, Network):
        reference_name = "the checkpoint's weights in segexport's own PyTorch layers"
    result = check_network(path, info, TorchSession(checkpoint), reference_name, precision)
    return replace(result, summary=f"the {precision.upper()} graph matches the checkpoint")
