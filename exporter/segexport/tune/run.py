"""`segexport --tune`: from the labels to the selected file and its configuration."""

import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path

import click

from segexport.evaluate.deployment import write_deployment_config
from segexport.export import is_onnx
from segexport.labels import read_labels
from segexport.options import ExportOptions
from segexport.tune.backend_configs import open_backend_configs
from segexport.tune.report import format_report
from segexport.tune.search import Candidate, Search
from segexport.tune.split import split_dataset
from segrun import OptionError
from segrun.model import to_metadata
from segrun.system import atomic_write, find_unused_path, import_optional

log = logging.getLogger(__name__)

_SUPPORTED_OPTIONS = ("imgsz", "opset", "trust")


def tune_model(
    checkpoint: Path, options: ExportOptions, labels_path: Path, budget: float, output: Path | None
) -> None:
    """Write the fastest export that loses at most `budget` points of mask AP, and print a report.

    A TOML configuration with its device and its best threshold is written beside it.
    Raises OptionError, LabelError, ExportError or OSError.
    """
    _check_options(checkpoint, options, budget)
    model_path = _prepare_output_path(checkpoint, output)
    config_path = model_path.with_suffix(".toml")
    dataset = read_labels(labels_path)
    scored_dataset, calibration_images = split_dataset(dataset)
    message = "Of %d images, %d are scored, and %d others calibrate INT8."
    log.info(message, len(dataset.samples), len(scored_dataset.samples), len(calibration_images))
    with tempfile.TemporaryDirectory(prefix="segexport-", ignore_cleanup_errors=True) as directory:
        backends = open_backend_configs(checkpoint, options, calibration_images, Path(directory))
        # The baseline is scored before the other exports, so that invalid labels fail early.
        search = Search(next(backends), scored_dataset, budget)
        best = search.find_fastest(list(backends))
        _save_model(best, model_path)
    _save_config(best, model_path, config_path)
    click.echo("\n".join(format_report(search, best, model_path, config_path)))


def _check_options(checkpoint: Path, options: ExportOptions, budget: float) -> None:
    if is_onnx(checkpoint):
        raise OptionError(f"{checkpoint} is exported already, and --tune needs the checkpoint.")
    if not 0 <= budget < math.inf:
        raise OptionError(f"--budget must be points of mask AP, 0 or more, not {budget}.")
    unsupported_flags = [
        f"--{name.replace('_', '-')}"
        for name, default in vars(ExportOptions()).items()
        if getattr(options, name) != default and name not in _SUPPORTED_OPTIONS
    ]
    if unsupported_flags:
        listing = ", ".join(unsupported_flags)
        raise OptionError(f"--tune chooses the file's format itself, so it cannot take {listing}.")


def _prepare_output_path(checkpoint: Path, output: Path | None) -> Path:
    """Return the model's path, and check before the search that its directory is writable."""
    default_name = f"{checkpoint.stem}-tuned.onnx"
    if output is None:
        output = checkpoint.with_name(default_name)
    elif output.is_dir():
        output /= default_name
    if not is_onnx(output):
        raise OptionError(f"-o must name an .onnx file, not {output}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(output)) from error
    return output


def _save_model(best: Candidate, path: Path) -> None:
    """Save the graph that was scored. It accepts any size, so only its metadata changes."""
    onnx = import_optional("onnx", "export")
    model = onnx.load(best.backend.path)
    properties = {entry.key: entry.value for entry in model.metadata_props}
    properties |= to_metadata(replace(best.backend.model.info, imgsz=best.imgsz))
    onnx.helper.set_model_props(model, properties)
    if path.is_file():
        log.info("Replacing the previous %s.", path)
    with atomic_write(path) as temporary_path:
        onnx.save(model, temporary_path)


def _save_config(best: Candidate, model_path: Path, path: Path) -> None:
    assert best.report  # The best candidate is within the budget, so it was scored completely.
    if path.is_file():
        # Unlike the model, it may hold the user's own edits.
        backup_path = path.rename(find_unused_path(path.with_suffix(".old.toml")))
        log.info("The previous %s is now %s.", path, backup_path)
    options = best.report.deployment_options | {"device": best.backend.device}
    write_deployment_config(path, model_path, replace(best.report, deployment_options=options))
