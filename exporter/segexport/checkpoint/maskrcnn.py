"""Finds the state dict of a torchvision Mask R-CNN in the content of a checkpoint file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from segexport.errors import CheckpointError

_RPN_KEY = "rpn.head.cls_logits.weight"
MASK_LOGITS_KEY = "roi_heads.mask_predictor.mask_fcn_logits.weight"


@dataclass(frozen=True)
class MaskRcnnWeights:
    """`tensors` has torchvision's keys. `locations` lists every model in the file, this one first.

    A location is the key of the state dict in the file, followed by the prefix of its own keys.
    """

    tensors: dict[str, Tensor]
    locations: list[str]


def find_maskrcnn_weights(entries: Mapping[object, object]) -> MaskRcnnWeights | None:
    """Return the first model in `entries` or in one of its values, or None if there is none.

    Raises CheckpointError for an R-CNN without masks, or for weights that are not finite.
    """
    models = dict(_iterate_models(entries))
    if not models:
        return None
    tensors = next(iter(models.values()))
    if MASK_LOGITS_KEY not in tensors:
        has_keypoints = any(key.startswith("roi_heads.keypoint") for key in tensors)
        raise CheckpointError(
            f"it is a {'Keypoint' if has_keypoints else 'Faster'} R-CNN, which has no masks. "
            "Train a Mask R-CNN"
        )
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise CheckpointError("its weights hold NaN or infinity: the training diverged")
    return MaskRcnnWeights(tensors, list(models))


def _iterate_models(entries: Mapping[object, object]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Wrappers such as DataParallel, torch.compile and Lightning prefix the keys."""
    for name, value in {"": entries, **entries}.items():
        if not isinstance(value, dict):
            continue
        tensors = {str(key): each for key, each in value.items() if torch.is_tensor(each)}
        for prefix in (key.removesuffix(_RPN_KEY) for key in tensors if key.endswith(_RPN_KEY)):
            model_tensors = {
                key.removeprefix(prefix): tensor
                for key, tensor in tensors.items()
                if key.startswith(prefix)
            }
            yield f"{name}.{prefix}".strip("."), model_tensors
