"""The changes that a model needs once OpenVINO has read it."""

from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from segrun.processing import PIXEL_SCALE, PIXELS_INPUT, get_channel_order
from segrun.system import import_optional

if TYPE_CHECKING:
    from openvino import Model, Node, Output


def import_openvino() -> ModuleType:
    return import_optional("openvino", "openvino")


def convert_outputs_to_nhwc(model: "Model") -> "Model":
    """OpenVINO holds feature maps in that layout, so they are then returned without a reorder."""
    processor = import_openvino().preprocess.PrePostProcessor(model)
    for index, output in enumerate(model.outputs):
        if len(output.partial_shape) == 4:
            processor.output(index).postprocess().convert_layout([0, 2, 3, 1])
    return processor.build()


def fold_normalization(source: "Model") -> "Model | None":
    """Return a copy that takes `PIXELS_INPUT`, or None unless only convolutions read the images.

    Their filters absorb the scale and the channel order, which then cost nothing.
    """
    ops = import_openvino().opset13
    model = source.clone()
    [images] = model.get_parameters()
    convolutions = [consumer.get_node() for consumer in images.output(0).get_target_inputs()]
    if any(node.get_type_name() != "Convolution" for node in convolutions):
        return None
    channel_count = images.partial_shape[1].get_length()
    pixels = ops.parameter([-1, -1, -1, channel_count], np.uint8)
    # The Abs changes no value. Without it, OpenVINO transposes the bytes, and then back again.
    planes = ops.transpose(ops.absolute(ops.convert(pixels, np.float32)), [0, 3, 1, 2])
    for convolution in convolutions:
        filters = ops.multiply(convolution.input_value(1), np.float32(PIXEL_SCALE))
        filters = ops.gather(filters, np.argsort(get_channel_order(channel_count)), 1)
        convolution.set_arguments([planes.output(0), filters.output(0)])
    model.replace_parameter(0, pixels)
    pixels.output(0).set_names({PIXELS_INPUT})
    model.validate_nodes_and_infer_types()
    return model


def remove_redundant_quantization(model: "Model") -> bool:
    """Quantize only what INT8 convolutions read, in place. Returns whether `model` is quantized.

    onnxruntime's kernels need every value quantized, even inside a SiLU. In OpenVINO that keeps the
    activation from fusing, and a value that both INT8 and float nodes read is computed wrongly.
    """
    for if_node in _find_nodes(model, "If"):
        remove_redundant_quantization(if_node.get_then_body())
        remove_redundant_quantization(if_node.get_else_body())
    if not _find_nodes(model, "FakeQuantize"):
        return False
    for dequantize_node in _find_nodes(model, "Multiply"):
        if quantize_node := _find_quantize_node(dequantize_node.output(0)):
            for consumer in dequantize_node.output(0).get_target_inputs():
                if not _is_int8_convolution(consumer.get_node()):
                    consumer.replace_source_output(quantize_node.input_value(0))
    return True


def _find_nodes(model: "Model", type_name: str) -> "list[Node]":
    return [node for node in model.get_ordered_ops() if node.get_type_name() == type_name]


def _find_quantize_node(value: "Output") -> "Node | None":
    """Return the first node of the Q/DQ pair that produced `value`, if one did."""
    node = value.get_node()
    while node.get_type_name() in ("Multiply", "Subtract", "Convert"):
        node = node.input_value(0).get_node()
    return node if node.get_type_name() == "FakeQuantize" else None


def _is_int8_convolution(node: "Node") -> bool:
    if node.get_type_name() != "Convolution":
        return False
    return bool(node.input_value(1).get_node().get_type_name() == "Multiply")
