"""Compares a quantized file with its FP32 form, on images that were held out of calibration."""

import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segexport.compare import compare_results
from segexport.errors import ExportError
from segexport.report import CheckResult
from segrun import ModelError, Result, Segmenter

# Only instances above this score are counted.
_CONFIDENT_SCORE = 0.4
_MIN_SEARCH_SCORE = 0.001
# The other file may match an instance at odds this many times lower: 0.15 for a score of 0.4.
_ODDS_TOLERANCE_FACTOR = 3.75
_MAX_CHANGED_FRACTION = 0.1
# A class with at least this many instances must keep one of them.
_MIN_CLASS_INSTANCE_COUNT = 3
_MIN_MASK_IOU = 0.85
_MAX_SCORE_DIFFERENCE = 0.1


class _Match(NamedTuple):
    mask_iou: float
    score_difference: float


def check_agreement(int8_path: Path, fp32_path: Path, images: list[np.ndarray]) -> CheckResult:
    """Compare the instances and latency of the two files on uint8 BGR `images`.

    Raises ExportError if they disagree, or if the FP32 file detects nothing.
    """
    fp32_model = Segmenter(fp32_path, device="cpu")
    int8_model = Segmenter(int8_path, device="cpu")
    threshold = _choose_score_threshold(fp32_model, images)
    match_threshold = threshold / (threshold + _ODDS_TOLERANCE_FACTOR * (1 - threshold))

    class_counts: Counter[str] = Counter()
    matched_classes = set()
    matches: list[_Match] = []
    added_count = 0
    fp32_seconds = 0.0
    int8_seconds = 0.0
    for image in images:
        try:
            fp32_result = fp32_model(image, conf=match_threshold)
            int8_result = int8_model(image, conf=match_threshold)
        except ModelError as error:
            raise ExportError(f"The INT8 file failed its check. {error}") from error
        expected = fp32_result[fp32_result.confidence > threshold]
        class_counts.update(expected.labels)
        for index, match in _match_instances(expected, int8_result).items():
            matches.append(match)
            matched_classes.add(expected.labels[index])
        actual = int8_result[int8_result.confidence > threshold]
        added_count += len(actual) - len(_match_instances(actual, fp32_result))
        fp32_seconds += _measure_latency_seconds(fp32_model, image)
        int8_seconds += _measure_latency_seconds(int8_model, image)

    instance_count = class_counts.total()
    lost_count = instance_count - len(matches)
    max_changed_count = int(_MAX_CHANGED_FRACTION * instance_count + 0.5)
    mean_iou, mean_score_difference = np.mean(matches or [_Match(0, 0)], axis=0).tolist()
    details = (
        f"Of the {instance_count} instances that FP32 scores above {threshold:.2g} in "
        f"{len(images)} held-out images, INT8 loses {lost_count}, and it adds {added_count} "
        f"(limit {max_changed_count} each). On average, masks have an IoU of {mean_iou:.2f} "
        f"(limit {_MIN_MASK_IOU}) and scores differ by {mean_score_difference:.2g} "
        f"(limit {_MAX_SCORE_DIFFERENCE})."
    )
    # A rare class could disappear entirely within those limits.
    lost_classes = sorted(
        name
        for name, count in class_counts.items()
        if count >= _MIN_CLASS_INSTANCE_COUNT and name not in matched_classes
    )
    if lost_classes:
        details += f" It loses every instance of {', '.join(lost_classes)}."
    if (
        lost_classes
        or max(lost_count, added_count) > max_changed_count
        or mean_iou < _MIN_MASK_IOU
        or mean_score_difference > _MAX_SCORE_DIFFERENCE
    ):
        raise ExportError(
            f"The INT8 file failed its check. {details} Try more, and more varied, images for "
            "--calib, or FP16."
        )

    latency_ms = 1000 * int8_seconds / len(images)
    speedup = fp32_seconds / int8_seconds
    return CheckResult(
        name="int8",
        summary=f"INT8 keeps {len(matches)} of {instance_count} instances, at {speedup:.2f}x the "
        "speed of FP32",
        details=f"{details}\nOn this CPU: {latency_ms:.1f} ms, {speedup:.2f}x the speed of FP32.",
        metrics={
            "image_count": len(images),
            "instance_count": instance_count,
            "lost_count": lost_count,
            "added_count": added_count,
            "mask_iou": mean_iou,
            "score_difference": mean_score_difference,
            "latency_ms": latency_ms,
            "speedup": speedup,
        },
    )


def _choose_score_threshold(model: Segmenter, images: list[np.ndarray]) -> float:
    """Return _CONFIDENT_SCORE, or half the model's highest score if that is lower."""
    max_score = 0.0
    for image in images:
        result = model(image, conf=max(max_score, _MIN_SEARCH_SCORE), max_det=1)
        max_score = float(result.confidence.max(initial=max_score))
        if max_score >= 2 * _CONFIDENT_SCORE:
            return _CONFIDENT_SCORE
    if not max_score:
        raise ExportError(
            f"The model detects nothing in the {len(images)} images held out of --calib, "
            "so the INT8 file cannot be checked. Give images that show its classes."
        )
    return max_score / 2


def _match_instances(expected: Result, actual: Result) -> dict[int, _Match]:
    """Return the match of each instance of `expected` that has one, by its index."""
    matches = {}
    for change in compare_results(expected, actual):
        if change.reference is not None and change.candidate is not None:
            difference = expected.confidence[change.reference] - actual.confidence[change.candidate]
            matches[change.reference] = _Match(change.iou, abs(difference))
    return matches


def _measure_latency_seconds(model: Segmenter, image: np.ndarray) -> float:
    start_time = time.perf_counter()
    model(image)
    return time.perf_counter() - start_time
