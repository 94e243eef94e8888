"""Builds torchvision's model from its weights, and arranges its layers for tracing."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign, clip_boxes_to_image, nms, roi_align
from torchvision.ops import remove_small_boxes as find_large_boxes
from torchvision.ops.poolers import LevelMapper

from segexport.checkpoint.maskrcnn import MASK_LOGITS_KEY
from segexport.errors import CheckpointError

# The second convolution of the region proposal head, which only v2 has.
_V2_KEY = "rpn.head.conv.1.0.weight"
# Instances are pooled from the feature maps with strides 2 ** level.
_POOLED_LEVELS = (2, 3, 4, 5)


def build_model(tensors: Mapping[str, Tensor]) -> MaskRCNN:
    """Return `maskrcnn_resnet50_fpn` or its v2 with these weights, in float32 and in eval mode.

    Raises CheckpointError if the weights are those of another architecture.
    """
    is_v2 = _V2_KEY in tensors
    create_model = detection.maskrcnn_resnet50_fpn_v2 if is_v2 else detection.maskrcnn_resnet50_fpn
    try:
        class_count, hidden_channels, _, _ = tensors[MASK_LOGITS_KEY].shape
        model = create_model(weights=None, weights_backbone=None, num_classes=class_count)
        model.roi_heads.mask_predictor = MaskRCNNPredictor(
            model.backbone.out_channels, hidden_channels, class_count
        )
        model.load_state_dict(dict(tensors))
    except (RuntimeError, ValueError) as error:
        # The first line of torch's message is a heading, and the others can list hundreds of keys.
        mismatch = str(error).split("\n\t")[:2][-1].partition(",")[0].partition(": copying")[0]
        raise CheckpointError(
            "it is not torchvision's maskrcnn_resnet50_fpn or maskrcnn_resnet50_fpn_v2 "
            f"({mismatch}). Export it with torch.onnx.export, and give segrun that file"
        ) from error
    # torchvision would infer these from its first image, wrongly if that one is very small.
    for pooler in (model.roi_heads.box_roi_pool, model.roi_heads.mask_roi_pool):
        pooler.scales = [2.0**-level for level in _POOLED_LEVELS]
        pooler.map_levels = LevelMapper(_POOLED_LEVELS[0], _POOLED_LEVELS[-1])
    return model.eval()


class TraceableMaskRcnn(nn.Module):
    """Computes what `model` does between resizing the image and pasting the masks.

    Tracing `model` itself gives slower steps between the layers: one NMS over all levels, a
    scatter of every pooled value, and a mask for every class.
    """

    def __init__(self, model: MaskRCNN) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, conf: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Segment `images`, RGB in 0..1, [1, 3, height, width].

        Returns the n instances that score above the scalar `conf`, best first: boxes [n, 4],
        scores [n], class ids [n] and mask probabilities [n, 28, 28].
        """
        transform = self.model.transform
        heads = self.model.roi_heads
        image_size = images.shape[2], images.shape[3]
        padded = transform.batch_images([transform.normalize(images[0])], transform.size_divisible)
        features = list(self.model.backbone(padded).values())
        proposals = self._propose_regions(ImageList(padded, [image_size]), features)

        pooled, order = _pool_regions(heads.box_roi_pool, features, proposals)
        class_logits, box_deltas = heads.box_predictor(heads.box_head(pooled))
        original_threshold = heads.score_thresh
        heads.score_thresh = conf
        [boxes], [scores], [class_ids] = heads.postprocess_detections(
            class_logits, box_deltas, [proposals[order]], [image_size]
        )
        heads.score_thresh = original_threshold

        pooled, order = _pool_regions(heads.mask_roi_pool, features, boxes)
        masks = self._predict_masks(pooled, class_ids[order])
        return boxes, scores, class_ids, masks[order.argsort()]

    def _propose_regions(self, images: ImageList, features: list[Tensor]) -> Tensor:
        """Return the region proposal network's boxes, [proposals, 4].

        They are ranked by their logits, whose order onnxruntime's approximate sigmoid would change.
        """
        rpn = self.model.rpn
        [anchors] = rpn.anchor_generator(images, features)
        kept_boxes = []
        kept_logits = []
        for logits, deltas in zip(*rpn.head(features), strict=True):
            logits = logits.permute(0, 2, 3, 1).reshape(-1)
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            best = _find_top_indices(logits, rpn.pre_nms_top_n())
            boxes = rpn.box_coder.decode_single(deltas[best], anchors[best])
            anchors = anchors[logits.shape[0] :]
            boxes = clip_boxes_to_image(boxes, images.image_sizes[0])
            large = find_large_boxes(boxes, rpn.min_size)
            boxes = boxes[large]
            logits = logits[best][large]
            kept = nms(boxes, logits, rpn.nms_thresh)
            kept_boxes.append(boxes[kept])
            kept_logits.append(logits[kept])
        best = _find_top_indices(torch.cat(kept_logits), rpn.post_nms_top_n())
        return torch.cat(kept_boxes)[best]

    def _predict_masks(self, pooled: Tensor, class_ids: Tensor) -> Tensor:
        """Return each instance's mask probabilities for its own class, [n, 28, 28]."""
        heads = self.model.roi_heads
        upsample, activation, classifier = heads.mask_predictor
        hidden = activation(upsample(heads.mask_head(pooled)))
        _, channels, rows, columns = map(int, hidden.shape)
        weights = classifier.weight.reshape(-1, 1, channels)[class_ids]
        logits = weights @ hidden.reshape(-1, channels, rows * columns)
        logits = logits + classifier.bias.reshape(-1, 1, 1)[class_ids]
        probabilities: Tensor = logits.sigmoid().reshape(-1, rows, columns)
        return probabilities


def _find_top_indices(values: Tensor, limit: int) -> Tensor:
    """Return the indices of the largest `limit` values. While tracing, a size is a tensor."""
    count = torch.clamp(values.shape[0], max=limit)  # type: ignore[call-overload]
    return values.topk(count).indices


def _pool_regions(
    pooler: MultiScaleRoIAlign, features: list[Tensor], boxes: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the features of `boxes`, grouped by level, and the index in `boxes` of each."""
    levels = pooler.map_levels([boxes])
    regions = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], 1)
    pooled = []
    order = []
    for level, scale in enumerate(pooler.scales):
        [indices] = torch.where(levels == level)
        order.append(indices)
        pooled.append(
            roi_align(
                features[level], regions[indices], pooler.output_size, scale, pooler.sampling_ratio
            )
        )
    return torch.cat(pooled), torch.cat(order)
