"""Helpers that create, merge and classify convolutions."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from segexport.network.blocks import Conv
from segexport.network.gelan import RepConv
from segexport.network.quantized import QuantizedConv2d


def fold_batch_norm(network: nn.Module) -> None:
    """Merge each `Conv` block's BatchNorm into its convolution, in place. Needs eval mode."""
    for block in list(network.modules()):
        if isinstance(block, Conv) and block.batch_norm is not None:
            if isinstance(block.conv, QuantizedConv2d):
                # Scaling a filter could otherwise round a tie in the other direction.
                block.conv.weight = nn.Parameter(block.conv.round_filters())
            block.conv = fuse_conv_bn_eval(block.conv, block.batch_norm)
            block.batch_norm = None


def merge_parallel_convs(network: nn.Module) -> None:
    """Replace each stock `RepConv` with one 3x3 `Conv`, in place. Fold BatchNorm first."""
    for parent in list(network.modules()):
        for name, block in parent.named_children():
            if isinstance(block, RepConv) and _can_merge(block):
                spatial = block.spatial_conv.conv
                pointwise = block.pointwise_conv.conv
                weight = spatial.weight + functional.pad(pointwise.weight, (1, 1, 1, 1))
                biases = [conv.bias for conv in (spatial, pointwise) if conv.bias is not None]
                bias = sum(biases, torch.zeros(len(weight)))
                parent.add_module(
                    name, Conv(create_conv(weight, bias, padding=1), block.activation)
                )


def _can_merge(block: RepConv) -> bool:
    return all(
        is_standard_conv(branch, kernel_size) and isinstance(branch.activation, nn.Identity)
        for branch, kernel_size in ((block.spatial_conv, 3), (block.pointwise_conv, 1))
    )


def create_conv(
    weight: Tensor, bias: Tensor | None, padding: int = 0, groups: int = 1
) -> nn.Conv2d:
    """Return a convolution with `weight` [out, in / groups, height, width] and `bias` [out]."""
    out_channels, group_channels, height, width = weight.shape
    in_channels = group_channels * groups
    conv = nn.Conv2d(
        in_channels, out_channels, (height, width), padding=padding, groups=groups, bias=False
    )
    conv.weight = nn.Parameter(weight.detach().contiguous())
    conv.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    return conv


def is_standard_conv(layer: nn.Module, kernel_size: int) -> bool:
    """Return whether `layer` is a square, ungrouped float convolution that preserves the size.

    A `Conv` block must have its BatchNorm folded and an activation without parameters, so that
    the activation can be applied to any subset of the channels.
    """
    if isinstance(layer, Conv):
        return (
            layer.batch_norm is None
            and not list(layer.activation.parameters())
            and is_standard_conv(layer.conv, kernel_size)
        )
    return (
        type(layer) is nn.Conv2d
        and layer.kernel_size == (kernel_size, kernel_size)
        and layer.padding == (kernel_size // 2, kernel_size // 2)
        and layer.padding_mode == "zeros"
        and layer.stride == (1, 1)
        and layer.dilation == (1, 1)
        and layer.groups == 1
    )
