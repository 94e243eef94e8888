"""Scores the records that segrun saved, without a model."""

import json
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from segexport.errors import LabelError
from segexport.evaluate.classes import match_recorded_classes
from segexport.evaluate.curve import SCORE_THRESHOLDS
from segexport.evaluate.matching import COCO_MAX_PER_CLASS
from segexport.evaluate.report import ModelReport, Report
from segexport.evaluate.run import get_decode_options, log_score_floor
from segexport.evaluate.scoring import Scorer
from segexport.evaluate.thresholds import ScoreFloor
from segexport.labels import Dataset
from segexport.labels.parsing import read_lines
from segexport.labels.paths import list_path_suffixes
from segrun import InputError, OptionError, Result
from segrun.commands import get_flag
from segrun.options import OPTIONS, ImageOptions, parse_options

log = logging.getLogger(__name__)

# `max_det` sets the number of scored instances. The others say how to decode images for the page.
_APPLICABLE_OPTIONS = ("max_det", "sample_range", "bands")


def evaluate_predictions(path: Path, dataset: Dataset, options: Mapping[str, object]) -> Report:
    """Score the JSON Lines records at `path` on `dataset`.

    Raises OptionError for an option that needs a model, InputError for an invalid record, and
    LabelError unless each labelled image has exactly one record.
    """
    parsed_options = parse_options(ImageOptions, **options)
    for name in parsed_options:
        if name not in _APPLICABLE_OPTIONS:
            flag = get_flag(name, OPTIONS[name])
            raise OptionError(f"{flag} cannot change saved predictions. Give it to segrun.")
    start_time = time.perf_counter()
    results = _select_results(_read_results(path), dataset, path)
    names = {class_id: name for result in results for class_id, name in result.names.items()}
    names = dict(sorted(names.items()))
    max_det = parsed_options.get("max_det", sys.maxsize)
    max_per_class = parsed_options.get("max_det", COCO_MAX_PER_CLASS)
    scorer = Scorer(dataset, match_recorded_classes(dataset, names), max_det, max_per_class)
    scorer.log_coverage()
    floor = ScoreFloor(_estimate_conf(results))
    log_score_floor(floor.conf)
    for result in results:
        scorer.add_result(replace(result[:max_det], truncated=len(result) > max_det))
    elapsed_ms = 1000 * (time.perf_counter() - start_time)

    scores = scorer.compute_scores(names, floor)
    scorer.log_omitted_predictions(scores)
    return Report(
        model=ModelReport(floor.conf, {}, conditions=None, scores=scores, deployment_options={}),
        image_count=len(results),
        ms_per_image=elapsed_ms / len(results),
        unsupported_file_count=dataset.unsupported_files.total(),
        dataset=dataset,
        errors=scorer.review_errors(scores.thresholds.overall.conf, get_decode_options(options)),
    )


def _read_results(path: Path) -> list[Result]:
    results = []
    for line_number, line in read_lines(path):
        try:
            result = Result.from_dict(json.loads(line))
            _check_result(result)
        except (
            InputError,
            ArithmeticError,
            LookupError,
            TypeError,
            ValueError,
            RecursionError,
        ) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            message = f"{path}, line {line_number} is not a record of segrun: {cause}."
            raise InputError(message) from error
        results.append(result[np.argsort(-result.confidence, kind="stable")])
    return results


def _check_result(result: Result) -> None:
    if not all(isinstance(text, str) for text in (result.source, *result.names.values())):
        raise ValueError("its source and its class names must be text")
    if not ((result.confidence >= 0) & (result.confidence <= 1)).all():
        raise ValueError("a confidence is not from 0 to 1")
    if len(result.xyxy) != len(result) or not np.isfinite(result.xyxy).all():
        raise ValueError("a box is not four numbers")
    if any(mask.image_size != result.masks.image_size for mask in result.masks):
        raise ValueError("a mask does not have the record's height and width")


def _select_results(results: list[Result], dataset: Dataset, path: Path) -> list[Result]:
    """Return each sample's result: the one whose source shares the longest path suffix with it.

    The records may come from another working directory or machine.
    """
    indices_by_suffix = defaultdict(list)
    for index, result in enumerate(results):
        for suffix in list_path_suffixes(PureWindowsPath(str(result.source))):
            indices_by_suffix[suffix].append(index)

    images_by_index: dict[int, Path] = {}
    for sample in dataset.samples:
        suffixes = list_path_suffixes(PureWindowsPath(sample.path.absolute()))
        indices = next(filter(None, map(indices_by_suffix.get, suffixes)), None)
        if not indices:
            raise LabelError(f"{path} has no record of {sample.path}. Run segrun on every image.")
        if len(indices) > 1:
            raise LabelError(f"{path} has {len(indices)} records that fit {sample.path}, not one.")
        if indices[0] in images_by_index:
            raise LabelError(
                f"{path} has only one record for {images_by_index[indices[0]]} and {sample.path}."
            )
        images_by_index[indices[0]] = sample.path
    if unused_count := len(results) - len(images_by_index):
        log.warning("Records of images outside the dataset, which are skipped: %d.", unused_count)
    return [results[index] for index in images_by_index]


def _estimate_conf(results: list[Result]) -> float:
    """Return the highest threshold that is below every score. Records do not state their own."""
    min_score = min((float(r.confidence.min()) for r in results if len(r)), default=0)
    index = int(SCORE_THRESHOLDS.searchsorted(min_score)) - 1
    return float(SCORE_THRESHOLDS[max(index, 0)])
