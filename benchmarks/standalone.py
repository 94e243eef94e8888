"""The masks of the standalone file, in plain onnxruntime, against segrun's on the default file."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks import assets
from benchmarks.report import Table
from segrun import Mask, Result, Segmenter
from segrun.ort import import_onnxruntime

_MIN_MASK_AREA = 1000
_MIN_MATCH_IOU = 0.5


class Instance(NamedTuple):
    class_id: int
    box: list[int]  # x1, y1, x2, y2.
    mask: np.ndarray  # bool, the size of the box.


def load_standalone_model(path: Path) -> Callable[[np.ndarray], list[Instance]]:
    """Return a function from an RGB image to its instances, using only onnxruntime and a resize."""
    session = import_onnxruntime().InferenceSession(path, providers=["CPUExecutionProvider"])

    def segment(rgb_image: np.ndarray) -> list[Instance]:
        boxes, _, class_ids, masks = session.run(None, {"image": rgb_image})
        instances = []
        for class_id, box, mask in zip(class_ids, boxes.round().astype(int), masks, strict=True):
            x1, y1, x2, y2 = box
            if x1 < x2 and y1 < y2:
                pixels = cv2.resize(mask, (x2 - x1, y2 - y1)) > 0.5
                instances.append(Instance(class_id, box.tolist(), pixels))
        return instances

    return segment


def _compute_best_iou(expected: Mask, candidates: list[Instance]) -> float:
    expected_pixels = expected.dense()
    best_iou = 0.0
    for _, (x1, y1, x2, y2), mask in candidates:
        intersection = np.count_nonzero(expected_pixels[y1:y2, x1:x2] & mask)
        union = expected.area + np.count_nonzero(mask) - intersection
        best_iou = max(best_iou, intersection / union)
    return best_iou


def compute_large_mask_ious(expected: Result, instances: list[Instance]) -> list[float]:
    """For each expected mask over 1,000 pixels, return its best IoU within its class, or 0."""
    return [
        _compute_best_iou(mask, [each for each in instances if each.class_id == class_id])
        for class_id, mask in zip(expected.class_id, expected.masks, strict=True)
        if mask.area > _MIN_MASK_AREA
    ]


def measure_standalone(smoke: bool) -> Table:
    yield ["Model", "Masks", "Missed", "Mean IoU"]
    paths = sorted(assets.COCO_IMAGES.iterdir())[: 2 if smoke else None]
    for model_name in [assets.DEFAULT_MODEL] if smoke else assets.TRAINED_MODELS:
        model = Segmenter(assets.get_export(model_name), "cpu")
        segment = load_standalone_model(assets.get_export(model_name, "standalone"))
        ious = []
        for path in paths:
            image = cv2.imread(str(path))
            instances = segment(cv2.cvtColor(image, cv2.COLOR_BGR2RGB))
            ious += compute_large_mask_ious(model(image), instances)
        missed_count = sum(iou < _MIN_MATCH_IOU for iou in ious)
        yield [model_name, str(len(ious)), str(missed_count), f"{np.mean(ious):.3f}"]
