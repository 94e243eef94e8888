"""Exports a torchvision Mask R-CNN to a verified ONNX file."""

import io
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from torchvision.models.detection import MaskRCNN, MaskRCNN_ResNet50_FPN_Weights

from segexport.checkpoint.maskrcnn import MaskRcnnWeights
from segexport.errors import CheckpointError
from segexport.finish_onnx import save_model
from segexport.input_tensors import generate_batch
from segexport.maskrcnn.network import TraceableMaskRcnn, build_model
from segexport.maskrcnn.verify import check_against_torchvision
from segexport.options import ExportOptions
from segexport.report import ExportReport, GraphDescription
from segrun.errors import OptionError
from segrun.model import IMAGES, INSTANCE_OUTPUTS, MASK_RCNN, BuiltInNms, ModelInfo
from segrun.options import parse_size

_CONF_INPUT = "conf"
_MASK_SIDE_CELLS = 28
_INPUT_SHAPE: list[int | str] = [1, 3, "height", "width"]
_OUTPUT_SHAPES: dict[str, list[int | str]] = dict(
    zip(
        INSTANCE_OUTPUTS,
        (
            ["instances", 4],
            ["instances"],
            ["instances"],
            ["instances", _MASK_SIDE_CELLS, _MASK_SIDE_CELLS],
        ),
        strict=False,
    )
)
# Tracing runs the network, and the graph is the same at any size, so this is small.
_TRACED_SHAPE = (1, 3, 70, 100)
# The placeholder of an unused id in torchvision's list of COCO's classes.
_UNUSED_COCO_NAME = "N/A"


def export_maskrcnn(
    source: Path, weights: MaskRcnnWeights, options: ExportOptions, build_directory: Path
) -> tuple[Path, ExportReport]:
    """Write and check the file in `build_directory`. Returns its path and the report.

    Raises OptionError, CheckpointError or ExportError.
    """
    _check_options(options)
    try:
        model = build_model(weights.tensors)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot use {source}: {error}.") from error
    info = configure_model(model, options)
    path = save_model(
        _trace_model(model, options.effective_opset), info, build_directory / "network.onnx"
    )
    check = check_against_torchvision(path, model, _list_warnings(weights))
    description = GraphDescription(
        class_count=len(info.names),
        imgsz=info.imgsz,
        precision=options.precision,
        opset=options.effective_opset,
        inputs={IMAGES: _INPUT_SHAPE},
        outputs=_OUTPUT_SHAPES,
    )
    return path, ExportReport(path, path.stat().st_size, description, [check], replaced=None)


def _check_options(options: ExportOptions) -> None:
    is_given = {
        "--format engine": options.format == "engine",
        "--batch": options.batch is not None,
        "--static": options.static,
        "--standalone": options.standalone,
        f"--precision {options.precision}": options.precision != "fp32",
    }
    if flags := [flag for flag in is_given if is_given[flag]]:
        raise OptionError(
            f"A Mask R-CNN cannot be exported with {', '.join(flags)}: its file is FP32 ONNX, "
            "for one resized image of any shape."
        )


def _list_warnings(weights: MaskRcnnWeights) -> tuple[str, ...]:
    exported, *others = weights.locations
    if not others:
        return ()
    return (
        f"The checkpoint has several models. {exported!r} was exported; to export "
        f"{' or '.join(map(repr, others))}, save that state dict alone.",
    )


def configure_model(model: MaskRCNN, options: ExportOptions) -> ModelInfo:
    """Apply `options` to `model`, and describe it. Raises OptionError for wrong `names`."""
    heads = model.roi_heads
    if options.conf is not None:
        heads.score_thresh = options.conf
    if options.iou is not None:
        heads.nms_thresh = options.iou
    if options.max_det is not None:
        heads.detections_per_img = options.max_det
    imgsz = MASK_RCNN.imgsz if options.imgsz is None else parse_size(options.imgsz)
    model.transform.min_size = (min(imgsz),)
    model.transform.max_size = max(imgsz)
    return ModelInfo(
        family=MASK_RCNN,
        names=_resolve_names(options.names, heads.box_predictor.cls_score.out_features),
        stride=1,
        imgsz=imgsz,
        fixed_size=False,
        channels=3,
        nms=BuiltInNms(heads.score_thresh, heads.nms_thresh),
        max_rows=heads.detections_per_img,
        precision=options.precision,
    )


def _resolve_names(names: tuple[str, ...] | None, id_count: int) -> dict[int, str]:
    """Return the name of each class id but 0, the background. `names` may include that one."""
    class_ids = range(1, id_count)
    if names is None:
        coco_names = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
        default_names = {class_id: f"class{class_id}" for class_id in class_ids}
        if id_count != len(coco_names):
            return default_names
        return default_names | {
            class_id: coco_names[class_id]
            for class_id in class_ids
            if coco_names[class_id] != _UNUSED_COCO_NAME
        }
    if len(names) not in (id_count - 1, id_count):
        raise OptionError(
            f"--names has {len(names)} names, but the model has {id_count - 1} classes besides "
            "the background."
        )
    return dict(zip(class_ids, names[-len(class_ids) :], strict=True))


@torch.no_grad()
def _trace_model(model: MaskRCNN, opset: int) -> onnx.ModelProto:
    """Return the graph of `model`, whose `conf` input defaults to its score threshold."""
    # No instance scores above 1, so tracing costs nothing in the mask head.
    example_inputs = torch.from_numpy(generate_batch(_TRACED_SHAPE)), torch.tensor(1.0)
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracer warns of possible errors; the self-check detects the actual ones.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            TraceableMaskRcnn(model).eval(),
            example_inputs,
            buffer,  # type: ignore[arg-type]
            input_names=[IMAGES, _CONF_INPUT],
            output_names=list(_OUTPUT_SHAPES),
            dynamic_axes={IMAGES: {2: "height", 3: "width"}}
            | {name: {0: "instances"} for name in _OUTPUT_SHAPES},
            opset_version=opset,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    for output in graph.graph.output:
        data_type = output.type.tensor_type.elem_type
        shape = _OUTPUT_SHAPES[output.name]
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, data_type, shape))
    default_conf = np.array(model.roi_heads.score_thresh, np.float32)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(default_conf, _CONF_INPUT))
    return graph
