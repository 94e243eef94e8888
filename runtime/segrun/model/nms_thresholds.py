"""The thresholds of the NMS in other tools' ONNX files, which their metadata leaves out."""

from pathlib import Path

import numpy as np

from segrun.graph.editing import TENSOR_TYPES
from segrun.graph.protos import GraphProto, TensorProto
from segrun.graph.schema import parse_model

_FLOAT_DTYPES = {TENSOR_TYPES["float32"]: "<f4", TENSOR_TYPES["float16"]: "<f2"}


def read_nms_thresholds(path: Path) -> tuple[float | None, float | None]:
    """Return (conf, iou), each None unless the graph holds exactly one such constant."""
    graph = parse_model(path.read_bytes()).graph
    return (
        find_constant_input(graph, "Greater", 1),
        find_constant_input(graph, "NonMaxSuppression", 3),
    )


def get_constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers and the values of the Constant nodes, by name."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            constants[node.output[0]] = node.attribute[0].t
    return constants


def find_constant_input(graph: GraphProto, op_type: str, input_index: int) -> float | None:
    """Return the float constant that `op_type` nodes take there, if there is exactly one."""
    constants = get_constants(graph)
    values: set[float] = set()
    for node in graph.node:
        if node.op_type != op_type or input_index >= len(node.input):
            continue
        tensor = constants.get(node.input[input_index])
        if tensor and tensor.data_type in _FLOAT_DTYPES:
            array = np.frombuffer(tensor.raw_data, _FLOAT_DTYPES[tensor.data_type])
            # Through text, so that a float32 0.1 stays 0.1.
            values.update(float(str(value)) for value in array)
    return values.pop() if len(values) == 1 else None
