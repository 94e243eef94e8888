"""Size limits for networks. A file of a few bytes can declare one that exhausts any memory."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from segexport.network.spec import LayerSpec

# An ONNX file holds 2 GB. Stock models have up to 72 million weights, in under 2,000 layers.
MAX_WEIGHT_COUNT = 500_000_000
MAX_LAYER_COUNT = 10_000
_MAX_VALUES_PER_PIXEL = 256
_MAX_KERNEL_EXTENT = 128
# By stored field name. All other settings, such as channel counts, have the default limit.
_SETTING_LIMITS = {
    "kernel_size": _MAX_KERNEL_EXTENT,
    "padding": _MAX_KERNEL_EXTENT,
    "output_padding": _MAX_KERNEL_EXTENT,
    "dilation": _MAX_KERNEL_EXTENT,
    "stride": _MAX_KERNEL_EXTENT,
    "scale_factor": 8,  # Upsample
    "size": 256,  # Upsample
    "n": 8,  # SPPF
}
_DEFAULT_SETTING_LIMIT = 65_536


class TooLargeError(ValueError):
    """A network exceeds a size limit."""

    def __init__(self, quantity: str, limit: int) -> None:
        super().__init__(f"the network is too large: {quantity} is over the limit of {limit:,}")


def list_layers[Layer](
    root: Layer, get_children: Callable[[Layer], Iterable[Layer]]
) -> list[Layer]:
    """Return `root` and its descendants, a shared layer once per use. Raises TooLargeError."""
    layers = [root]
    for layer in layers:
        layers.extend(get_children(layer))
        check_layer_count(len(layers))
    return layers


def check_layer_count(count: float) -> None:
    """Raise TooLargeError if `count` exceeds MAX_LAYER_COUNT."""
    if count > MAX_LAYER_COUNT:
        raise TooLargeError("its number of layers", MAX_LAYER_COUNT)


def check_weight_count(count: int) -> None:
    """Raise TooLargeError if `count` exceeds MAX_WEIGHT_COUNT."""
    if count > MAX_WEIGHT_COUNT:
        raise TooLargeError("its number of weights", MAX_WEIGHT_COUNT)


def check_spec(spec: LayerSpec) -> None:
    """Raise TooLargeError if the layer count, weight count or any setting exceeds its limit."""
    weight_count = 0
    for layer in list_layers(spec, lambda parent: parent["children"].values()):
        weight_count += sum(tensor.numel() for tensor in layer["tensors"].values())
        for name, value in layer["settings"].items():
            limit = _SETTING_LIMITS.get(name, _DEFAULT_SETTING_LIMIT)
            numbers = value if isinstance(value, list | tuple) else [value]
            for number in numbers:
                if isinstance(number, int | float | Tensor) and abs(float(number)) > limit:
                    raise TooLargeError(f"{name}={number} of a {layer['kind']}", limit)
    check_weight_count(weight_count)


def _count_values(features: Tensor | list[Tensor]) -> int:
    """Count the values of a feature map, or of nested lists of them."""
    return features.numel() if isinstance(features, Tensor) else sum(map(_count_values, features))


@torch.no_grad()
def run_with_activation_limit(network: nn.Module, images: Tensor) -> tuple[Tensor, ...]:
    """Return the network's outputs for `images`, float32 [1, channels, height, width].

    Raises TooLargeError as soon as a layer's input is too large, as after repeated upsampling.
    """
    max_value_count = _MAX_VALUES_PER_PIXEL * images[0, 0].numel()

    def check_input_size(layer: nn.Module, inputs: tuple[Tensor | list[Tensor], ...]) -> None:
        if _count_values(inputs[0]) > max_value_count:
            quantity = f"the input of a {type(layer).__name__}, in values per pixel of the image,"
            raise TooLargeError(quantity, _MAX_VALUES_PER_PIXEL)

    hooks = [layer.register_forward_pre_hook(check_input_size) for layer in network.modules()]
    try:
        return tuple(network(images))
    finally:
        for hook in hooks:
            hook.remove()
