"""Splits labelled images into disjoint sets for INT8 calibration and for scoring."""

import hashlib
import random
from dataclasses import replace
from pathlib import Path

from segexport.errors import LabelError
from segexport.labels import Dataset, Sample

MIN_SCORED_IMAGES = 16
MIN_CALIBRATION_IMAGES = 16
_MAX_SCORED_IMAGES = 1000
_MAX_CALIBRATION_IMAGES = 64
_CALIBRATION_FRACTION = 1 / 4


def split_dataset(dataset: Dataset) -> tuple[Dataset, list[Path]]:
    """Return the samples to score, shuffled so that any prefix is a random sample, and the rest.

    No image calibrates if that would leave too few to score. Identical files count once.
    Raises LabelError for fewer than MIN_SCORED_IMAGES distinct images.
    """
    samples = _sample_distinct_images(dataset, _MAX_SCORED_IMAGES + _MAX_CALIBRATION_IMAGES)
    if len(samples) < MIN_SCORED_IMAGES:
        raise LabelError(
            f"--tune needs {MIN_SCORED_IMAGES} different images or more, and has {len(samples)}."
        )
    calibration_count = int(len(samples) * _CALIBRATION_FRACTION)
    calibration_count = min(max(calibration_count, MIN_CALIBRATION_IMAGES), _MAX_CALIBRATION_IMAGES)
    # Images with labels are preferred, because the INT8 export's self-check needs detections.
    labelled_first = sorted(samples, key=lambda sample: not sample.labels)
    calibration_paths = {sample.path for sample in labelled_first[:calibration_count]}
    scored = [sample for sample in samples if sample.path not in calibration_paths]
    has_labels = any(sample.labels for sample in scored)
    if len(samples) - calibration_count < MIN_SCORED_IMAGES or not has_labels:
        return replace(dataset, samples=samples), []
    return replace(dataset, samples=scored), sorted(calibration_paths)


def _sample_distinct_images(dataset: Dataset, max_count: int) -> list[Sample]:
    samples_by_digest: dict[bytes, Sample] = {}
    for sample in random.Random(0).sample(dataset.samples, len(dataset.samples)):
        samples_by_digest.setdefault(hashlib.sha256(sample.path.read_bytes()).digest(), sample)
        if len(samples_by_digest) == max_count:
            break
    return list(samples_by_digest.values())
