"""The segexport command."""

import gc
from pathlib import Path
from typing import Any

import click

from segexport.export import export_model, is_onnx
from segexport.options import DEFAULT_OPSET, PRECISIONS, ExportOptions, parse_batch_range
from segexport.report import ExportReport
from segrun.commands import create_command, group_flags, print_warning
from segrun.errors import OptionError
from segrun.system import import_optional, quote_path

_DEFAULT_BUDGET_POINTS = 1.0
_GC_THRESHOLD_ALLOCATIONS = 50_000


@create_command
@click.argument("model", type=click.Path(path_type=Path))
@group_flags("Input and output")
@click.option(
    "-o", "--output", type=Path, metavar="PATH", help="A file or directory. Default: beside MODEL."
)
@click.option(
    "--format",
    type=click.Choice(["onnx", "engine"]),
    default="onnx",
    help="An ONNX file (default) or a TensorRT engine.",
)
@click.option("--opset", type=int, help=f"ONNX opset. Default: {DEFAULT_OPSET}.")
@click.option("--trust", is_flag=True, help="Run the checkpoint's own code if it needs any.")
@click.option("--names", metavar="A,B,C", help="For a Mask R-CNN: the classes, from id 1.")
@group_flags("Shape")
@click.option("--imgsz", metavar="N|HxW", help="Image size. Default: the training size.")
@click.option("--static", is_flag=True, help="A fixed size, and no control flow.")
@click.option("--batch", metavar="N|MIN:MAX", help="Batch size or range. Implies --static.")
@group_flags("Postprocessing in the graph")
@click.option("--standalone", is_flag=True, help="Take an image, and return its instances.")
@click.option("--nms", is_flag=True, help="Include only NMS and mask assembly.")
@click.option("--conf", type=float, help="Minimum score of an instance.")
@click.option("--iou", type=float, help="Box IoU above which NMS drops an instance.")
@click.option("--max-det", type=int, help="Maximum number of instances per image.")
@group_flags("Speed")
@click.option("--precision", type=click.Choice(PRECISIONS), default="fp32", help="Default: fp32.")
@click.option("--calib", metavar="SOURCE", help="For int8: a directory, quoted glob or video.")
@click.option(
    "--tune", "labels", type=Path, metavar="LABELS", help="Find the fastest accurate export."
)
@click.option("--budget", type=float, metavar="POINTS", help="Mask AP --tune may lose. Default: 1.")
@group_flags("Report")
@click.option("--verbose", is_flag=True, help="Also print the figures of the self-check.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as one JSON object.")
def main(
    model: Path,
    output: Path | None,
    names: str | None,
    batch: str | None,
    labels: Path | None,
    budget: float | None,
    verbose: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Make a verified ONNX file or TensorRT engine from a checkpoint or an ONNX file.

    Examples:
    segexport best.pt
    segexport best.pt --standalone --conf 0.4
    segexport best.pt --precision int8 --calib photos
    segexport best.pt --tune data.yaml
    segexport maskrcnn.pth --names washer,nut,bolt
    segexport model.onnx --precision fp16
    """
    if labels is None and budget is not None:
        raise OptionError("--budget needs --tune.")
    if labels is not None and (verbose or as_json):
        raise OptionError("--verbose and --json cannot be combined with --tune.")
    options = ExportOptions(
        names=None if names is None else tuple(name.strip() for name in names.split(",")),
        batch=None if batch is None else parse_batch_range(batch),
        **flags,
    )
    if is_onnx(model) and names is not None:
        raise OptionError("--names is only for the state dict of a Mask R-CNN.")
    if not is_onnx(model):
        _import_torch()
    if labels is not None:
        from segexport.tune import tune_model

        tune_model(
            model, options, labels, _DEFAULT_BUDGET_POINTS if budget is None else budget, output
        )
        return
    _, report = export_model(model, options, output)
    _print_report(report, verbose, as_json)


def _import_torch() -> None:
    # Scanning torch's objects for reference cycles, repeatedly and at exit, would cost a second.
    gc.set_threshold(_GC_THRESHOLD_ALLOCATIONS)
    import_optional("torch", "export")
    gc.freeze()


def _print_report(report: ExportReport, verbose: bool, as_json: bool) -> None:
    for warning in report.warnings:
        print_warning(warning)
    if as_json:
        click.echo(report.format_json())
    else:
        click.echo(f"{report.format_text(verbose)} Next:")
        click.echo(f"  segrun photo.jpg --model {quote_path(str(report.path))}")
