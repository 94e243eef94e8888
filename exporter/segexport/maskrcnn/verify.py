"""Compares an exported Mask R-CNN with torchvision's own model."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from segexport.errors import ExportError
from segexport.finish_onnx import open_cpu_session
from segexport.input_tensors import generate_image
from segexport.report import CheckResult
from segrun.backends import ImageSession
from segrun.model import INSTANCE_OUTPUTS, ModelInfo, read_model_info

if TYPE_CHECKING:
    from torchvision.models.detection import MaskRCNN

_IMAGE_SIZES = ((360, 640), (500, 210))
# The generated images show none of the model's classes, so its best instances are compared,
# however low they score.
_COMPARED_INSTANCE_COUNT = 20
# Rounding can move an instance across the threshold of an NMS, or to another feature map.
_MAX_CHANGED_FRACTION = 0.1
# The file's `conf` is this fraction below the lowest score that is compared.
_CONF_MARGIN_FRACTION = 0.02


class _Instances(NamedTuple):
    """In pixels of the network's input, and with mask probabilities [n, 28, 28]."""

    boxes: np.ndarray
    scores: np.ndarray
    class_ids: np.ndarray
    masks: np.ndarray


class _Errors(NamedTuple):
    box_pixels: float
    relative_score: float
    mask_probability: float


_LIMITS = _Errors(box_pixels=0.1, relative_score=1e-3, mask_probability=0.01)


def check_against_torchvision(
    path: Path, model: "MaskRCNN", warnings: tuple[str, ...] = ()
) -> CheckResult:
    """Raises ExportError unless the file at `path` gives the instances of `model`."""
    errors: list[_Errors] = []
    with closing(open_cpu_session(path)) as session:
        info = read_model_info(session)
        image_session = session.with_processing(info.family.describe_processing(info))
        for seed, size in enumerate(_IMAGE_SIZES):
            image = generate_image(*size, seed)
            expected = _run_torchvision(model, image)
            conf = float(expected.scores.min(initial=1)) * (1 - _CONF_MARGIN_FRACTION)
            errors += _measure_errors(_run_file(image_session, info, image, conf), expected)
        if len(_run_file(image_session, info, image, conf=1).scores):
            raise ExportError("The file failed its check: it returns instances below `conf`.")

    matched = [each for each in errors if np.less_equal(each, _LIMITS).all()]
    changed_count = len(errors) - len(matched)
    max_changed_count = int(_MAX_CHANGED_FRACTION * len(errors))
    details = (
        f"Of torchvision's {len(errors)} best instances in {len(_IMAGE_SIZES)} generated images, "
        f"{changed_count} differ (limit {max_changed_count}) by more than {_LIMITS.box_pixels} "
        f"pixels, {_LIMITS.relative_score:.1%} of the score or {_LIMITS.mask_probability} in a "
        "mask's probabilities."
    )
    if not matched or changed_count > max_changed_count:
        raise ExportError(f"The file failed its check. {details}")
    largest = _Errors(*np.max(matched, axis=0).tolist())
    return CheckResult(
        name="outputs",
        summary="the FP32 graph matches torchvision",
        details=f"{details}\nThe others differ by at most {largest.box_pixels:.1g} pixels, "
        f"{largest.relative_score:.1g} of the score and {largest.mask_probability:.1g}.",
        metrics={"instance_count": len(errors), "changed_count": changed_count} | largest._asdict(),
        warnings=warnings,
    )


@torch.no_grad()
def _run_torchvision(model: "MaskRCNN", image: np.ndarray) -> _Instances:
    """Run `model` on a uint8 BGR `image`, except for its last step, which pastes the masks."""
    heads = model.roi_heads
    original_limits = heads.score_thresh, heads.detections_per_img
    heads.score_thresh = 0.0
    heads.detections_per_img = min(heads.detections_per_img, _COMPARED_INSTANCE_COUNT)
    try:
        images, _ = model.transform([torch.from_numpy(image).flip(2).permute(2, 0, 1) / 255])
        features = model.backbone(images.tensors)
        proposals, _ = model.rpn(images, features)
        [result], _ = heads(features, proposals, images.image_sizes)
    finally:
        heads.score_thresh, heads.detections_per_img = original_limits
    tensors = result["boxes"], result["scores"], result["labels"], result["masks"][:, 0]
    return _Instances(*(tensor.numpy() for tensor in tensors))


def _run_file(session: ImageSession, info: ModelInfo, image: np.ndarray, conf: float) -> _Instances:
    letterbox = info.family.compute_letterbox(image.shape[:2], info.imgsz, info)
    with session.infer_images([image], [letterbox], {"conf": conf}) as outputs:
        return _Instances(*(outputs[name] for name in INSTANCE_OUTPUTS[:4]))


def _measure_errors(actual: _Instances, expected: _Instances) -> list[_Errors]:
    """Return each expected instance's errors against the nearest actual box of its class."""
    errors = []
    for box, score, class_id, mask in zip(*expected, strict=True):
        candidates = np.flatnonzero(actual.class_ids == class_id)
        if not len(candidates):
            errors.append(_Errors(np.inf, np.inf, np.inf))
            continue
        box_errors = abs(actual.boxes[candidates] - box).max(1)
        nearest = candidates[box_errors.argmin()]
        errors.append(
            _Errors(
                box_pixels=box_errors.min(),
                relative_score=abs(actual.scores[nearest] / score - 1),
                mask_probability=abs(actual.masks[nearest] - mask).max(),
            )
        )
    return errors
