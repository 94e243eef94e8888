"""Adds a family's processing to a GPU's graph: uint8 in, and the top rows out.

Both keep the transfers between the host and the device small.
"""

from collections.abc import Callable, Mapping

import numpy as np

from segrun.graph.editing import TENSOR_TYPES, GraphBuilder, get_dimensions
from segrun.graph.inspection import import_onnx
from segrun.graph.protos import ModelProto
from segrun.processing import (
    PIXEL_SCALE,
    PIXELS_INPUT,
    ProcessingSpec,
    Tensors,
    TopKSpec,
    get_channel_order,
)

TOP_ROWS_OUTPUT = "best_rows"
"""float32, laid out as the detections, with the `TOP_ROW_COUNT` rows that score highest."""
TOP_SUMMARY_OUTPUT = "best_cut"
"""float32 [batch, 2]: the lowest score among the top rows, and the sum of all rows' scores."""
# An image rarely has more candidates. At 80 classes, these are a tenth of the prototypes' size.
TOP_ROW_COUNT = 512
_FLOAT = TENSOR_TYPES["float32"]


def add_device_processing(model: ModelProto, spec: ProcessingSpec) -> None:
    """Change a model of static image size in place. Its own outputs stay, to be read if needed."""
    _add_normalization(model)
    if spec.top_k:
        _add_top_k(model, spec.top_k)


def download_outputs(
    shapes: Mapping[str, tuple[int, ...]],
    download: Callable[[list[str]], list[np.ndarray]],
    conf: float,
) -> Tensors:
    """Return the file's own outputs, with only the top rows if no other row is above `conf`.

    `shapes` has every output of the graph. `download` transfers the named ones to the host.
    """
    names = [name for name in shapes if name not in (TOP_ROWS_OUTPUT, TOP_SUMMARY_OUTPUT)]
    if TOP_SUMMARY_OUTPUT not in shapes or conf <= 0:
        return dict(zip(names, download(names), strict=True))
    detections_name = next(name for name in names if len(shapes[name]) == 3)
    sources = [TOP_ROWS_OUTPUT if name == detections_name else name for name in names]
    summaries, *tensors = download([TOP_SUMMARY_OUTPUT, *sources])
    outputs = dict(zip(names, tensors, strict=True))
    # TopK can drop NaN, which the host must see in order to report it.
    if not all(lowest <= conf and 0 <= total < np.inf for lowest, total in summaries.tolist()):
        [outputs[detections_name]] = download([detections_name])
    return outputs


def convert_to_pixels(images: np.ndarray) -> np.ndarray:
    """Return float NCHW `images` as the uint8 NHWC pixels that they were normalized from."""
    levels = images / PIXEL_SCALE
    pixels = np.rint(levels).clip(0, 255)
    if (deviation := abs(pixels - levels).max()) > 0.01:
        raise ValueError(
            f"`images` must be multiples of 1/255; the largest deviation is {deviation:.2g}"
        )
    image_order = np.argsort(get_channel_order(images.shape[1]))
    return np.asarray(pixels[:, image_order].transpose(0, 2, 3, 1), np.uint8)


def add_row_scores(builder: GraphBuilder, detections: str, spec: TopKSpec) -> tuple[str, str]:
    """Return the class columns of float32 `detections`, and each row's score as one column."""
    column_axis = 3 - spec.row_axis
    class_values = builder.add_slice(
        detections, column_axis, spec.class_columns.start, spec.class_columns.stop
    )
    scores = builder.add_reduction("ReduceMax", class_values, column_axis)
    if (column := spec.objectness_column) is not None:
        objectness = builder.add_slice(detections, column_axis, column, column + 1)
        scores = builder.add_node("Mul", scores, objectness)
    return class_values, scores


def _add_normalization(model: ModelProto) -> None:
    graph = model.graph
    builder = GraphBuilder(model, PIXELS_INPUT)
    add = builder.add_node
    images = graph.input[0]
    batch_size, channels, height, width = get_dimensions(images)
    # TensorRT allows no operator on uint8 but this cast.
    values = add("Transpose", add("Cast", PIXELS_INPUT, to=_FLOAT), perm=[0, 3, 1, 2])
    channel_order = get_channel_order(int(channels))
    if channel_order != sorted(channel_order):
        values = add("Gather", values, np.array(channel_order, np.int32), axis=1)
    values = add("Mul", values, np.float32(PIXEL_SCALE))
    add("Cast", values, to=images.type.tensor_type.elem_type, outputs=[images.name])
    make_value_info = import_onnx().helper.make_tensor_value_info
    shape = [batch_size, height, width, channels]
    images.CopyFrom(make_value_info(PIXELS_INPUT, TENSOR_TYPES["uint8"], shape))
    for index, node in enumerate(builder.nodes):
        graph.node.insert(index, node)


def _add_top_k(model: ModelProto, spec: TopKSpec) -> None:
    graph = model.graph
    detections = next(output for output in graph.output if len(get_dimensions(output)) == 3)
    batch_size, *dimensions = get_dimensions(detections)
    shape = [1, *map(int, dimensions)]
    row_count = shape[spec.row_axis]
    if row_count <= TOP_ROW_COUNT:
        return
    builder = GraphBuilder(model, "top_k")
    add = builder.add_node
    table = add("Cast", detections.name, to=_FLOAT)
    _, scores = add_row_scores(builder, table, spec)
    scores = add("Reshape", scores, [0, row_count])
    top_scores, top_indices = "top_k/scores", "top_k/indices"
    add("TopK", scores, [TOP_ROW_COUNT], axis=1, outputs=[top_scores, top_indices])
    lowest_score = builder.add_slice(top_scores, 1, TOP_ROW_COUNT - 1, TOP_ROW_COUNT)
    score_sum = builder.add_reduction("ReduceSum", scores, 1)
    add("Concat", lowest_score, score_sum, axis=1, outputs=[TOP_SUMMARY_OUTPUT])

    indices = add("Cast", top_indices, to=TENSOR_TYPES["int32"])
    indices = add("Reshape", indices, [0, -1, 1] if spec.row_axis == 1 else [0, 1, -1])
    shape[spec.row_axis] = TOP_ROW_COUNT
    indices = add("Expand", indices, shape)
    add("GatherElements", table, indices, axis=spec.row_axis, outputs=[TOP_ROWS_OUTPUT])
    make_value_info = import_onnx().helper.make_tensor_value_info
    graph.output.append(make_value_info(TOP_ROWS_OUTPUT, _FLOAT, [batch_size, *shape[1:]]))
    graph.output.append(make_value_info(TOP_SUMMARY_OUTPUT, _FLOAT, [batch_size, 2]))
    graph.node.extend(builder.nodes)
