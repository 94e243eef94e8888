"""The training loop."""

import logging
import math
import time
from collections import defaultdict
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR

from segexport.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from segexport.errors import TrainingError
from segexport.labels import read_labels
from segexport.network.heads import AnchorHead
from segexport.network.model import Network
from segexport.train.architecture import build_network, replace_classes
from segexport.train.batches import BatchLoader
from segexport.train.loss import compute_losses
from segrun.commands import show_progress
from segrun.options import DEFAULT_SIZE, Size, parse_size
from segrun.pipeline import round_size_to_stride

log = logging.getLogger(__name__)

_SEED = 0
_LEARNING_RATE_FROM_SCRATCH = 6e-3
_LEARNING_RATE_FINE_TUNING = 1.5e-3
_FINAL_LEARNING_RATE_FRACTION = 0.02
_WARMUP_FRACTION = 0.05
_WEIGHT_DECAY = 0.02
_MAX_GRADIENT_NORM = 10


def train_model(
    data_path: Path, model_path: Path, output: Path, epoch_count: int, imgsz: Size | None = None
) -> None:
    """Train a checkpoint or an architecture YAML, and save it to `output` after each epoch.

    Raises LabelError, CheckpointError, or TrainingError if the model is unsupported or diverges.
    """
    torch.manual_seed(_SEED)
    rng = np.random.default_rng(_SEED)
    dataset = read_labels(data_path, split="train")
    network, default_size, learning_rate = _load_network(model_path, dataset.names)
    head = cast(AnchorHead, network.head)
    stride = max(head.strides)
    size = round_size_to_stride(default_size if imgsz is None else parse_size(imgsz), stride)
    checkpoint = Checkpoint(network, dataset.names, size, head.family, stride)
    # The prototypes have twice the resolution of the finest level.
    loader = BatchLoader(dataset, size, stride, head.strides[0] // 2, checkpoint.channels)
    network.train().requires_grad_().to(memory_format=torch.channels_last)
    optimizer = _create_optimizer(network, learning_rate)
    scheduler = _create_scheduler(optimizer, epoch_count * len(loader))

    message = "Training on %d images of %d classes at %dx%d."
    log.info(message, len(dataset.samples), head.class_count, *size)
    for epoch in range(1, epoch_count + 1):
        start_time = time.perf_counter()
        mean_terms: dict[str, float] = defaultdict(float)
        for batch in show_progress(loader.iterate_epoch(rng), len(loader), f"Epoch {epoch}"):
            images = batch.images.contiguous(memory_format=torch.channels_last)
            features = network.extract_features(images)
            terms = compute_losses(head, features, batch.targets, batch.index_maps)
            loss = torch.stack(list(terms.values())).sum()
            if not loss.isfinite():
                raise TrainingError(f"Training diverged in epoch {epoch}; that epoch is not saved.")
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
            optimizer.step()
            scheduler.step()
            for name, term in terms.items():
                mean_terms[name] += term.item() / len(loader)
        save_checkpoint(checkpoint, output)
        summary = ", ".join(f"{name} {value:.4f}" for name, value in mean_terms.items())
        elapsed_seconds = time.perf_counter() - start_time
        log.info("Epoch %d/%d: %s (%.0f s)", epoch, epoch_count, summary, elapsed_seconds)


def _load_network(path: Path, names: list[str]) -> tuple[Network, tuple[int, int], float]:
    """Return the network for these classes, its default input size, and its learning rate."""
    if path.suffix.lower() in (".yaml", ".yml"):
        network = build_network(path, len(names))
        return network, parse_size(DEFAULT_SIZE), _LEARNING_RATE_FROM_SCRATCH
    checkpoint = load_checkpoint(path)
    if checkpoint.family is not AnchorHead.family:
        raise TrainingError(f"segtrain trains YOLOv5-seg only, and {path} is of a later family.")
    network = replace_classes(cast(Network, checkpoint.network), checkpoint.names, names)
    return network, checkpoint.imgsz, _LEARNING_RATE_FINE_TUNING


def _create_optimizer(network: Network, learning_rate: float) -> torch.optim.AdamW:
    """Return AdamW with weight decay on the kernels only, not on biases and BatchNorm."""
    kernels = [parameter for parameter in network.parameters() if parameter.ndim > 1]
    vectors = [parameter for parameter in network.parameters() if parameter.ndim <= 1]
    groups = [
        {"params": kernels, "weight_decay": _WEIGHT_DECAY},
        {"params": vectors, "weight_decay": 0},
    ]
    return torch.optim.AdamW(groups, learning_rate, fused=True)


def _create_scheduler(optimizer: torch.optim.Optimizer, step_count: int) -> LambdaLR:
    """Return a linear warm-up that is followed by cosine decay."""

    def compute_rate_factor(step: int) -> float:
        warmup = (step + 1) / (_WARMUP_FRACTION * step_count)
        cosine = (1 + math.cos(math.pi * step / step_count)) / 2
        decay = _FINAL_LEARNING_RATE_FRACTION + (1 - _FINAL_LEARNING_RATE_FRACTION) * cosine
        return min(warmup, decay)

    return LambdaLR(optimizer, compute_rate_factor)
