"""Compares the outputs of a model that ranks its rows inside the graph: RF-DETR, or NMS-free YOLO.

Rounding reorders nearly equal ranks, and RF-DETR then decodes those rows with other queries. So
each row is compared with its nearest counterpart, and the median error counts.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from segexport.errors import ExportError
from segexport.input_tensors import generate_image
from segexport.report import CheckResult
from segexport.verify.metrics import TOLERANCES, TOP_ROW_COUNT, normalize_box_errors
from segrun.backends import Session
from segrun.errors import ModelError
from segrun.model import Candidates, InstanceMasks, ModelInfo, PrototypeMasks
from segrun.processing import Letterbox, create_input


class RankedErrors(NamedTuple):
    """`boxes` is in pixels per 640 pixels of input. `scores` and mask logits are relative."""

    boxes: float
    scores: float
    masks: float


def check_ranked_outputs(
    session: Session,
    info: ModelInfo,
    reference: Session,
    shapes: Sequence[tuple[int, ...]],
    precision: str,
) -> CheckResult:
    """As `check_outputs`, for the top-scoring candidates of either side. Raises ExportError."""
    errors_by_image = []
    for shape in shapes:
        try:
            actual_batch = list(_iterate_candidates(session, info, shape))
        except ModelError as error:
            raise ExportError(f"The {precision.upper()} file failed its check. {error}") from error
        expected_batch = _iterate_candidates(reference, info, shape)
        for actual, expected in zip(actual_batch, expected_batch, strict=True):
            errors_by_image.append(_measure_median_errors(actual, expected, max(shape[2:])))
            errors_by_image.append(_measure_median_errors(expected, actual, max(shape[2:])))
    errors = RankedErrors(*np.max(errors_by_image, axis=0).tolist())

    row_limits = TOLERANCES[precision].limits
    limits = RankedErrors(row_limits.top_boxes, row_limits.top_scores, row_limits.worst_prototype)
    description = ", ".join(
        f"{name} off by {error:.2g} (limit {limit:.2g})"
        for name, error, limit in zip(RankedErrors._fields, errors, limits, strict=True)
    )
    if not np.less_equal(errors, limits).all():  # Also true for NaN.
        raise ExportError(f"The {precision.upper()} file failed its check: {description}.")
    return CheckResult(
        name="outputs",
        summary=f"the outputs are within the limits of {precision.upper()}",
        details=f"Median of the {TOP_ROW_COUNT} top-scoring instances: {description}.",
        metrics=errors._asdict(),
    )


def _iterate_candidates(
    session: Session, info: ModelInfo, shape: tuple[int, ...]
) -> Iterator[Candidates]:
    batch_size, channels, height, width = shape
    images = [generate_image(height, width, seed, channels) for seed in range(batch_size)]
    identity = Letterbox((height, width), (height, width), (height, width))
    preprocessing = info.family.describe_processing(info).preprocessing
    batch = create_input(images, [identity] * batch_size, preprocessing, (batch_size, channels))
    for outputs in info.family.split_outputs(session.run({session.input.name: batch})):
        yield info.family.decode_outputs(outputs, info, conf=0)


def _measure_median_errors(first: Candidates, second: Candidates, input_size: int) -> RankedErrors:
    """Compare each top-scoring candidate of `first` with the nearest of its class in `second`."""
    errors = []
    for index in np.argsort(-first.scores, kind="stable")[:TOP_ROW_COUNT]:
        same_class = np.flatnonzero(second.class_id == first.class_id[index])
        if not len(same_class):
            errors.append(RankedErrors(np.inf, 1, 1))
            continue
        box_errors = abs(second.xyxy[same_class] - first.xyxy[index]).max(1)
        match = same_class[box_errors.argmin()]
        logits = _compute_logits(first, index)
        errors.append(
            RankedErrors(
                boxes=float(normalize_box_errors(box_errors, input_size).min()),
                scores=_compute_relative_error(first.scores[index], second.scores[match]),
                masks=_compute_relative_error(logits, _compute_logits(second, match)),
            )
        )
    # Without a score above zero, nothing shows that the two agree.
    return RankedErrors(*np.median(errors or [RankedErrors(np.inf, 1, 1)], axis=0))


def _compute_logits(candidates: Candidates, index: int) -> NDArray[np.float32]:
    masks = cast(PrototypeMasks | InstanceMasks, candidates.masks)
    coefficients, maps = masks.get_terms(index)
    return np.tensordot(coefficients, maps, 1)


def _compute_relative_error(first: NDArray[np.float32], second: NDArray[np.float32]) -> float:
    magnitude = max(np.linalg.norm(first), np.linalg.norm(second), np.finfo(np.float32).tiny)
    return float(np.linalg.norm(first - second) / magnitude)
