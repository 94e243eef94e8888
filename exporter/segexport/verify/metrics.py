"""Error metrics between two sets of raw outputs, and each precision's tolerances."""

from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from segrun.backends import Session
from segrun.model import ModelInfo, Yolo, find_outputs

SIGMOID_RESOLUTION = 3e-7
"""onnxruntime's sigmoid has steps of about 1e-7, however small the exact value is."""
TOP_ROW_COUNT = 20
_REFERENCE_SIZE_PIXELS = 640
# Lower bounds of the divisors.
_MIN_MAGNITUDE = 1e-6
_MIN_RMS = 1e-12


class RawOutputs(NamedTuple):
    """`rows` is [batch, rows, columns], and `prototypes` [batch, count, height, width]."""

    rows: NDArray[np.float32]
    prototypes: NDArray[np.float32]
    family: Yolo

    @property
    def coefficients(self) -> NDArray[np.float32]:
        """The mask coefficients, [batch, rows, count]."""
        return self.rows[..., -self.prototypes.shape[1] :]

    @property
    def scores(self) -> NDArray[np.float32]:
        """The scores as the runtime computes them, [batch, rows, classes]."""
        class_count = self.rows.shape[2] - self.family.first_class - self.prototypes.shape[1]
        return np.asarray(self.family.class_scores(self.rows, class_count))


def compute_raw_outputs(
    session: Session, info: ModelInfo, images: NDArray[np.float32], **optional_inputs: float
) -> RawOutputs:
    """Run a YOLO graph without NMS on `images`, [batch, channels, height, width]."""
    outputs = session.run({**optional_inputs, session.input.name: images})
    detections, prototypes = find_outputs(outputs, is_batch=True)
    family = cast(Yolo, info.family)
    return RawOutputs(family.to_row_major(detections), prototypes, family)


class OutputErrors(NamedTuple):
    """Errors, or limits on them. Box errors are in pixels per 640 pixels of input.

    The first four cover all rows, nearly all of which are background: scores as absolute errors,
    coefficients and prototypes as fractions of their largest magnitude. The `top` ones cover the
    highest-scoring rows of either side. Except for boxes, the last five are relative, so that an
    output of zeros has an error of 1 however low the model scores.
    """

    boxes: float
    scores: float
    coefficients: float
    prototypes: float
    top_boxes: float
    top_scores: float
    top_coefficients: float
    worst_class: float
    worst_prototype: float


class Tolerance(NamedTuple):
    """`quantile` selects the error over all rows: rounding moves a few background boxes far."""

    quantile: float
    limits: OutputErrors


TOLERANCES = {
    "fp32": Tolerance(
        quantile=1.0,
        limits=OutputErrors(
            boxes=0.05,
            scores=1e-3,
            coefficients=1e-3,
            prototypes=1e-3,
            top_boxes=0.05,
            top_scores=2e-3,
            top_coefficients=1e-3,
            worst_class=0.01,
            worst_prototype=2e-3,
        ),
    ),
    "fp16": Tolerance(
        quantile=0.99,
        limits=OutputErrors(
            boxes=4,
            scores=0.02,
            coefficients=0.02,
            prototypes=0.02,
            top_boxes=1.5,
            top_scores=0.2,
            top_coefficients=0.03,
            worst_class=0.6,
            worst_prototype=0.08,
        ),
    ),
    # Two INT8 kernels differ by whole steps, which can change a low-scoring class entirely.
    "int8": Tolerance(
        quantile=0.99,
        limits=OutputErrors(
            boxes=64,
            scores=0.2,
            coefficients=0.2,
            prototypes=0.2,
            top_boxes=12,
            top_scores=0.8,
            top_coefficients=0.4,
            worst_class=np.inf,
            worst_prototype=0.7,
        ),
    ),
}
MAX_RELAXED_LIMITS = TOLERANCES["fp16"].limits._replace(
    boxes=5, scores=0.1, coefficients=0.05, prototypes=0.05
)
"""The most to which FP32's limits are relaxed for a network that amplifies rounding errors."""


