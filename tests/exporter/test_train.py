import re
from pathlib import Path

import numpy as np
import pytest
import torch

from samples.make_scenes import write_dataset
from segexport.checkpoint import load_checkpoint
from segexport.errors import TrainingError
from segexport.labels import read_labels
from segexport.train.architecture import build_network, replace_classes
from segexport.train.assign import assign_targets
from segexport.train.batches import BatchLoader
from segexport.train.loss import compute_losses
from tests.support import ROOT, SAMPLE, run_command

ARCHITECTURE = ROOT / "samples/parts.yaml"


def test_the_loss_equals_the_reference(data):
    reference = np.load(data / "reference/yolov5n-seg-loss.npz")
    images, targets, index_maps = (
        torch.tensor(reference[key]) for key in ("images", "targets", "masks")
    )
    network = load_checkpoint(data / "models/yolov5n-seg.pt").network
    terms = compute_losses(
        network.head, network.extract_features(images / 255), targets, index_maps
    )
    for name in ("box", "mask", "objectness", "classes"):
        assert terms[name].item() == pytest.approx(reference[name], rel=1e-3)


def test_a_batch_without_targets_trains_objectness_only():
    network = load_checkpoint(SAMPLE).network
    terms = compute_losses(
        network.head,
        network.extract_features(torch.rand(1, 3, 64, 64)),
        torch.zeros(0, 6),
        torch.zeros(1, 16, 16),
    )
    assert [name for name, term in terms.items() if term > 0] == ["objectness"]


def test_a_target_takes_fitting_anchors_in_its_three_nearest_cells():
    assignments = assign_targets(
        torch.tensor([[0.32, 0.57, 0.2, 0.2]]), torch.tensor([[0.4, 2], [2, 3]]), (10, 10)
    )
    assert assignments.anchor_indices.tolist() == [1, 1, 1]
    assert assignments.cells.tolist() == [[3, 5], [2, 5], [3, 6]]
    assert assignments.boxes[1].tolist() == pytest.approx([1.2, 0.7, 2, 2])


def test_augmented_masks_stay_in_their_boxes():
    dataset = read_labels(write_dataset(Path("set"), 4, seed=3), split="train")
    [(images, targets, index_maps)] = BatchLoader(dataset, (320, 320), 32, 4, 3).iterate_epoch(
        np.random.default_rng(0)
    )
    assert images.shape == (4, 3, 256, 320)
    assert len(targets) > 15
    for image in range(4):
        for map_value, (_, _, x, y, w, h) in enumerate(targets[targets[:, 0] == image].tolist(), 1):
            cells = (index_maps[image] == map_value).nonzero() + 0.5
            assert (
                (cells - torch.tensor([y * 64, x * 80])).abs()
                <= torch.tensor([h * 32, w * 40]) + 0.5
            ).all()


def test_new_classes_keep_the_weights_of_common_classes():
    images = torch.rand(1, 3, 64, 64)
    old, _ = load_checkpoint(SAMPLE).network(images)
    new, _ = replace_classes(
        load_checkpoint(SAMPLE).network, ["washer", "nut", "bolt"], ["bolt", "screw"]
    )(images)
    torch.testing.assert_close(
        new[..., [0, 1, 2, 3, 4, 5, -1]], old[..., [0, 1, 2, 3, 4, 7, -1]], atol=1e-3, rtol=1e-4
    )


def test_an_architecture_with_other_layers_is_refused():
    Path("a.yaml").write_text(ARCHITECTURE.read_text().replace("SPPF", "Ghost"))
    with pytest.raises(TrainingError, match="Ghost"):
        build_network(Path("a.yaml"), 3)


def test_training_lowers_the_loss_and_saves_a_checkpoint():
    data = write_dataset(Path("set"), 8, seed=3)
    process = run_command("segtrain", data, "--model", ARCHITECTURE, "--epochs", 12, "--imgsz", 128)
    epoch_losses = [
        sum(map(float, re.findall(r"\d\.\d{4}", line))) for line in process.stderr.splitlines()[1:]
    ]
    assert len(epoch_losses) == 12
    assert epoch_losses[-1] < 0.95 * epoch_losses[0]
    checkpoint = load_checkpoint(Path("trained.pt"))
    assert (checkpoint.names, checkpoint.imgsz) == (["washer", "nut", "bolt"], (128, 128))
    assert (
        "is an input"
        in run_command(
            "segtrain", data, "--model", "trained.pt", "-o", "trained.pt", status=2
        ).stderr
    )
