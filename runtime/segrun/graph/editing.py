"""Small edits of ONNX graphs. They accept onnx's messages, and those of `schema`."""

from collections.abc import Container, Iterable, Iterator, MutableSequence, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from segrun.graph.protos import GraphProto, ModelProto, NodeProto, ValueInfoProto

TENSOR_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
}
"""ONNX's `TensorProto.DataType`, by NumPy dtype name."""
_INT_ATTRIBUTE: Any = 2
_STRING_ATTRIBUTE: Any = 3
_INTS_ATTRIBUTE: Any = 7


class GraphBuilder:
    """Creates nodes for `graph`, in the opset of `model`. The caller inserts `nodes`."""

    def __init__(self, model: ModelProto, prefix: str, graph: GraphProto | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = graph or model.graph
        self._prefix = prefix
        self._opset = get_opset(model)

    def add_node(
        self,
        op_type: str,
        *inputs: str | ArrayLike,
        outputs: Iterable[str] = (),
        **attributes: int | str | Sequence[int],
    ) -> str:
        """Return the new node's first output. An input that is not a name becomes a constant."""
        name = f"{self._prefix}/{op_type}{len(self.nodes)}"
        input_names = [
            value if isinstance(value, str) else self._add_constant(f"{name}/{index}", value)
            for index, value in enumerate(inputs)
        ]
        output_names = list(outputs) or [name]
        node = type(self._graph)().node.add(
            op_type=op_type, input=input_names, output=output_names, name=name
        )
        for key, value in attributes.items():
            if isinstance(value, int):
                node.attribute.add(name=key, type=_INT_ATTRIBUTE, i=value)
            elif isinstance(value, str):
                node.attribute.add(name=key, type=_STRING_ATTRIBUTE, s=value.encode())
            else:
                node.attribute.add(name=key, type=_INTS_ATTRIBUTE, ints=value)
        self.nodes.append(node)
        return output_names[0]

    def add_reduction(self, op_type: str, data: str, axis: int) -> str:
        first_opset_with_axes_input = 13 if op_type == "ReduceSum" else 18
        if self._opset >= first_opset_with_axes_input:
            return self.add_node(op_type, data, [axis])
        return self.add_node(op_type, data, axes=[axis])

    def add_slice(self, data: str, axis: int, start: int, stop: int) -> str:
        return self.add_node("Slice", data, [start], [stop], [axis])

    def _add_constant(self, name: str, value: ArrayLike) -> str:
        array = np.asarray(value, getattr(value, "dtype", np.int64))
        data_type = TENSOR_TYPES[array.dtype.name]
        self._graph.initializer.add(
            name=name, dims=array.shape, data_type=data_type, raw_data=array.tobytes()
        )
        return name


def get_opset(model: ModelProto) -> int:
    """Return the version of the default operator domain, or 0 if the model imports none."""
    versions = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return next(versions, 0)


def get_metadata(model: ModelProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in model.metadata_props}


def get_dimensions(value: ValueInfoProto) -> list[int | str]:
    """Return the declared shape, with the name of each dynamic axis."""
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def iterate_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph`, and the subgraphs of its nodes at any depth."""
    yield graph
    for node in graph.node:
        yield from _iterate_subgraphs(node)


def _iterate_subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield from iterate_graphs(attribute.g)


def get_branch(if_node: NodeProto, condition: bool) -> GraphProto:
    name = "then_branch" if condition else "else_branch"
    return next(attribute.g for attribute in if_node.attribute if attribute.name == name)


def replace_items[Item](field: MutableSequence[Item], items: list[Item]) -> None:
    """Replace the content of a repeated protobuf field."""
    del field[:]
    field.extend(items)


def find_inputs(node: NodeProto) -> set[str]:
    """Return the values that `node` reads, including those that its subgraphs read."""
    names = set(node.input)
    for subgraph in _iterate_subgraphs(node):
        for inner_node in subgraph.node:
            names.update(inner_node.input)
    return names - {""}


def find_dependents(
    graph: GraphProto, names: Iterable[str], ignored_op_types: Container[str] = ()
) -> set[str]:
    """Return `names` and the values that depend on them, except through `ignored_op_types`."""
    dependents = set(names)
    for node in graph.node:
        if node.op_type not in ignored_op_types and not dependents.isdisjoint(find_inputs(node)):
            dependents.update(filter(None, node.output))
    return dependents


def remove_unused(graph: GraphProto, outputs: list[str], inputs: Iterable[str] = ()) -> set[str]:
    """Keep only what computes `outputs` from `inputs`, in place. Returns the names in use."""
    used_names = set(outputs)
    input_names = set(inputs)
    for index in reversed(range(len(graph.node))):
        if used_names.intersection(graph.node[index].output) - input_names:
            used_names |= find_inputs(graph.node[index])
        else:
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in used_names:
            del graph.initializer[index]
    return used_names


def inline_branch(model: ModelProto, if_node: NodeProto, condition: bool) -> None:
    """Replace `if_node` with the branch that `condition` selects, in place."""
    graph = model.graph
    branch = get_branch(if_node, condition)
    builder = GraphBuilder(model, "inlined")
    for branch_output, output_name in zip(branch.output, if_node.output, strict=True):
        builder.add_node("Identity", branch_output.name, outputs=[output_name])
    nodes = [*branch.node, *builder.nodes]
    for node in nodes:
        node.ClearField("name")  # A branch may repeat the names of the outer graph's nodes.
    index = list(graph.node).index(if_node)
    graph.initializer.extend(branch.initializer)
    replace_items(graph.node, [*graph.node[:index], *nodes, *graph.node[index + 1 :]])
