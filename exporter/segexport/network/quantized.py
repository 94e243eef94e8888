"""The convolution of quantization-aware training, which is traced to Q/DQ nodes."""

from typing import Any

import torch
from torch import Tensor, nn

_INT8 = torch.iinfo(torch.int8)
# Gives a filter of zeros a positive scale.
_MIN_FILTER_MAGNITUDE = 1e-6


class QuantizedConv2d(nn.Conv2d):
    """Rounds its input and its filters to symmetric INT8, and convolves them in float32.

    The input's range is the trained scalar `amax`, and a filter's range its largest magnitude.
    """

    amax: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("amax", torch.ones(()))

    def round_filters(self) -> Tensor:
        """Return `weight`, with each filter rounded to whole multiples of its own scale."""
        magnitudes = self.weight.detach().abs().amax((1, 2, 3)).clamp(min=_MIN_FILTER_MAGNITUDE)
        # Through a list, so that tracing records constants.
        scales = torch.tensor((magnitudes / _INT8.max).tolist())
        zero_points = torch.zeros(self.out_channels, dtype=torch.int32)
        return torch.fake_quantize_per_channel_affine(
            self.weight, scales, zero_points, 0, _INT8.min, _INT8.max
        )

    def forward(self, input: Tensor) -> Tensor:
        scale = float(self.amax / _INT8.max)
        rounded = torch.fake_quantize_per_tensor_affine(input, scale, 0, _INT8.min, _INT8.max)
        output: Tensor = self._conv_forward(rounded, self.round_filters(), self.bias)
        return output


def is_quantized(network: nn.Module) -> bool:
    """Return whether any layer of `network` has trained INT8 scales."""
    return any(isinstance(layer, QuantizedConv2d) for layer in network.modules())
