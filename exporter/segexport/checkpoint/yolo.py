"""Loads the checkpoints of ultralytics and ultralytics/yolov5."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from segexport.checkpoint.allowlist import find_unknown_code
from segexport.checkpoint.content import (
    MALFORMED_DATA_ERRORS,
    Checkpoint,
    TrainingMetadata,
    build_checkpoint,
    create_checkpoint,
    generate_probe_input,
    summarize_error,
)
from segexport.checkpoint.convert import TRUST_HINT, convert_model
from segexport.checkpoint.pickled_layers import get_children
from segexport.checkpoint.trusted import load_trusted_network
from segexport.checkpoint.unpickle import PickledObject, PickledValue
from segexport.checkpoint.unsupported import describe_other_head
from segexport.checkpoint.yoloe import SET_CLASSES_HINT, needs_classes
from segexport.errors import CheckpointError
from segexport.network.limits import TooLargeError
from segexport.network.quantized import is_quantized
from segrun.model import YOLOV5, YOLOV8
from segrun.options import DEFAULT_SIZE

logger = logging.getLogger(__name__)

_OUTPUT_RANKS = [3, 4]  # Of the detections and the prototypes.
# Between a checkpoint's own code and the built-in layers.
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-2
# In a quantized network, rounding moves activations by whole steps. Relative to an output's norm.
_QUANTIZED_TOLERANCE = 0.05


def find_yolo_model(entries: Mapping[str, object]) -> PickledObject | None:
    """Return the model among a checkpoint's top-level `entries`, preferring the EMA weights."""
    for key in ("ema", "model"):
        entry = entries.get(key)
        if isinstance(entry, PickledObject):
            # Until distillation ends, the file holds the student inside a wrapper.
            model = get_children(entry).get("student_model", entry)
            if "model" in get_children(model):
                return model
    return None


def load_yolo_checkpoint(
    path: Path, entries: Mapping[str, object], model: PickledObject, trust: bool
) -> Checkpoint:
    """Build `model` from the built-in layers or, with `trust` and if they differ, its own code.

    Raises CheckpointError, TooLargeError or any of MALFORMED_DATA_ERRORS.
    """
    head = _get_head(model)
    if message := describe_other_head(head.qualified_name.rpartition(".")[2]):
        raise CheckpointError(message)
    if needs_classes(model, head):
        raise CheckpointError(f"it is a YOLOE model whose classes are not set. {SET_CLASSES_HINT}")
    metadata = TrainingMetadata(_read_class_names(model), _read_image_size(entries, model))
    try:
        stock = _load_with_stock_layers(model, metadata)
    except CheckpointError:
        if not trust:
            raise
        return _load_with_own_code(path, model, metadata)
    if not trust:
        return stock

    # A fork may keep the stock class names and change their behaviour, which only its code shows.
    try:
        trusted = _load_with_own_code(path, model, metadata)
    except CheckpointError as error:
        raise CheckpointError(
            f"--trust compares it with its own code, but {error}. "
            "If that code is the stock library's, leave out --trust"
        ) from error
    if _have_equal_outputs(stock, trusted):
        logger.info("The code of %s gives the same outputs as segexport's own layers.", path)
        return stock
    logger.warning("The code of %s differs from the stock layers, so that code is exported.", path)
    return trusted


def _get_head(model: PickledObject) -> PickledObject:
    layers = get_children(get_children(model)["model"])
    return list(layers.values())[-1]


def _unwrap_config(value: object) -> PickledValue:
    """Return the content of a namespace or of an omegaconf node (early ultralytics releases)."""
    if not isinstance(value, PickledObject):
        return value
    return value.state.get("_content", value.state.get("_val", value.state))


def _read_class_names(model: PickledObject) -> list[object]:
    names = _unwrap_config(model.state.get("names")) or []
    if isinstance(names, dict):
        names = [names[key] for key in sorted(names, key=int)]
    return [_unwrap_config(name) for name in names]


def _read_image_size(entries: Mapping[str, object], model: PickledObject) -> list[int]:
    for config in (entries.get("opt"), entries.get("train_args"), model.state.get("args")):
        options = _unwrap_config(config)
        if isinstance(options, dict) and (imgsz := _unwrap_config(options.get("imgsz"))):
            dimensions = imgsz if isinstance(imgsz, list | tuple) else [imgsz]
            return [int(_unwrap_config(dimension)) for dimension in dimensions]
    return [DEFAULT_SIZE]


def _load_with_stock_layers(model: PickledObject, metadata: TrainingMetadata) -> Checkpoint:
    if unknown_names := find_unknown_code(model):
        hint = TRUST_HINT
        if any(name.startswith("__main__.") for name in unknown_names):
            hint += ". Use it in the directory of the training script, which defines that code"
        raise CheckpointError(
            f"its network references unknown code: {', '.join(unknown_names)}. {hint}"
        )
    try:
        return build_checkpoint(convert_model(model), metadata)
    except TooLargeError:
        raise
    except MALFORMED_DATA_ERRORS as error:
        raise CheckpointError(
            f"it is not a stock YOLO model ({summarize_error(error)}). {TRUST_HINT}"
        ) from error


def _load_with_own_code(path: Path, model: PickledObject, metadata: TrainingMetadata) -> Checkpoint:
    attributes = model.state | _get_head(model).state
    has_anchors = "na" in attributes
    checkpoint = create_checkpoint(
        load_trusted_network(path),
        metadata,
        family=YOLOV5 if has_anchors else YOLOV8,
        class_count=attributes["nc"],
        stride=int(max(attributes["stride"])),
    )
    try:
        with torch.no_grad():
            outputs = checkpoint.network(generate_probe_input(checkpoint))
        shapes = [list(output.shape) for output in outputs]
    except Exception as error:  # Third-party code can raise anything.
        raise CheckpointError(
            f"its own code failed to run it ({summarize_error(error)})"
        ) from error
    if [len(shape) for shape in shapes] != _OUTPUT_RANKS:
        raise CheckpointError(f"it returns {shapes}, not detections and mask prototypes")
    return checkpoint


@torch.no_grad()
def _have_equal_outputs(actual: Checkpoint, expected: Checkpoint) -> bool:
    images = generate_probe_input(actual)

    def is_close(output: Tensor, reference: Tensor) -> bool:
        if is_quantized(actual.network):
            return bool(output.dist(reference) <= _QUANTIZED_TOLERANCE * reference.norm())
        return output.allclose(reference, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE)

    return all(
        output.shape == reference.shape and is_close(output, reference)
        for output, reference in zip(actual.network(images), expected.network(images), strict=True)
    )
