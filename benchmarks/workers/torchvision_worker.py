"""Exports and times torchvision's Mask R-CNN."""

import warnings
from typing import Any

import cv2
import numpy as np
from worker_loop import SegmentFunction, dispatch_command, serve_timing_requests

_MASK_THRESHOLD = 0.5


def load_model(source: str, conf: float, imgsz: list[int]) -> Any:
    import torch
    from torchvision.models.detection import maskrcnn_resnet50_fpn

    model = maskrcnn_resnet50_fpn(
        weights_backbone=None, box_score_thresh=conf, min_size=imgsz[0], max_size=imgsz[1]
    )
    model.load_state_dict(torch.load(source))
    return model.eval()


def convert_image(image: np.ndarray) -> np.ndarray:
    """Convert uint8 BGR to float32 RGB in 0..1, [3, height, width]."""
    return cv2.dnn.blobFromImage(image, 1 / 255, swapRB=True)[0]


def export_model(target: str, example: str, **options: Any) -> None:
    import torch

    warnings.simplefilter("ignore")
    images = [torch.from_numpy(convert_image(cv2.imread(example)))]
    torch.onnx.export(
        load_model(**options),
        (images,),
        target,
        input_names=["image"],
        dynamic_axes={"image": [1, 2]},
        opset_version=17,
        dynamo=False,
    )


def create_torch_segmenter(**options: Any) -> SegmentFunction:
    import torch

    model = load_model(**options)

    @torch.inference_mode()
    def segment(image: np.ndarray) -> int:
        [result] = model([torch.from_numpy(convert_image(image))])
        return len(result["masks"] > _MASK_THRESHOLD)

    return segment


def create_onnx_segmenter(model: str) -> SegmentFunction:
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])

    def segment(image: np.ndarray) -> int:
        *_, masks = session.run(None, {"image": convert_image(image)})
        return len(masks > _MASK_THRESHOLD)

    return segment


def time_images(**options: Any) -> None:
    create_segmenter = create_onnx_segmenter if "model" in options else create_torch_segmenter
    serve_timing_requests(lambda: create_segmenter(**options))


if __name__ == "__main__":
    dispatch_command(export_model, time_images)
