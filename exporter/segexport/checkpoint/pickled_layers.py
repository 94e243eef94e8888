"""Reads the members of a pickled nn.Module."""

from torch import Tensor

from segexport.checkpoint.unpickle import PickledObject


def get_children(layer: PickledObject) -> dict[str, PickledObject]:
    """Return a new dictionary of the submodules of `layer`, by attribute name."""
    modules = layer.state.get("_modules", {})
    return {name: child for name, child in modules.items() if child is not None}


def get_tensors(layer: PickledObject) -> dict[str, Tensor]:
    """Return a new dictionary of the parameters and buffers of `layer`, by attribute name."""
    tensors = layer.state["_parameters"] | layer.state["_buffers"]
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
