"""Partitions our default file at its pruned head, so that each part can have its own backend."""

import copy
from collections.abc import Iterable, Sequence

from segrun.graph.editing import (
    TENSOR_TYPES,
    GraphBuilder,
    find_dependents,
    find_inputs,
    get_branch,
    inline_branch,
    remove_unused,
    replace_items,
)
from segrun.graph.protos import GraphProto, ModelProto, NodeProto, ValueInfoProto
from segrun.processing import TensorSpec


def has_pruned_head(model: ModelProto) -> bool:
    """Return whether the model ends in an If that gives both outputs, and has a `conf` input."""
    graph = model.graph
    output_names = [value.name for value in graph.output]
    if len(output_names) != 2 or not graph.node:
        return False
    last_node = graph.node[-1]
    ends_in_branch = last_node.op_type == "If" and list(last_node.output) == output_names
    return ends_in_branch and any(value.name == "conf" for value in graph.input)


def extract_backbone(model: ModelProto) -> bytes:
    """Return the model from the images to the feature maps, which reads no optional input."""
    graph = model.graph
    # Each cell's best class belongs to the head too: OpenVINO would reorder the logits twice.
    best_classes = [node.output[0] for node in graph.node if node.op_type == "ReduceMax"]
    head_values = find_dependents(graph, [*_list_optional_inputs(graph), *best_classes])
    head_nodes = [node for node in graph.node if head_values.intersection(node.output)]
    head_inputs = {name for node in head_nodes for name in find_inputs(node)}
    backbone_values = {name for node in graph.node for name in node.output} - head_values
    return _serialize_subgraph(copy.deepcopy(model), sorted(backbone_values & head_inputs))


class HeadPartition:
    """Extracts serialized models that read the backbone's `features`. 4-D features are NHWC."""

    def __init__(self, model: ModelProto, features: Iterable[TensorSpec]) -> None:
        self._model = copy.deepcopy(model)
        self._features = list(features)
        graph = self._model.graph
        optional_inputs = _list_optional_inputs(graph)
        if_node = graph.node[-1]
        self._condition_name = if_node.input[0]
        self.detections_name, self.prototypes_name = if_node.output
        remove_unused(graph, list(if_node.output), (spec.name for spec in self._features))
        pruned_branch = copy.deepcopy(get_branch(if_node, True))
        branch_inputs = remove_unused(pruned_branch, [pruned_branch.output[0].name])
        self.cell_mask_names = sorted(find_dependents(graph, optional_inputs) & branch_inputs)

    def extract_gate(self) -> bytes:
        """Its outputs are whether to prune, and then each level's mask of cells above `conf`."""
        return self._extract_part([self._condition_name, *self.cell_mask_names])

    def extract_pruned_detections(self) -> bytes:
        """It takes the gate's cell masks too, and returns the detections at those cells."""
        return self._extract_part([self.detections_name], True, self.cell_mask_names)

    def extract_dense_detections(self) -> bytes:
        return self._extract_part([self.detections_name], False)

    def extract_dense_prototypes(self) -> bytes:
        return self._extract_part([self.prototypes_name], False)

    def _extract_part(
        self, outputs: list[str], is_pruned: bool | None = None, float_inputs: Sequence[str] = ()
    ) -> bytes:
        model = copy.deepcopy(self._model)
        if is_pruned is not None:
            inline_branch(model, model.graph.node[-1], is_pruned)
        _accept_channels_last(model, [spec for spec in self._features if len(spec.shape) == 4])
        for spec in self._features:
            shape = _add_input(model, spec.name, spec.dtype.__name__).type.tensor_type.shape
            shape.SetInParent()
            for size in spec.shape:
                shape.dim.add(dim_value=size)
        for name in float_inputs:
            _add_input(model, name, "float32")
        return _serialize_subgraph(model, outputs)


def _list_optional_inputs(graph: GraphProto) -> list[str]:
    """Read from the graph, because files of earlier releases have more than `OPTIONAL_INPUTS`."""
    defaults = {tensor.name for tensor in graph.initializer}
    return [value.name for value in graph.input if value.name in defaults]


def _accept_channels_last(model: ModelProto, features: list[TensorSpec]) -> None:
    """A gather of cells then moves contiguous rows, and no feature map is transposed for it."""
    builder = GraphBuilder(model, "channels_last")
    add = builder.add_node
    channel_counts = {spec.name: spec.shape[3] for spec in features}
    nchw_names = {name: add("Transpose", name, perm=[0, 3, 1, 2]) for name in channel_counts}
    feature_by_flattened_name = {}
    for node in model.graph.node:
        source = next(iter(node.input), "")
        if node.op_type == "Reshape" and source in channel_counts:
            feature_by_flattened_name[node.output[0]] = source
        if source in feature_by_flattened_name and _is_cell_gather(node):
            feature = feature_by_flattened_name[source]
            rows = add("Reshape", feature, [1, -1, channel_counts[feature] or -1])
            rows = add("Gather", rows, node.input[1], axis=1)
            add("Transpose", rows, perm=[0, 2, 1], outputs=node.output)
        else:
            node.input[:] = [nchw_names.get(name, name) for name in node.input]
            builder.nodes.append(node)
    replace_items(model.graph.node, builder.nodes)


def _is_cell_gather(node: NodeProto) -> bool:
    """The pruned head flattens a feature map to [1, channels, cells], and gathers along axis 2."""
    return node.op_type == "Gather" and [attribute.i for attribute in node.attribute] == [2]


def _add_input(model: ModelProto, name: str, dtype_name: str) -> ValueInfoProto:
    value = model.graph.input.add(name=name)
    value.type.tensor_type.elem_type = TENSOR_TYPES[dtype_name]
    return value


def _serialize_subgraph(model: ModelProto, outputs: list[str]) -> bytes:
    """Reduce `model` in place to what computes `outputs`."""
    graph = model.graph
    used_names = remove_unused(graph, outputs, (value.name for value in graph.input))
    replace_items(graph.input, [value for value in graph.input if value.name in used_names])
    del graph.output[:]
    del graph.value_info[:]
    for name in outputs:
        graph.output.add(name=name)
    return model.SerializeToString()
