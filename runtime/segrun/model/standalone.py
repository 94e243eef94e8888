"""Our standalone files, which take a whole image and return its instances."""

from collections.abc import Iterator
from types import MappingProxyType

import numpy as np

from segrun.masks.logits import convert_to_logits
from segrun.model.candidates import BoxMasks, Candidates, find_above_threshold
from segrun.model.family import Family, ModelInfo
from segrun.model.metadata import INSTANCE_OUTPUTS
from segrun.processing import Letterbox, Preprocessing, ProcessingSpec, Tensors


class Standalone(Family):
    """The letterbox and NMS are inside the graph, and no tensor has a batch axis."""

    name = "standalone"
    needs_nms = False
    supports_batching = False
    unsupported_options = MappingProxyType(
        {"mask_margin": "a standalone file's masks end at the box"}
    )

    def describe_processing(self, info: ModelInfo) -> ProcessingSpec:
        return ProcessingSpec(info.channels, Preprocessing(input_format="uint8_hwc"))

    def compute_letterbox(
        self, source: tuple[int, int], imgsz: tuple[int, int], info: ModelInfo
    ) -> Letterbox:
        return Letterbox(source, source, source)

    def split_outputs(self, outputs: Tensors) -> Iterator[Tensors]:
        yield outputs

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        boxes, scores, classes, probabilities = (outputs[name] for name in INSTANCE_OUTPUTS[:4])
        kept = find_above_threshold(scores, conf)
        masks = BoxMasks(kept, convert_to_logits(probabilities))
        return Candidates(boxes[kept], scores[kept], classes[kept].astype(np.int64), masks)


STANDALONE = Standalone()
