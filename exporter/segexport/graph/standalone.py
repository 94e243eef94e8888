"""The standalone graph: letterboxing, the network, NMS, and instances in source pixels."""

import copy
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from segexport.graph.nms import add_instance_selection, finish_graph
from segexport.input_tensors import get_image_channel_count
from segrun.backends import GraphBuilder
from segrun.model import IMAGES, OUTPUTS, STANDALONE_INPUT, ModelInfo
from segrun.options import Settings
from segrun.processing import PADDING_VALUE, PIXEL_SCALE

MASK_SIZE = 96
"""The number of samples along each side of an instance's mask."""

# ITU-R BT.601, as in OpenCV.
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)[:, None, None]
_OMITTED_INPUT = ""


class _Geometry(NamedTuple):
    """The names of the letterbox's values. Each is an int64 (height, width), in pixels."""

    source_size: str
    scaled_size: str
    offset: str
    input_size: str


def build_standalone_graph(
    network: onnx.ModelProto, info: ModelInfo, settings: Settings
) -> onnx.ModelProto:
    """Return a new model that wraps `network`, which must accept a batch of one image.

    It maps uint8 RGB [height, width, channels] to boxes [n, 4] (xyxy, source pixels), scores [n],
    int32 classes [n] and mask probabilities [n, MASK_SIZE, MASK_SIZE] that span each box.
    """
    model = copy.deepcopy(network)
    graph = model.graph
    _freeze_optional_inputs(graph, settings.conf)
    image_shape: list[int | str] = ["height", "width", get_image_channel_count(info.channels)]
    image = helper.make_tensor_value_info(STANDALONE_INPUT, TensorProto.UINT8, image_shape)
    graph.input[0].CopyFrom(image)
    graph.value_info.extend(graph.output)
    del graph.output[:]

    builder = GraphBuilder(model, "letterbox")
    geometry = _add_geometry(builder, info)
    _add_letterbox(builder, geometry, info.channels)
    for index, node in enumerate(builder.nodes):
        graph.node.insert(index, node)

    builder = GraphBuilder(model, "nms")
    outputs = _add_postprocessing(builder, geometry, info, settings)
    shapes: list[list[int | str]] = [
        ["instances", 4],
        ["instances"],
        ["instances"],
        ["instances", MASK_SIZE, MASK_SIZE],
    ]
    finish_graph(model, builder, dict(zip(outputs, shapes, strict=True)))
    return model


def _freeze_optional_inputs(graph: onnx.GraphProto, conf: float) -> None:
    constants = {"conf": conf, "reach": 0}  # Masks are sampled only inside their boxes.
    for tensor in graph.initializer:
        if tensor.name in constants:
            value = np.array(constants[tensor.name], np.float32)
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    del graph.input[1:]


def _add_geometry(builder: GraphBuilder, info: ModelInfo) -> _Geometry:
    """Compute what `Letterbox.fit` computes, for the size of the input image."""
    add = builder.add_node
    source_size = builder.add_slice(add("Shape", STANDALONE_INPUT), 0, 0, 2)
    # In float64, so that a size that ends in exactly .5 is rounded as the runtime rounds it.
    exact_size = add("Cast", source_size, to=TensorProto.DOUBLE)
    ratios = add("Div", np.array(info.imgsz, np.float64), exact_size)
    scaled_size = add("Mul", exact_size, builder.add_reduction("ReduceMin", ratios, 0))
    scaled_size = add("Max", add("Cast", add("Round", scaled_size), to=TensorProto.INT64), 1)
    if info.fixed_size:
        input_size = add("Identity", info.imgsz)
    else:
        cell_counts = add("Div", add("Add", scaled_size, info.stride - 1), info.stride)
        input_size = add("Mul", cell_counts, info.stride)
    offset = add("Div", add("Sub", input_size, scaled_size), 2)
    return _Geometry(source_size, scaled_size, offset, input_size)


