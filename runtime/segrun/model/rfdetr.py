"""RF-DETR-Seg, from the ONNX files that its own `export()` writes."""

import json
from dataclasses import dataclass

import numpy as np

from segrun.backends import Session
from segrun.boxes import create_boxes
from segrun.errors import ModelError
from segrun.masks.logits import check_finite
from segrun.model.candidates import Candidates, InstanceMasks
from segrun.model.family import Family, ModelInfo
from segrun.model.other_tasks import describe_other_task
from segrun.processing import Letterbox, Preprocessing, ProcessingSpec, Tensors

_METADATA_KEY = "rfdetr_inference"
_MAX_SCHEMA_VERSION = 1
_SEGMENTATION_HINT = "Use an RF-DETR-Seg model, such as RFDETRSegNano"
# What every release exports, including those that write no metadata.
_INPUT_NAME = "input"
_OUTPUT_NAMES = ("dets", "labels", "masks")
_DEFAULT_PREPROCESSING = Preprocessing(
    interpolation="float", means=(0.485, 0.456, 0.406), deviations=(0.229, 0.224, 0.225)
)


@dataclass(frozen=True)
class RfDetr(Family):
    """The image is stretched and normalized. Each query has a box, class logits and a mask."""

    name = "rf-detr"
    conf = 0.5
    needs_nms = False
    crops_masks = False

    output_names: tuple[str, ...]
    """Of the boxes, the class logits and the mask logits."""
    preprocessing: Preprocessing

    def describe_processing(self, info: ModelInfo) -> ProcessingSpec:
        return ProcessingSpec(info.channels, self.preprocessing)

    def compute_letterbox(
        self, source: tuple[int, int], imgsz: tuple[int, int], info: ModelInfo
    ) -> Letterbox:
        return Letterbox(source, info.imgsz, info.imgsz)

    def decode_outputs(self, outputs: Tensors, info: ModelInfo, conf: float) -> Candidates:
        boxes, class_logits, mask_logits = (outputs[name] for name in self.output_names)
        check_finite(class_logits)
        # Every pair of a query and a class competes, so one query can give several instances.
        scores = np.exp(-np.logaddexp(0, -class_logits.ravel()))
        pairs = np.flatnonzero(scores > conf)
        pairs = pairs[np.argsort(-scores[pairs], kind="stable")[: info.max_rows]]
        queries, class_id = np.divmod(pairs, class_logits.shape[1])
        height, width = info.imgsz
        xyxy = create_boxes(boxes[queries, :2], boxes[queries, 2:]) * (width, height, width, height)
        return Candidates(xyxy, scores[pairs], class_id, InstanceMasks(queries, mask_logits))


def recognize_model(session: Session) -> ModelInfo | None:
    """Return None unless RF-DETR exported the file. Raises `ModelError` if it is unusable."""
    if _METADATA_KEY not in session.metadata:
        return _recognize_by_outputs(session)
    fields = json.loads(session.metadata[_METADATA_KEY])
    if fields["schema_version"] > _MAX_SCHEMA_VERSION:
        raise ModelError("a later RF-DETR wrote it than this segrun knows. Upgrade segexport")
    if fields["task"] != "segment":
        raise ModelError(describe_other_task(fields["task"], _SEGMENTATION_HINT))
    _, channels, height, width = fields["input_shape"]
    if fields["input_layout"] != "NCHW" or channels not in (1, 3):
        raise ModelError(
            f"its input is {fields['input_shape']}, not [batch, 1 or 3, height, width]"
        )
    preprocessing = Preprocessing(
        # In floats, as in training: rounding to uint8 would move the scores.
        interpolation="antialias" if fields["resize_antialias"] else "float",
        means=tuple(fields["means"]),
        deviations=tuple(fields["stds"]),
    )
    output_names = tuple(fields["outputs"][f"pred_{key}"] for key in ("boxes", "logits", "masks"))
    return ModelInfo(
        family=RfDetr(output_names, preprocessing),
        names={int(class_id): str(name) for class_id, name in fields["class_id_to_name"].items()},
        stride=fields["patch_size"] * fields["num_windows"],
        imgsz=(height, width),
        fixed_size=True,
        channels=channels,
        max_rows=fields["num_select"],
    )


def _recognize_by_outputs(session: Session) -> ModelInfo | None:
    """Recognize a file from before RF-DETR wrote metadata. It has no class names."""
    if session.input.name != _INPUT_NAME or len(session.input.shape) != 4:
        return None
    _, channels, height, width = session.input.shape
    if not (channels == 3 and height and width):
        return None
    images = np.zeros((session.min_batch_size, channels, height, width), np.float32)
    outputs = session.run({_INPUT_NAME: images})
    boxes, class_logits, mask_logits = map(outputs.get, _OUTPUT_NAMES)
    # MMDeploy uses the same names, for boxes with a score and for class ids.
    if boxes is None or class_logits is None or boxes.shape[2:] != (4,) or class_logits.ndim != 3:
        return None
    if mask_logits is None:
        task = "keypoints" if "keypoints" in outputs else "detect"
        raise ModelError(describe_other_task(task, _SEGMENTATION_HINT))
    _, query_count, class_count = class_logits.shape
    return ModelInfo(
        family=RfDetr(_OUTPUT_NAMES, _DEFAULT_PREPROCESSING),
        names={class_id: f"class{class_id}" for class_id in range(class_count)},
        stride=1,
        imgsz=(height, width),
        fixed_size=True,
        channels=channels,
        max_rows=query_count,
    )
