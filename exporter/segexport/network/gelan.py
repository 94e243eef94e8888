"""The blocks that only YOLOv9 has. Feature maps are float32 [batch, channels, height, width]."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from segexport.network.blocks import Conv


class RepConv(nn.Module):
    """The activation of the sum of a 3x3 and a 1x1 convolution, which a rewrite merges."""

    def __init__(self, spatial_conv: Conv, pointwise_conv: Conv, activation: nn.Module) -> None:
        super().__init__()
        self.spatial_conv = spatial_conv
        self.pointwise_conv = pointwise_conv
        self.activation = activation

    def forward(self, features: Tensor) -> Tensor:
        linear = self.spatial_conv(features) + self.pointwise_conv(features)
        output: Tensor = self.activation(linear)
        return output


class ADown(nn.Module):
    """Smooths a map, then downsamples half its channels by convolution and half by max-pooling."""

    def __init__(self, strided_conv: Conv, pooled_conv: Conv) -> None:
        super().__init__()
        self.strided_conv = strided_conv
        self.pooled_conv = pooled_conv

    def forward(self, features: Tensor) -> Tensor:
        # Split before smoothing, so that a layout rewrite can merge the split into its producer.
        halves = torch.split(features, self.strided_conv.conv.in_channels, dim=1)
        first, second = (functional.avg_pool2d(half, kernel_size=2, stride=1) for half in halves)
        pooled = functional.max_pool2d(second, kernel_size=3, stride=2, padding=1)
        return torch.cat([self.strided_conv(first), self.pooled_conv(pooled)], dim=1)


class CBLinear(nn.Module):
    """Projects a level of the first backbone to one map for each `CBFuse` of the second."""

    def __init__(self, conv: nn.Conv2d, split_sizes: list[int]) -> None:
        super().__init__()
        self.conv = conv
        self.split_sizes = split_sizes

    def forward(self, features: Tensor) -> list[Tensor]:
        return list(torch.split(self.conv(features), self.split_sizes, dim=1))


class CBFuse(nn.Module):
    """Adds one map of each `CBLinear`, selected by `map_indices`, to the last input."""

    def __init__(self, map_indices: list[int]) -> None:
        super().__init__()
        self.map_indices = map_indices

    def forward(self, inputs: list[Tensor]) -> Tensor:
        *projections, output = inputs
        size = output.shape[2:]
        for maps, index in zip(projections, self.map_indices, strict=True):
            if maps[index].shape[1] != output.shape[1]:
                raise ValueError("the inputs of a CBFuse have different channel counts")
            output = output + functional.interpolate(maps[index], size)
        return output
