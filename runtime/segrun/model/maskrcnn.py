"""torchvision's Mask R-CNN, from segexport's files and from those of `torch.onnx.export`."""

from collections.abc import Iterator
from types import MappingProxyType

import numpy as np

from segrun.backends import Session
from segrun.errors import ModelError
from segrun.graph.editing import TENSOR_TYPES
from segrun.graph.protos import GraphProto
from segrun.graph.schema import parse_model
from segrun.masks.logits import SampleAxis, convert_to_logits
from segrun.masks.probabilities import Probabilities
from segrun.model.candidates import Candidates, InstanceMasks, PastedMasks, find_above_threshold
from segrun.model.family import BuiltInNms, Family, ModelInfo
from segrun.model.metadata import INSTANCE_OUTPUTS
from segrun.model.nms_thresholds import find_constant_input, get_constants
from segrun.processing import Letterbox, Preprocessing, ProcessingSpec, Tensors

_TORCHVISION_SCORE_THRESHOLD = 0.05


class PaddedBoxMasks(PastedMasks):
    """Pasted as torchvision does: a border of zeros, stretched over a box of whole pixels."""

    def paste(self, index: int, box: np.ndarray, image_size: tuple[int, int]) -> Probabilities:
        probabilities = self.grids[index]
        row_count, column_count = probabilities.shape
        x1, y1, x2, y2 = box
        height, width = image_size
        return Probabilities(
            np.pad(probabilities.T, 1),
            _create_padded_axis(x1, x2, column_count, width),
            _create_padded_axis(y1, y2, row_count, height),
        )


def _create_padded_axis(
    low: np.float32, high: np.float32, cell_count: int, image_length: int
) -> SampleAxis:
    """Return the pixels of a box from `low` to `high`, enlarged by one cell on each side."""
    padded_count = cell_count + 2
    half_length = (high - low) / 2 * (padded_count / cell_count)
    centre = (high + low) / 2
    # Both ends are truncated towards zero, and the last pixel is included.
    first = int(centre - half_length)
    end = int(centre + half_length) + 1
    step = padded_count / max(end - first, 1)
    start = min(max(first, 0), image_length)
    stop = max(min(end, image_length), start)
    return SampleAxis(start, stop, (start - first + 0.5) * step - 0.5, step)


class MaskRcnn(Family):
    """The graph takes one resized image, and returns its instances with a mask for each box."""

    name = "mask-rcnn"
    conf = 0.5
    needs_nms = False
    supports_batching = False
    unsupported_options = MappingProxyType({"mask_margin": "a Mask R-CNN's masks end at the box"})
    imgsz = (800, 1333)
    """torchvision's default limits on the shorter and the longer side, in pixels."""

    def describe_processing(self, info: ModelInfo) -> ProcessingSpec:
        # In floats, as in torchvision: rounding to uint8 would move the scores.
        return ProcessingSpec(info.channels, Preprocessing(interpolation="float"))

    def compute_letterbox(
        self, source: tuple[int, int], imgsz: tuple[int, int], info: ModelInfo
    ) -> Letterbox:
        """`imgsz` limits the shorter and the longer side. The graph adds the padding."""
        scale = min(min(imgsz) / min(source), max(imgsz) / max(source))
        size = max(int(source[0] * scale), 1), max(int(source[1] * scale), 1)
        return Letterbox(source, size, size)

    def split_outputs(self, outputs: Tensors) -> Iterator[Tensors]:
        yield outputs

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        boxes, scores, class_id, probabilities = (outputs[name] for name in INSTANCE_OUTPUTS[:4])
        kept = find_above_threshold(scores, conf)
        masks = PaddedBoxMasks(probabilities[kept])
        return Candidates(boxes[kept], scores[kept], class_id[kept], masks)


MASK_RCNN = MaskRcnn()


