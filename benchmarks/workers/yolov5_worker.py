"""Runs yolov5's preprocessing and postprocessing around an onnxruntime session."""

import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from worker_loop import SegmentFunction, dispatch_command, serve_timing_requests

# Its checkpoints refer to its subpackages as top-level modules.
sys.path.insert(0, str(Path(importlib.util.find_spec("yolov5").origin).parent))

from yolov5.utils.augmentations import letterbox
from yolov5.utils.general import non_max_suppression, scale_boxes
from yolov5.utils.segment.general import process_mask_native

IMAGE_SIZE = 640
BOX_COLUMN_COUNT = 6  # x1, y1, x2, y2, score, class. The mask coefficients follow.


def create_predictor(
    model: str, conf: float = 0.25, iou: float = 0.45, max_det: int = 1000
) -> Callable[[np.ndarray], tuple[torch.Tensor, torch.Tensor]]:
    """Return a function from a BGR image to its (N, 6) boxes and (N, height, width) masks.

    `model` must have dynamic axes.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    def predict(image: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        padded = letterbox(image, IMAGE_SIZE, auto=True)[0]
        rgb_planes = np.ascontiguousarray(padded.transpose(2, 0, 1)[::-1])
        batch = torch.from_numpy(rgb_planes)[None] / 255
        outputs = session.run(None, {"images": batch.numpy()})
        detections, prototypes = map(torch.from_numpy, outputs)
        [rows] = non_max_suppression(detections, conf, iou, max_det=max_det, nm=prototypes.shape[1])
        boxes = rows[:, :BOX_COLUMN_COUNT]
        if not len(rows):
            return boxes, torch.empty(0)
        boxes[:, :4] = scale_boxes(padded.shape[:2], boxes[:, :4], image.shape)
        coefficients = rows[:, BOX_COLUMN_COUNT:]
        masks = process_mask_native(prototypes[0], coefficients, boxes[:, :4], image.shape[:2])
        return boxes, masks

    return predict


def create_segmenter(**options: Any) -> SegmentFunction:
    predict = create_predictor(**options)
    return lambda image: len(predict(image)[0])


def time_images(**options: Any) -> None:
    serve_timing_requests(lambda: create_segmenter(**options))


def load_fused_model(source: str) -> torch.nn.Module:
    # yolov5's own loader would query a model hub first.
    return torch.load(source)["model"].float().fuse().eval()


def export_model(source: str, target: str, dynamic: bool) -> None:
    """Write the same file as yolov5's export.py, whose command line would probe the network."""
    model = load_fused_model(source)
    head = model.model[-1]
    head.export = True
    head.dynamic = dynamic
    head.inplace = False
    dynamic_axes = {
        "images": {0: "batch", 2: "height", 3: "width"},
        "output0": {0: "batch", 1: "anchors"},
        "output1": {0: "batch", 2: "mask_height", 3: "mask_width"},
    }
    images = torch.zeros(1, 3, IMAGE_SIZE, IMAGE_SIZE)
    model(images)
    torch.onnx.export(
        model,
        images,
        target,
        input_names=["images"],
        output_names=["output0", "output1"],
        dynamic_axes=dynamic_axes if dynamic else None,
        opset_version=17,
        dynamo=False,
    )
    graph = onnx.load(target)
    metadata = {"stride": str(int(max(model.stride))), "names": str(model.names)}
    onnx.helper.set_model_props(graph, metadata)
    onnx.save(graph, target)


if __name__ == "__main__":
    dispatch_command(time_images, export_model)
