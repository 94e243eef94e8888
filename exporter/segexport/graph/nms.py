"""NMS and mask assembly as a graph of standard operators, to be appended to a network's graph."""

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper

from segrun.backends import GraphBuilder, add_row_scores, get_dimensions
from segrun.model import END_TO_END, INSTANCE_OUTPUTS, OUTPUTS, ModelInfo, Yolo
from segrun.options import Settings

_SLICE_END = np.iinfo(np.int64).max
_ZERO = np.float32(0)
_ONE = np.float32(1)


class Instances(NamedTuple):
    """The names of a graph's values for INSTANCE_OUTPUTS, in descending order of score.

    `boxes` is [batch, rows, 4] (xyxy, input pixels), `scores` and int32 `classes` [batch, rows],
    `masks` logits [batch, rows, height, width], and int32 `counts` [batch]. Padding rows are zeros,
    with class -1.
    """

    boxes: str
    scores: str
    classes: str
    masks: str
    counts: str


class _Rows(NamedTuple):
    """The names of float32 values [batch, rows, ...]. A row that is no instance scores 0."""

    boxes: str
    scores: str
    class_ids: str
    coefficients: str


def build_nms_graph(
    network: onnx.ModelProto, info: ModelInfo, settings: Settings
) -> onnx.ModelProto:
    """Return a model that maps the OUTPUTS of `network` to `Instances`.

    There are `max_det` rows if `info.fixed_size`, else as many as the largest count.
    """
    graph = helper.make_graph([], "nms", network.graph.output, [])
    model = helper.make_model(
        graph, opset_imports=network.opset_import, ir_version=network.ir_version
    )
    builder = GraphBuilder(model, "nms")
    instances = add_instance_selection(builder, info, settings, is_static=info.fixed_size)
    batch_size, _, *map_size = get_dimensions(network.graph.output[1])
    rows = [batch_size, settings.max_det if info.fixed_size else "instances"]
    shapes = [[*rows, 4], rows, rows, [*rows, *map_size], [batch_size]]
    finish_graph(model, builder, dict(zip(instances, shapes, strict=True)))
    return model


def append_nms(network: onnx.ModelProto, nms: onnx.ModelProto) -> onnx.ModelProto:
    """Return a new model in which `nms` reads the outputs of `network` by name."""
    model = copy.deepcopy(network)
    model.graph.value_info.extend(model.graph.output)
    del model.graph.output[:]
    model.graph.node.extend(nms.graph.node)
    model.graph.initializer.extend(nms.graph.initializer)
    model.graph.output.extend(nms.graph.output)
    return model


def finish_graph(
    model: onnx.ModelProto, builder: GraphBuilder, shapes: Mapping[str, Sequence[int | str]]
) -> None:
    """Append the nodes of `builder`, and return the keys of `shapes` as the INSTANCE_OUTPUTS."""
    for name, (value, shape) in zip(INSTANCE_OUTPUTS, shapes.items(), strict=False):
        data_type = TensorProto.INT32 if name in ("classes", "counts") else TensorProto.FLOAT
        builder.add_node("Identity", value, outputs=[name])
        model.graph.output.append(helper.make_tensor_value_info(name, data_type, shape))
    model.graph.node.extend(builder.nodes)


def add_instance_selection(
    builder: GraphBuilder, info: ModelInfo, settings: Settings, is_static: bool
) -> Instances:
    """Add nodes that read OUTPUTS. There are `max_det` rows if `is_static`, else the most found."""
    add = builder.add_node
    prototypes = OUTPUTS[1]
    if isinstance(info.family, Yolo):
        rows = _decode_dense_rows(builder, info.family, info, settings)
    else:
        rows = _decode_nms_free_rows(builder, settings.conf)

    counts = builder.add_reduction("ReduceSum", add("Sign", rows.scores), 1)
    counts = add("Reshape", add("Min", counts, np.float32(settings.max_det)), [-1])
    row_count: str | list[int] = [settings.max_det]
    if not is_static:
        # At least one row, because Reshape fails on an empty tensor.
        max_count = add("Max", builder.add_reduction("ReduceMax", counts, 0), _ONE)
        row_count = add("Cast", max_count, to=TensorProto.INT64)
    top_scores, top_indices = "nms/top_scores", "nms/top_indices"
    add("TopK", rows.scores, row_count, axis=1, outputs=[top_scores, top_indices])
    is_instance = add("Unsqueeze", add("Sign", top_scores), [2])
    row_indices = add("Unsqueeze", top_indices, [2])

    def gather_rows(values: str) -> str:
        return add("Mul", add("GatherND", values, row_indices, batch_dims=1), is_instance)

    coefficients = gather_rows(rows.coefficients)
    masks = add("MatMul", coefficients, add("Reshape", prototypes, [0, 0, -1]))
    map_size = builder.add_slice(add("Shape", prototypes), 0, 2, 4)
    # Offset by 1, so that the zeros of the padding rows become -1.
    class_numbers = add("Add", rows.class_ids, _ONE)
    top_class_ids = add("Sub", gather_rows(add("Unsqueeze", class_numbers, [2])), _ONE)
    return Instances(
        boxes=gather_rows(rows.boxes),
        scores=top_scores,
        classes=add("Cast", add("Squeeze", top_class_ids, [2]), to=TensorProto.INT32),
        masks=add("Reshape", masks, add("Concat", [0, 0], map_size, axis=0)),
        counts=add("Cast", counts, to=TensorProto.INT32),
    )


