"""Each rewrite is exact, borders included."""

import copy

import numpy as np
import onnx_ir as ir
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from segexport.checkpoint import load_checkpoint
from segexport.graph.trace import trace_module
from segexport.network.blocks import Bottleneck, C2f, Conv
from segexport.network.heads import AnchorFreeHead
from segexport.network.model import Network
from segexport.network.prototypes import MultiLevelPrototypeBranch, PrototypeBranch
from segexport.rewrites.convs import fold_batch_norm
from segexport.rewrites.polyphase import apply_polyphase_upsampling
from segexport.rewrites.pruning import Backbone, PrunedHead, can_prune_head
from segexport.rewrites.sparse import SparseBranches, include_first_cell
from segrun.backends import import_onnxruntime
from tests.support import SAMPLE

SEEDS = st.integers(0, 2**31)
MAP_SIZES = st.integers(1, 9)


def create_conv(in_channels, out_channels, kernel_size=1, stride=1):
    layer = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
    nn.init.kaiming_normal_(layer.weight)
    return Conv(layer, nn.SiLU())


@given(SEEDS, MAP_SIZES, MAP_SIZES, st.booleans())
def test_polyphase_upsampling_is_exact(seed, height, width, is_transposed):
    torch.manual_seed(seed)
    upsample = nn.ConvTranspose2d(5, 5, 2, 2) if is_transposed else nn.Upsample(scale_factor=2)
    prototype_branch = PrototypeBranch(
        create_conv(3, 5, 3), upsample, create_conv(5, 4, 3), create_conv(4, 2)
    )
    x = torch.randn(2, 3, height, width)
    expected = prototype_branch(x)
    apply_polyphase_upsampling(prototype_branch)
    assert prototype_branch.upsample is not upsample
    torch.testing.assert_close(prototype_branch(x), expected, atol=1e-5, rtol=1e-5)


def test_bilinear_upsampling_is_not_rewritten():
    upsample = nn.Upsample(scale_factor=2, mode="bilinear")
    prototype_branch = PrototypeBranch(
        create_conv(3, 5, 3), upsample, create_conv(5, 4, 3), create_conv(4, 2)
    )
    apply_polyphase_upsampling(prototype_branch)
    assert prototype_branch.upsample is upsample


def test_batch_norm_folding_is_exact():
    network = load_checkpoint(SAMPLE).network
    images = torch.rand(1, 3, 64, 64)
    folded = copy.deepcopy(network)
    fold_batch_norm(folded)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in folded.modules())
    torch.testing.assert_close(folded(images), network(images), atol=1e-3, rtol=1e-4)


@given(SEEDS, MAP_SIZES, MAP_SIZES, st.floats(0, 1))
@torch.no_grad()
def test_sparse_branches_equal_the_dense_ones_at_their_cells(seed, height, width, fraction):
    torch.manual_seed(seed)
    branches = [
        nn.Sequential(create_conv(3, 6, 3), create_conv(6, 5, 3), nn.Conv2d(5, 4, 1)),
        nn.Sequential(create_conv(3, 2, 3), create_conv(2, 7, 3), nn.Conv2d(7, 1, 1, bias=False)),
    ]
    level = torch.randn(1, 3, height, width)
    cell_mask = include_first_cell((torch.rand(1, 1, height, width) < fraction).float())
    dense = torch.cat([branch(level) for branch in branches], 1)[0].permute(1, 2, 0)
    rows = SparseBranches(*branches)(level, cell_mask)
    torch.testing.assert_close(rows, dense[cell_mask[0, 0] > 0], atol=1e-4, rtol=1e-4)


def create_anchor_free_network():
    def create_branches(out_channels):
        return nn.ModuleList(
            nn.Sequential(create_conv(4, 6, 3), create_conv(6, 6, 3), nn.Conv2d(6, out_channels, 1))
            for _ in range(2)
        )

    upsample = nn.ConvTranspose2d(4, 4, 2, 2)
    prototype_branch = MultiLevelPrototypeBranch(
        create_conv(4, 4, 3),
        upsample,
        create_conv(4, 4, 3),
        create_conv(4, 2),
        nn.ModuleList([create_conv(4, 4)]),
        create_conv(4, 4, 3),
    )
    head = AnchorFreeHead(
        create_branches(8),
        create_branches(3),
        create_branches(2),
        prototype_branch,
        [8, 16],
        3,
        2,
        2,
    )
    return Network(
        nn.ModuleList([create_conv(3, 4, 9, 8), create_conv(4, 4, 3, 2)]), [-1, -1, [0, 1]], head
    )


