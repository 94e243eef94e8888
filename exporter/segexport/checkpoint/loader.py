"""Detects the format of a checkpoint file and loads it, or reports what the file holds instead."""

from collections.abc import Mapping
from pathlib import Path

import torch

from segexport.checkpoint.allowlist import find_system_calls
from segexport.checkpoint.content import MALFORMED_DATA_ERRORS, Checkpoint, summarize_error
from segexport.checkpoint.convert import TRUST_HINT
from segexport.checkpoint.maskrcnn import MaskRcnnWeights, find_maskrcnn_weights
from segexport.checkpoint.native import FORMAT_NAME, deserialize_checkpoint
from segexport.checkpoint.unpickle import unpickle_checkpoint
from segexport.checkpoint.unsupported import DETECTRON2_MESSAGE, is_detectron2_state_dict
from segexport.checkpoint.yolo import find_yolo_model, load_yolo_checkpoint
from segexport.errors import CheckpointError
from segexport.network.limits import TooLargeError


def load_checkpoint(path: Path, trust: bool = False) -> Checkpoint:
    """As `load_model`, but raises CheckpointError unless the model is a YOLO network."""
    checkpoint = load_model(path, trust)
    if isinstance(checkpoint, MaskRcnnWeights):
        raise CheckpointError(
            f"Cannot use {path}: it is a Mask R-CNN, which only segexport reads. segeval and "
            "segrun take the exported file."
        )
    return checkpoint


def load_model(path: Path, trust: bool = False) -> Checkpoint | MaskRcnnWeights:
    """Read a segmentation checkpoint. Without `trust`, nothing in the file is executed.

    With `trust`, a model that the built-in layers cannot reproduce is loaded with its own code.
    Raises CheckpointError if the file is unreadable, malformed, unsupported or too large.
    """
    try:
        return _load_any_format(path, trust)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error
    except (CheckpointError, TooLargeError) as error:
        raise CheckpointError(f"Cannot use {path}: {error}.") from error
    except MALFORMED_DATA_ERRORS as error:
        raise CheckpointError(
            f"Cannot use {path}: it is damaged, or not a YOLO model ({summarize_error(error)})."
        ) from error


def _load_any_format(path: Path, trust: bool) -> Checkpoint | MaskRcnnWeights:
    content, global_names = unpickle_checkpoint(path)
    entries = content if isinstance(content, dict) else {"model": content}
    if entries.get("format") == FORMAT_NAME and not global_names:
        return deserialize_checkpoint(entries)

    model = find_yolo_model(entries)
    system_calls = find_system_calls(global_names)
    if system_calls and (model is None or not trust):
        hint = "" if model is None else f". {TRUST_HINT}"
        raise CheckpointError(
            f"it references code that no training stores: {', '.join(system_calls)}{hint}"
        )
    if model is not None:
        return load_yolo_checkpoint(path, entries, model, trust)
    if weights := find_maskrcnn_weights(entries):
        return weights
    if any(name.startswith("torchvision.models.detection.mask_rcnn.") for name in global_names):
        raise CheckpointError(
            "it is a pickled Mask R-CNN. Give its weights: torch.save(model.state_dict(), PATH)"
        )
    raise CheckpointError(_describe_unsupported_content(entries))


def _describe_unsupported_content(entries: Mapping[str, object]) -> str:
    for value in (entries, *entries.values()):
        if not isinstance(value, dict) or not any(map(torch.is_tensor, value.values())):
            continue
        if is_detectron2_state_dict(value):
            return DETECTRON2_MESSAGE
        if any(str(key).endswith("refpoint_embed.weight") for key in value):
            return (
                "it is an RF-DETR checkpoint, which exports itself. With rfdetr[onnx], "
                "run rfdetr.from_checkpoint(PATH).export() in Python, and give segrun that file"
            )
        return (
            "it is a bare state dict: weights without their architecture. "
            "Give the checkpoint that training saved (best.pt or last.pt)"
        )
    return "it holds no YOLO model"