class TorchvisionExport(MaskRcnn):
    """The whole model in one graph, which resizes the image and pastes the masks itself."""

    crops_masks = False

    def __init__(self, input_shape: tuple[int | None, ...], output_names: list[str]) -> None:
        self._output_names = output_names
        self._has_batch_axis = len(input_shape) == 4
        self._takes_any_size = not any(input_shape[-2:])
        if self._takes_any_size:
            reason = "this file resizes images itself. Export the state dict with segexport"
            self.unsupported_options = MappingProxyType(
                {**self.unsupported_options, "imgsz": reason}
            )

    def describe_processing(self, info: ModelInfo) -> ProcessingSpec:
        preprocessing = Preprocessing(
            "float_nchw" if self._has_batch_axis else "float_chw", interpolation="float"
        )
        return ProcessingSpec(info.channels, preprocessing)

    def compute_letterbox(
        self, source: tuple[int, int], imgsz: tuple[int, int], info: ModelInfo
    ) -> Letterbox:
        if self._takes_any_size:
            return Letterbox(source, source, source)
        return Letterbox.fit(source, info.imgsz, stride=None)

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        boxes, class_id, scores, probabilities = (outputs[name] for name in self._output_names)
        kept = find_above_threshold(scores, conf)
        logits = probabilities[kept, 0]
        for mask in logits:  # One at a time, because each has the size of the image.
            mask[:] = convert_to_logits(mask)
        masks = InstanceMasks(np.arange(len(kept)), logits)
        return Candidates(boxes[kept], scores[kept], class_id[kept], masks)


def recognize_model(session: Session) -> ModelInfo | None:
    """Return None unless `torch.onnx.export` wrote the file from an R-CNN. Raises `ModelError`."""
    # YOLO's files and ours state their stride, so they need not be parsed.
    if "stride" in session.metadata or not session.onnx_path:
        return None
    try:
        graph = parse_model(session.onnx_path.read_bytes()).graph
    except ModelError:
        return None  # onnxruntime also has a format of its own.
    # A YOLO file may pool its masks with RoiAlign too, but it has no per-class softmax after it.
    op_types = [node.op_type for node in graph.node]
    if "RoiAlign" not in op_types or "Softmax" not in op_types[op_types.index("RoiAlign") :]:
        return None
    shape = session.input.shape
    output_names = _find_output_names(graph)
    if (
        len(shape) not in (3, 4)
        or shape[:-3] not in ((), (1,), (None,))
        or shape[-3] not in (3, None)
    ):
        raise ModelError(f"its input is {list(shape)}, not one image as [3, height, width]")

    conf = find_constant_input(graph, "Greater", 1)
    constants = get_constants(graph)
    *_, mask_classifier = (node for node in graph.node if node.op_type == "Conv")
    id_count = constants[mask_classifier.input[1]].dims[0]
    return ModelInfo(
        family=TorchvisionExport(shape, output_names),
        names={class_id: f"class{class_id}" for class_id in range(1, id_count)},
        stride=1,
        imgsz=(shape[-2] or MASK_RCNN.imgsz[0], shape[-1] or MASK_RCNN.imgsz[1]),
        fixed_size=True,
        channels=3,
        nms=BuiltInNms(_TORCHVISION_SCORE_THRESHOLD if conf is None else conf, None),
        max_rows=_find_instance_limit(graph),
    )


def _find_output_names(graph: GraphProto) -> list[str]:
    """Return the names of the boxes, labels, scores and masks, which the file's author chose."""
    tensor_types = [output.type.tensor_type for output in graph.output]
    is_labels = [each.elem_type == TENSOR_TYPES["int64"] for each in tensor_types]
    if len(tensor_types) == 3:
        raise ModelError("it is a Faster R-CNN, which has no masks. Train a Mask R-CNN")
    if is_labels != [False, True, False, False] or not any(
        node.op_type == "Loop" for node in graph.node
    ):
        raise ModelError(
            "it is an R-CNN whose outputs are not torchvision's boxes, labels, scores and masks "
            "for one image. Export the state dict of a torchvision Mask R-CNN with segexport"
        )
    return [output.name for output in graph.output]


def _find_instance_limit(graph: GraphProto) -> int | None:
    """Return `box_detections_per_img`, at which the result of the last NMS, an If, is cut."""
    constants = get_constants(graph)
    if_outputs = {node.output[0] for node in graph.node if node.op_type == "If"}
    for node in reversed(graph.node):
        if node.op_type == "Slice" and node.input[0] in if_outputs and node.input[2] in constants:
            return int(np.frombuffer(constants[node.input[2]].raw_data, "<i8")[0])
    return None
