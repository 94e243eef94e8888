"""The branches that compute the mask prototypes."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn import functional

from segexport.network.blocks import Conv


class PrototypeBranch(nn.Module):
    """Maps [batch, channels, height, width] to [batch, prototypes, 2 * height, 2 * width]."""

    __call__: Callable[..., Tensor]

    def __init__(
        self, input_conv: Conv, upsample: nn.Module, hidden_conv: Conv, output_conv: Conv
    ) -> None:
        super().__init__()
        self.input_conv = input_conv
        self.upsample = upsample
        self.hidden_conv = hidden_conv
        self.output_conv = output_conv

    def merge_levels(self, levels: list[Tensor]) -> Tensor:
        """Return the input of `forward`, given the neck's feature maps (finest first)."""
        return levels[0]

    def forward(self, features: Tensor) -> Tensor:
        upsampled = self.upsample(self.input_conv(features))
        return self.output_conv(self.hidden_conv(upsampled))


class MultiLevelPrototypeBranch(PrototypeBranch):
    """YOLO26's branch, which first adds the coarser levels to the finest one."""

    def __init__(
        self,
        input_conv: Conv,
        upsample: nn.Module,
        hidden_conv: Conv,
        output_conv: Conv,
        lateral_convs: nn.ModuleList,
        fusion_conv: Conv,
    ) -> None:
        super().__init__(input_conv, upsample, hidden_conv, output_conv)
        self.lateral_convs = lateral_convs
        self.fusion_conv = fusion_conv

    def merge_levels(self, levels: list[Tensor]) -> Tensor:
        # Summed from the coarsest level, so that only one upsampling has a full-size output.
        upsampled: Tensor | None = None
        for conv, level in reversed(list(zip(self.lateral_convs, levels[1:], strict=True))):
            merged = conv(level) if upsampled is None else conv(level) + upsampled
            upsampled = functional.interpolate(merged, scale_factor=2.0)
        return levels[0] if upsampled is None else levels[0] + upsampled

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(self.fusion_conv(features))
