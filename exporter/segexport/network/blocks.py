"""The blocks of the backbones and necks. Feature maps are float32 [batch, channels, height, width].

Each constructor takes finished child layers, so channel counts, depths and activations all come
from the checkpoint. The classes have the names that the YOLO literature uses; `spec.py` maps
their arguments to the names in a checkpoint.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn


class Conv(nn.Module):
    """A convolution, a BatchNorm (None once folded into the convolution) and an activation."""

    __call__: Callable[..., Tensor]

    def __init__(
        self, conv: nn.Conv2d, activation: nn.Module, batch_norm: nn.BatchNorm2d | None = None
    ) -> None:
        super().__init__()
        self.conv = conv
        self.batch_norm = batch_norm
        self.activation = activation

    def forward(self, features: Tensor) -> Tensor:
        features = self.conv(features)
        if self.batch_norm is not None:
            features = self.batch_norm(features)
        output: Tensor = self.activation(features)
        return output


class Concat(nn.Module):
    """Concatenates feature maps along the channel axis."""

    def forward(self, feature_maps: list[Tensor]) -> Tensor:
        return torch.cat(feature_maps, dim=1)


class Bottleneck(nn.Module):
    """Two convolutions, with a residual connection if `has_shortcut`."""

    def __init__(self, first_conv: Conv, second_conv: Conv, has_shortcut: bool) -> None:
        super().__init__()
        self.first_conv = first_conv
        self.second_conv = second_conv
        self.has_shortcut = has_shortcut

    def forward(self, features: Tensor) -> Tensor:
        output = self.second_conv(self.first_conv(features))
        return output + features if self.has_shortcut else output


class C3(nn.Module):
    """A cross-stage partial block: half the channels pass through `blocks`, half bypass them."""

    def __init__(
        self, main_conv: Conv, bypass_conv: Conv, output_conv: Conv, blocks: nn.Sequential
    ) -> None:
        super().__init__()
        self.main_conv = main_conv
        self.bypass_conv = bypass_conv
        self.output_conv = output_conv
        self.blocks = blocks

    def forward(self, features: Tensor) -> Tensor:
        main = self.blocks(self.main_conv(features))
        bypass = self.bypass_conv(features)
        return self.output_conv(torch.cat([main, bypass], dim=1))


class C2(nn.Module):
    """Like C3, but one convolution computes both halves."""

    def __init__(
        self, input_conv: Conv, output_conv: Conv, blocks: nn.Sequential | nn.ModuleList
    ) -> None:
        super().__init__()
        self.input_conv = input_conv
        self.output_conv = output_conv
        self.blocks = blocks

    def compute_halves(self, features: Tensor) -> list[Tensor]:
        """Apply `input_conv`, and split its output channels in two."""
        half_channels = self.input_conv.conv.out_channels // 2
        return list(torch.split(self.input_conv(features), half_channels, dim=1))

    def forward(self, features: Tensor) -> Tensor:
        main, bypass = self.compute_halves(features)
        return self.output_conv(torch.cat([self.blocks(main), bypass], dim=1))


class C2f(C2):
    """Like C2, but `output_conv` reads the output of every block."""

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = self.compute_halves(features)
        for block in self.blocks:
            feature_maps.append(block(feature_maps[-1]))
        return self.output_conv(torch.cat(feature_maps, dim=1))


class SPPF(nn.Module):
    """Spatial pyramid pooling: concatenates the input and `pool_count` successive max-pools."""

    def __init__(
        self,
        input_conv: Conv,
        output_conv: Conv,
        pool: nn.Module,
        pool_count: int = 3,
        has_shortcut: bool = False,
    ) -> None:
        super().__init__()
        self.input_conv = input_conv
        self.output_conv = output_conv
        self.pool = pool
        self.pool_count = pool_count
        self.has_shortcut = has_shortcut

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = [self.input_conv(features)]
        for _ in range(self.pool_count):
            feature_maps.append(self.pool(feature_maps[-1]))
        output = self.output_conv(torch.cat(feature_maps, dim=1))
        return output + features if self.has_shortcut else output


class Attention(nn.Module):
    """Multi-head self-attention over all cells, with a convolutional position encoding."""

    def __init__(
        self,
        qkv_conv: Conv,
        output_conv: Conv,
        position_conv: Conv,
        head_count: int,
        key_channels: int,
        scale: float,
    ) -> None:
        super().__init__()
        self.qkv_conv = qkv_conv
        self.output_conv = output_conv
        self.position_conv = position_conv
        self.head_count = head_count
        self.key_channels = key_channels
        self.scale = scale

    def forward(self, features: Tensor) -> Tensor:
        value_channels = self.position_conv.conv.in_channels // self.head_count
        split_sizes = [self.key_channels, self.key_channels, value_channels]
        qkv = self.qkv_conv(features)
        qkv = qkv.reshape(features.shape[0], self.head_count, sum(split_sizes), -1)
        queries, keys, values = torch.split(qkv, split_sizes, dim=2)
        weights = ((queries * self.scale).transpose(2, 3) @ keys).softmax(3)
        attended = (values @ weights.transpose(2, 3)).reshape_as(features)
        return self.output_conv(attended + self.position_conv(values.reshape_as(features)))


class PSABlock(nn.Module):
    """Attention, then a feed-forward network, each with a residual connection if `has_shortcut`."""

    def __init__(
        self, attention: Attention, feed_forward: nn.Sequential, has_shortcut: bool
    ) -> None:
        super().__init__()
        self.attention = attention
        self.feed_forward = feed_forward
        self.has_shortcut = has_shortcut

    def forward(self, features: Tensor) -> Tensor:
        for layer in (self.attention, self.feed_forward):
            output = layer(features)
            features = output + features if self.has_shortcut else output
        return features


class C2PSA(C2):
    """Like C2, but the second half of the channels passes through the attention `blocks`."""

    def forward(self, features: Tensor) -> Tensor:
        bypass, main = self.compute_halves(features)
        return self.output_conv(torch.cat([bypass, self.blocks(main)], dim=1))
