"""What `segrun --info` reports: what a file is, and which devices can run it here."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from segrun.backends import detect_precision, is_plan, read_model
from segrun.devices import DEVICE_TYPES
from segrun.errors import DeviceError, MissingExtraError, ModelError, OptionError
from segrun.model_file import fetch_model
from segrun.processing import round_up
from segrun.segmenter import Segmenter

_TEST_IMAGE_SIDE_PIXELS = 128
_MAX_LISTED_CLASSES = 8


def describe_model(path: str | os.PathLike[str], threads: int | None = None) -> dict[str, Any]:
    """Return `ModelInfo.describe()`, with `file` and `devices`. Raises `ModelError`.

    A device works if it has just segmented an image. Of a TensorRT engine that cannot be loaded
    here, only `file` and `devices` are known.
    """
    model_file = fetch_model(path)
    path = Path(model_file)
    description: dict[str, Any] = {}
    devices = {}
    for device_type in DEVICE_TYPES:
        try:
            with Segmenter(model_file, device_type, threads) as model:
                description = description or model.info.describe()
                _segment_test_image(model)
                devices[device_type] = {"works": True, "device": model.device}
        except (DeviceError, MissingExtraError, ModelError, OptionError) as error:
            # The first device is the CPU, which loads every valid ONNX file.
            if not description and not (path.is_file() and is_plan(path)):
                raise
            devices[device_type] = {"works": False, "reason": str(error)}
    if description and not description["precision"] and not is_plan(path):
        description["precision"] = _read_precision(path)
    return {"file": str(model_file), **description, "devices": devices}


def _segment_test_image(model: Segmenter) -> None:
    info = model.info
    side = _TEST_IMAGE_SIDE_PIXELS
    image = np.zeros((side, side, 3 if info.channels == 1 else info.channels), np.uint8)
    model(image, imgsz=None if info.fixed_size else round_up(side, info.stride))


def _read_precision(path: Path) -> str | None:
    """Other tools' files do not state it, and reading it from the graph needs onnx."""
    try:
        return detect_precision(read_model(path))
    except MissingExtraError:
        return None


def format_description(description: dict[str, Any]) -> list[str]:
    """Return the result of `describe_model` as lines of text."""
    rows = {"File": description["file"]}
    if "family" in description:
        names = list(description["classes"].values())
        listed_names = ", ".join(names[:_MAX_LISTED_CLASSES])
        if len(names) > _MAX_LISTED_CLASSES:
            listed_names += ", ..."
        height, width = description["imgsz"]
        channels = description["channels"]
        rows |= {
            "Family": description["family"],
            "Kind": description["kind"],
            "Classes": f"{len(names)}: {listed_names}" if names else "not stated",
            "Size": f"{height}x{width}, {channels} {'channel' if channels == 1 else 'channels'}",
            "Precision": (description["precision"] or "").upper() or "not stated",
        }
        if nms := description["nms"]:
            thresholds = (f"{key} {value}" for key, value in nms.items() if value is not None)
            rows["NMS"] = ", ".join(thresholds)
        if description["max_det"]:
            rows["Instances"] = f"at most {description['max_det']}"
    for name, status in description["devices"].items():
        rows[name] = f"works: {status['device']}" if status["works"] else f"no: {status['reason']}"
    return [f"{label:10} {text}" for label, text in rows.items()]
