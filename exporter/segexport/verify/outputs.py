"""Compares the raw outputs of a graph with those of a reference."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from segexport.errors import ExportError
from segexport.input_tensors import generate_batch
from segexport.report import CheckResult
from segexport.verify.metrics import (
    MAX_RELAXED_LIMITS,
    SIGMOID_RESOLUTION,
    TOLERANCES,
    OutputErrors,
    RawOutputs,
    combine_errors,
    compute_raw_outputs,
    measure_errors,
)
from segexport.verify.ranked import check_ranked_outputs
from segrun.backends import Session
from segrun.model import ModelInfo, Yolo

# FP32's limits may be relaxed to this multiple of the effect of changing the input's last bit.
_PERTURBATION_FACTOR = 10
_MIN_COMPARABLE_SCORE = 30 * SIGMOID_RESOLUTION
# The pruned head is checked at the scores of these rows, ranked from 0, among other thresholds.
_THRESHOLD_RANKS = (2, 30)
# A `conf` of 0 would select the dense head.
_MIN_POSITIVE_CONF = 1e-30

_TestCase = tuple[NDArray[np.float32], RawOutputs]
"""An input batch and the expected outputs."""


def check_outputs(
    session: Session,
    info: ModelInfo,
    reference: Session,
    shapes: Sequence[tuple[int, ...]],
    precision: str,
) -> CheckResult:
    """Compare `session` with `reference` on generated inputs, at the tolerance of `precision`.

    Each of `shapes` is (batch, channels, height, width). Raises ExportError if an error exceeds
    its limit, a shape differs, or the reference returns non-finite values.
    """
    if not isinstance(info.family, Yolo):
        return check_ranked_outputs(session, info, reference, shapes, precision)
    quantile, default_limits = TOLERANCES[precision]
    cases = []
    for shape in shapes:
        images = generate_batch(shape)
        expected = compute_raw_outputs(reference, info, images)
        if not (np.isfinite(expected.rows).all() and np.isfinite(expected.prototypes).all()):
            raise ExportError("The model failed its check: it returns NaN or infinity.")
        cases.append((images, expected))

    errors = _measure_max_errors(session, info, cases, quantile)
    limits = default_limits
    if precision == "fp32" and np.greater(errors, default_limits).any():
        limits = _relax_limits(default_limits, reference, info, cases, quantile)
    if violations := _describe_violations(errors, limits):
        message = f"The {precision.upper()} file failed its check: {violations}."
        is_at_maximum = np.equal(limits, MAX_RELAXED_LIMITS) & np.greater(limits, default_limits)
        if (np.greater(errors, limits) & is_at_maximum).any():
            message += " The network amplifies rounding errors too much to be checked."
        raise ExportError(message)

    max_score = float(max(expected.scores.max() for _, expected in cases))
    warnings = []
    if violations := _describe_violations(errors, default_limits):
        warnings.append(
            "The self-check's limits were relaxed, because this network amplifies rounding "
            f"errors: {violations}."
        )
    if max_score < _MIN_COMPARABLE_SCORE:
        warnings.append(
            f"The scores in the self-check (up to {max_score:.2g}) are too low to be compared. "
            "Check them on your own images, with segeval --against."
        )
    details = (
        f"{'Largest' if quantile == 1 else '99th-percentile'} error: boxes {errors.boxes:.2g} px, "
        f"scores {errors.scores:.2g}, coefficients {errors.coefficients:.2g}, "
        f"prototypes {errors.prototypes:.2g}. In the top-scoring rows (up to {max_score:.2g}): "
        f"boxes {errors.top_boxes:.2g} px, scores {100 * errors.top_scores:.2g}%."
    )
    return CheckResult(
        name="outputs",
        summary=f"the outputs are within the limits of {precision.upper()}",
        details=details,
        metrics=errors._asdict(),
        warnings=tuple(warnings),
    )


def _relax_limits(
    limits: OutputErrors,
    reference: Session,
    info: ModelInfo,
    cases: list[_TestCase],
    quantile: float,
) -> OutputErrors:
    """Scale `limits` to the network's sensitivity to rounding, which is high if it is untrained."""
    perturbed = [(np.nextafter(images, np.float32(2)), expected) for images, expected in cases]
    sensitivity = np.array(_measure_max_errors(reference, info, perturbed, quantile))
    return OutputErrors(*np.clip(_PERTURBATION_FACTOR * sensitivity, limits, MAX_RELAXED_LIMITS))


