"""The versioned checkpoint format that segtrain writes. It holds only tensors and plain data."""

import io
from collections.abc import Mapping
from pathlib import Path

import torch

from segexport.checkpoint.content import Checkpoint, TrainingMetadata, build_checkpoint
from segexport.checkpoint.unpickle import PickledValue
from segexport.errors import CheckpointError
from segexport.network.spec import LayerSpec, serialize_layer
from segrun.system import atomic_write

FORMAT_NAME = "segexport-checkpoint"
FORMAT_VERSION = 1


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write the checkpoint of a `Network` atomically, with float16 filters. Raises OSError."""
    spec = serialize_layer(checkpoint.network)
    _convert_filters_to_half(spec)
    content = {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "network": spec,
        "names": list(checkpoint.names),
        "imgsz": list(checkpoint.imgsz),
    }
    # Serialized in memory, because torch reports a full disk as an error about file offsets.
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def _convert_filters_to_half(spec: LayerSpec) -> None:
    # Filters are nearly all of the file. BatchNorm statistics and anchors need float32's range.
    if spec["kind"] == "Conv2d":
        spec["tensors"]["weight"] = spec["tensors"]["weight"].half().contiguous()
    for child in spec["children"].values():
        _convert_filters_to_half(child)


def deserialize_checkpoint(content: Mapping[str, PickledValue]) -> Checkpoint:
    """Build the checkpoint from the unpickled `content` of a file that `save_checkpoint` wrote.

    Raises CheckpointError for a newer format version, and whatever `build_checkpoint` raises.
    """
    if content["version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format version {content['version']}, and this segexport reads up to "
            f"{FORMAT_VERSION}. Upgrade segexport"
        )
    metadata = TrainingMetadata(content["names"], content["imgsz"])
    return build_checkpoint(content["network"], metadata)
