"""What a family of models defines, and what is known of one model file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from segrun.model.candidates import Candidates
from segrun.options import DEFAULT_CONF
from segrun.processing import Letterbox, Preprocessing, ProcessingSpec, Tensors


class Family(ABC):
    """Describes a model's processing, decodes its outputs and gives its default thresholds."""

    name: str
    conf = DEFAULT_CONF
    iou = 0.7
    eval_iou: float | None = None
    """The NMS threshold with which the family is usually validated, if not `iou`."""
    needs_nms = True
    supports_batching = True
    crops_masks = True
    """Whether a mask ends at its box."""
    unsupported_options: Mapping[str, str] = MappingProxyType({})
    """The reason for refusing each option that cannot apply, by its keyword."""

    def describe_processing(self, info: "ModelInfo") -> ProcessingSpec:
        """Return what a backend must do before the network, and may do after it."""
        return ProcessingSpec(info.channels, Preprocessing())

    def compute_letterbox(
        self, source: tuple[int, int], imgsz: tuple[int, int], info: "ModelInfo"
    ) -> Letterbox:
        """Return the transform from an image of (height, width) `source` to the network's input."""
        return Letterbox.fit(source, imgsz, None if info.fixed_size else info.stride)

    def split_outputs(self, outputs: Tensors) -> Iterator[Tensors]:
        """Yield each image's outputs, without the batch axis."""
        for tensors in zip(*outputs.values(), strict=False):
            yield dict(zip(outputs, tensors, strict=True))

    @abstractmethod
    def decode_outputs(self, outputs: Tensors, info: "ModelInfo", conf: float) -> Candidates:
        """Return the candidates above `conf` in one image's `outputs`. Raises `ModelError`."""


@dataclass(frozen=True)
class BuiltInNms:
    """The thresholds of an NMS inside the graph. `iou` is None where the file does not state it."""

    conf: float
    iou: float | None
    agnostic: bool = False


@dataclass(frozen=True)
class ModelInfo:
    """What a model file is. `precision`, `symmetric` and `batch` are known of our own files."""

    family: Family
    names: dict[int, str]
    stride: int
    imgsz: tuple[int, int]
    """(height, width) in pixels."""
    fixed_size: bool
    channels: int
    nms: BuiltInNms | None = None
    max_rows: int | None = None
    """The largest number of instances that the graph returns."""
    precision: str | None = None
    symmetric: bool = False
    """Whether it is quantized symmetrically, as TensorRT requires."""
    batch: tuple[int, int] | None = None
    """The smallest and the largest batch size."""

    def describe(self) -> dict[str, Any]:
        """Return the JSON object that `segrun --info` and the server report."""
        if self.family.name == "standalone":
            graph_type = "standalone"
        elif self.nms:
            graph_type = "nms"
        else:
            graph_type = "static" if self.fixed_size else "dynamic"
        return {
            "family": self.family.name,
            "kind": graph_type,
            "classes": self.names,
            "imgsz": self.imgsz,
            "channels": self.channels,
            "precision": self.precision,
            "nms": self.nms and {"conf": self.nms.conf, "iou": self.nms.iou},
            "max_det": self.max_rows,
        }
