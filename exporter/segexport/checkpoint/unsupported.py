"""Names the models that segexport does not take, and says what to do instead."""

import pickle
from collections.abc import Iterable

from segrun.model import describe_other_task

_HEAD_CLASS_NAMES_BY_TASK = {
    "detect": ("Detect", "v10Detect", "RTDETRDecoder", "WorldDetect", "YOLOEDetect"),
    "pose": ("Pose", "Pose26"),
    "obb": ("OBB", "OBB26"),
    "classify": ("Classify",),
    "semantic": ("SemanticSegment",),
    "depth": ("Depth",),
}
DETECTRON2_MESSAGE = (
    "it is a Detectron2 checkpoint, which is not supported. Train torchvision's Mask R-CNN or a "
    "YOLO -seg model on the same labels, or export it with Detectron2's tools/deploy"
)
# torchvision's Mask R-CNN has none of these, although it shares the names in `roi_heads`.
_DETECTRON2_PREFIXES = ("proposal_generator.", "backbone.bottom_up.", "sem_seg_head.")


def describe_other_head(head_class_name: str) -> str | None:
    """Return the error message for a YOLO head without instance masks, or None for other heads."""
    for task, class_names in _HEAD_CLASS_NAMES_BY_TASK.items():
        if head_class_name in class_names:
            return describe_other_task(task)
    return None


def is_detectron2_state_dict(keys: Iterable[object]) -> bool:
    """Return whether `keys` are the parameter names of a Detectron2 model."""
    return any(str(key).startswith(_DETECTRON2_PREFIXES) for key in keys)


def is_detectron2_pickle(header: bytes) -> bool:
    """Return whether a file's first bytes are those of a .pkl file in Detectron2's model zoo."""
    return header.startswith(pickle.PROTO) and b"model" in header and b"backbone." in header