def _describe_violations(errors: OutputErrors, limits: OutputErrors) -> str:
    return ", ".join(
        f"{name.replace('_', ' ')} off by {error:.2g} (limit {limit:.2g})"
        for name, error, limit in zip(OutputErrors._fields, errors, limits, strict=True)
        if not error <= limit  # Also true for NaN.
    )


def _measure_max_errors(
    session: Session, info: ModelInfo, cases: list[_TestCase], quantile: float
) -> OutputErrors:
    errors = []
    for images, dense in cases:
        for actual, expected in _iterate_output_pairs(session, info, images, dense):
            actual_shapes = (actual.rows.shape, actual.prototypes.shape)
            expected_shapes = (expected.rows.shape, expected.prototypes.shape)
            if actual_shapes != expected_shapes:
                raise ExportError(
                    f"For an input of {images.shape}, the file returns outputs of "
                    f"{actual_shapes}, not {expected_shapes}."
                )
            input_size = max(images.shape[2:])
            with np.errstate(invalid="ignore", over="ignore"):
                errors.append(measure_errors(actual, expected, dense, input_size, quantile))
    return combine_errors(errors)


def _iterate_output_pairs(
    session: Session, info: ModelInfo, images: NDArray[np.float32], dense: RawOutputs
) -> Iterator[tuple[RawOutputs, RawOutputs]]:
    """Yield (actual, expected) without a threshold, and then with no, few and all rows passing."""
    yield compute_raw_outputs(session, info, images), dense
    if len(images) > 1 or info.fixed_size:
        return

    scores = dense.scores[0].max(1)
    boxes = dense.rows[0, :, :4]
    ranked_scores = np.sort(scores)[::-1]
    thresholds = [ranked_scores[min(rank, len(scores) - 1)] for rank in _THRESHOLD_RANKS]
    for threshold in (1.0, *thresholds, 0.0):
        conf = max(threshold - SIGMOID_RESOLUTION, _MIN_POSITIVE_CONF)
        actual = compute_raw_outputs(session, info, images, conf=conf, reach=0)
        if actual.rows.shape == dense.rows.shape:
            yield actual, dense
            continue
        # The pruned head does not return row indices, so each row is identified by its box.
        returned_rows = [abs(boxes - row[:4]).sum(1).argmin() for row in actual.rows[0]]
        required_rows = np.flatnonzero(scores >= max(threshold, SIGMOID_RESOLUTION))
        if len(np.setdiff1d(required_rows, returned_rows)):
            raise ExportError(f"The pruned head lost rows that reach a score of {conf:.3g}.")
        map_shape = dense.prototypes.shape[2:]
        cells_per_pixel = map_shape[1] / images.shape[3]
        is_sampled = _mark_sampled_cells(boxes[required_rows] * cells_per_pixel, map_shape)
        prototypes = np.where(is_sampled, actual.prototypes, dense.prototypes)
        expected = dense._replace(rows=dense.rows[:, returned_rows])
        yield actual._replace(prototypes=prototypes), expected


def _mark_sampled_cells(cxcywh: np.ndarray, map_shape: tuple[int, ...]) -> NDArray[np.bool]:
    """Return the cells that bilinear sampling reads inside any of the boxes, given in cells."""
    is_sampled = np.zeros(map_shape, bool)
    for x, y, width, height in cxcywh:
        # A sample at position p reads the cells floor(p - 0.5) and floor(p + 0.5).
        left = max(int(x - width / 2 - 0.5), 0)
        top = max(int(y - height / 2 - 0.5), 0)
        right = max(int(x + width / 2 + 1.5), 0)
        bottom = max(int(y + height / 2 + 1.5), 0)
        is_sampled[top:bottom, left:right] = True
    return is_sampled
