"""The steps that exporting a checkpoint and converting an ONNX file share. They need no torch."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx

from segexport.calibration import CalibrationSet, read_calibration_set
from segexport.errors import ExportError
from segexport.graph.nms import append_nms, build_nms_graph
from segexport.graph.standalone import build_standalone_graph
from segexport.input_tensors import generate_batch, generate_image
from segexport.options import ExportOptions
from segexport.report import CheckResult, ExportReport, GraphDescription
from segexport.verify.agreement import check_agreement
from segexport.verify.nms import check_nms
from segexport.verify.outputs import check_outputs
from segexport.verify.standalone import check_standalone
from segrun import Segmenter
from segrun.backends import Session, get_dimensions, get_metadata, get_opset, open_session
from segrun.model import END_TO_END, IMAGES, STANDALONE, BuiltInNms, ModelInfo, Yolo, to_metadata
from segrun.options import DEFAULT_MAX_DET, Settings
from segrun.pipeline import resolve_settings
from segrun.system import count_usable_cpus

# Lower than the usual default, because a static file returns a mask for every row, used or not.
_STATIC_MAX_DET = 100
# An image without instances between two that have some.
_NMS_CHECK_BATCH_SIZE = 3
_SMOKE_TEST_IMAGE_SIZES = ((300, 500), (1000, 750))


def read_calibration(info: ModelInfo, options: ExportOptions) -> CalibrationSet | None:
    """Return the images of `options.calib`, if any. Raises what `read_calibration_set` raises."""
    if options.calib is None:
        return None
    return read_calibration_set(options.calib, info.imgsz, info.stride, info.channels)


def save_model(model: onnx.ModelProto, info: ModelInfo | None, path: Path) -> Path:
    """Write `model` to `path`, and return that. `info` is added to the metadata that it has."""
    if info is not None:
        onnx.helper.set_model_props(model, get_metadata(model) | to_metadata(info))
    model.producer_name = "segexport"
    model.producer_version = version("segexport")
    onnx.checker.check_model(model)
    onnx.save(model, path)
    return path


def open_cpu_session(path: Path) -> Session:
    """Open the ONNX file on all the CPU's cores. Raises ModelError."""
    return open_session(path, "cpu", count_usable_cpus())


def check_network(
    path: Path, info: ModelInfo, reference: Session, reference_name: str, precision: str
) -> CheckResult:
    """Compare the file that `info` describes with `reference`. Raises ExportError."""
    channels = info.channels
    stride = info.stride
    if info.batch or info.fixed_size:
        min_batch, max_batch = info.batch or (1, 1)
        batch_sizes = sorted({min_batch, min(min_batch + 1, max_batch)})
        shapes = [(batch_size, channels, *info.imgsz) for batch_size in batch_sizes]
    else:
        shapes = [
            (1, channels, *info.imgsz),
            (1, channels, 7 * stride, 3 * stride),
            (2, channels, 2 * stride, 6 * stride),
        ]
    result = check_outputs(open_cpu_session(path), info, reference, shapes, precision)
    shape_list = ", ".join("x".join(map(str, shape)) for shape in shapes)
    method = f"Checked the {precision.upper()} graph against {reference_name}, at {shape_list}."
    return replace(result, details=f"{method}\n{result.details}")


def check_int8(
    path: Path, float_path: Path, info: ModelInfo, calibration: CalibrationSet
) -> CheckResult:
    """Compare the quantized file at `path` with its FP32 form. Raises ExportError."""
    if not (info.fixed_size or info.batch):
        # `check_agreement` runs only the pruned head, if there is one, so the dense head is
        # compared with that.
        session = open_cpu_session(path)
        shape = (1, info.channels, 7 * info.stride, 9 * info.stride)
        check_outputs(session, info, session, [shape], "int8")
    return check_agreement(path, float_path, calibration.held_out_images)


def finish_export(
    model: onnx.ModelProto,
    path: Path,
    info: ModelInfo,
    options: ExportOptions,
    checks: list[CheckResult],
) -> tuple[Path, ExportReport]:
    """Add and check any postprocessing that `options` requests. Returns the file and the report.

    `path` holds the network `model`, which has passed `checks`. Raises ExportError.
    """
    if options.standalone:
        settings = _resolve_nms_settings(model, info, options, DEFAULT_MAX_DET)
        prototype_count = int(get_dimensions(model.graph.output[1])[1])
        model = build_standalone_graph(model, info, settings)
        standalone_info = replace(_add_nms(info, settings), family=STANDALONE, batch=None)
        path = save_model(model, standalone_info, path.with_name("standalone.onnx"))
        checks = [*checks, check_standalone(path, info, prototype_count, settings)]
    elif options.nms:
        default_max_det = _STATIC_MAX_DET if info.fixed_size else DEFAULT_MAX_DET
        settings = _resolve_nms_settings(model, info, options, default_max_det)
        nms_model = build_nms_graph(model, info, settings)
        checks = [*checks, _check_nms_graph(nms_model, path, info, settings)]
        model = append_nms(model, nms_model)
        path = save_model(model, _add_nms(info, settings), path.with_name("nms.onnx"))

    _run_smoke_test(path, info.channels)
    graph = _describe_graph(model, info, options)
    return path, ExportReport(path, path.stat().st_size, graph, checks, replaced=None)


def _resolve_nms_settings(
    network: onnx.ModelProto, info: ModelInfo, options: ExportOptions, default_max_det: int
) -> Settings:
    max_det = options.max_det or default_max_det
    family = info.family if isinstance(info.family, Yolo) else END_TO_END
    row_count = get_dimensions(network.graph.output[0])[family.row_axis]
    if isinstance(row_count, int):
        max_det = min(max_det, row_count)
    return resolve_settings(info, conf=options.conf, iou=options.iou, max_det=max_det)


def _add_nms(info: ModelInfo, settings: Settings) -> ModelInfo:
    return replace(info, nms=BuiltInNms(settings.conf, settings.iou), max_rows=settings.max_det)


def _check_nms_graph(
    nms_model: onnx.ModelProto, network_path: Path, info: ModelInfo, settings: Settings
) -> CheckResult:
    batch_size = _NMS_CHECK_BATCH_SIZE
    if info.batch:
        min_batch, max_batch = info.batch
        batch_size = max(min_batch, min(max_batch, batch_size))
    images = generate_batch((batch_size, info.channels, *info.imgsz))
    outputs = open_cpu_session(network_path).run({IMAGES: images})
    return check_nms(nms_model.SerializeToString(), outputs, info, settings)


def _run_smoke_test(path: Path, channels: int) -> None:
    """Run the finished file through the library, as users will."""
    with Segmenter(path, device="cpu") as segmenter:
        for height, width in _SMOKE_TEST_IMAGE_SIZES:
            segmenter(generate_image(height, width, channels=channels))


def _describe_graph(
    model: onnx.ModelProto, info: ModelInfo, options: ExportOptions
) -> GraphDescription:
    opset = get_opset(model)
    if options.opset not in (None, opset):
        raise ExportError(f"The graph has opset {opset}, not {options.opset}.")
    required_input = model.graph.input[0]
    return GraphDescription(
        class_count=len(info.names),
        imgsz=info.imgsz,
        precision=info.precision or options.precision,
        opset=opset,
        inputs={required_input.name: get_dimensions(required_input)},
        outputs={output.name: get_dimensions(output) for output in model.graph.output},
    )
