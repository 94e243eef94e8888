"""Compares the NMS graph with the runtime's postprocessing."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from segexport.errors import ExportError
from segexport.report import CheckResult
from segrun.backends import import_onnxruntime
from segrun.model import OUTPUTS, ModelInfo, PrototypeMasks, Yolo
from segrun.options import Settings
from segrun.pipeline import select_instances

_CANDIDATE_COUNT = 120
_CLUSTER_COUNT = 8
_CLASS_COUNT = 3
_FRACTION_BELOW_CONF = 1 / 3
_EMPTY_IMAGE_INDEX = 1
_RELATIVE_TOLERANCE = 1e-3
_ABSOLUTE_TOLERANCE = 1e-2


def check_nms(
    serialized_graph: bytes, outputs: dict[str, np.ndarray], info: ModelInfo, settings: Settings
) -> CheckResult:
    """Run the NMS graph on a batch of the network's `outputs`. Raises ExportError on a mismatch.

    The boxes and scores are replaced by seeded ones, so that NMS has work whatever the model
    detects. The second image gets no candidates.
    """
    detections = outputs[OUTPUTS[0]].copy()
    prototypes = outputs[OUTPUTS[1]]
    rows = cast(Yolo, info.family).to_row_major(detections)
    rows[..., 4 : -prototypes.shape[1]] = 0  # All the scores.
    rng = np.random.default_rng(0)
    for index, image_rows in enumerate(rows):
        if index != _EMPTY_IMAGE_INDEX:
            write_synthetic_candidates(image_rows, info, settings.conf, rng)

    onnxruntime = import_onnxruntime()
    session = onnxruntime.InferenceSession(serialized_graph, providers=["CPUExecutionProvider"])
    inputs = {OUTPUTS[0]: detections, OUTPUTS[1]: prototypes}
    instance_count = 0
    for index, image_outputs in enumerate(zip(*session.run(None, inputs), strict=True)):
        boxes, scores, class_ids, mask_logits, count = image_outputs
        image_inputs = {name: batch[index] for name, batch in inputs.items()}
        candidates = info.family.decode_outputs(image_inputs, info, settings.conf)
        expected, _ = select_instances(candidates, settings)
        masks = cast(PrototypeMasks, expected.masks)
        expected_logits = np.tensordot(masks.coefficients, masks.prototypes, 1)
        is_equal = (
            _are_close(boxes[:count], expected.xyxy)
            and _are_close(scores[:count], expected.scores)
            and _are_close(class_ids[:count], expected.class_id)
            and _are_close(mask_logits[:count], expected_logits)
        )
        expected_count = len(expected.scores)
        if count != expected_count or not is_equal or scores[count:].any():
            raise ExportError(
                f"The graph's NMS ({count} instances) does not match the runtime's "
                f"({expected_count})."
            )
        instance_count += expected_count
    return CheckResult(
        name="nms",
        summary="its NMS matches the runtime's",
        details=f"{describe_nms(settings)} matches the runtime's on {instance_count} instances.",
        metrics={"instance_count": instance_count},
    )


def describe_nms(settings: Settings) -> str:
    """Return the subject of a sentence about the graph's NMS, with its thresholds."""
    return f"NMS (conf {settings.conf}, iou {settings.iou}, max-det {settings.max_det})"


def write_synthetic_candidates(
    rows: NDArray[np.float32], info: ModelInfo, conf: float, rng: np.random.Generator
) -> None:
    """Write clusters of overlapping boxes into `rows` [rows, columns], whose scores must be zero.

    The candidates have a few classes, and a third of them score below `conf`.
    """
    family = cast(Yolo, info.family)
    indices = rng.permutation(len(rows))[:_CANDIDATE_COUNT]
    count = len(indices)
    cluster_boxes = rng.uniform(0.2, 0.8, (_CLUSTER_COUNT, 4)) * min(info.imgsz)
    rows[indices, :4] = rng.choice(cluster_boxes, count) * rng.uniform(0.8, 1.2, (count, 4))
    class_ids = rng.choice(rng.permutation(len(info.names))[:_CLASS_COUNT], count)
    quantiles = (np.arange(count) + 0.5) / count
    scores = np.interp(quantiles, [0, _FRACTION_BELOW_CONF, 1], [0, conf, 1])
    if family.has_objectness:
        # The score is the product of the objectness and the class value.
        scores = np.sqrt(scores)
        rows[indices, family.first_class - 1] = scores
    rows[indices, family.first_class + class_ids] = scores


def _are_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return actual.shape == expected.shape and np.allclose(
        actual, expected, rtol=_RELATIVE_TOLERANCE, atol=_ABSOLUTE_TOLERANCE
    )