def _add_letterbox(builder: GraphBuilder, geometry: _Geometry, channels: int) -> None:
    """Compute the network's input IMAGES from the uint8 RGB image."""
    add = builder.add_node
    shape = add("Concat", [1], geometry.scaled_size, [get_image_channel_count(channels)], axis=0)
    # Resizing is in uint8, so that a large image is never converted to float.
    pixels = add("Unsqueeze", STANDALONE_INPUT, [0])
    pixels = add("Resize", pixels, _OMITTED_INPUT, _OMITTED_INPUT, shape, mode="linear")
    planes = add("Cast", add("Transpose", pixels, perm=[0, 3, 1, 2]), to=TensorProto.FLOAT)
    planes = add("Mul", planes, np.float32(PIXEL_SCALE))
    if channels == 1:
        planes = builder.add_reduction("ReduceSum", add("Mul", planes, _LUMA_WEIGHTS), 1)
    end_padding = add("Sub", add("Sub", geometry.input_size, geometry.scaled_size), geometry.offset)
    padding = add("Concat", [0, 0], geometry.offset, [0, 0], end_padding, axis=0)
    add("Pad", planes, padding, np.float32(PADDING_VALUE * PIXEL_SCALE), outputs=[IMAGES])


def _add_postprocessing(
    builder: GraphBuilder, geometry: _Geometry, info: ModelInfo, settings: Settings
) -> list[str]:
    """Select the image's instances, map their boxes to source pixels, and crop their masks."""
    add = builder.add_node
    instances = add_instance_selection(builder, info, settings, is_static=False)
    boxes, scores, class_ids, logits = (add("Squeeze", value, [0]) for value in instances[:4])
    # Each (height, width) becomes (x, y, x, y), like a box.
    source_size, scaled_size, offset, input_size = (
        add("Cast", add("Gather", size, [1, 0, 1, 0]), to=TensorProto.FLOAT) for size in geometry
    )
    boxes = add("Min", add("Max", boxes, offset), add("Add", offset, scaled_size))
    fractions = add("Div", boxes, input_size)
    left, top, right, bottom = (add("Gather", fractions, [index], axis=1) for index in range(4))
    map_shape = add("Shape", OUTPUTS[1])
    row_weights = _add_sampling_weights(builder, top, bottom, add("Gather", map_shape, 2))
    column_weights = _add_sampling_weights(builder, left, right, add("Gather", map_shape, 3))
    column_weights = add("Transpose", column_weights, perm=[0, 2, 1])
    masks = add("Sigmoid", add("MatMul", add("MatMul", row_weights, logits), column_weights))
    boxes = add("Mul", add("Sub", boxes, offset), add("Div", source_size, scaled_size))
    boxes = add("Min", boxes, source_size)
    # The padding row is removed last, because several operators fail on an empty tensor.
    count = add("Cast", instances.counts, to=TensorProto.INT64)
    return [add("Slice", value, [0], count, [0]) for value in (boxes, scores, class_ids, masks)]


def _add_sampling_weights(builder: GraphBuilder, start: str, stop: str, cell_count: str) -> str:
    """Return bilinear weights [n, MASK_SIZE, cell_count] for one axis of the prototype map.

    `start` and `stop` are [n, 1] fractions of that axis, and the samples lie at the centres of
    equal intervals between them. RoiAlign and GridSample would need opset 16 to be exact.
    """
    add = builder.add_node
    zero, half, one = np.array([0, 0.5, 1], np.float32)
    axis_length = add("Cast", cell_count, to=TensorProto.FLOAT)
    cell_indices = add("Cast", add("Range", 0, cell_count, 1), to=TensorProto.FLOAT)
    centres = (np.arange(MASK_SIZE, dtype=np.float32) + half) / MASK_SIZE
    fractions = add("Add", start, add("Mul", add("Sub", stop, start), centres))
    positions = add("Sub", add("Mul", fractions, axis_length), half)
    positions = add("Min", add("Max", positions, zero), add("Sub", axis_length, one))
    distances = add("Sub", add("Unsqueeze", positions, [2]), cell_indices)
    return add("Relu", add("Sub", one, add("Abs", distances)))
