"""The names of a model file's tensors, and the metadata that the exporter writes into it."""

import ast
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from segrun.errors import ModelError
from segrun.model.family import BuiltInNms, Family, ModelInfo
from segrun.model.other_tasks import describe_other_task
from segrun.options import DEFAULT_CONF, DEFAULT_SIZE, MAX_CHANNELS, parse_size
from segrun.processing import TensorSpec

FORMAT_VERSION = 1
IMAGES = "images"
STANDALONE_INPUT = "image"
OUTPUTS = ["output0", "output1"]
"""The detections and the mask prototypes."""
INSTANCE_OUTPUTS = ["boxes", "scores", "classes", "masks", "counts"]
"""What a file with NMS inside returns instead."""

_OWN_KEY = "segexport"


@dataclass(frozen=True)
class DeclaredInfo:
    """What any YOLO file declares, in its input and in the training libraries' metadata."""

    names: dict[int, str]
    stride: int
    """0 if the file does not state it."""
    imgsz: tuple[int, int]
    fixed_size: bool
    channels: int
    nms: BuiltInNms | None
    is_end_to_end: bool


def to_metadata(info: ModelInfo) -> dict[str, str]:
    """Return the ONNX metadata from which `parse_own_info` reads `info` back."""
    nms = info.nms and {"conf": info.nms.conf, "iou": info.nms.iou, "max_det": info.max_rows}
    own_fields = {
        "version": FORMAT_VERSION,
        "layout": info.family.name,
        "precision": info.precision,
        "symmetric": info.symmetric,
        "batch": info.batch,
        "nms": nms,
    }
    # These are spelled as the training libraries spell them, so that they can load the file.
    shared_fields = {
        "names": info.names,
        "stride": info.stride,
        "task": "segment",
        "imgsz": list(info.imgsz),
        "batch": info.batch[0] if info.batch else 1,
        "channels": info.channels,
        "args": {"dynamic": not info.fixed_size},
    }
    metadata = {key: str(value) for key, value in shared_fields.items()}
    return metadata | {_OWN_KEY: json.dumps(own_fields)}


def parse_declared_info(metadata: Mapping[str, str], images: TensorSpec) -> DeclaredInfo:
    """Raises `ModelError` for another type of model, and `ValueError` for damaged metadata."""
    if (task := metadata.get("task", "segment")) != "segment":
        raise ModelError(describe_other_task(task))
    names, recorded_size = parse_names_and_size(metadata)
    shape = images.shape
    if images.dtype is np.uint8:
        if _OWN_KEY not in metadata:
            raise ModelError("it takes uint8, and has no metadata. Export the .pt with segexport")
        shape = (1, shape[-1], *recorded_size)
    if len(shape) != 4 or not shape[1] or shape[1] > MAX_CHANNELS:
        raise ModelError(f"its input is {list(shape)}, not [batch, channels, height, width]")
    export_arguments = dict(_parse_literal(metadata, "args") or {})
    nms = None
    if export_arguments.get("nms"):
        nms = BuiltInNms(DEFAULT_CONF, None, bool(export_arguments.get("agnostic_nms")))
    return DeclaredInfo(
        names=names,
        stride=int(_parse_literal(metadata, "stride") or 0),
        imgsz=(shape[2] or recorded_size[0], shape[3] or recorded_size[1]),
        fixed_size=bool(shape[2] or shape[3]),
        channels=shape[1],
        nms=nms,
        is_end_to_end=metadata.get("end2end") == "True",
    )


def parse_own_info(
    metadata: Mapping[str, str], declared: DeclaredInfo, families: Mapping[str, Family]
) -> ModelInfo | None:
    """Return the info of a file that segexport wrote, or None for another tool's."""
    if _OWN_KEY not in metadata:
        return None
    fields = json.loads(metadata[_OWN_KEY])
    if fields["version"] > FORMAT_VERSION:
        raise ModelError(
            f"it has format version {fields['version']}, and this segrun reads up to "
            f"{FORMAT_VERSION}. Upgrade segexport"
        )
    nms = fields.get("nms")
    batch = fields.get("batch")
    return ModelInfo(
        family=families[fields["layout"]],
        names=declared.names,
        stride=declared.stride,
        imgsz=declared.imgsz,
        fixed_size=declared.fixed_size,
        channels=declared.channels,
        nms=BuiltInNms(nms["conf"], nms["iou"]) if nms else None,
        max_rows=nms["max_det"] if nms else None,
        precision=fields.get("precision"),
        symmetric=bool(fields.get("symmetric")),
        batch=(batch[0], batch[1]) if batch else None,
    )


def parse_names_and_size(metadata: Mapping[str, str]) -> tuple[dict[int, str], tuple[int, int]]:
    """Return the class names by id, and the (height, width). Raises `ValueError`."""
    names = _parse_literal(metadata, "names") or {}
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    size = parse_size(_parse_literal(metadata, "imgsz") or DEFAULT_SIZE)
    return {int(class_id): str(name) for class_id, name in pairs}, size


def _parse_literal(metadata: Mapping[str, str], key: str) -> Any:
    try:
        return ast.literal_eval(metadata.get(key, "None"))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError(f"{key!r} is not plain data") from error
