"""Traces the partitions of the default graph: a backbone, the dense head and the pruned head."""

import onnx_ir as ir
import torch
from torch import Tensor

from segexport.graph.partitions import MIN_SCORE_NAME
from segexport.graph.trace import DynamicAxes, trace_module
from segexport.network.model import Network
from segexport.rewrites.pruning import Backbone, DenseHead, PrunedHead
from segrun.backends import OPTIONAL_INPUTS
from segrun.model import IMAGES, OUTPUTS

_CONDITION_NAME = "use_pruned_head"


def trace_partitions(
    network: Network, images: Tensor, dynamic_axes: DynamicAxes, opset: int
) -> list[ir.Model]:
    """Trace the backbone, the dense head and the pruned head, which read its outputs by name.

    `images` is an example input, float32 [1, channels, height, width]. Raises ExportError.
    """
    backbone = Backbone(network)
    inputs = {IMAGES: images}
    for name in ("conf", "reach"):
        inputs[name] = torch.tensor(OPTIONAL_INPUTS[name])
    with torch.no_grad():
        _, min_score, margin, *example_maps = backbone(*inputs.values())

    map_names = ["prototype_input"]
    for prefix in ("level", "score_logits", "cell_mask"):
        map_names += [f"{prefix}{index}" for index in range(len(network.head.strides))]
    dense_inputs = dict(zip(map_names, example_maps, strict=True))
    dynamic_axes = dynamic_axes | {
        name: {0: "batch", 2: f"{name}_height", 3: f"{name}_width"} for name in map_names
    }
    # No branch reads an optional input directly, because OpenVINO would inline its default there.
    pruned_inputs = {MIN_SCORE_NAME: min_score, "margin": margin} | dense_inputs
    return [
        trace_module(backbone, inputs, [_CONDITION_NAME, *pruned_inputs], dynamic_axes, opset),
        trace_module(DenseHead(network.head), dense_inputs, OUTPUTS, dynamic_axes, opset),
        trace_module(PrunedHead(network.head), pruned_inputs, OUTPUTS, dynamic_axes, opset),
    ]
