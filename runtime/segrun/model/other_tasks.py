"""Names the models that do not segment instances, and says what to do instead."""

from collections.abc import Collection

# By the names that ultralytics and RF-DETR give their tasks.
_DESCRIPTIONS = {
    "detect": "a detection model, which has boxes but no masks",
    "pose": "a pose model, which has keypoints but no masks",
    "keypoints": "a pose model, which has keypoints but no masks",
    "obb": "an oriented-box model, which has no masks",
    "classify": "a classification model, which has no instances",
    "semantic": "a semantic segmentation model, which has a class map but no instances",
    "depth": "a depth model, which has no instances",
}
_YOLO_HINT = (
    "Use a -seg model, such as yolo11n-seg.pt, or train one on polygon labels (yolo segment train)"
)
_OWN_LIBRARY_HINT = "To deploy this model as it is, use its training library"


def describe_other_task(task: str, hint: str = _YOLO_HINT) -> str:
    """Return the error message for a model of `task`. `hint` says which model to use instead."""
    description = _DESCRIPTIONS.get(task, f"a model for the task {task!r}, which has no masks")
    return f"it is {description}. {hint}. {_OWN_LIBRARY_HINT}"


def describe_other_outputs(shapes: Collection[tuple[int, ...]]) -> str:
    """Return the error message for a file that states no task, from one image's output `shapes`."""
    ranks = {len(shape) for shape in shapes}
    if 2 in ranks:
        description = "a detection, pose or oriented-box model, which has no masks"
    elif ranks == {1}:
        description = _DESCRIPTIONS["classify"]
    else:
        description = "a semantic segmentation or depth model, which has no instances"
    return (
        f"its outputs are {[list(shape) for shape in shapes]}, not detections and mask prototypes, "
        f"so it seems to be {description}. {_YOLO_HINT}. If it is one, and another tool laid its "
        "outputs out so, export the .pt with segexport"
    )
