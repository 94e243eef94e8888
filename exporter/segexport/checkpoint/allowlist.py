"""The global names that a checkpoint may reference, and the layer type that each one maps to.

Nothing that a file references is executed. Unknown names inside the network are still refused,
because the rebuilt network could then differ from the trained one. Outside it they are ignored.
"""

import re
import reprlib

from segexport.checkpoint.unpickle import PickledObject
from segexport.network.spec import TORCH_SCHEMAS

_YOLO_MODULE_PATTERN = re.compile(
    r"__main__|(\w+\.)*(models\.(common|yolo)|utils\.activations|ultralytics\.nn(\.\w+)+)"
)
# By the training libraries' class name. `convert.py` resolves the types without a schema.
_YOLO_LAYER_TYPES = {
    **{name: name for name in ("Conv", "Concat", "Bottleneck", "C2", "C3", "C2f", "SPPF")},
    **{name: name for name in ("Attention", "PSABlock", "C2PSA", "Proto", "Proto26")},
    **{name: name for name in ("SiLU", "Hardswish", "Mish", "DFL", "Detect", "Segment")},
    **{name: name for name in ("AAttn", "ABlock", "A2C2f", "QuantConv2d")},
    **{name: name for name in ("RepConv", "RepNCSPELAN4", "ADown", "SPPELAN")},
    **{name: name for name in ("CBLinear", "CBFuse", "YOLOESegment", "BNContrastiveHead")},
    "DWConv": "Conv",
    "RepBottleneck": "Bottleneck",
    "RepCSP": "C3",
    "C3k": "C3",
    "C3k2": "C2f",
    "Segment26": "Segment",
    "YOLOESegment26": "YOLOESegment",
    "SegmentationModel": "Network",
    "YOLOESegModel": "Network",
    "YOLOEModel": "Network",
    "DetectionModel": "Network",
    "Model": "Network",
}
# Attributes that do not affect a layer's output: data, losses, distillation's feature hook, and
# YOLOE's prompt encoders.
_INERT_NAME_PATTERN = re.compile(
    r"""pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path
    | (argparse\.|types\.Simple)Namespace | collections\.(defaultdict|Counter)
    | builtins\.(dict|list|tuple|int|float|bytes|frozenset|MethodType)
    | numpy\.(dtype|ndarray|core\.multiarray\._reconstruct)
    | torch\.(device|Size|b?float\d+|nn\.modules\.loss\.\w+)
    | ultralytics\.(yolo\.)?utils\.(IterableSimpleNamespace|loss\.\w+|tal\.\w+)
    | torch\.nn\.modules\.linear\.Linear
    | ultralytics\.nn\.modules\.block\.(Residual|SwiGLUFFN|SAVPE)
    | ultralytics\.nn\.distill_model\.FeatureHook""",
    re.VERBOSE,
)
# The head stores its base class's forward, and a fused layer the forward that skips BatchNorm.
_STOCK_METHODS = (
    ("Detect", "forward"),
    ("Conv", "forward_fuse"),
    ("RepConv", "forward_fuse"),
    ("BNContrastiveHead", "forward_fuse"),
)
_SYSTEM_CALL_PATTERN = re.compile(
    r"""(os|posix|nt|sys|subprocess|shutil|socket|runpy|pty|importlib)\..+
    | builtins\.(exec|eval|compile|open|__import__)""",
    re.VERBOSE,
)


def get_layer_type(qualified_name: str) -> str | None:
    """Return the layer type of the class "module.Name", or None if it is not supported."""
    module_name, _, class_name = qualified_name.rpartition(".")
    if module_name.startswith("torch.nn.modules.") and class_name in TORCH_SCHEMAS:
        return class_name
    if _YOLO_MODULE_PATTERN.fullmatch(module_name):
        return _YOLO_LAYER_TYPES.get(class_name)
    return None


def find_unknown_code(model: PickledObject) -> list[str]:
    """Return the sorted names in `model` that could make its output differ from a stock model's."""
    # The model's other attributes are training state: options, class names and the loss.
    queue: list[object] = [type(model)]
    for name, attribute in model.state.items():
        if name == "_modules":
            queue += [layer for key, layer in attribute.items() if key != "criterion"]
        elif name.startswith(("_forward", "_predict", "forward", "predict")):
            queue.append(attribute)

    unknown_names = set()
    visited_ids = set()
    for value in queue:
        if isinstance(value, str | int | float | None) or id(value) in visited_ids:
            continue
        visited_ids.add(id(value))
        if isinstance(value, dict):
            queue += value.values()
        elif isinstance(value, list | tuple | set):
            queue += value
        elif isinstance(value, PickledObject) and value.qualified_name == "builtins.getattr":
            class_name = getattr(value.args[0], "qualified_name", "object")
            method_name = value.args[1]
            if (get_layer_type(class_name), method_name) not in _STOCK_METHODS:
                unknown_names.add(f"getattr({class_name}, {reprlib.repr(method_name)})")
        elif qualified_name := getattr(value, "qualified_name", ""):
            class_name = re.sub(r"\.forward(_fuse)?$", "", qualified_name)
            if not get_layer_type(class_name) and not _INERT_NAME_PATTERN.fullmatch(qualified_name):
                unknown_names.add(qualified_name)
            if isinstance(value, PickledObject):
                queue += [value.args, value.state]
    return sorted(unknown_names)


def find_system_calls(global_names: set[str]) -> list[str]:
    """Return the sorted names, such as os.system, that no training stores and torch.load calls."""
    return sorted(filter(_SYSTEM_CALL_PATTERN.fullmatch, global_names))
