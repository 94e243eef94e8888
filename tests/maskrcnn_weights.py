"""torchvision's Mask R-CNN with seeded random weights, for the tests and the benchmarks.

Its BatchNorm statistics come from a sample scene and a generated image. Its last layers are scaled
so that scores spread from 0 to 1, and masks have both foreground and background.
"""

import cv2
import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.resnet import Bottleneck

from segexport.input_tensors import generate_image
from tests.support import SCENE

CONSTRUCTORS = {"v1": detection.maskrcnn_resnet50_fpn, "v2": detection.maskrcnn_resnet50_fpn_v2}
_CALIBRATION_SIZE = (192, 320)
_CALIBRATION_REGION_COUNT = 40


def convert_to_tensor(image):
    """Convert uint8 BGR [height, width, 3] to torchvision's input."""
    return torch.from_numpy(image).flip(2).permute(2, 0, 1) / 255


def create_model(version, class_count, imgsz=(800, 1333), **options):
    """Return an untrained model in eval mode. `class_count` includes the background."""
    sizes = {"min_size": min(imgsz), "max_size": max(imgsz)}
    return CONSTRUCTORS[version](
        weights=None, weights_backbone=None, num_classes=class_count, **sizes, **options
    ).eval()


def _standardize_output(layer, deviation, mean=0.0):
    """On the layer's next input, rescale its parameters to give each channel these statistics."""

    def rescale(_, inputs):
        handle.remove()
        channels = layer.forward(*inputs).transpose(0, 1).flatten(1)
        gains = deviation / channels.std(1)
        layer.weight *= gains.reshape(-1, *[1] * (layer.weight.ndim - 1))
        layer.bias.copy_((layer.bias - channels.mean(1)) * gains + mean)

    handle = layer.register_forward_pre_hook(rescale)


@torch.no_grad()
def create_state_dict(version, class_count, background_logit=5.0):
    """A higher `background_logit` gives fewer instances."""
    torch.manual_seed(0)
    model = create_model(
        version,
        class_count,
        _CALIBRATION_SIZE,
        rpn_post_nms_top_n_test=_CALIBRATION_REGION_COUNT,
        box_detections_per_img=_CALIBRATION_REGION_COUNT // 4,
        box_score_thresh=0,
    )
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = None
            layer.train()
        elif isinstance(layer, Bottleneck):
            # Trained residual branches are small too. Large ones amplify rounding errors.
            layer.bn3.weight.fill_(0.2)
    heads = model.roi_heads
    # Unrelated taps would upsample every mask to a checkerboard.
    taps = heads.mask_predictor.conv5_mask.weight
    taps.copy_(taps[..., :1, :1] + 0.1 * taps)
    _standardize_output(model.rpn.head.cls_logits, deviation=2)
    _standardize_output(model.rpn.head.bbox_pred, deviation=0.2)
    _standardize_output(heads.box_predictor.cls_score, deviation=2)
    _standardize_output(heads.box_predictor.bbox_pred, deviation=1)
    _standardize_output(heads.mask_predictor.mask_fcn_logits, deviation=3, mean=1)
    images = cv2.imread(str(SCENE)), generate_image(*_CALIBRATION_SIZE)
    model([convert_to_tensor(image) for image in images])
    heads.box_predictor.cls_score.weight[0] = 0
    heads.box_predictor.cls_score.bias[0] = background_logit
    return model.state_dict()
