"""A loaded model, independent of the format of its file."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

from segexport.errors import CheckpointError
from segexport.network.limits import check_spec, run_with_activation_limit
from segexport.network.model import Network
from segexport.network.spec import LayerSpec, deserialize_layer
from segrun.model import ModelInfo, Yolo
from segrun.options import parse_size

# What building a network from malformed data can raise.
MALFORMED_DATA_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RuntimeError,
    StopIteration,
    TypeError,
    ValueError,
)
_MAX_ERROR_CHARACTERS = 200


@dataclass(frozen=True)
class Checkpoint:
    """`network` maps images to (detections, prototypes), in float32 and in eval mode.

    It is a `Network` unless it was loaded with its own code. `family` gives the layout of the
    detections, `imgsz` the training (height, width), and `stride` the coarsest level's, in pixels.
    """

    network: nn.Module
    names: list[str]
    imgsz: tuple[int, int]
    family: Yolo
    stride: int

    @property
    def info(self) -> ModelInfo:
        """The runtime's description of this network, with a dynamic input size."""
        return ModelInfo(
            family=self.family,
            names=dict(enumerate(self.names)),
            stride=self.stride,
            imgsz=self.imgsz,
            fixed_size=False,
            channels=self.channels,
        )

    @property
    def channels(self) -> int:
        """The number of input channels."""
        convs = (layer for layer in self.network.modules() if isinstance(layer, nn.Conv2d))
        return next(convs).in_channels


@dataclass(frozen=True)
class TrainingMetadata:
    """A file's class names and image size ([side] or [height, width]), not yet validated."""

    names: Sequence[object]
    imgsz: Sequence[int]


def create_checkpoint(
    network: nn.Module, metadata: TrainingMetadata, family: Yolo, class_count: int, stride: int
) -> Checkpoint:
    """Validate `metadata`. Raises ValueError for bad names, and OptionError for a bad size."""
    names = metadata.names
    # Training with one merged class leaves the whole dataset's names in the file.
    if len(names) != class_count:
        names = [f"class{index}" for index in range(class_count)]
    if not all(isinstance(name, str | int | float | None) for name in names):
        raise ValueError("its class names are not text")
    imgsz = parse_size((int(metadata.imgsz[0]), int(metadata.imgsz[-1])))
    return Checkpoint(network.eval(), [str(name) for name in names], imgsz, family, stride)


def build_checkpoint(spec: LayerSpec, metadata: TrainingMetadata) -> Checkpoint:
    """Build the `Network` that `spec` describes, and verify that it runs.

    Raises TooLargeError, CheckpointError for non-finite weights, or any of MALFORMED_DATA_ERRORS.
    """
    check_spec(spec)
    network = cast(Network, deserialize_layer(spec))
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        raise CheckpointError("its weights hold NaN or infinity: the training diverged")
    head = network.head
    stride = int(max(head.strides))
    checkpoint = create_checkpoint(network, metadata, head.family, head.class_count, stride)
    run_with_activation_limit(network, generate_probe_input(checkpoint))
    return checkpoint


def generate_probe_input(checkpoint: Checkpoint) -> Tensor:
    """Return seeded noise in 0..1: float32 [1, channels, 2 * stride, 2 * stride]."""
    shape = (1, checkpoint.channels, 2 * checkpoint.stride, 2 * checkpoint.stride)
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def summarize_error(error: Exception) -> str:
    """Return the type and the start of the message of `error`, on one line."""
    return textwrap.shorten(f"{type(error).__name__}: {error}", _MAX_ERROR_CHARACTERS)
