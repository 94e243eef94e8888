"""Converts a training library's pickled model to the spec of an equivalent `Network`."""

import torch
from torch import Tensor

from segexport.checkpoint.allowlist import get_layer_type
from segexport.checkpoint.pickled_layers import get_children, get_tensors
from segexport.checkpoint.unpickle import PickledObject, PickledValue
from segexport.checkpoint.yoloe import fold_class_embeddings
from segexport.errors import CheckpointError
from segexport.network.limits import list_layers
from segexport.network.spec import CONTAINER_TYPES, LAYER_SCHEMAS, TORCH_SCHEMAS, LayerSpec

TRUST_HINT = "If you trust the file, --trust loads it with its own code, which can do anything"
ONE_TO_ONE_PREFIX = "one2one_"


class _PickledModuleList(PickledObject):
    qualified_name = "torch.nn.modules.container.ModuleList"


def convert_model(model: PickledObject) -> LayerSpec:
    """Return the spec of the `Network` that computes the same outputs as `model`.

    Raises CheckpointError for a layer that a stock model lacks, and TooLargeError.
    """
    children = get_children(model)
    children.pop("criterion", None)  # The loss, if it is a module.
    sequence = children.pop("model")
    # Counted first, because a few objects with shared children can expand to billions of layers.
    list_layers(sequence, lambda parent: get_children(parent).values())
    if extra_names := [*children, *model.state["_parameters"]]:
        raise CheckpointError(f"{extra_names[0]} is a layer that a stock model lacks. {TRUST_HINT}")

    layers = get_children(sequence)
    layer_specs = {
        name: _convert_layer(layer, f"model.{name}", class_embeddings=model.state.get("pe"))
        for name, layer in layers.items()
    }
    _, head_spec = layer_specs.popitem()
    body_spec = LayerSpec(kind="ModuleList", settings={}, tensors={}, children=layer_specs)
    return LayerSpec(
        kind="Network",
        settings={"sources": [layer.state["f"] for layer in layers.values()]},
        tensors={},
        children={"layers": body_spec, "head": head_spec},
    )


def _convert_layer(
    layer: PickledObject, layer_path: str, class_embeddings: Tensor | None = None
) -> LayerSpec:
    """`layer_path` names the layer in error messages, as in "model.2.cv1"."""
    layer_type = get_layer_type(layer.qualified_name)
    children = get_children(layer)
    attributes = dict(layer.state)
    if layer_type in ("Segment", "YOLOESegment"):
        strides = attributes.get("stride", attributes["_buffers"].get("stride"))
        attributes["stride"] = [int(stride) for stride in strides]
        if "m" in children:
            layer_type = "AnchorHead"
        else:
            children = _select_inference_branches(children, attributes["reg_max"])
            if layer_type == "YOLOESegment":
                children, attributes["nc"] = fold_class_embeddings(children, class_embeddings)
            layer_type = "AnchorFreeHead"
    else:
        layer_type = _map_to_schema(layer_type, children, attributes)
    if layer_type is None or layer_type == "Network" or layer_type not in LAYER_SCHEMAS:
        raise CheckpointError(
            f"layer {layer_path} ({layer.qualified_name}) is not supported. {TRUST_HINT}"
        )

    fields = LAYER_SCHEMAS[layer_type].fields
    tensors = get_tensors(layer)
    tensors.pop("stride", None)
    if layer_type not in CONTAINER_TYPES:
        children = {
            name: child
            for name, child in children.items()
            if name in fields or get_layer_type(child.qualified_name) != "Identity"
        }
        member_names = list(children)
        # load_state_dict validates the tensors of a torch layer.
        if layer_type not in TORCH_SCHEMAS:
            member_names += tensors
        if extra_names := [name for name in member_names if name not in fields]:
            raise CheckpointError(
                f"{layer_path}.{extra_names[0]} is a layer that the stock {layer.qualified_name} "
                f"does not have, and ignoring it would change the results. {TRUST_HINT}"
            )
    setting_names = [name for name in fields if name in attributes and name not in tensors]
    return LayerSpec(
        kind=layer_type,
        settings={name: attributes[name] for name in setting_names},
        tensors=tensors,
        children={
            name: _convert_layer(child, f"{layer_path}.{name}") for name, child in children.items()
        },
    )


def _map_to_schema(
    layer_type: str | None, children: dict[str, PickledObject], attributes: dict[str, PickledValue]
) -> str | None:
    """Return the type that computes the same as a library's layer, or None if there is none.

    `children` and `attributes` are changed in place to that type's fields.
    """
    match layer_type:
        case "Proto26":
            children.pop("semseg", None)  # Only the training loss reads it.
        case "Concat" if attributes["d"] != 1:
            return None  # Only the channel axis is supported.
        case "RepConv" if "conv" in children:  # The library has merged its branches.
            return "Conv"
        case "ABlock":
            children["ffn"] = children.pop("mlp")
            attributes["add"] = True
            return "PSABlock"
        case "RepNCSPELAN4":
            children["m"] = _create_module_list(children.pop("cv2"), children.pop("cv3"))
            children["cv2"] = children.pop("cv4")
            return "C2f"
        case "SPPELAN":
            pools = [children.pop(name) for name in ("cv2", "cv3", "cv4")]
            children |= {"m": pools[0], "cv2": children.pop("cv5")}
            are_pools_equal = all(pool.state == pools[0].state for pool in pools)
            return "SPPF" if are_pools_equal else None
    return layer_type


def _create_module_list(*layers: PickledObject) -> PickledObject:
    module_list = _PickledModuleList()
    modules = {str(index): layer for index, layer in enumerate(layers)}
    module_list.state = {"_modules": modules, "_parameters": {}, "_buffers": {}}
    return module_list


def _select_inference_branches(
    children: dict[str, PickledObject], bin_count: int
) -> dict[str, PickledObject]:
    """Keep an anchor-free head's one-to-many branches, or the one-to-one ones if it has none."""
    branches = dict(children)
    for name in children:
        if name.startswith(ONE_TO_ONE_PREFIX):
            branches.setdefault(name.removeprefix(ONE_TO_ONE_PREFIX), branches.pop(name))
    # A stock DFL layer is the expectation over the bins, which AnchorFreeHead computes itself.
    dfl = branches.get("dfl")
    if dfl and get_layer_type(dfl.qualified_name) == "DFL":
        weights = get_children(dfl)["conv"].state["_parameters"]["weight"].flatten().float()
        if len(weights) == bin_count and weights.equal(torch.arange(len(weights)).float()):
            del branches["dfl"]
    return branches
