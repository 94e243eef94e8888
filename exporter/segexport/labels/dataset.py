"""Labelled images, independent of the format in which they were saved."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segexport.errors import LabelError
from segrun import Mask
from segrun.sources import Input
from segrun.system import import_optional

type Rle = dict[str, Any]
"""COCO's compressed run-length encoding: `size` is [height, width] and `counts` is a string."""
type Polygon = list[float]
"""Vertices as x0, y0, x1, y1, ... in pixels."""
type Box = tuple[float, float, float, float]
"""x1, y1, x2, y2 in pixels."""

MIN_POLYGON_VERTICES = 3
MAX_COORDINATE_RATIO = 10
"""A coordinate above this multiple of the image's longer side is taken to be in another unit."""


def has_area(polygon: Polygon) -> bool:
    """Return whether `polygon` has enough vertices, and a nonzero extent on both axes."""
    if len(polygon) < 2 * MIN_POLYGON_VERTICES:
        return False
    return len(set(polygon[0::2])) > 1 and len(set(polygon[1::2])) > 1


@dataclass(frozen=True)
class Label:
    """One ground-truth instance. `xyxy` is the box that the label file states, if any."""

    name: str
    segmentation: Rle | list[Polygon]
    xyxy: Box | None = None
    is_crowd: bool = False

    def to_rle(self, height: int, width: int) -> Rle:
        """Return the mask in an image of this size. Polygons are rasterized by COCO's rules."""
        if isinstance(self.segmentation, dict):
            return self.segmentation
        codec = import_optional("faster_coco_eval.core.mask", "eval")
        merged = codec.merge(codec.frPyObjects(self.segmentation, height, width))
        return {"size": [height, width], "counts": merged["counts"].decode()}

    def get_box(self) -> Box:
        """Return the stated box or, without one, the bounding box of the segmentation."""
        if self.xyxy:
            return self.xyxy
        if isinstance(self.segmentation, dict):
            return Mask.from_rle(self.segmentation).rect
        vertices = np.concatenate(self.segmentation).reshape(-1, 2)
        x1, y1 = vertices.min(axis=0).tolist()
        x2, y2 = vertices.max(axis=0).tolist()
        return x1, y1, x2, y2


@dataclass(frozen=True)
class Sample:
    """An image file and its labels, which were drawn on `height` x `width` pixels."""

    path: Path
    height: int
    width: int
    labels: list[Label]

    def check_size(self, image: NDArray[np.uint8]) -> None:
        """Raise LabelError unless `image`, [height, width, channels], has the labels' size."""
        height, width = image.shape[:2]
        if (height, width) != (self.height, self.width):
            raise LabelError(
                f"{self.path} is {width}x{height} when upright, but its labels "
                f"were drawn on {self.width}x{self.height}. Was it resized or rotated since?"
            )


@dataclass(frozen=True)
class Dataset:
    """The samples of one split, and what the reader skipped.

    Attributes:
        names: Class names, in the order of their ids.
        unlabelled_images: Samples that no label file mentions. They count as empty.
        orphaned_label_files: Label files without an image.
        supercategories: The supercategories of a COCO file.
        unsupported_files: By suffix, the number of files that are neither images nor labels.
        labels_without_mask: The location (file, and line or index) of each skipped label.
    """

    names: list[str]
    samples: list[Sample]
    unlabelled_images: list[Path] = field(default_factory=list)
    orphaned_label_files: list[Path] = field(default_factory=list)
    supercategories: frozenset[str] = frozenset()
    unsupported_files: Counter[str] = field(default_factory=Counter)
    labels_without_mask: list[str] = field(default_factory=list)

    def list_inputs(self) -> list[Input]:
        """Return the images as inputs for `Segmenter.stream`, in the order of `samples`."""
        return [Input(str(sample.path), "image") for sample in self.samples]

    def list_labelled_classes(self) -> list[str]:
        """Return the sorted names of the classes that have at least one label."""
        return sorted({label.name for sample in self.samples for label in sample.labels})
