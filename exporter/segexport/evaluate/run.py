"""Evaluates a model on a dataset, against a reference model, or both."""

import logging
import time
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from segexport.evaluate.classes import find_shared_names
from segexport.evaluate.comparison import ModelComparison
from segexport.evaluate.evaluation_run import VALIDATION_CONF, EvaluationRun
from segexport.evaluate.report import ModelReport, Report
from segexport.evaluate.scoring import Scorer
from segexport.evaluate.tiled_thresholds import measure_tiled_thresholds
from segexport.labels import Dataset, contains_labels, read_labels
from segrun import OptionError, Segmenter
from segrun.commands import show_progress
from segrun.options import DEFAULT_CONF, ImageOptions, parse_options
from segrun.sources import DecodeOptions, Input, describe_unsupported_files, find_inputs
from segrun.system import import_optional

log = logging.getLogger(__name__)


def is_checkpoint(path: str | Path) -> bool:
    """Return whether `path` is a PyTorch checkpoint, as opposed to an exported model."""
    return Path(path).suffix.lower() in (".pt", ".pth") or zipfile.is_zipfile(path)


def open_model(path: str, device: str, threads: int | None, trust: bool) -> Segmenter:
    """Load an exported model, or a checkpoint, which runs in PyTorch on the CPU.

    Raises ModelError, CheckpointError or DeviceError.
    """
    if not is_checkpoint(path):
        return Segmenter(path, device, threads)
    import_optional("torch", "export")
    from segexport.checkpoint import load_checkpoint
    from segexport.torch_session import TorchSession

    return Segmenter(TorchSession(load_checkpoint(Path(path), trust)), threads=threads)


def get_decode_options(options: Mapping[str, object]) -> DecodeOptions:
    """Return how to decode an image for the page, given the evaluation's `ImageOptions`."""
    parsed = parse_options(ImageOptions, **options)
    return DecodeOptions(sample_range=parsed.get("sample_range"), bands=parsed.get("bands"))


def evaluate_model(
    model: Segmenter,
    reference: Segmenter | None,
    data_path: Path | None,
    image_directory: Path | None,
    options: Mapping[str, object],
    is_for_deployment: bool = False,
) -> Report:
    """Score `model` on the labels at `data_path`, and compare it with `reference` if given.

    `options` are `ImageOptions`. With tiles, the best thresholds are measured in further passes,
    unless `options` has a `conf` and the report is not `is_for_deployment`.

    Raises OptionError if there are neither labels nor a reference, LabelError for invalid labels,
    and InputError for an unreadable image.
    """
    dataset, inputs, unsupported_file_count = _load_inputs(data_path, image_directory)
    if not dataset and not reference:
        raise OptionError(
            "There are no labels to score. "
            "Give --data a COCO .json, a data.yaml or a LabelMe directory."
        )
    model_run = EvaluationRun(model, _adopt_nms_iou(options, model, reference), dataset)
    runs = [model_run]
    reference_run = None
    comparison = None
    if reference:
        # `imgsz` is the choice under test: applying it to the reference would hide its cost.
        reference_options = _adopt_nms_iou(options, reference, model) | {"imgsz": None}
        reference_run = EvaluationRun(reference, reference_options, dataset, "reference")
        runs.append(reference_run)
        # The low-score instances that AP needs would outnumber those that users see.
        compared_conf = max(run.settings.lowest_conf for run in runs)
        if options.get("conf") is None:
            compared_conf = max(compared_conf, DEFAULT_CONF)
        comparison = ModelComparison(compared_conf, find_shared_names(reference.names, model.names))
    for run in runs:
        if run.scorer:
            run.scorer.log_coverage()
    needs_exact_thresholds = is_for_deployment or options.get("conf") is None
    if dataset:
        log_score_floor(model_run.settings.conf)
        if model_run.settings.tile and not needs_exact_thresholds:
            log.warning(
                "With --tile, the metrics at thresholds other than --conf are estimates. "
                "Omit --conf, or give --write-config, for exact ones."
            )

    start_time = time.perf_counter()
    image_count = 0
    streams = [run.stream_results(inputs) for run in runs]
    for results in show_progress(zip(*streams, strict=True), len(inputs)):
        image_count += 1
        if comparison:
            comparison.add_image(reference=results[1], candidate=results[0])
    elapsed_ms = 1000 * (time.perf_counter() - start_time)

    model_report, scorer = _finish_run(model_run, inputs, needs_exact_thresholds)
    reference_report = None
    if reference_run:
        reference_report, _ = _finish_run(reference_run, inputs, needs_exact_thresholds)
    errors = None
    if scorer and model_report.scores:
        best_conf = model_report.scores.thresholds.overall.conf
        errors = scorer.review_errors(best_conf, get_decode_options(options))
    if comparison and comparison.truncated_image_count:
        message = "Images with more instances than were compared: %d. Raise --max-det."
        log.warning(message, comparison.truncated_image_count)
    return Report(
        model=model_report,
        image_count=image_count,
        ms_per_image=elapsed_ms / image_count,
        unsupported_file_count=unsupported_file_count,
        dataset=dataset,
        errors=errors,
        reference=reference_report,
        comparison=comparison,
    )


def log_score_floor(conf: float) -> None:
    """Warn if predictions that were made above `conf` understate the AP."""
    if conf > VALIDATION_CONF:
        message = "AP counts only the instances above conf %g, so it can be lower than at %g."
        log.warning(message, conf, VALIDATION_CONF)


def _finish_run(
    run: EvaluationRun, inputs: list[Input], needs_exact_thresholds: bool
) -> tuple[ModelReport, Scorer | None]:
    """Return the run's report, and the scorer that holds the best threshold's predictions."""
    report = run.build_report()
    scorer = run.scorer
    has_best_threshold = report.scores and report.scores.thresholds.overall.metrics.f1
    if has_best_threshold and run.settings.tile and needs_exact_thresholds:
        report, scorer = measure_tiled_thresholds(run, report, inputs)
    if run.scorer and report.scores:
        run.scorer.log_omitted_predictions(report.scores)
    return report, scorer


def _adopt_nms_iou(
    options: Mapping[str, object], model: Segmenter, other: Segmenter | None
) -> dict[str, object]:
    """Default to the IoU of `other`'s built-in NMS, so that only the models differ."""
    fixed_nms = other.info.nms if other else None
    has_adjustable_nms = model.info.family.needs_nms and not model.info.nms
    if fixed_nms and has_adjustable_nms and options.get("iou") is None:
        return {**options, "iou": fixed_nms.iou}
    return dict(options)


def _load_inputs(
    data_path: Path | None, image_directory: Path | None
) -> tuple[Dataset | None, list[Input], int]:
    """Return the dataset if there are labels, the inputs, and the number of unsupported files."""
    if data_path and (image_directory or not data_path.is_dir() or contains_labels(data_path)):
        dataset = read_labels(data_path, image_directory)
        return dataset, dataset.list_inputs(), dataset.unsupported_files.total()
    directory = image_directory or data_path
    if not directory:
        raise OptionError("Give --data with the labels or, to compare two models only, --images.")
    unsupported_files: Counter[str] = Counter()
    inputs = list(find_inputs(directory, unsupported_files))
    if unsupported_files:
        log.warning("%s: %s.", directory, describe_unsupported_files(unsupported_files))
    if any(item.is_live for item in inputs):
        raise OptionError("--images takes files, not a camera or a URL.")
    return None, inputs, unsupported_files.total()
