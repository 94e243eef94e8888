"""The segeval command."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from sys import maxsize

import click

from segexport.evaluate.deployment import write_deployment_config
from segexport.evaluate.evaluation_run import VALIDATION_CONF
from segexport.evaluate.json_report import serialize_report
from segexport.evaluate.page import write_page
from segexport.evaluate.report import Report
from segexport.evaluate.run import evaluate_model, is_checkpoint, open_model
from segexport.evaluate.saved_predictions import evaluate_predictions
from segexport.evaluate.scoring import VALIDATION_MAX_DET
from segexport.evaluate.text_report import format_report
from segexport.labels import contains_labels, read_labels
from segrun.commands import (
    add_prediction_flags,
    add_quiet_flag,
    create_command,
    group_flags,
    print_status,
)
from segrun.errors import OptionError
from segrun.options import DEFAULT_CONF, DEFAULT_DEVICE, DEFAULT_MAX_DET, ImageOptions
from segrun.system import find_unused_path

_DEFAULT_HELP = {
    "conf": f"{VALIDATION_CONF} with labels, else {DEFAULT_CONF}",
    "iou": "with labels 0.7, or 0.6 for YOLOv5; else as in segrun",
    "max_det": f"{VALIDATION_MAX_DET} with labels, else {DEFAULT_MAX_DET}",
}


@create_command
@group_flags("Data")
@click.option(
    "--data",
    "data_path",
    type=Path,
    metavar="LABELS",
    help="A COCO .json, a YOLO data.yaml, or a directory with one of those or LabelMe files.",
)
@click.option(
    "--images", "image_directory", type=Path, metavar="DIR", help="The images, if elsewhere."
)
@click.option("--against", metavar="OTHER", help="Compare with this checkpoint or export.")
@click.option(
    "--predictions", type=Path, metavar="FILE", help="Score segrun's results.jsonl, with no model."
)
@add_prediction_flags(ImageOptions, _DEFAULT_HELP)
@group_flags("Model")
@click.option("--trust", is_flag=True, help="Run a checkpoint's own code if it needs any.")
@group_flags("Output")
@click.option("--page", type=Path, metavar="FILE", help="Default: a new segeval.html.")
@click.option("--json", "print_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--write-config",
    "config_path",
    type=Path,
    metavar="FILE",
    help="Write the model, the scored options and the best threshold as TOML.",
)
@click.option(
    "--min-ap", type=float, metavar="POINTS", help="Exit with 1 if mask AP (0 to 100) is lower."
)
@add_quiet_flag
def main(
    model: str | None,
    device: str,
    threads: int | None,
    options: ImageOptions,
    data_path: Path | None,
    image_directory: Path | None,
    against: str | None,
    predictions: Path | None,
    trust: bool,
    page: Path | None,
    print_json: bool,
    config_path: Path | None,
    min_ap: float | None,
) -> None:
    """Score a model on labelled images, or compare it with another model.

    Examples:
        segeval --model model.onnx --data data.yaml --write-config segrun.toml
        segeval --model model.onnx --against model.pt --images photos
        segeval --predictions results.jsonl --data instances.json --min-ap 50
    """
    _check_output_options(page, config_path, min_ap, model)
    if config_path or min_ap is not None:
        _require_labels("--write-config" if config_path else "--min-ap", data_path)
    with _capture_warnings() as warning_records:
        if predictions:
            if model or against or config_path or trust or threads or device != DEFAULT_DEVICE:
                raise OptionError(
                    "--predictions runs no model, so it cannot take --model, --against, --device, "
                    "--threads, --trust or --write-config."
                )
            labels_path = _require_labels("--predictions", data_path)
            dataset = read_labels(labels_path, image_directory)
            report = evaluate_predictions(predictions, dataset, options)
        elif model:
            _check_device(device, [model, against] if against else [model])
            candidate = open_model(model, device, threads, trust)
            reference = open_model(against, device, threads, trust) if against else None
            report = evaluate_model(
                candidate,
                reference,
                data_path,
                image_directory,
                options,
                is_for_deployment=bool(config_path),
            )
            report = _add_device_option(report, device)
        else:
            raise OptionError("Give --model, or --predictions with saved records.")
    warnings = list(dict.fromkeys(record.getMessage() for record in warning_records))

    written_page = None
    try:
        page = page or find_unused_path(Path("segeval.html"))
        write_page(page, report, model or str(predictions), against, warnings)
        written_page = str(page)
    finally:  # An unwritable page must not discard the results.
        if print_json:
            click.echo(json.dumps(serialize_report(report, written_page) | {"warnings": warnings}))
        else:
            click.echo("\n".join(format_report(report, is_conf_given="conf" in options)))
            if written_page:
                click.echo(f"The curves and the worst images are in {written_page}")
    # Checked first, so that a model that fails does not replace the deployed configuration.
    _check_min_ap(report, min_ap)
    if config_path and model:
        write_deployment_config(config_path, model, report.model)
        print_status(f"Wrote {config_path}. segrun and segserve read it with --config.")


def _check_output_options(
    page: Path | None, config_path: Path | None, min_ap: float | None, model: str | None
) -> None:
    if page and page.suffix.lower() not in (".html", ".htm"):
        raise OptionError(f"--page must name an .html file, not {page}.")
    if config_path and config_path.suffix.lower() != ".toml":
        raise OptionError(f"--write-config must name a .toml file, not {config_path}.")
    if config_path and model and is_checkpoint(model):
        raise OptionError(f"--write-config needs an exported model, and {model} is a checkpoint.")
    if min_ap is not None and not 0 <= min_ap <= 100:
        raise OptionError(f"--min-ap must be points of mask AP from 0 to 100, not {min_ap}.")


def _require_labels(flag: str, data_path: Path | None) -> Path:
    if not data_path or (data_path.is_dir() and not contains_labels(data_path)):
        raise OptionError(f"{flag} needs labels. Give them with --data.")
    return data_path


def _check_device(device: str, model_paths: list[str]) -> None:
    if device not in (DEFAULT_DEVICE, "cpu") and all(map(is_checkpoint, model_paths)):
        raise OptionError(
            f"--device {device} needs an exported model: a checkpoint runs on the CPU."
        )


def _add_device_option(report: Report, device: str) -> Report:
    if device == DEFAULT_DEVICE:
        return report
    options = report.model.deployment_options | {"device": device}
    return replace(report, model=replace(report.model, deployment_options=options))


def _check_min_ap(report: Report, min_ap: float | None) -> None:
    scores = report.model.scores
    # Rounded, because the mean of a perfect model's precisions can fall just short of 1.
    if scores and min_ap is not None and round(100 * scores.ap.mask_ap, 9) < min_ap:
        message = f"Mask AP is {100 * scores.ap.mask_ap:.2f}, which is below --min-ap {min_ap:g}."
        raise click.ClickException(message)


@contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Collect the warnings that go to standard error, so that the page can repeat them."""
    handler = BufferingHandler(capacity=maxsize)
    handler.setLevel(logging.WARNING)
    loggers = [logging.getLogger("segexport"), logging.getLogger("segrun")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
