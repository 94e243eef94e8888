"""Compares a standalone file's preprocessing and postprocessing with the runtime's."""

from dataclasses import replace
from pathlib import Path
from typing import NoReturn, cast

import cv2
import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from segexport.errors import ExportError
from segexport.input_tensors import generate_image
from segexport.report import CheckResult
from segexport.verify.nms import describe_nms, write_synthetic_candidates
from segrun import Result, Segmenter
from segrun.backends import Session, TensorSpec, import_onnxruntime
from segrun.model import (
    IMAGES,
    INSTANCE_OUTPUTS,
    OUTPUTS,
    STANDALONE_INPUT,
    YOLOV8,
    ModelInfo,
    PrototypeMasks,
    Yolo,
    to_metadata,
)
from segrun.options import Settings

_IMAGE_SIZES = ((301, 500), (1100, 777), (1, 1))
_ROW_COUNT = 150
_PROTOTYPE_STRIDE_PIXELS = 4
_NOISE_GRID_SHAPE = (6, 6)
# onnxruntime and OpenCV round bytes differently when they resize.
_MAX_LETTERBOX_ERROR_LEVELS = 3
_MAX_BOX_ERROR_PIXELS = 0.01
_MAX_SCORE_ERROR = 1e-5
_MIN_MASK_IOU = 0.99
# The runtime drops empty masks, and a mask this small may be empty on one side only.
_MAX_UNMATCHED_AREA_PIXELS = 16


