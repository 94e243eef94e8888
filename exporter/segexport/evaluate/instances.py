"""One image's labels or predictions, in the form that scoring needs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from segexport.labels import Sample
from segexport.labels.dataset import Rle
from segrun import Result
from segrun.system import import_optional

type IouType = Literal["mask", "box"]
IOU_TYPES: tuple[IouType, ...] = ("mask", "box")


@dataclass(frozen=True)
class Instances:
    """Parallel arrays of n instances. Predictions are in descending order of score."""

    names: NDArray[np.object_]
    scores: NDArray[np.float32]
    """NaN for a label."""
    xyxy: NDArray[np.float64]
    """[n, 4] in source pixels."""
    rles: NDArray[np.object_]
    """The masks, as compressed RLE."""
    is_crowd: NDArray[np.bool_]

    @classmethod
    def from_result(cls, result: Result, names: Mapping[int, str]) -> "Instances":
        """Return the predictions whose class id is in `names`, under those names."""
        selected = result[np.isin(result.class_id, list(names))]
        return cls(
            names=np.array([names[class_id] for class_id in selected.class_id.tolist()], object),
            scores=selected.confidence.astype(np.float32),
            xyxy=selected.xyxy.astype(np.float64),
            rles=np.array(selected.masks.encode_rles(), object),
            is_crowd=np.zeros(len(selected), bool),
        )

    @classmethod
    def from_sample(cls, sample: Sample, names: Mapping[str, str]) -> "Instances":
        """Return the labels whose class is a key of `names`, under the mapped names."""
        labels = [label for label in sample.labels if label.name in names]
        return cls(
            names=np.array([names[label.name] for label in labels], object),
            scores=np.full(len(labels), np.nan, np.float32),
            xyxy=np.array([label.get_box() for label in labels], np.float64).reshape(-1, 4),
            rles=np.array([label.to_rle(sample.height, sample.width) for label in labels], object),
            is_crowd=np.array([label.is_crowd for label in labels], bool),
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: NDArray[np.int64] | NDArray[np.bool_]) -> "Instances":
        return Instances(*(column[index] for column in vars(self).values()))

    def compute_iou(self, labels: "Instances", iou_type: IouType = "mask") -> NDArray[np.float64]:
        """Return IoU [len(self), len(labels)]; for a crowd label, the fraction that lies in it."""
        if not (len(self) and len(labels)):
            return np.zeros((len(self), len(labels)))
        codec = import_optional("faster_coco_eval.core.mask", "eval")
        crowd_flags = labels.is_crowd.astype(int).tolist()
        iou = codec.iou(self._to_coco(iou_type), labels._to_coco(iou_type), crowd_flags)
        return np.asarray(iou)

    def compare_classes(self, labels: "Instances") -> NDArray[np.bool_]:
        """Return [len(self), len(labels)]: whether the two have the same class."""
        return np.asarray(self.names[:, None] == labels.names)

    def _to_coco(self, iou_type: IouType) -> list[Rle] | list[list[float]]:
        if iou_type == "mask":
            return list(self.rles)
        sizes = self.xyxy[:, 2:] - self.xyxy[:, :2]
        xywh: list[list[float]] = np.hstack([self.xyxy[:, :2], sizes]).tolist()
        return xywh
