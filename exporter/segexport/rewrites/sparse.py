"""Convolutions at selected cells of one image's feature map, as gathers and matrix products.

A `cell_mask` is float32 [1, 1, height, width], with 1 at the selected cells and 0 elsewhere.
Gathered values are in row-major order.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from segexport.network.blocks import Conv


def include_first_cell(cell_mask: Tensor) -> Tensor:
    """Return `cell_mask` with its first cell selected, because Reshape fails on an empty tensor."""
    return torch.cat([torch.ones(1), cell_mask.flatten()[1:]]).reshape_as(cell_mask)


def get_cell_coordinates(cell_mask: Tensor) -> Tensor:
    """Return the (x, y) of each selected cell: float32 [2, cells]."""
    return cell_mask.nonzero().T[[3, 2]].float()


def gather_cells(level: Tensor, cell_mask: Tensor) -> Tensor:
    """Return the selected cells of `level` [1, channels, height, width] as [1, channels, cells]."""
    # Transposing the whole map to rows first would cost more than this strided gather.
    flattened = level.reshape(1, int(level.shape[1]), -1)
    return flattened[:, :, cell_mask.flatten().nonzero().T[0]]


class PatchConv(nn.Module):
    """Parallel convolutions with one activation: [patches, taps * channels] to [patches, outputs].

    With `shares_input` each convolution reads all the channels; otherwise its own slice of them.
    """

    __call__: Callable[..., Tensor]

    def __init__(self, layers: Sequence[nn.Module], shares_input: bool = True) -> None:
        super().__init__()
        convs = [
            cast(nn.Conv2d, layer.conv if isinstance(layer, Conv) else layer) for layer in layers
        ]
        weights_by_tap = zip(*(conv.weight.flatten(2).unbind(2) for conv in convs), strict=True)
        matrices = [
            torch.cat(weights) if shares_input else torch.block_diag(*weights)  # type: ignore[no-untyped-call]
            for weights in weights_by_tap
        ]
        biases = [
            torch.zeros(conv.out_channels) if conv.bias is None else conv.bias for conv in convs
        ]
        self.weight = nn.Parameter(torch.cat(matrices, dim=1))
        self.bias = nn.Parameter(torch.cat(biases))
        self.activation = layers[0].activation if isinstance(layers[0], Conv) else nn.Identity()

    def forward(self, patches: Tensor) -> Tensor:
        output: Tensor = self.activation(functional.linear(patches, self.weight, self.bias))
        return output


class SparseBranches(nn.Module):
    """Parallel branches of two 3x3 convolutions and a 1x1 one, evaluated at the selected cells.

    Each layer runs once at each cell that the next layer reads. The output is [cells, channels].
    """

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        first, second, third = zip(*(branch.children() for branch in branches), strict=True)
        self.spatial_convs = nn.ModuleList(
            [PatchConv(first), PatchConv(second, shares_input=False)]
        )
        self.output_conv = PatchConv(third, shares_input=False)
        # 5x5 kernels that dilate a mask by 2, 1 and 0 cells: the inputs of the three layers.
        kernels = [
            functional.pad(torch.ones(1, size, size), [(5 - size) // 2] * 4) for size in (5, 3, 1)
        ]
        self.dilation_kernels = nn.Parameter(torch.stack(kernels))

    def forward(self, level: Tensor, cell_mask: Tensor) -> Tensor:
        # Dilated by convolution, because OpenVINO's MaxPool is slow on one channel. The masks are
        # integers, because a backend may compute floats in BF16, which cannot count past 256.
        masks = (functional.conv2d(cell_mask, self.dilation_kernels, padding=2) > 0.5).long()
        rows = gather_cells(level, masks[:, 0])[0].T
        masks = functional.pad(masks, (1, 1, 1, 1))
        taps = torch.arange(9)
        tap_offsets = (taps // 3 - 1) * masks.shape[3] + (taps % 3 - 1)
        masks = masks.reshape(3, -1)
        # Each selected cell's index in `rows`, from 1. Index 0 is the convolution's zero padding.
        row_indices = masks.cumsum(1) * masks
        for depth, conv in enumerate(self.spatial_convs):
            patch_indices = row_indices[depth][masks[depth + 1].nonzero() + tap_offsets]
            padded_rows = functional.pad(rows, (0, 0, 1, 0))
            rows = conv(padded_rows[patch_indices].flatten(1))
        return self.output_conv(rows)