class _StubNetworkSession(Session):
    """A network that returns `network_outputs` for any input, and records `network_input`."""

    device = "cpu"
    network_input: np.ndarray
    network_outputs: dict[str, np.ndarray]

    def __init__(self, info: ModelInfo) -> None:
        image_size = info.imgsz if info.fixed_size else (None, None)
        self.input = TensorSpec(IMAGES, np.float32, (None, info.channels, *image_size))
        self.metadata = to_metadata(info)

    def execute(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.network_input = inputs[IMAGES]
        return self.network_outputs


class _StubbedStandaloneSession(Session):
    """A standalone file whose network is replaced by the same stub."""

    device = "cpu"
    network_input: np.ndarray
    network_outputs: dict[str, np.ndarray]

    def __init__(self, path: Path) -> None:
        model = ir.load(path)
        values = ir.convenience.create_value_mapping(model.graph)
        for name in OUTPUTS:
            stub_input = ir.val(f"stub/{name}", ir.DataType.FLOAT)
            model.graph.inputs.append(stub_input)
            values[name].replace_all_uses_with(stub_input)
        values[IMAGES].dtype = ir.DataType.FLOAT
        model.graph.outputs.append(values[IMAGES])
        serialized = ir.to_proto(RemoveUnusedNodesPass()(model).model).SerializeToString()
        self.ort_session = import_onnxruntime().InferenceSession(
            serialized, providers=["CPUExecutionProvider"]
        )
        channels = self.ort_session.get_inputs()[0].shape[2]
        self.input = TensorSpec(STANDALONE_INPUT, np.uint8, (None, None, channels))
        self.metadata = model.metadata_props

    def execute(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        feeds = {f"stub/{name}": value for name, value in self.network_outputs.items()}
        feeds[STANDALONE_INPUT] = inputs[STANDALONE_INPUT]
        *outputs, self.network_input = self.ort_session.run(None, feeds)
        return dict(zip(INSTANCE_OUTPUTS, outputs, strict=False))


def check_standalone(
    path: Path, info: ModelInfo, prototype_count: int, settings: Settings
) -> CheckResult:
    """Compare the file with the runtime. `info` describes its network. Raises ExportError.

    Both get the same synthetic network outputs, so there are instances whatever the model detects.
    """
    standalone = _StubbedStandaloneSession(path)
    reference = _StubNetworkSession(info)
    instance_count = 0
    letterbox_error_levels = 0.0
    intersection_area = 0.0
    union_area = 0.0
    for image_size in _IMAGE_SIZES:
        image = generate_image(*image_size, channels=info.channels)
        input_size = info.family.compute_letterbox(image_size, info.imgsz, info).canvas
        outputs = _generate_network_outputs(info, prototype_count, input_size, settings.conf)
        standalone.network_outputs = outputs
        reference.network_outputs = outputs
        actual = _segment_image(standalone, image, settings)
        expected = _segment_image(reference, image, settings)
        actual = _drop_small_unmatched(actual, expected)
        expected = _drop_small_unmatched(expected, actual)

        error_levels = _check_letterbox(standalone.network_input, reference.network_input)
        letterbox_error_levels = max(letterbox_error_levels, error_levels)
        if not _have_equal_detections(actual, expected):
            _fail_check(f"its {len(actual)} boxes do not match the runtime's {len(expected)}")
        for actual_mask, expected_mask in zip(actual.masks, expected.masks, strict=True):
            summed_area = actual_mask.area + expected_mask.area
            union = summed_area / (1 + actual_mask.iou(expected_mask))
            union_area += union
            intersection_area += summed_area - union
        instance_count += len(expected)

    mask_iou = float(intersection_area / union_area) if union_area else 1.0
    if mask_iou < _MIN_MASK_IOU:
        _fail_check(
            f"its masks have an IoU of {mask_iou:.3f} with the runtime's (limit {_MIN_MASK_IOU})"
        )
    return CheckResult(
        name="standalone",
        summary="its letterbox, NMS and masks match the runtime's",
        details=f"The letterbox is within {letterbox_error_levels:.0f} of 255 levels of the "
        f"runtime's. {describe_nms(settings)} matches the runtime's on {instance_count} "
        f"instances, whose masks have an IoU of {mask_iou:.3f}.",
        metrics={
            "letterbox_error_levels": letterbox_error_levels,
            "instance_count": instance_count,
            "mask_iou": mask_iou,
        },
    )


def _segment_image(session: Session, image: np.ndarray, settings: Settings) -> Result:
    return Segmenter(session)(image, conf=settings.conf, iou=settings.iou, max_det=settings.max_det)


def _drop_small_unmatched(result: Result, other: Result) -> Result:
    """Drop the nearly empty masks that `other` lacks. The synthetic scores identify instances."""
    score_differences = abs(result.confidence[:, None] - other.confidence)
    is_matched = (score_differences <= _MAX_SCORE_ERROR).any(1)
    return result[is_matched | (result.area > _MAX_UNMATCHED_AREA_PIXELS)]


def _check_letterbox(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference between two network inputs, in levels of 1/255."""
    if actual.shape != expected.shape:
        _fail_check(f"its letterbox has the shape {actual.shape}, not {expected.shape}")
    error_levels = float(255 * abs(actual - expected).max())
    if not error_levels <= _MAX_LETTERBOX_ERROR_LEVELS:  # Also true for NaN.
        _fail_check(
            f"its letterbox is off by {error_levels:.0f} of 255 levels "
            f"(limit {_MAX_LETTERBOX_ERROR_LEVELS})"
        )
    return error_levels


def _fail_check(reason: str) -> NoReturn:
    raise ExportError(f"The standalone file failed its check: {reason}.")


def _have_equal_detections(actual: Result, expected: Result) -> bool:
    return (
        np.array_equal(actual.class_id, expected.class_id)
        and np.allclose(actual.xyxy, expected.xyxy, atol=_MAX_BOX_ERROR_PIXELS)
        and np.allclose(actual.confidence, expected.confidence, atol=_MAX_SCORE_ERROR)
    )


def _generate_network_outputs(
    info: ModelInfo, prototype_count: int, input_size: tuple[int, int], conf: float
) -> dict[str, np.ndarray]:
    """Return seeded outputs for one image: clusters of boxes, and prototypes of smooth noise."""
    if not isinstance(info.family, Yolo):
        return _generate_nms_free_outputs(info, prototype_count, input_size, conf)
    family = info.family
    rng = np.random.default_rng(0)
    column_count = family.first_class + len(info.names) + prototype_count
    rows = np.zeros((1, _ROW_COUNT, column_count), np.float32)
    write_synthetic_candidates(rows[0], info, conf, rng)
    # Shrink every third box, so that NMS does not suppress all the low-scoring ones.
    rows[0, ::3, 2:4] /= 10
    rows[..., -prototype_count:] = rng.normal(size=(_ROW_COUNT, prototype_count))
    map_height, map_width = (size // _PROTOTYPE_STRIDE_PIXELS for size in input_size)
    noise = rng.normal(size=(prototype_count, *_NOISE_GRID_SHAPE))
    prototypes = [cv2.resize(grid, (map_width, map_height)) for grid in noise]
    return {OUTPUTS[0]: family.to_row_major(rows), OUTPUTS[1]: np.array([prototypes], np.float32)}


def _generate_nms_free_outputs(
    info: ModelInfo, prototype_count: int, input_size: tuple[int, int], conf: float
) -> dict[str, np.ndarray]:
    """Return the outputs of `_generate_network_outputs` in the layout of an NMS-free head."""
    # A file with this layout need not name its classes.
    dense_info = replace(info, family=YOLOV8, names=info.names or {0: "class0"})
    outputs = _generate_network_outputs(dense_info, prototype_count, input_size, conf)
    candidates = YOLOV8.decode_outputs(next(YOLOV8.split_outputs(outputs)), dense_info, conf=0)
    coefficients = cast(PrototypeMasks, candidates.masks).coefficients
    rows = np.column_stack([candidates.xyxy, candidates.scores, candidates.class_id, coefficients])
    return outputs | {OUTPUTS[0]: rows[None].astype(np.float32)}
