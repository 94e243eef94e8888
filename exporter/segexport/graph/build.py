"""Builds a checkpoint's graph: exact rewrites, tracing and precision conversion."""

import copy
from dataclasses import dataclass

import onnx
import onnx_ir as ir
import torch

from segexport.calibration import CalibrationSet
from segexport.checkpoint import Checkpoint
from segexport.graph.branches import trace_partitions
from segexport.graph.half import convert_to_half
from segexport.graph.partitions import merge_partitions
from segexport.graph.trace import DynamicAxes, trace_module
from segexport.network.model import Network
from segexport.options import ExportOptions
from segexport.rewrites.network import apply_rewrites
from segexport.rewrites.pruning import can_prune_head
from segrun.model import IMAGES, OUTPUTS


@dataclass(frozen=True)
class NetworkGraphs:
    """Graphs that map `images` to `output0` and `output1`: FP32 or FP16, and INT8 if requested."""

    float_model: onnx.ModelProto
    int8_model: onnx.ModelProto | None = None


def build_graphs(
    checkpoint: Checkpoint, options: ExportOptions, calibration: CalibrationSet | None = None
) -> NetworkGraphs:
    """Trace the network, and quantize it if there is a `calibration` set. Raises ExportError.

    A static graph has the size `checkpoint.imgsz`. The checkpoint is not modified.
    """
    partitions = _trace_network(checkpoint, options)
    if options.precision == "fp16":
        convert_to_half(partitions[0])
    if calibration is None:
        return NetworkGraphs(merge_partitions(partitions))

    from segexport.graph.quantize import quantize_partitions  # Slow to import.

    quantized = quantize_partitions(partitions, calibration, options.is_symmetric)
    return NetworkGraphs(merge_partitions(partitions), merge_partitions(quantized))


def _trace_network(checkpoint: Checkpoint, options: ExportOptions) -> list[ir.Model]:
    """Return one graph, or a backbone and its two heads."""
    dynamic_axes: DynamicAxes = {
        IMAGES: {0: "batch", 2: "height", 3: "width"},
        OUTPUTS[0]: {0: "batch", checkpoint.family.row_axis: "rows"},
        OUTPUTS[1]: {0: "batch", 2: "mask_height", 3: "mask_width"},
    }
    min_batch, max_batch = options.batch_range
    if options.is_static:
        image_size = checkpoint.imgsz
        has_dynamic_batch = min_batch < max_batch
        dynamic_axes = {name: {0: "batch"} for name in dynamic_axes} if has_dynamic_batch else {}
    else:
        # Tracing runs the network, and a dynamic graph is the same at any size, so this is small.
        image_size = (4 * checkpoint.stride, 5 * checkpoint.stride)
    images = torch.zeros(min_batch, checkpoint.channels, *image_size)

    network = copy.deepcopy(checkpoint.network)
    opset = options.effective_opset
    if isinstance(network, Network):
        apply_rewrites(network)
        # FP16 is for GPUs, where pruning would only make the host wait for the device.
        allows_pruning = not (options.is_static or options.nms or options.precision == "fp16")
        if allows_pruning and can_prune_head(network.head):
            return trace_partitions(network, images, dynamic_axes, opset)
    return [trace_module(network, {IMAGES: images}, OUTPUTS, dynamic_axes, opset)]
