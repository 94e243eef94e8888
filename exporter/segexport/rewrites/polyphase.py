"""Polyphase decomposition of the prototype branch, which avoids convolving an upsampled map.

After a 2x upsampling, the four pixels (phases) around a cell corner depend only on the four cells
that meet there. So a 3x3 convolution of the upsampled map equals a 2x2 convolution of its source,
with one set of filters per phase: 4/9 of the multiplications. The outermost corners produce one
extra pixel on each side, which is cropped.
"""

from itertools import product

import torch
from torch import Tensor, nn

from segexport.network.blocks import Conv
from segexport.network.prototypes import PrototypeBranch
from segexport.rewrites.convs import create_conv, is_standard_conv

_PHASE_COUNT = 4


def apply_polyphase_upsampling(branch: PrototypeBranch) -> None:
    """Rewrite `branch` in place if it has the stock layers with BatchNorm folded; else leave it."""
    if (
        _is_blockwise_upsampling(branch.upsample)
        and is_standard_conv(branch.hidden_conv, kernel_size=3)
        and is_standard_conv(branch.output_conv, kernel_size=1)
    ):
        branch.upsample = PolyphaseUpsample(branch)
        branch.add_module("hidden_conv", nn.Identity())
        branch.add_module("output_conv", nn.Identity())


class PolyphaseUpsample(nn.Module):
    """A branch's `upsample`, `hidden_conv` and `output_conv`, with the phases interleaved last."""

    def __init__(self, branch: PrototypeBranch) -> None:
        super().__init__()
        upsample = branch.upsample
        hidden = branch.hidden_conv.conv
        self.bias_conv: nn.Conv2d | None = None
        if isinstance(upsample, nn.ConvTranspose2d):
            upsample_weight: Tensor = upsample.weight
            if upsample.bias is not None:
                # The zero padding excludes this bias, so it is convolved as a padded map of ones.
                bias_weight = upsample.bias[None, :, None, None].expand(1, -1, 2, 2)
                self.bias_conv = _create_polyphase_conv(hidden.weight, bias_weight)
        else:
            upsample_weight = torch.eye(hidden.in_channels)[:, :, None, None].expand(-1, -1, 2, 2)
        self.hidden_conv = _create_polyphase_conv(hidden.weight, upsample_weight, hidden.bias)
        self.activation = branch.hidden_conv.activation

        output = branch.output_conv.conv
        weight = output.weight.repeat(_PHASE_COUNT, 1, 1, 1)
        bias = None if output.bias is None else output.bias.repeat(_PHASE_COUNT)
        grouped_conv = create_conv(weight, bias, groups=_PHASE_COUNT)
        self.output_conv = Conv(grouped_conv, branch.output_conv.activation)
        self.prototype_count = output.out_channels

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.hidden_conv(features)
        if self.bias_conv is not None:
            ones = features[:, :1] * 0 + 1
            hidden = hidden + self.bias_conv(ones)
        phases = self.output_conv(self.activation(hidden))
        # Interleaved with channels last, which copies whole rows: twice as fast as DepthToSpace.
        batch, _, height, width = phases.shape
        count = self.prototype_count
        blocks = phases.permute(0, 2, 3, 1).reshape(batch, height, width, 2, 2 * count)
        pixels = blocks.transpose(2, 3).reshape(batch, 2 * height, 2 * width, count)
        return pixels[:, 1:-1, 1:-1].permute(0, 3, 1, 2)


def _create_polyphase_conv(
    weight: Tensor, upsample_weight: Tensor, bias: Tensor | None = None
) -> nn.Conv2d:
    """Compose a transposed convolution [in, mid, 2, 2] with a convolution [out, mid, 3, 3].

    The result has 4 * out channels, ordered by phase row, phase column and channel.
    """
    filters = torch.zeros(2, 2, len(weight), len(upsample_weight), 2, 2, dtype=torch.float64)
    for phase_y, phase_x, tap_y, tap_x in product(range(2), range(2), range(3), range(3)):
        # The source cell that this tap reads, and the pixel within that cell's 2x2 block.
        cell_y, pixel_y = divmod(phase_y + tap_y, 2)
        cell_x, pixel_x = divmod(phase_x + tap_x, 2)
        tap_weight = weight[:, :, tap_y, tap_x].double()
        pixel_weight = upsample_weight[:, :, pixel_y, pixel_x].double()
        filters[phase_y, phase_x, :, :, cell_y, cell_x] += tap_weight @ pixel_weight.T
    phase_bias = None if bias is None else bias.repeat(_PHASE_COUNT)
    return create_conv(filters.flatten(0, 2).float(), phase_bias, padding=1)


def _is_blockwise_upsampling(layer: nn.Module) -> bool:
    """Return whether `layer` expands each cell to a 2x2 block that depends on that cell only."""
    if isinstance(layer, nn.Upsample):
        return layer.mode == "nearest" and layer.scale_factor == 2
    return (
        isinstance(layer, nn.ConvTranspose2d)
        and layer.kernel_size == (2, 2)
        and layer.stride == (2, 2)
        and layer.dilation == (1, 1)
        and layer.padding == (0, 0)
        and layer.output_padding == (0, 0)
        and layer.groups == 1
    )
