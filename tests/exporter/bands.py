from pathlib import Path

import torch
from torch import nn

from segexport.checkpoint import load_checkpoint, save_checkpoint
from tests.support import SAMPLE


def write_multiband_checkpoint(band_count):
    """Save the sample for `band_count` bands. Those after the third get small random weights."""
    checkpoint = load_checkpoint(SAMPLE)
    stem = checkpoint.network.layers[0].conv
    if band_count == 1:
        weight = stem.weight.sum(1, keepdim=True)
    else:
        torch.manual_seed(0)
        noise = torch.randn(len(stem.weight), max(band_count - 3, 0), *stem.kernel_size)
        weight = torch.cat([stem.weight, 0.05 / band_count * noise], 1)[:, :band_count]
    stem.weight = nn.Parameter(weight)
    stem.in_channels = band_count
    path = Path("bands.pt")
    save_checkpoint(checkpoint, path)
    return path