def test_branches_with_different_activations_are_not_pruned():
    head = create_anchor_free_network().head
    apply_polyphase_upsampling(head.prototype_branch)
    assert can_prune_head(head)
    head.coefficient_branches[1][0].activation = nn.ReLU()
    assert not can_prune_head(head)


@settings(max_examples=40)
@given(SEEDS, MAP_SIZES, MAP_SIZES, st.sampled_from([0, 1, 3, 20, 10**6]))
@torch.no_grad()
def test_the_pruned_head_gives_the_passing_rows_and_their_prototypes(seed, height, width, count):
    torch.manual_seed(seed)
    network = create_anchor_free_network()
    images = torch.randn(1, 3, 16 * height, 16 * width)
    detections, prototypes = network(images)
    rows = detections[0].T
    scores = detections[0, 4:7].amax(0)
    conf = scores.topk(min(count, len(scores))).values[-1] if count else torch.tensor(1.0)
    apply_polyphase_upsampling(network.head.prototype_branch)
    _, *backbone_outputs = Backbone(network)(images, conf, torch.tensor(0.0))
    pruned_detections, pruned_prototypes = PrunedHead(network.head)(*backbone_outputs)

    assert pruned_detections.shape[2] <= (scores >= 0.999 * conf).sum() + 2
    for row in rows[scores >= conf]:
        assert (pruned_detections[0].T - row).abs().amax(1).min() < 1e-3
        start = ((row[:2] - row[2:4] / 2) / 4 - 0.5).floor().clamp(min=0).int()
        stop = ((row[:2] + row[2:4] / 2) / 4 - 0.5).floor().int() + 2
        window = np.s_[..., start[1] : stop[1], start[0] : stop[0]]
        torch.testing.assert_close(
            pruned_prototypes[window], prototypes[window], atol=1e-4, rtol=1e-4
        )


@torch.no_grad()
def test_an_infinite_reach_gives_all_the_prototypes():
    torch.manual_seed(0)
    network = create_anchor_free_network()
    images = torch.randn(1, 3, 96, 64)
    detections, prototypes = network(images)
    apply_polyphase_upsampling(network.head.prototype_branch)
    conf = detections[0, 4:7].max()
    _, *backbone_outputs = Backbone(network)(images, conf, torch.tensor(np.inf))
    torch.testing.assert_close(
        PrunedHead(network.head)(*backbone_outputs)[1], prototypes, atol=1e-4, rtol=1e-4
    )


class Neck(nn.Module):
    def __init__(self):
        super().__init__()
        self.downsample = create_conv(3, 5, 3, 2)
        self.block = C2f(
            create_conv(8, 6),
            create_conv(9, 4),
            nn.ModuleList([Bottleneck(create_conv(3, 3, 3), create_conv(3, 3, 3), True)]),
        )

    def forward(self, x):
        upsampled = nn.functional.interpolate(self.downsample(x), scale_factor=2)
        return [self.block(torch.cat([upsampled, x], 1))]


@pytest.mark.parametrize("size", [(2, 2), (6, 10)])
def test_layout_rewrites_are_exact(size):
    torch.manual_seed(0)
    neck = Neck()
    x = torch.randn(2, 3, *size)
    dynamic_axes = {name: {0: "n", 2: "h", 3: "w"} for name in "xy"}
    model = ir.to_proto(trace_module(neck, {"x": torch.zeros(1, 3, 4, 4)}, ["y"], dynamic_axes, 17))
    operators = [node.op_type for node in model.graph.node]
    assert "Split" not in operators
    assert operators.count("Concat") == 1
    session = import_onnxruntime().InferenceSession(model.SerializeToString())
    [y] = session.run(None, {"x": x.numpy()})
    np.testing.assert_allclose(y, neck(x)[0].detach(), atol=1e-5)