def measure_errors(
    actual: RawOutputs, expected: RawOutputs, dense: RawOutputs, input_size: int, quantile: float
) -> OutputErrors:
    """Compare outputs of equal shapes. `expected` is `dense`, or the rows of it that `actual` has.

    `input_size` is the longer side of the network's input, in pixels.
    """
    prototype_count = expected.prototypes.shape[1]
    row_errors = abs(actual.rows - expected.rows)
    box_errors = normalize_box_errors(row_errors[..., :4], input_size)
    coefficient_errors = row_errors[..., -prototype_count:]
    prototype_errors = abs(actual.prototypes - expected.prototypes)
    max_coefficient = max(float(abs(dense.coefficients).max()), _MIN_MAGNITUDE)
    max_prototype = max(float(abs(dense.prototypes).max()), _MIN_MAGNITUDE)
    all_row_errors = {
        "boxes": box_errors,
        "scores": row_errors[..., 4:-prototype_count].max(2),
        "coefficients": coefficient_errors / max_coefficient,
        "prototypes": prototype_errors / max_prototype,
    }
    quantiles = {
        name: float(np.quantile(errors, quantile)) for name, errors in all_row_errors.items()
    }

    errors_by_image = []
    score_pairs = zip(actual.scores, expected.scores, strict=True)
    for index, (actual_scores, expected_scores) in enumerate(score_pairs):
        top_rows = np.union1d(_find_top_rows(actual_scores), _find_top_rows(expected_scores))
        score_errors = np.maximum(abs(actual_scores - expected_scores) - SIGMOID_RESOLUTION, 0)
        larger_scores = np.maximum(actual_scores, expected_scores)
        # A nearly blank prototype is compared with the magnitude of the others.
        prototype_rms = _compute_rms(expected.prototypes[index], axes=(1, 2))
        prototype_rms = np.maximum(prototype_rms, prototype_rms.mean() / 2)
        errors_by_image.append(
            OutputErrors(
                **quantiles,
                top_boxes=box_errors[index, top_rows].max(1).mean(),
                top_scores=_compute_max_ratio(
                    _compute_rms(score_errors[top_rows]), _compute_rms(larger_scores[top_rows])
                ),
                top_coefficients=_compute_max_ratio(
                    _compute_rms(coefficient_errors[index, top_rows]),
                    _compute_rms(expected.coefficients[index, top_rows]),
                ),
                worst_class=_compute_max_ratio(score_errors.max(0), larger_scores.max(0)),
                worst_prototype=_compute_max_ratio(
                    _compute_rms(prototype_errors[index], axes=(1, 2)), prototype_rms
                ),
            )
        )
    return combine_errors(errors_by_image)


def normalize_box_errors(errors: NDArray[np.float32], input_size: int) -> NDArray[np.float32]:
    """Return `errors` in pixels per 640 pixels of input. A smaller input counts as 640."""
    return errors / np.float32(max(input_size / _REFERENCE_SIZE_PIXELS, 1))


def combine_errors(errors: list[OutputErrors]) -> OutputErrors:
    """Return the maximum of each field. A NaN propagates."""
    return OutputErrors(*np.max(errors, axis=0).tolist())


def _find_top_rows(scores: NDArray[np.float32]) -> NDArray[np.intp]:
    return np.argsort(scores.max(1))[-TOP_ROW_COUNT:]


def _compute_rms(
    values: NDArray[np.float32], axes: tuple[int, ...] | None = None
) -> NDArray[np.float32]:
    return np.asarray(np.sqrt(np.square(values).mean(axes)))


def _compute_max_ratio(errors: NDArray[np.float32], magnitudes: NDArray[np.float32]) -> float:
    return float(np.max(errors / np.maximum(magnitudes, _MIN_RMS)))
