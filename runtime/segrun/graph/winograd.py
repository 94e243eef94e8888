"""Rewrites wide 3x3 convolutions as Winograd's F(4x4, 3x3), with a quarter of the multiplications.

A 6x6 tile of the feature map and a filter are each transformed to 36 values. Their 36 products,
summed over the channels, transform back to 4x4 outputs. It is faster only in FP32 on a CPU, so
such a backend applies it at load, and the file keeps its plain convolutions.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segrun.errors import ModelError
from segrun.graph.editing import (
    TENSOR_TYPES,
    GraphBuilder,
    get_opset,
    iterate_graphs,
    replace_items,
)
from segrun.graph.protos import GraphProto, ModelProto, NodeProto, TensorProto
from segrun.graph.schema import parse_model

# A smaller file, as at the n scale, has no wide layers, and loads sooner if it is not parsed.
MIN_FILE_BYTES = 20_000_000
# On a smaller input, the plain convolutions are faster.
_MIN_INPUT_PIXELS = 150_000
# Narrower layers lose more in the transforms than they gain.
_MIN_CHANNELS = 96
# Coarser feature maps have so few tiles that reading the larger filters dominates.
_MAX_STRIDE = 16
_MIN_OPSET = 11
_DEFAULT_CONV_ATTRIBUTES: dict[str, list[int] | bytes] = {
    "group": [1],
    "strides": [1, 1],
    "dilations": [1, 1],
    "auto_pad": b"NOTSET",
}
_ELEMENTWISE_OP_TYPES = {"Add", "Mul", "Sigmoid", "Relu", "LeakyRelu", "HardSwish"}
# The polynomials are evaluated here and at infinity. These round less than the usual 2 and -2.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)


def _build_vandermonde(column_count: int) -> np.ndarray:
    finite_rows = np.vander(_INTERPOLATION_POINTS, column_count, increasing=True)
    return np.vstack([finite_rows, np.eye(column_count)[-1]])


def _expand_to_2d(transform: np.ndarray) -> np.ndarray:
    return np.kron(transform, transform).astype(np.float32)


@dataclass(frozen=True)
class _Resolution:
    """The height and width of the value `reference_name`. `stride` is only an estimate."""

    reference_name: str
    stride: float = 1


@dataclass(frozen=True)
class _TileIndices:
    """The names of two index tensors that all convolutions at one resolution share."""

    input_cells: str
    """The cell that each element of [6, 6, tiles] reads, or -1 for padding."""
    output_cells: str
    """Each cell's index in [4, 4, tiles]."""


def load_with_winograd(path: Path) -> bytes | None:
    """Return the rewritten model, serialized, or None if it has no layer that would be faster."""
    if path.stat().st_size < MIN_FILE_BYTES:
        return None
    try:
        model = parse_model(path.read_bytes())
    except ModelError:
        return None  # onnxruntime also has a format of its own, and reports any damage itself.
    return model.SerializeToString() if apply_winograd(model) else None


def is_winograd_faster(height: int, width: int) -> bool:
    return height * width >= _MIN_INPUT_PIXELS


def apply_winograd(model: ModelProto) -> int:
    """Rewrite `model` in place. Returns the number of convolutions that were replaced."""
    tensors = [tensor for graph in iterate_graphs(model.graph) for tensor in graph.initializer]
    # External weights are found only through the model's path, which serialized bytes lack.
    if get_opset(model) < _MIN_OPSET or any(tensor.data_location for tensor in tensors):
        return 0
    return _rewrite_graph(model, model.graph, "winograd", {}, {})


def _rewrite_graph(
    model: ModelProto,
    graph: GraphProto,
    prefix: str,
    outer_constants: dict[str, TensorProto],
    resolutions: dict[str, _Resolution],
) -> int:
    input_names = {value.name for value in graph.input}
    constants = outer_constants | {
        tensor.name: tensor for tensor in graph.initializer if tensor.name not in input_names
    }
    builder = GraphBuilder(model, prefix, graph)
    tile_indices: dict[str, _TileIndices] = {}
    replaced_count = 0
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                branch_prefix = f"{prefix}/{len(builder.nodes)}/{attribute.name}"
                replaced_count += _rewrite_graph(
                    model, attribute.g, branch_prefix, constants, dict(resolutions)
                )
        filters = constants.get(node.input[1]) if node.op_type == "Conv" else None
        resolution = _infer_resolution(node, filters, resolutions)
        resolutions.update({name: _Resolution(name, resolution.stride) for name in node.output})
        resolutions.update(dict.fromkeys(node.output[:1], resolution))
        if not filters or not _is_wide_3x3(node, filters) or resolution.stride > _MAX_STRIDE:
            builder.nodes.append(node)
            continue
        if resolution.reference_name not in tile_indices:
            tile_indices[resolution.reference_name] = _add_tile_indices(builder, node.input[0])
        _add_convolution(builder, node, filters, tile_indices[resolution.reference_name])
        replaced_count += 1
    if tile_indices:
        replace_items(graph.node, builder.nodes)
    return replaced_count


