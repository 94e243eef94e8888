"""The workers' configurations: equal thresholds, and the peer's formats for each precision."""

import math
from pathlib import Path
from typing import Any

from benchmarks import assets
from benchmarks.timing import Timing, WorkerConfig

_IMAGE_SIZE = 640
_STRIDE = 32
_MAX_INSTANCE_COUNT_DEVIATION = 0.2


def get_thresholds(model_name: str) -> dict[str, float]:
    """Return the training library's defaults. Both sides are given them explicitly."""
    return {"conf": 0.25, "iou": 0.45 if model_name == "yolov5n" else 0.5}


def compute_input_size(image_size: assets.Size) -> assets.Size:
    """Return the network's input size for an image, with minimal padding."""
    scale = _IMAGE_SIZE / max(image_size)
    width, height = (_STRIDE * math.ceil(round(side * scale) / _STRIDE) for side in image_size)
    return width, height


def configure_segrun(model_name: str, variant: str = "fp32", **options: Any) -> WorkerConfig:
    model = assets.get_export(model_name, variant)
    return {"library": "segrun", "model": model, **get_thresholds(model_name), **options}


def configure_peer(model_name: str, model: Path, **options: Any) -> WorkerConfig:
    library = "yolov5" if model_name == "yolov5n" else "ultralytics"
    return {"library": library, "model": model, **get_thresholds(model_name), **options}


def configure_peer_formats(
    model_name: str, input_size: assets.Size, precision: str = "FP32", **options: Any
) -> dict[str, WorkerConfig]:
    """Return a worker for each of the peer's formats that computes in `precision`."""
    if model_name == "yolov5n":
        return {"ONNX": configure_peer(model_name, assets.get_peer_export(model_name), **options)}
    configs = {}
    for label in ("OpenVINO", "ONNX", "ncnn") if precision == "FP32" else ("OpenVINO",):
        model = assets.get_peer_export(model_name, label.lower(), input_size, precision == "INT8")
        configs[label] = configure_peer(model_name, model, **options)
    if precision == "FP32":
        configs["OpenVINO"]["openvino_precision"] = "f32"
    return configs


def select_fastest(timings: dict[str, Timing], reference: Timing) -> str:
    """Return the fastest worker's name. All must find about as many instances as `reference`."""
    for name, timing in timings.items():
        deviation = abs(timing.instances_per_image / reference.instances_per_image - 1)
        assert deviation < _MAX_INSTANCE_COUNT_DEVIATION, (name, timing, reference)
    return min(timings, key=lambda name: timings[name].ms_per_image)
