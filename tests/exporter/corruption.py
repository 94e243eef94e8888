"""Corrupts the outputs of ONNX graphs, to test that the self-check detects it."""

import copy

import numpy as np
from onnx import helper, numpy_helper

from segrun.model import OUTPUTS


def create_operation(op_type, constant, **attributes):
    """Describe a node whose inputs are a graph's output and `constant`."""
    dtype = np.int64 if op_type == "Gather" else np.float32
    return op_type, np.asarray(constant, dtype), attributes


def list_corruptions(family="yolov5", class_count=3, prototype_count=16):
    """Return, by description, the name of an output and the operation that corrupts it."""
    first_class = 5 if family == "yolov5" else 4
    column_axis = 2 if family == "yolov5" else 1
    first_coefficient = first_class + class_count
    columns = np.arange(first_coefficient + prototype_count)
    is_score = (columns >= 4) & (columns < first_coefficient)
    permutation = columns.copy()
    permutation[first_class:first_coefficient] = np.roll(columns[first_class:first_coefficient], 1)
    reversed_prototypes = np.arange(prototype_count)[::-1]

    def apply_to_columns(op_type, values):
        return "output0", create_operation(op_type, values if column_axis == 2 else values[:, None])

    return {
        "zeroed detections": apply_to_columns("Mul", np.zeros(len(columns))),
        "zeroed scores": apply_to_columns("Mul", np.where(is_score, 0, 1)),
        "false detections": apply_to_columns("Max", np.where(is_score, 0.7, -1e9)),
        "shifted boxes": apply_to_columns("Add", np.where(columns < 2, 16, 0)),
        "swapped classes": ("output0", create_operation("Gather", permutation, axis=column_axis)),
        "negated coefficients": apply_to_columns(
            "Mul", np.where(columns >= first_coefficient, -1, 1)
        ),
        "zeroed prototypes": ("output1", create_operation("Mul", 0)),
        "reordered prototypes": (
            "output1",
            create_operation("Gather", reversed_prototypes, axis=1),
        ),
        "NaN prototypes": ("output1", create_operation("Mul", np.nan)),
    }


def corrupt_output(model, output_name, operation, branch_name=None):
    """Return a copy that applies `operation` to an output of the graph, or of one If branch."""
    model = copy.deepcopy(model)
    op_type, constant, attributes = operation
    graph = model.graph
    if branch_name:
        graph = helper.get_node_attr_value(graph.node[-1], branch_name)
        output_name = graph.output[OUTPUTS.index(output_name)].name
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = ["intact" if name == output_name else name for name in names]
    graph.initializer.append(numpy_helper.from_array(constant, "operand"))
    graph.node.append(helper.make_node(op_type, ["intact", "operand"], [output_name], **attributes))
    return model
