"""Rewrites of the traced ONNX graph that reduce memory traffic. They apply to any network.

Each is a pair of functions for onnxscript's rewriter: a pattern, and a replacement that receives
the pattern's values by name and returns None if it does not apply.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript.rewriter import RewriteRule, rewrite

type _OpBuilder = Any
"""onnxscript's builder, which creates a method for each ONNX operator at run time."""

_POINTWISE = {"kernel_shape": [1, 1], "group": 1, "strides": [1, 1], "pads": [0, 0, 0, 0]}
_CHANNEL_AXIS = 1


def rewrite_layout(model: ir.Model) -> ir.Model:
    """Apply the rewrites to `model` in place, and return it. It must have inferred shapes."""
    split_rule = RewriteRule(_match_split_after_conv, _split_filters)
    # The matched nodes stay, because several convolutions may read one Concat.
    upsampling_rule = RewriteRule(
        _match_conv_after_upsampling, _convolve_before_upsampling, remove_nodes=False
    )
    filter_rule = RewriteRule(_match_quantized_filters, _store_filters_as_integers)
    for rule in (split_rule, upsampling_rule, filter_rule):
        rewrite(model, [rule])
        LiftConstantsToInitializersPass(size_limit=0)(model)
    return model


def _match_split_after_conv(
    op: _OpBuilder, features: object, weight: object, bias: object
) -> object:
    linear = op.Conv(features, weight, bias, **_POINTWISE)
    silu = op.Mul(linear, op.Sigmoid(linear))
    return op.Split(
        silu, axis=_CHANNEL_AXIS, _allow_other_inputs=True, _outputs=["first", "second"]
    )


def _split_filters(
    op: _OpBuilder,
    features: ir.Value,
    weight: ir.Value,
    bias: ir.Value,
    first: ir.Value,
    **_: object,
) -> list[ir.Value] | None:
    """Use one convolution per output, because a Split breaks onnxruntime's blocked layout."""
    split_node = first.producer()
    first_channels = _get_channel_count(first)
    filters = _get_constant(weight)
    biases = _get_constant(bias)
    if split_node is None or len(split_node.outputs) != 2:
        return None
    if first_channels is None or filters is None or biases is None:
        return None
    outputs = []
    for channels in (slice(first_channels), slice(first_channels, None)):
        linear = _add_pointwise_conv(op, features, filters[channels], biases[channels])
        outputs.append(op.Mul(linear, op.Sigmoid(linear)))
    return outputs


def _match_conv_after_upsampling(
    op: _OpBuilder, coarse: object, fine: object, weight: object, bias: object
) -> object:
    upsampled = op.Resize(coarse, mode="nearest", _allow_other_inputs=True, _outputs=["upsampled"])
    return op.Conv(op.Concat(upsampled, fine, axis=_CHANNEL_AXIS), weight, bias, **_POINTWISE)


def _convolve_before_upsampling(
    op: _OpBuilder,
    coarse: ir.Value,
    fine: ir.Value,
    weight: ir.Value,
    bias: ir.Value,
    upsampled: ir.Value,
) -> object:
    """Use Resize(Conv(coarse)) + Conv(fine), which convolves a quarter as many coarse cells."""
    resize = upsampled.producer()
    # A Resize by scales (input 2), unlike one by sizes, fits any number of channels.
    if resize is None or len(resize.inputs) != 3:
        return None
    scales = _get_constant(resize.inputs[2])
    if scales is None or scales[_CHANNEL_AXIS] != 1:
        return None
    coarse_channels = _get_channel_count(coarse)
    filters = _get_constant(weight)
    biases = _get_constant(bias)
    if coarse_channels is None or filters is None or biases is None:
        return None
    coarse_output = _add_pointwise_conv(op, coarse, filters[:, :coarse_channels])
    resized = op.Resize(coarse_output, *resize.inputs[1:], **resize.attributes)
    return op.Add(_add_pointwise_conv(op, fine, filters[:, coarse_channels:], biases), resized)


def _match_quantized_filters(
    op: _OpBuilder, weight: object, scale: object, zero_point: object
) -> object:
    return op.QuantizeLinear(weight, scale, zero_point, axis=0)


def _store_filters_as_integers(
    op: _OpBuilder, weight: ir.Value, scale: ir.Value, **_: object
) -> object:
    """Use the INT8 filters of a `QuantizedConv2d`, which are a quarter of the size."""
    filters = _get_constant(weight)
    scales = _get_constant(scale)
    if filters is None or scales is None:
        return None
    integers = np.rint(filters / scales.reshape(-1, 1, 1, 1)).astype(np.int8)
    return op.Constant(value=ir.tensor(integers))


def _add_pointwise_conv(
    op: _OpBuilder, features: ir.Value, *parameters: NDArray[np.float32]
) -> object:
    constants = [op.Constant(value=ir.tensor(parameter)) for parameter in parameters]
    return op.Conv(features, *constants, **_POINTWISE)


def _get_channel_count(value: ir.Value) -> int | None:
    channels = None if value.shape is None else value.shape[_CHANNEL_AXIS]
    return channels if isinstance(channels, int) else None


def _get_constant(value: ir.Value | None) -> NDArray[np.float32] | None:
    if value is None or value.const_value is None:
        return None
    return value.const_value.numpy()
