"""Saves networks under the class names of a training library, which is not installed."""

import sys
import types
from unittest import mock

import torch
from torch import nn

from segexport.network.spec import LAYER_SCHEMAS, TORCH_SCHEMAS

_LAYER_TYPES = {schema.layer_class: name for name, schema in LAYER_SCHEMAS.items()}


def create_library_model(network, module_name="models.common", names=("washer", "nut", "bolt")):
    """Return a model with the attributes of yolov5's SegmentationModel. Consumes `network`."""
    classes = {}

    def create_layer(class_name):
        if class_name not in classes:
            classes[class_name] = type(class_name, (nn.Module,), {"__module__": module_name})
        return classes[class_name]()

    def convert_layer(layer):
        layer_type = _LAYER_TYPES[type(layer)]
        if layer_type in TORCH_SCHEMAS:
            layer._modules = {name: convert_layer(child) for name, child in layer._modules.items()}
            return layer
        converted = create_layer("Segment" if layer is network.head else layer_type)
        if layer_type == "Concat":
            converted.d = 1
        for stored_name, attribute_name in LAYER_SCHEMAS[layer_type].fields.items():
            value = getattr(layer, attribute_name)
            if isinstance(value, nn.Module):
                converted.add_module(stored_name, convert_layer(value))
            elif isinstance(value, torch.Tensor):
                converted.register_buffer(stored_name, value)
            else:
                setattr(converted, stored_name, value)
        return converted

    model = create_layer("SegmentationModel")
    model.model = nn.Sequential(*map(convert_layer, [*network.layers, network.head]))
    for layer, input_indices in zip(model.model, network.input_indices, strict=True):
        layer.f = input_indices
    model.names = list(names)
    return model


def save_library_checkpoint(content, path, **save_options):
    """Call torch.save while the generated classes are importable, and return `path`."""
    models = [value for value in content.values() if isinstance(value, nn.Module)]
    layer_classes = {type(layer) for model in models for layer in model.modules()}
    modules = {}
    for layer_class in layer_classes:
        if layer_class.__module__.startswith("torch."):
            continue
        components = layer_class.__module__.split(".")
        for length in range(1, len(components) + 1):
            name = ".".join(components[:length])
            modules.setdefault(name, types.ModuleType(name))
        setattr(modules[layer_class.__module__], layer_class.__name__, layer_class)
    with mock.patch.dict(sys.modules, modules):
        torch.save(content, path, **save_options)
    return path


class PickledCall:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.function = function
        self.arguments = arguments

    def __reduce__(self):
        return self.function, self.arguments
