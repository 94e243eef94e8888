"""A small file that declares a huge network is refused before it takes memory or time."""

import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

from segexport.checkpoint import load_checkpoint
from segexport.errors import CheckpointError, TrainingError
from segexport.train.architecture import build_network
from tests.exporter.pickles import create_library_model, save_library_checkpoint
from tests.support import ROOT, SAMPLE

PATH = Path("a.pt")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width_multiple: 0.125", "width_multiple: 20", "weights is over the limit of 500,000,000"),
        ("width_multiple: 0.125", "width_multiple: 1000", "limit of 65,536"),
        ("width_multiple: 0.125", "width_multiple: .inf", "infinity"),
        ("depth_multiple: 0.33", "depth_multiple: 1000000", "layers is over the limit of 10,000"),
        ("[None, 2, nearest]", "[None, 5000, nearest]", "larger than the"),
        ("[64, 6, 2, 2]", "[64, 6, 2, 50000]", "padding=50000"),
        ("[64, 6, 2, 2]", "[64, 6, 50000, 2]", "stride=.* limit of 128"),
    ],
)
def test_an_oversized_architecture_is_refused(old, new, message):
    Path("a.yaml").write_text((ROOT / "samples/parts.yaml").read_text().replace(old, new))
    with pytest.raises(TrainingError, match=message):
        build_network(Path("a.yaml"), 3)


def widen_layer(network):
    network.layers[1].conv.in_channels = network.layers[1].conv.out_channels = 60_000


def expand_weight(network):
    network.layers[1].conv.weight = nn.Parameter(torch.zeros(1).expand(60_000, 60_000, 3, 3))


def repeat_pooling(network):
    network.layers[9].pool_count = 10**9


def repeat_upsampling(network):
    network.layers[11] = nn.Sequential(*[nn.Upsample(scale_factor=2)] * 20)


@pytest.mark.parametrize(
    ("modify_network", "message"),
    [
        (widen_layer, "size mismatch"),
        (expand_weight, "weights is over the limit"),
        (repeat_pooling, "n=1000000000 of a SPPF"),
        (repeat_upsampling, "values per pixel"),
    ],
)
def test_a_checkpoint_that_declares_oversized_layers_is_refused(modify_network, message):
    network = load_checkpoint(SAMPLE).network
    modify_network(network)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(save_library_checkpoint({"model": create_library_model(network)}, PATH))


def test_layers_that_share_one_another_are_counted_at_each_use():
    model = create_library_model(load_checkpoint(SAMPLE).network)
    content = torch.load(SAMPLE)
    specs = content["network"]["children"]["layers"]["children"]
    for _ in range(40):
        model.model[1] = nn.Sequential(model.model[1], model.model[1])
        shared_children = {"0": specs["1"], "1": specs["1"]}
        specs["1"] = {
            "kind": "Sequential",
            "settings": {},
            "tensors": {},
            "children": shared_children,
        }
    torch.save(content, "native.pt")
    for path in (Path("native.pt"), save_library_checkpoint({"model": model}, PATH)):
        with pytest.raises(CheckpointError, match="layers is over the limit of 10,000"):
            load_checkpoint(path)


def test_a_native_file_that_declares_a_billion_classes_is_refused():
    content = torch.load(SAMPLE)
    content["network"]["children"]["head"]["settings"]["nc"] = 10**9
    torch.save(content, PATH)
    with pytest.raises(CheckpointError, match=r"nc=1000000000 .* limit of 65,536\.$"):
        load_checkpoint(PATH)


@pytest.mark.parametrize(
    ("pickled", "message"),
    [(b"Nr\xff\xff\xff\x7f.", "index is out of range"), (bytes(10**6), "claims to hold")],
    ids=["memo", "zip"],
)
def test_a_pickle_that_requests_excessive_memory_is_refused(pickled, message):
    with zipfile.ZipFile(PATH, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", pickled)
    with pytest.raises(CheckpointError, match=message):
        load_checkpoint(PATH)
