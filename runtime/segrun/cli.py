"""The segrun command."""

import json
import sys
from pathlib import Path

import click
from click.core import ParameterSource

from segrun.commands import (
    add_prediction_flags,
    add_quiet_flag,
    create_command,
    group_flags,
    print_status,
)
from segrun.drawing import OVERLAY_PARTS, parse_overlay_parts
from segrun.errors import OptionError
from segrun.info import describe_model, format_description
from segrun.job.options import DEFAULT_OUTPUT_FORMATS, JobOptions, add_implied_tracking
from segrun.job.run import complete_run, run_job
from segrun.job.source_lists import expand_source_lists
from segrun.model_file import fetch_model
from segrun.options import StreamOptions
from segrun.outputs import WRITERS, WriterOptions, parse_output_formats
from segrun.outputs.redact import REDACTION_FILTERS


@create_command
@click.argument("sources", metavar="SOURCE...", nargs=-1)
@add_prediction_flags(StreamOptions)
@group_flags("Output")
@click.option("-o", "--output", type=Path, metavar="DIR", help="Default: a new directory in runs/.")
@click.option(
    "--save",
    metavar="FORMATS",
    help=f"Any of {', '.join(WRITERS)}. Default: {','.join(DEFAULT_OUTPUT_FORMATS)}.",
)
@click.option("--json", "print_json", is_flag=True, help="Print the records; no files without -o.")
@click.option("--show", is_flag=True, help="Show the overlays in a window.")
@click.option("--draw", metavar="PARTS", help=f"Any of {', '.join(OVERLAY_PARTS)}.")
@click.option("--pixel-size", type=float, metavar="X", help="Units per pixel, for measurements.")
@click.option(
    "--redact-style",
    type=click.Choice(list(REDACTION_FILTERS)),
    help="How --save redacted covers pixels. Default: blur.",
)
@click.option("--redact-background", is_flag=True, help="Redact all but the instances.")
@click.option(
    "--simplify",
    type=float,
    metavar="PIXELS",
    help="Polygon tolerance for labelling tools. Default: as much as an IoU of 0.97 allows.",
)
@add_quiet_flag
@group_flags("Run")
@click.option("--resume", is_flag=True, help="Complete the run in the -o directory.")
@click.option("--ray", metavar="ADDRESS", help="Distribute the work over a Ray cluster.")
@click.option("--workers-per-gpu", type=int, metavar="N", help="Ray workers per GPU. Default: 1.")
@click.option("--info", is_flag=True, help="Describe the model, and which devices work here.")
def main(
    sources: tuple[str, ...],
    model: str | None,
    device: str,
    threads: int | None,
    options: StreamOptions,
    output: Path | None,
    save: str | None,
    print_json: bool,
    show: bool,
    draw: str | None,
    pixel_size: float | None,
    redact_style: str | None,
    redact_background: bool,
    simplify: float | None,
    resume: bool,
    ray: str | None,
    workers_per_gpu: int | None,
    info: bool,
) -> None:
    """Segment images, directories, globs, videos, cameras (0, 1, ...) and RTSP or HTTP streams.

    A SOURCE may also be a URL such as s3://bucket/prefix, @FILE for a list with one source per
    line, or - for such a list on standard input.

    Examples:
        segrun photo.jpg --model model.onnx
        segrun photos --model model.onnx --conf 0.4 --save coco,csv -o results
        segrun clip.mp4 --config segrun.toml --track
    """
    if info:
        if not model or _has_other_parameters("info", "model", "config", "print_json", "threads"):
            raise OptionError("--info takes only --model, --json and --threads.")
        _print_model_description(model, threads, print_json)
        return
    if resume and output and not sources:
        if _has_other_parameters("resume", "output"):
            raise OptionError("Without a SOURCE, --resume takes only -o, and completes its tables.")
        complete_run(output)
        print_status(f"Completed the tables and datasets in {output}")
        return
    if not (model and sources):
        raise OptionError("Give a SOURCE and --model, as in: segrun photo.jpg --model model.onnx")
    requested_formats = None if save is None else parse_output_formats(save)
    job = JobOptions(
        sources=expand_source_lists(sources),
        model=fetch_model(model),
        device=device,
        threads=threads,
        prediction_options=add_implied_tracking(options, requested_formats),
        output_directory=output,
        requested_formats=requested_formats,
        writer_options=WriterOptions(
            parse_overlay_parts(draw) if draw else None,
            pixel_size,
            redact_style=redact_style,
            redact_background=redact_background,
            simplify=simplify,
        ),
        print_json=print_json,
        resume=resume,
        show=show,
        ray_address=ray,
        workers_per_gpu=workers_per_gpu,
    )
    sys.exit(0 if run_job(job) else 1)


def _has_other_parameters(*allowed_names: str) -> bool:
    """Return whether the command line has a parameter other than these and `--quiet`."""
    context = click.get_current_context()
    return any(
        context.get_parameter_source(name) is ParameterSource.COMMANDLINE and value != ()
        for name, value in context.params.items()
        if name not in (*allowed_names, "quiet")
    )


def _print_model_description(model: str, threads: int | None, as_json: bool) -> None:
    description = describe_model(model, threads)
    if as_json:
        click.echo(json.dumps(description))
    else:
        click.echo("\n".join(format_description(description)))
