"""Joins a backbone and its two heads into the default graph, and separates them again."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass, NameFixPass

from segrun.backends import OPTIONAL_INPUTS

MIN_SCORE_NAME = "min_score"
"""The pruned head's input that selects the boxes for which prototypes are computed."""
_MIN_SCORE_NAME_IN_0_1_0 = "lowest"


def merge_partitions(partitions: list[ir.Model]) -> onnx.ModelProto:
    """Return the one graph, or a backbone with its dense and pruned head as the branches of an If.

    The backbone's first output is the condition. The partitions are modified.
    """
    if len(partitions) == 1:
        return ir.to_proto(partitions[0])
    backbone, dense, pruned = partitions
    graph = backbone.graph
    condition = graph.outputs[0]
    backbone_outputs = {value.name: value for value in graph.outputs}
    graph.outputs[:] = [
        ir.val(output.name, output.dtype, output.shape) for output in dense.graph.outputs
    ]
    branches = {"then_branch": pruned.graph, "else_branch": dense.graph}
    for branch in branches.values():
        outer_values = [backbone_outputs[value.name] for value in branch.inputs]
        ir.convenience.replace_all_uses_with(branch.inputs, outer_values)
        branch.inputs.clear()
        # A symbolic axis of one branch would be assumed equal to its namesake in the other.
        for node in branch:
            for value in node.outputs:
                value.shape = None
    graph.append(ir.node("If", [condition], branches, outputs=graph.outputs, name="head"))
    # The defaults are attached last, because the simplifier would fold them into constants.
    for value in graph.inputs[1:]:
        value.const_value = ir.tensor(np.array(OPTIONAL_INPUTS[str(value.name)], np.float32))
        graph.register_initializer(value)
    # `prototype_input` is often an Identity of the first level, about which onnxruntime warns.
    return ir.to_proto(IdentityEliminationPass()(NameFixPass()(backbone)).model)


def split_partitions(model: ir.Model) -> list[ir.Model]:
    """Undo `merge_partitions`. The first partition is `model`, modified."""
    graph = model.graph
    if_node = graph[-1]
    if if_node.op_type != "If":
        return [model]
    values = ir.convenience.create_value_mapping(graph)
    if min_score := values.get(_MIN_SCORE_NAME_IN_0_1_0):
        min_score.name = MIN_SCORE_NAME

    backbone_outputs = dict.fromkeys(filter(None, if_node.inputs))
    heads = []
    for branch_name in ("else_branch", "then_branch"):
        branch = if_node.attributes.pop(branch_name).as_graph()
        head_inputs: dict[ir.Value, ir.Value] = {}
        for node in branch:
            for index, value in enumerate(node.inputs):
                if value and value.graph is graph:
                    head_inputs.setdefault(value, ir.val(value.name, value.dtype, value.shape))
                    node.replace_input_with(index, head_inputs[value])
        branch.inputs.extend(head_inputs.values())
        backbone_outputs |= dict.fromkeys(head_inputs)
        for head_output, output in zip(branch.outputs, graph.outputs, strict=True):
            head_output.name = output.name
            head_output.type = output.type
            head_output.shape = output.shape
        branch.opset_imports.update(graph.opset_imports)
        heads.append(ir.Model(branch, ir_version=model.ir_version))
    graph.outputs[:] = list(backbone_outputs)
    graph.remove(if_node, safe=True)
    for value in graph.inputs[1:]:
        del graph.initializers[str(value.name)]
        value.const_value = None
    return [model, *heads]