def _get_attributes(node: NodeProto) -> dict[str, list[int] | bytes]:
    return _DEFAULT_CONV_ATTRIBUTES | {
        attribute.name: list(attribute.ints) or attribute.s or [attribute.i]
        for attribute in node.attribute
    }


def _preserves_resolution(conv: NodeProto, filters: TensorProto) -> bool:
    attributes = _get_attributes(conv)
    if conv.domain or attributes | _DEFAULT_CONV_ATTRIBUTES != attributes:
        return False
    kernel_and_pads = (list(filters.dims[2:]), attributes.get("pads", [0] * 4))
    return kernel_and_pads in (([1, 1], [0] * 4), ([3, 3], [1] * 4))


def _is_wide_3x3(conv: NodeProto, filters: TensorProto) -> bool:
    return (
        _preserves_resolution(conv, filters)
        and filters.dims[2] == 3
        and filters.data_type == TENSOR_TYPES["float32"]
        and min(filters.dims[:2]) >= _MIN_CHANNELS
    )


def _infer_resolution(
    node: NodeProto, filters: TensorProto | None, resolutions: dict[str, _Resolution]
) -> _Resolution:
    first, *others = [resolutions.get(name, _Resolution(name)) for name in node.input or [""]]
    if filters and _preserves_resolution(node, filters):
        return first
    if node.op_type in _ELEMENTWISE_OP_TYPES and all(other == first for other in others):
        return first
    stride_factor = 0.5 if node.op_type == "Resize" else _get_attributes(node)["strides"][0]
    return _Resolution(node.output[0], first.stride * stride_factor)


def _add_tile_indices(builder: GraphBuilder, feature_map: str) -> _TileIndices:
    add = builder.add_node

    def reshape(values: str, shape: str) -> str:
        # Reshape reads a 0 as "keep this axis", so an empty batch needs -1.
        return add("Reshape", values, add("Where", add("Equal", shape, 0), -1, shape))

    def add_arange(shape: str) -> str:
        return reshape(add("Range", 0, add("ReduceProd", shape, keepdims=0), 1), shape)

    size = add("Gather", add("Shape", feature_map), [0, 2, 3])
    input_cells = add("Pad", add_arange(size), [0, 1, 1, 0, 4, 4], -1)
    for axis in (2, 1):
        tile_starts = add("Range", 0, add("Gather", size, axis), 4)
        positions = add("Add", np.arange(6)[:, None], tile_starts)
        input_cells = add("Gather", input_cells, positions, axis=axis)
    input_cells = add("Transpose", input_cells, perm=[1, 3, 0, 2, 4])

    tile_counts = add("Div", add("Add", size, [0, 3, 3]), [1, 4, 4])
    output_cells = add_arange(add("Concat", [4, 4], tile_counts, axis=0))
    output_cells = add("Transpose", output_cells, perm=[2, 3, 0, 4, 1])
    output_cells = reshape(output_cells, add("Mul", tile_counts, [1, 4, 4]))
    return _TileIndices(input_cells, add("Slice", output_cells, [0, 0, 0], size))


def _add_convolution(
    builder: GraphBuilder, conv: NodeProto, filters: TensorProto, indices: _TileIndices
) -> None:
    """It computes in NHWC. onnxruntime removes the transposes between two such layers."""
    add = builder.add_node
    tile_transform = _expand_to_2d(np.linalg.inv(_build_vandermonde(6)).T)
    filter_transform = _expand_to_2d(_build_vandermonde(3))
    output_transform = _expand_to_2d(_build_vandermonde(4).T)
    x, weight, *bias = conv.input
    output_channels, input_channels = filters.dims[:2]

    # onnxruntime folds these into a constant at load.
    weight = add("Reshape", add("Transpose", weight, perm=[2, 3, 1, 0]), [9, -1])
    weight = add("MatMul", filter_transform, weight)
    weight = add("Reshape", weight, [36, input_channels, output_channels])

    x = add("Reshape", add("Transpose", x, perm=[0, 2, 3, 1]), [-1, input_channels])
    x = add("Concat", x, np.zeros((1, input_channels), np.float32), axis=0)
    x = add("Reshape", add("Gather", x, indices.input_cells), [36, -1])
    x = add("MatMul", tile_transform, x)
    y = add("MatMul", add("Reshape", x, [36, -1, input_channels]), weight)
    y = add("MatMul", output_transform, add("Reshape", y, [36, -1]))
    y = add("Gather", add("Reshape", y, [-1, output_channels]), indices.output_cells)
    if any(bias):
        y = add("Add", y, *bias)
    add("Transpose", y, perm=[0, 3, 1, 2], outputs=conv.output)
