"""Static INT8 quantization in Q/DQ form, with onnxruntime's quantizer."""

import onnx
import onnx_ir as ir
from onnxruntime.quantization import CalibrationMethod, QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorsData

from segexport.calibration import CalibrationSet
from segexport.errors import ExportError
from segexport.graph.half import find_ancestors, list_convolutions
from segexport.graph.ranges import ActivationRanges, adjust_ranges_for_cpu, measure_ranges
from segrun.model import IMAGES, OUTPUTS

# The first convolutions stay in float: they carry the widest range in the fewest channels.
_FLOAT_STEM_CONV_COUNT = 2
# Attention stays in float: it amplifies rounding errors, and is cheap. The second scope is its
# name in a network that --trust loaded.
_FLOAT_SCOPES = ("/attention/", "/attn/")
_QUANTIZABLE_OP_TYPES = ("Sigmoid", "Mul", "Add", "Concat", "MaxPool", "Resize")


def quantize_partitions(
    partitions: list[ir.Model], calibration: CalibrationSet, symmetric: bool
) -> list[ir.Model]:
    """Return INT8 copies of one graph, or of a backbone and its heads.

    `symmetric` selects TensorRT's form. Raises ExportError if no convolution can be quantized.
    """
    nodes = [_select_nodes(partition.graph) for partition in partitions]
    if not all(nodes):
        raise ExportError("The network has no convolution that can be quantized to INT8. Try FP16.")
    ranges = measure_ranges(partitions, nodes, calibration)
    return [
        _quantize_nodes(partition, partition_nodes, partition_ranges, symmetric)
        for partition, partition_nodes, partition_ranges in zip(
            partitions, nodes, ranges, strict=True
        )
    ]


def _select_nodes(graph: ir.Graph) -> list[ir.Node]:
    """Return the convolutions that tolerate INT8 and the nodes between them, in graph order."""
    convs = list_convolutions(graph)
    outputs = {value.name: value for value in graph.outputs}
    detections, prototypes = (outputs.get(name) for name in OUTPUTS)
    # This excludes the last convolutions of the detections, and the decoding after them.
    candidates = find_ancestors(graph, [prototypes, *(conv.inputs[0] for conv in convs)])
    if graph.inputs[0].name == IMAGES:
        convs = convs[_FLOAT_STEM_CONV_COUNT:]
    else:
        # The pruned head computes its rows in float, so the dense head must too.
        candidates -= find_ancestors(graph, [detections])
    selected = candidates & {
        conv for conv in convs if not any(scope in str(conv.name) for scope in _FLOAT_SCOPES)
    }
    for node in graph:
        if node.op_type in _QUANTIZABLE_OP_TYPES and node in candidates:
            data_inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
            if all(value and value.producer() in selected for value in data_inputs):
                selected.add(node)
    return [node for node in graph if node in selected]


def _quantize_nodes(
    model: ir.Model, nodes: list[ir.Node], ranges: ActivationRanges, symmetric: bool
) -> ir.Model:
    extra_options: dict[str, object] = {}
    if symmetric:
        # TensorRT fuses the activations itself, and needs Q/DQ only on the convolutions' inputs.
        nodes = [node for node in nodes if node.op_type == "Conv"]
        extra_options = {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": ["Conv"],
        }
    else:
        adjust_ranges_for_cpu(ranges, nodes)
    quantizer = QDQQuantizer(
        onnx.shape_inference.infer_shapes(ir.to_proto(model)),
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QInt8 if symmetric else QuantType.QUInt8,
        tensors_range=TensorsData(CalibrationMethod.MinMax, ranges),
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize=list({node.op_type for node in nodes}),
        extra_options=extra_options,
    )
    quantizer.quantize_model()
    quantizer.model.topological_sort()
    quantized: onnx.ModelProto = quantizer.model.model
    return ir.from_proto(quantized)
