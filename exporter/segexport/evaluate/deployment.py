"""Writes the configuration with which the runtime predicts what was evaluated."""

from pathlib import Path

from segexport.errors import LabelError
from segexport.evaluate.report import ModelReport
from segrun.options import write_config


def write_deployment_config(path: Path, model_path: str | Path, report: ModelReport) -> None:
    """Write the model's path, the evaluated options and the best overall threshold as TOML.

    Raises LabelError if no prediction was correct, and OSError.
    """
    if not report.scores or not report.scores.thresholds.overall.metrics.f1:
        raise LabelError(f"{path} is not written: no prediction is correct at any threshold.")
    conf = report.scores.thresholds.overall_option
    write_config(path, {"model": model_path, "conf": conf, **report.deployment_options})
