"""Infers the layout of another tool's YOLO file from the shapes of its outputs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from segrun.backends import Session
from segrun.errors import ModelError
from segrun.model.family import BuiltInNms, Family, ModelInfo
from segrun.model.metadata import DeclaredInfo
from segrun.model.nms_thresholds import read_nms_thresholds
from segrun.model.yolo import END_TO_END, TRANSPOSED_YOLOV8, YOLOV5, YOLOV8, find_outputs
from segrun.options import DEFAULT_CONF

_STRIDE_SETS = (
    (8, 16, 32),
    (8, 16, 32, 64),
    (4, 8, 16, 32),
    (4, 8, 16, 32, 64),
    (8, 16),
    (16, 32),
)
_MAX_ANCHORS_PER_CELL = {YOLOV8: 1, TRANSPOSED_YOLOV8: 1, YOLOV5: 10}
_MAX_END_TO_END_ROWS = 1000
_DEFAULT_STRIDE = 32


class _Layout(NamedTuple):
    family: Family
    class_count: int
    stride: int


def infer_model_info(session: Session, declared: DeclaredInfo) -> ModelInfo:
    """Raises `ModelError` unless exactly one layout fits."""
    # Declared shapes are often symbolic, so run the model.
    black_images = np.zeros(
        (session.min_batch_size, declared.channels, *declared.imgsz), np.float32
    )
    outputs = session.run({session.input.name: black_images})
    detections, prototypes = find_outputs({name: batch[0] for name, batch in outputs.items()})
    layout = _choose_layout(detections.shape, len(prototypes), declared)
    default_names = {class_id: f"class{class_id}" for class_id in range(layout.class_count)}
    info = ModelInfo(
        family=layout.family,
        names=default_names | declared.names,
        stride=declared.stride or layout.stride,
        imgsz=declared.imgsz,
        fixed_size=declared.fixed_size,
        channels=declared.channels,
    )
    if layout.family is not END_TO_END:
        return info
    nms = None
    # An NMS pads its output with zeros, and an NMS-free head has a score in every row.
    if declared.nms or not detections[-1, END_TO_END.SCORE_COLUMN]:
        conf, iou = read_nms_thresholds(session.onnx_path) if session.onnx_path else (None, None)
        is_agnostic = bool(declared.nms and declared.nms.agnostic)
        nms = BuiltInNms(DEFAULT_CONF if conf is None else conf, iou, is_agnostic)
    return replace(info, nms=nms, max_rows=len(detections))


def _choose_layout(shape: tuple[int, ...], prototype_count: int, declared: DeclaredInfo) -> _Layout:
    layouts = _list_dense_layouts(shape, prototype_count, declared.imgsz)
    end_to_end_layouts = []
    if shape[1] == END_TO_END.FIRST_COEFFICIENT_COLUMN + prototype_count:
        end_to_end_layouts.append(_Layout(END_TO_END, 0, _DEFAULT_STRIDE))
    class_count = len(declared.names)
    if declared.nms or declared.is_end_to_end:
        layouts = end_to_end_layouts
    elif class_count:
        layouts = [
            each for each in layouts if each.class_count == class_count
        ] or end_to_end_layouts
    elif not layouts or shape[0] <= _MAX_END_TO_END_ROWS:
        layouts += end_to_end_layouts
    if len({layout.family for layout in layouts}) != 1:
        classes = f" with the {class_count} classes that it names" if class_count else ""
        raise ModelError(
            f"its detections {list(shape)} fit {'more than one' if layouts else 'no YOLO'} "
            f"layout{classes}. Export the .pt with segexport"
        )
    return layouts[0]


def _list_dense_layouts(
    shape: tuple[int, ...], prototype_count: int, imgsz: tuple[int, int]
) -> list[_Layout]:
    """Return each layout with a row per cell and anchor that gives detections of `shape`."""
    layouts = []
    for strides in _STRIDE_SETS:
        cell_count = sum((imgsz[0] // stride) * (imgsz[1] // stride) for stride in strides)
        for family, max_anchors in _MAX_ANCHORS_PER_CELL.items():
            row_count, column_count = shape if family.row_axis == 1 else shape[::-1]
            class_count = column_count - family.first_class - prototype_count
            row_counts = range(cell_count, max_anchors * cell_count + 1, cell_count or 1)
            if class_count > 0 and row_count in row_counts:
                layouts.append(_Layout(family, class_count, strides[-1]))
    return layouts
