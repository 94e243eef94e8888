"""Loads a model with the onnx package, and reads its precision and its declared tensors."""

from pathlib import Path
from types import ModuleType

import numpy as np

from segrun.errors import ModelError
from segrun.graph.editing import TENSOR_TYPES, iterate_graphs
from segrun.graph.protos import GraphProto, ModelProto, ValueInfoProto
from segrun.ort import NOT_ONNX_MESSAGE
from segrun.processing import TensorSpec
from segrun.system import import_optional

_INTEGER_OP_TYPES = {"DequantizeLinear", "ConvInteger", "MatMulInteger", "QLinearConv"}


def import_onnx() -> ModuleType:
    return import_optional("onnx", "webgpu")


def read_model(path: Path) -> ModelProto:
    """Load an ONNX file with its external weights. Raises `OSError` or `ModelError`."""
    onnx = import_onnx()
    try:
        model: ModelProto = onnx.load(path, "protobuf")
    except OSError:
        raise
    except Exception as error:  # Protobuf's errors and onnx's share no base class.
        raise ModelError(f"{NOT_ONNX_MESSAGE} ({error})") from error
    if not model.graph.output:
        raise ModelError(NOT_ONNX_MESSAGE)
    return model


def detect_precision(model: ModelProto) -> str:
    """Return the lowest precision in which `model` computes: "int8", "fp16" or "fp32"."""
    graphs = list(iterate_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    if any(node.op_type in _INTEGER_OP_TYPES for node in nodes):
        return "int8"
    data_types = {tensor.data_type for graph in graphs for tensor in graph.initializer}
    for node in nodes:
        for attribute in node.attribute:
            data_types.add(attribute.i if attribute.name == "to" else attribute.t.data_type)
    return "fp16" if TENSOR_TYPES["float16"] in data_types else "fp32"


def get_required_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that have no default value."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in defaults]


def get_dtype(value: ValueInfoProto) -> np.dtype:
    data_type = value.type.tensor_type.elem_type
    dtype: np.dtype = import_onnx().helper.tensor_dtype_to_np_dtype(data_type)
    return dtype


def get_static_shape(value: ValueInfoProto) -> tuple[int, ...]:
    """Return the declared shape of a graph input or output, with 0 for a dynamic axis."""
    return tuple(max(dim.dim_value, 0) for dim in value.type.tensor_type.shape.dim)


def get_tensor_spec(value: ValueInfoProto) -> TensorSpec:
    shape = tuple(size or None for size in get_static_shape(value))
    return TensorSpec(value.name, get_dtype(value).type, shape)
