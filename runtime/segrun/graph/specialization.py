"""Specializes a model to one input shape, with no branch and no arithmetic on shapes."""

import copy
import io

import numpy as np

from segrun import disk_cache
from segrun.graph.editing import find_dependents, inline_branch, remove_unused, replace_items
from segrun.graph.inspection import get_dtype, get_required_inputs, get_static_shape, import_onnx
from segrun.graph.protos import ModelProto
from segrun.ort import create_ort_session
from segrun.processing import OPTIONAL_INPUTS

_SHAPE_OP_TYPES = {"Shape", "Size"}
# The output shapes or the iteration counts of these operators depend on the input's values.
_DATA_DEPENDENT_OP_TYPES = {"Compress", "Loop", "NonMaxSuppression", "NonZero", "Scan", "Unique"}
# Earlier IR versions require every initializer to be a graph input.
_MIN_IR_VERSION = 4


class DataDependentGraphError(Exception):
    """The graph cannot be replayed for any input of one shape. The message gives the reason."""


def specialize_shapes(source: ModelProto, shape: tuple[int, ...], threads: int) -> ModelProto:
    """Return a copy of `source` for images of `shape`, with its optional inputs at their defaults.

    Every value that does not depend on the pixels is computed once, on the CPU, and becomes a
    constant. Raises `DataDependentGraphError`.
    """
    onnx = import_onnx()
    make_value_info = onnx.helper.make_tensor_value_info
    model = copy.deepcopy(source)
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)
    graph = model.graph
    [images] = get_required_inputs(graph)
    input_type = images.type.tensor_type.elem_type
    replace_items(graph.input, [make_value_info(images.name, input_type, shape)])
    del graph.value_info[:]

    _inline_branches(model, images.name, threads)
    output_names = [output.name for output in graph.output]
    remove_unused(graph, output_names)

    variable_names = find_dependents(graph, [images.name], _SHAPE_OP_TYPES)
    nodes = [node for node in graph.node if variable_names.intersection(node.output)]
    if op_types := _DATA_DEPENDENT_OP_TYPES.intersection(node.op_type for node in nodes):
        raise DataDependentGraphError(f"it contains {' and '.join(sorted(op_types))}")
    defined_names = variable_names | {tensor.name for tensor in graph.initializer} | {""}
    used_names = {*output_names, *(name for node in nodes for name in node.input)}
    constant_names = sorted(used_names - defined_names)
    constants, output_shapes = _evaluate_constants(model, constant_names, output_names, threads)

    replace_items(graph.node, nodes)
    graph.initializer.extend(map(onnx.numpy_helper.from_array, constants, constant_names))
    for output, output_shape in zip(graph.output, output_shapes, strict=True):
        output_type = output.type.tensor_type.elem_type
        output.CopyFrom(make_value_info(output.name, output_type, output_shape.tolist()))
    remove_unused(graph, output_names)
    return model


def _inline_branches(model: ModelProto, input_name: str, threads: int) -> None:
    graph = model.graph
    while if_node := next((node for node in graph.node if node.op_type == "If"), None):
        condition_name = if_node.input[0]
        # The defaults of the optional inputs select the same branch for every image.
        is_optional = condition_name in find_dependents(graph, OPTIONAL_INPUTS, _SHAPE_OP_TYPES)
        reads_pixels = condition_name in find_dependents(graph, [input_name], _SHAPE_OP_TYPES)
        if reads_pixels and not is_optional:
            raise DataDependentGraphError("it has a branch that depends on the image")
        [condition], _ = _evaluate_constants(model, [condition_name], [], threads)
        inline_branch(model, if_node, bool(condition))


def _evaluate_constants(
    source: ModelProto, value_names: list[str], shape_names: list[str], threads: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the values of `value_names` and the shapes of `shape_names`, for a black image."""
    helper = import_onnx().helper
    model = copy.deepcopy(source)
    output_names = list(value_names)
    for name in shape_names:
        output_names.append(f"{name}/shape")
        model.graph.node.append(helper.make_node("Shape", [name], [output_names[-1]]))
    replace_items(model.graph.output, list(map(helper.make_empty_tensor_value_info, output_names)))
    remove_unused(model.graph, output_names)
    content = model.SerializeToString()

    cache_key = disk_cache.compute_key(content)
    if cached := disk_cache.read_entry("shapes", cache_key):
        arrays = list(np.load(io.BytesIO(cached)).values())
    else:
        [images] = model.graph.input
        black_image = np.zeros(get_static_shape(images), get_dtype(images))
        arrays = create_ort_session(content, threads).run(output_names, {images.name: black_image})
        archive = io.BytesIO()
        np.savez_compressed(archive, *arrays)
        disk_cache.write_entry("shapes", cache_key, archive.getvalue())
    return arrays[: len(value_names)], arrays[len(value_names) :]
