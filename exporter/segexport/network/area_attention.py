"""The blocks that only YOLO12 has. Feature maps are float32 [batch, channels, height, width]."""

import torch
from torch import Tensor, nn

from segexport.network.blocks import Conv


class AreaAttention(nn.Module):
    """Multi-head self-attention within each of `area_count` equal runs of cells, in row order.

    For each head, `qkv_conv` computes the queries, keys and values, with equal channel counts.
    """

    def __init__(
        self,
        qkv_conv: Conv,
        output_conv: Conv,
        position_conv: Conv,
        head_count: int,
        area_count: int,
    ) -> None:
        super().__init__()
        self.qkv_conv = qkv_conv
        self.output_conv = output_conv
        self.position_conv = position_conv
        self.head_count = head_count
        self.area_count = area_count

    def compute_qkv(self, features: Tensor) -> list[Tensor]:
        """Return the scaled queries, the keys and the values, each as a feature map."""
        channels = self.position_conv.conv.in_channels
        head_channels = channels // self.head_count
        batch, _, height, width = features.shape
        qkv = self.qkv_conv(features).reshape(batch, self.head_count, 3 * head_channels, -1)
        queries, keys, values = (
            part.reshape(batch, channels, height, width)
            for part in torch.split(qkv, head_channels, dim=2)
        )
        return [queries * head_channels**-0.5, keys, values]

    def forward(self, features: Tensor) -> Tensor:
        head_channels = self.position_conv.conv.in_channels // self.head_count
        feature_maps = self.compute_qkv(features)
        shape = (features.shape[0], self.head_count, head_channels, self.area_count, -1)
        # Each is [batch, heads, areas, channels, cells].
        queries, keys, values = (part.reshape(shape).transpose(2, 3) for part in feature_maps)
        weights = (queries.transpose(3, 4) @ keys).softmax(4)
        attended = (values @ weights.transpose(3, 4)).transpose(2, 3)
        value_map = feature_maps[-1]
        return self.output_conv(attended.reshape_as(value_map) + self.position_conv(value_map))


class A2C2f(nn.Module):
    """`output_conv` reads the outputs of `input_conv` and of every block in a chain.

    With `residual_gain` [channels], the result is scaled by it and added to the input.
    """

    residual_gain: Tensor | None

    def __init__(
        self,
        input_conv: Conv,
        output_conv: Conv,
        blocks: nn.ModuleList,
        residual_gain: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.input_conv = input_conv
        self.output_conv = output_conv
        self.blocks = blocks
        self.register_buffer("residual_gain", residual_gain)

    def forward(self, features: Tensor) -> Tensor:
        feature_maps = [self.input_conv(features)]
        for block in self.blocks:
            feature_maps.append(block(feature_maps[-1]))
        output = self.output_conv(torch.cat(feature_maps, dim=1))
        if self.residual_gain is None:
            return output
        return features + output * self.residual_gain[:, None, None]