def _decode_dense_rows(
    builder: GraphBuilder, family: Yolo, info: ModelInfo, settings: Settings
) -> _Rows:
    add = builder.add_node
    detections = OUTPUTS[0]
    column_axis = 3 - family.row_axis

    def slice_columns(start: int, stop: int) -> str:
        columns = builder.add_slice(detections, column_axis, start, stop)
        return columns if family.row_axis == 1 else add("Transpose", columns, perm=[0, 2, 1])

    top_k = family.describe_processing(info).top_k
    assert top_k
    class_values, scores = add_row_scores(builder, detections, top_k)
    scores = add("Reshape", scores, [0, -1])
    class_ids = add("Reshape", add("ArgMax", class_values, axis=column_axis), [0, -1])
    centres = slice_columns(0, 2)
    half_sizes = add("Mul", slice_columns(2, 4), np.float32(0.5))
    boxes = add("Concat", add("Sub", centres, half_sizes), add("Add", centres, half_sizes), axis=2)
    return _Rows(
        boxes=boxes,
        scores=_suppress_overlaps(builder, boxes, scores, class_ids, len(info.names), settings),
        class_ids=add("Cast", class_ids, to=TensorProto.FLOAT),
        coefficients=slice_columns(top_k.class_columns.stop, _SLICE_END),
    )


def _decode_nms_free_rows(builder: GraphBuilder, conf: float) -> _Rows:
    add = builder.add_node
    detections = OUTPUTS[0]
    scores = add("Gather", detections, END_TO_END.SCORE_COLUMN, axis=2)
    first_coefficient = END_TO_END.FIRST_COEFFICIENT_COLUMN
    return _Rows(
        boxes=builder.add_slice(detections, 2, 0, END_TO_END.SCORE_COLUMN),
        scores=add("Where", add("Greater", scores, np.float32(conf)), scores, _ZERO),
        class_ids=add("Gather", detections, END_TO_END.CLASS_COLUMN, axis=2),
        coefficients=builder.add_slice(detections, 2, first_coefficient, _SLICE_END),
    )


def _suppress_overlaps(
    builder: GraphBuilder,
    boxes: str,
    scores: str,
    class_ids: str,
    class_count: int,
    settings: Settings,
) -> str:
    """Return `scores` [batch, rows], with 0 for each row that per-class NMS drops."""
    add = builder.add_node
    is_class = add("Equal", add("Unsqueeze", class_ids, [1]), np.arange(class_count)[:, None])
    one_hot = add("Cast", is_class, to=TensorProto.FLOAT)
    # Each row is (image index, class index, row index).
    selected = add(
        "NonMaxSuppression",
        boxes,
        add("Mul", one_hot, add("Unsqueeze", scores, [1])),
        [settings.max_det],
        np.array([settings.iou], np.float32),
        np.array([settings.conf], np.float32),
    )
    shape = add("Shape", scores)
    image_offsets = add("Mul", add("Gather", selected, 0, axis=1), add("Gather", shape, 1))
    flat_indices = add("Add", image_offsets, add("Gather", selected, 2, axis=1))
    flat_scores = add("Reshape", scores, [-1])
    zeros = add("Mul", flat_scores, _ZERO)
    kept = add("ScatterElements", zeros, flat_indices, add("Gather", flat_scores, flat_indices))
    return add("Reshape", kept, shape)
