"""Folds YOLOE's class embeddings into its head, which then is an ordinary anchor-free one.

Each class branch computes an embedding per cell, and a contrastive layer normalizes it with a
BatchNorm and multiplies it by the class embeddings. All of that is linear, so it is one 1x1
convolution once the classes are fixed.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_weights

from segexport.checkpoint.allowlist import get_layer_type
from segexport.checkpoint.pickled_layers import get_children, get_tensors
from segexport.checkpoint.unpickle import PickledObject
from segexport.errors import CheckpointError
from segexport.network.limits import check_weight_count

SET_CLASSES_HINT = (
    'In ultralytics, run model.set_classes(["person", ...]) and model.save(PATH), '
    "and export that file"
)
# They compute class embeddings from text and from visual prompts.
_PROMPT_ENCODER_NAMES = ("reprta", "savpe")


def needs_classes(model: PickledObject, head: PickledObject) -> bool:
    """Return whether `model` is a YOLOE model that has no class embeddings, folded or not."""
    return (
        get_layer_type(head.qualified_name) == "YOLOESegment"
        and not head.state.get("is_fused")
        and "lrpc" not in get_children(head)
        and model.state.get("pe") is None
    )


def fold_class_embeddings(
    branches: dict[str, PickledObject], embeddings: Tensor | None
) -> tuple[dict[str, PickledObject], int]:
    """Return the children of an equivalent Segment head, and its class count.

    `branches` are the children of a YOLOE head, whose class branches are modified in place.
    `embeddings` is [1, classes, channels], or None if the library has folded them already.
    """
    if "lrpc" in branches:
        raise CheckpointError(
            "it is a prompt-free YOLOE model, which is not supported. Use the checkpoint without "
            f"-pf in its name. {SET_CLASSES_HINT}"
        )
    children = {
        name: child for name, child in branches.items() if name not in _PROMPT_ENCODER_NAMES
    }
    contrastive_layers = get_children(children.pop("cv4")).values()
    children["cv4"] = children.pop("cv5")
    output_convs = [
        list(get_children(branch).values())[-1] for branch in get_children(children["cv3"]).values()
    ]
    for conv, contrastive in zip(output_convs, contrastive_layers, strict=True):
        if get_layer_type(contrastive.qualified_name) != "BNContrastiveHead":
            raise ValueError(f"{contrastive.qualified_name} is not a contrastive layer")
        if "norm" in get_children(contrastive):
            if embeddings is None:
                raise ValueError("its class embeddings are missing")
            _fold_contrastive_layer(conv, contrastive, embeddings)
    return children, output_convs[0].state["out_channels"]


def _fold_contrastive_layer(
    conv: PickledObject, contrastive: PickledObject, embeddings: Tensor
) -> None:
    conv_tensors = _get_float_tensors(conv)
    contrastive_tensors = _get_float_tensors(contrastive)
    norm = get_children(contrastive)["norm"]
    norm_tensors = _get_float_tensors(norm)
    [class_embeddings] = embeddings
    check_weight_count(len(class_embeddings) * conv_tensors["weight"][0].numel())
    weight, bias = fuse_conv_bn_weights(
        conv_tensors["weight"],
        conv_tensors["bias"],
        norm_tensors["running_mean"],
        norm_tensors["running_var"],
        norm.state["eps"],
        norm_tensors["weight"],
        norm_tensors["bias"],
    )
    gain = contrastive_tensors["logit_scale"].exp()
    projection = functional.normalize(class_embeddings.float(), dim=1) * gain
    conv.state["out_channels"] = len(projection)
    conv.state["_parameters"] = {
        "weight": torch.einsum("ce,eihw->cihw", projection, weight),
        "bias": projection @ bias + contrastive_tensors["bias"],
    }


def _get_float_tensors(layer: PickledObject) -> dict[str, Tensor]:
    return {name: tensor.float() for name, tensor in get_tensors(layer).items()}
