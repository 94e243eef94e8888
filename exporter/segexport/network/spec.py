"""Serializes networks as plain data, so that a file can describe one without naming any code.

The layer types and field names in `LAYER_SCHEMAS` are stored in segtrain's checkpoints, so they
never change; the classes and arguments that they map to may. The field names are also those of the
training libraries, so a new layer needs a schema here and a line in `checkpoint/allowlist.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor, nn

from segexport.network import area_attention, blocks, gelan, heads, model, prototypes, quantized


class LayerSpec(TypedDict):
    """A layer as it is stored. `kind` is a key of `LAYER_SCHEMAS`.

    The three dictionaries are keyed by the schema's field names, except that a torch layer's
    tensors have their state-dict names and a container's children their indices.
    """

    kind: str
    settings: dict[str, object]
    tensors: dict[str, Tensor]
    children: dict[str, "LayerSpec"]


@dataclass(frozen=True)
class LayerSchema:
    """`fields` maps each stored name to a constructor argument, which is also an attribute."""

    layer_class: type[nn.Module]
    fields: Mapping[str, str]


def _define_layer(layer_class: type[nn.Module], *unchanged: str, **renamed: str) -> LayerSchema:
    return LayerSchema(layer_class, {name: name for name in unchanged} | renamed)


_WINDOW_FIELDS = ("kernel_size", "stride", "padding", "dilation")
_CONV_FIELDS = ("in_channels", "out_channels", *_WINDOW_FIELDS, "groups", "padding_mode")
_INPUT_OUTPUT_FIELDS = {"cv1": "input_conv", "cv2": "output_conv"}
_PROTOTYPE_FIELDS = {"cv1": "input_conv", "cv2": "hidden_conv", "cv3": "output_conv"}
_HEAD_FIELDS = {
    "proto": "prototype_branch",
    "stride": "strides",
    "nc": "class_count",
    "nm": "coefficient_count",
}

CONTAINER_TYPES = ("Sequential", "ModuleList")
TORCH_SCHEMAS = {
    "Sequential": _define_layer(nn.Sequential),
    "ModuleList": _define_layer(nn.ModuleList),
    "Identity": _define_layer(nn.Identity),
    "Upsample": _define_layer(
        nn.Upsample, "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor"
    ),
    "MaxPool2d": _define_layer(nn.MaxPool2d, *_WINDOW_FIELDS, "return_indices", "ceil_mode"),
    "Conv2d": _define_layer(nn.Conv2d, *_CONV_FIELDS),
    "QuantConv2d": _define_layer(quantized.QuantizedConv2d, *_CONV_FIELDS),
    "ConvTranspose2d": _define_layer(nn.ConvTranspose2d, *_CONV_FIELDS, "output_padding"),
    "BatchNorm2d": _define_layer(
        nn.BatchNorm2d, "num_features", "eps", "momentum", "affine", "track_running_stats"
    ),
    "SiLU": _define_layer(nn.SiLU),
    "ReLU": _define_layer(nn.ReLU),
    "ReLU6": _define_layer(nn.ReLU6),
    "LeakyReLU": _define_layer(nn.LeakyReLU, "negative_slope"),
    "PReLU": _define_layer(nn.PReLU, "num_parameters"),
    "ELU": _define_layer(nn.ELU, "alpha"),
    "GELU": _define_layer(nn.GELU, "approximate"),
    "Hardswish": _define_layer(nn.Hardswish),
    "Mish": _define_layer(nn.Mish),
}
LAYER_SCHEMAS = TORCH_SCHEMAS | {
    "Conv": _define_layer(blocks.Conv, "conv", act="activation", bn="batch_norm"),
    "Concat": _define_layer(blocks.Concat),
    "Bottleneck": _define_layer(
        blocks.Bottleneck, cv1="first_conv", cv2="second_conv", add="has_shortcut"
    ),
    "C3": _define_layer(
        blocks.C3, cv1="main_conv", cv2="bypass_conv", cv3="output_conv", m="blocks"
    ),
    "C2": _define_layer(blocks.C2, **_INPUT_OUTPUT_FIELDS, m="blocks"),
    "C2f": _define_layer(blocks.C2f, **_INPUT_OUTPUT_FIELDS, m="blocks"),
    "C2PSA": _define_layer(blocks.C2PSA, **_INPUT_OUTPUT_FIELDS, m="blocks"),
    "SPPF": _define_layer(
        blocks.SPPF, **_INPUT_OUTPUT_FIELDS, m="pool", n="pool_count", add="has_shortcut"
    ),
    "Attention": _define_layer(
        blocks.Attention,
        "scale",
        qkv="qkv_conv",
        proj="output_conv",
        pe="position_conv",
        num_heads="head_count",
        key_dim="key_channels",
    ),
    "PSABlock": _define_layer(
        blocks.PSABlock, attn="attention", ffn="feed_forward", add="has_shortcut"
    ),
    "AAttn": _define_layer(
        area_attention.AreaAttention,
        qkv="qkv_conv",
        proj="output_conv",
        pe="position_conv",
        num_heads="head_count",
        area="area_count",
    ),
    "A2C2f": _define_layer(
        area_attention.A2C2f, **_INPUT_OUTPUT_FIELDS, m="blocks", gamma="residual_gain"
    ),
    "RepConv": _define_layer(
        gelan.RepConv, conv1="spatial_conv", conv2="pointwise_conv", act="activation"
    ),
    "ADown": _define_layer(gelan.ADown, cv1="strided_conv", cv2="pooled_conv"),
    "CBLinear": _define_layer(gelan.CBLinear, "conv", c2s="split_sizes"),
    "CBFuse": _define_layer(gelan.CBFuse, idx="map_indices"),
    "Proto": _define_layer(prototypes.PrototypeBranch, "upsample", **_PROTOTYPE_FIELDS),
    "Proto26": _define_layer(
        prototypes.MultiLevelPrototypeBranch,
        "upsample",
        **_PROTOTYPE_FIELDS,
        feat_refine="lateral_convs",
        feat_fuse="fusion_conv",
    ),
    "AnchorHead": _define_layer(heads.AnchorHead, "anchors", **_HEAD_FIELDS, m="output_convs"),
    "AnchorFreeHead": _define_layer(
        heads.AnchorFreeHead,
        **_HEAD_FIELDS,
        cv2="box_branches",
        cv3="class_branches",
        cv4="coefficient_branches",
        reg_max="bin_count",
    ),
    "Network": _define_layer(model.Network, "layers", "head", sources="input_indices"),
}
_TYPE_BY_CLASS = {schema.layer_class: name for name, schema in LAYER_SCHEMAS.items()}


def deserialize_layer(spec: LayerSpec) -> nn.Module:
    """Build the layer that `spec` describes, with float32 copies of its tensors.

    A malformed spec raises KeyError, ValueError, TypeError or RuntimeError.
    """
    layer_type = spec["kind"]
    schema = LAYER_SCHEMAS[layer_type]
    if unknown_names := spec["settings"].keys() - schema.fields.keys():
        raise ValueError(f"a {layer_type} has no setting {unknown_names.pop()}")
    children = {name: deserialize_layer(child) for name, child in spec["children"].items()}
    tensors = {name: _copy_tensor(tensor) for name, tensor in spec["tensors"].items()}
    if layer_type == "Sequential":
        return nn.Sequential(*children.values())
    if layer_type == "ModuleList":
        return nn.ModuleList(children.values())
    if layer_type not in TORCH_SCHEMAS:
        values = spec["settings"] | children | tensors
        return schema.layer_class(**{schema.fields[name]: value for name, value in values.items()})

    arguments = dict(spec["settings"])
    if issubclass(schema.layer_class, nn.Conv2d | nn.ConvTranspose2d):
        arguments["bias"] = "bias" in tensors
    # The meta device allocates nothing, and the settings may declare far more than the file holds.
    with torch.device("meta"):
        layer = schema.layer_class(**arguments)
    layer.load_state_dict(tensors, assign=True)
    return layer


def _copy_tensor(tensor: Tensor) -> Tensor:
    is_counter = tensor.ndim == 0 and not tensor.is_floating_point()  # As in BatchNorm.
    dtype = tensor.dtype if is_counter else torch.float32
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def serialize_layer(layer: nn.Module) -> LayerSpec:
    """Return the spec of `layer`, which shares its tensors. KeyError if a class has no schema."""
    layer_type = _TYPE_BY_CLASS[type(layer)]
    fields = LAYER_SCHEMAS[layer_type].fields
    values: dict[str, object] = {stored: getattr(layer, name) for stored, name in fields.items()}
    if layer_type in TORCH_SCHEMAS:
        values |= layer._modules  # named_children() would omit the second use of a shared layer.
        values |= layer.named_parameters(recurse=False)
        values |= layer.named_buffers(recurse=False)

    spec = LayerSpec(kind=layer_type, settings={}, tensors={}, children={})
    for name, value in values.items():
        if isinstance(value, nn.Module):
            spec["children"][name] = serialize_layer(value)
        elif isinstance(value, Tensor):
            spec["tensors"][name] = value.detach()
        else:
            spec["settings"][name] = value
    return spec
