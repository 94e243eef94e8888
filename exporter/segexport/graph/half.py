"""Converts a graph to FP16 from its input to its last convolutions. Box decoding stays in FP32."""

from collections.abc import Iterable
from functools import cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass, TopologicalSortPass

from segexport.errors import ExportError

_FLOAT16 = ir.DataType.FLOAT16
_FLOAT32 = ir.DataType.FLOAT
_MIN_QUANTIZATION_SCALE = np.finfo(np.float16).smallest_subnormal


def find_ancestors(graph: ir.Graph, values: Iterable[ir.Value | None]) -> set[ir.Node]:
    """Return the nodes of a topologically sorted `graph` on which any of `values` depends."""
    ancestors = {node for value in values if value and (node := value.producer())}
    for node in reversed(graph):
        if node in ancestors:
            ancestors.update(node.predecessors())
    return ancestors


def list_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """Return the network's Conv nodes, without the one with which ultralytics decodes boxes."""

    def is_box_decoder(conv: ir.Node) -> bool:
        # It computes the mean of a distribution, so its weights are the bins' indices.
        weights = conv.inputs[1]
        if weights is None or weights.const_value is None:
            return False
        filters = weights.const_value.numpy()
        return np.array_equal(filters.ravel(), np.arange(filters.shape[1]))

    return [node for node in graph if node.op_type == "Conv" and not is_box_decoder(node)]


def convert_to_half(model: ir.Model) -> None:
    """Convert a graph without subgraphs in place. Its input and outputs stay float32.

    Raises ExportError if a weight exceeds the range of float16.
    """
    graph = ShapeInferencePass()(model).model.graph
    conv_outputs = [node.outputs[0] for node in list_convolutions(graph)]
    convertible_nodes = find_ancestors(graph, conv_outputs)
    # Only values derived from pixels are converted: those derived from shapes must stay exact.
    activations = {graph.inputs[0]}

    @cache
    def cast_value(value: ir.Value, dtype: ir.DataType) -> ir.Value:
        if value.const_value is None:
            return ir.tape.Tape(graph).op("Cast", [value], {"to": dtype})
        constant = value.const_value.numpy()
        if abs(constant).max(initial=0) > _FLOAT16.max:
            raise ExportError(f"The weights {value.name} are too large for FP16. Export in FP32.")
        if any(consumer.op_type == "DequantizeLinear" for consumer in value.consumers()):
            constant = np.maximum(constant, _MIN_QUANTIZATION_SCALE)  # A scale must not be zero.
        tensor = ir.tensor(np.array(constant, np.float16), name=f"{value.name}/half")
        return ir.tape.Tape(graph).initializer(tensor)

    for node in list(graph):
        is_activation = node.op_type == "DequantizeLinear" or bool(activations & {*node.inputs})
        dtype = _FLOAT16 if is_activation and node in convertible_nodes else _FLOAT32
        # The specification requires float32 for Resize's scales.
        data_inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
        for index, value in enumerate(data_inputs):
            if value and value.dtype in (_FLOAT16, _FLOAT32) and value.dtype != dtype:
                node.replace_input_with(index, cast_value(value, dtype))
        for value in node.outputs:
            if is_activation and value.dtype == _FLOAT32:
                activations.add(value)
                value.dtype = _FLOAT32 if node.op_type == "Cast" else dtype
    TopologicalSortPass()(RemoveUnusedNodesPass()(model))
