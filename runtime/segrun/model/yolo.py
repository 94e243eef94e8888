"""The YOLO families: boxes, class scores and the coefficients of shared mask prototypes."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from segrun.boxes import create_boxes
from segrun.errors import ModelError
from segrun.model.candidates import Candidates, InstanceMasks, PrototypeMasks, find_above_threshold
from segrun.model.family import Family, ModelInfo
from segrun.model.metadata import INSTANCE_OUTPUTS
from segrun.model.other_tasks import describe_other_outputs
from segrun.processing import Preprocessing, ProcessingSpec, Tensors, TopKSpec

_BOX_COLUMN_COUNT = 4
_OBJECTNESS_COLUMN = 4


class _Array(Protocol):
    """A NumPy array, or one of the exporter's torch tensors."""

    def __getitem__(self, key: Any, /) -> Any: ...
    def swapaxes(self, first: int, second: int, /) -> Any: ...


@dataclass(frozen=True)
class Yolo(Family):
    """A row per cell: cx, cy, w, h, an objectness if it has one, classes and mask coefficients."""

    name: str
    row_axis: int
    """The axis of the rows in the detections, whose axis 0 is the batch."""
    has_objectness: bool = False
    iou: float = 0.5
    eval_iou: float | None = 0.7

    @property
    def first_class(self) -> int:
        """The column of class 0."""
        return _BOX_COLUMN_COUNT + 1 if self.has_objectness else _BOX_COLUMN_COUNT

    def to_row_major[Array: _Array](self, detections: Array) -> Array:
        """Return a view of `detections` as [..., rows, columns]."""
        return detections if self.row_axis == 1 else detections.swapaxes(-1, -2)

    def class_scores[Array: _Array](self, rows: Array, class_count: int) -> Array:
        """Return the scores [..., rows, classes] of row-major detections."""
        scores = rows[..., self.first_class : self.first_class + class_count]
        if self.has_objectness:
            scores = scores * rows[..., _OBJECTNESS_COLUMN : _OBJECTNESS_COLUMN + 1]
        return scores  # type: ignore[no-any-return]

    def describe_processing(self, info: ModelInfo) -> ProcessingSpec:
        top_k = None
        if info.names and not info.nms:
            class_columns = range(self.first_class, self.first_class + len(info.names))
            objectness_column = _OBJECTNESS_COLUMN if self.has_objectness else None
            top_k = TopKSpec(self.row_axis, class_columns, objectness_column)
        return ProcessingSpec(info.channels, Preprocessing(), top_k)

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        if info.nms:
            boxes, scores, classes, logits = (outputs[name] for name in INSTANCE_OUTPUTS[:4])
            kept = find_above_threshold(scores, conf)
            masks = InstanceMasks(kept, logits)
            return Candidates(boxes[kept], scores[kept], classes[kept].astype(np.int64), masks)

        detections, prototypes = find_outputs(outputs)
        rows = self.to_row_major(detections)
        first_coefficient = rows.shape[1] - len(prototypes)
        class_count = first_coefficient - self.first_class
        if info.names and class_count != len(info.names):
            raise ModelError(
                f"The model's detections, {list(detections.shape)}, do not fit the layout and the "
                f"{len(info.names)} classes in its metadata. Export the checkpoint again."
            )
        if self.has_objectness:
            # No score of a row exceeds its objectness, which is much cheaper to test.
            rows = rows[find_above_threshold(rows[:, _OBJECTNESS_COLUMN], conf)]
        class_scores = self.class_scores(rows, class_count)
        scores = class_scores.max(1)
        kept = find_above_threshold(scores, conf)
        rows = rows[kept]
        return Candidates(
            create_boxes(rows[:, :2], rows[:, 2:4]),
            scores[kept],
            class_scores[kept].argmax(1),
            PrototypeMasks(rows[:, first_coefficient:], prototypes),
        )


class EndToEndYolo(Family):
    """Other tools' rows after NMS, or NMS-free: x1, y1, x2, y2, score, class, coefficients."""

    SCORE_COLUMN = 4
    CLASS_COLUMN = 5
    FIRST_COEFFICIENT_COLUMN = 6

    name = "yolo-final"
    row_axis = 1
    needs_nms = False

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        rows, prototypes = find_outputs(outputs)
        rows = rows[find_above_threshold(rows[:, self.SCORE_COLUMN], conf)]
        return Candidates(
            rows[:, :_BOX_COLUMN_COUNT],
            rows[:, self.SCORE_COLUMN],
            rows[:, self.CLASS_COLUMN].astype(np.int64),
            PrototypeMasks(rows[:, self.FIRST_COEFFICIENT_COLUMN :], prototypes),
        )


YOLOV5 = Yolo("yolov5", row_axis=1, has_objectness=True, iou=0.45, eval_iou=0.6)
YOLOV8 = Yolo("yolov8", row_axis=2)
"""Also YOLO11 and YOLO26."""
TRANSPOSED_YOLOV8 = Yolo("yolov8-transposed", row_axis=1)
END_TO_END = EndToEndYolo()


def find_outputs(outputs: Tensors, is_batch: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return the detections and the prototypes. Some files add each level's raw maps."""
    first_axis = 1 if is_batch else 0
    tables = [tensor for tensor in outputs.values() if tensor.ndim == first_axis + 2]
    maps = [tensor for tensor in outputs.values() if tensor.ndim == first_axis + 3]
    if not (tables and maps):
        shapes = [tensor.shape[first_axis:] for tensor in outputs.values()]
        raise ModelError(describe_other_outputs(shapes))
    return tables[0], max(maps, key=lambda tensor: tensor.shape[-1])
