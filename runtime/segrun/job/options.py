"""The arguments of a run, and the combinations of them that are refused."""

import os
from dataclasses import dataclass
from pathlib import Path

from segrun.backends import is_plan
from segrun.errors import OptionError
from segrun.options import StreamOptions, has_lines, list_video_options
from segrun.outputs import WRITERS
from segrun.outputs.base import WriterOptions
from segrun.sources import Input
from segrun.sources.discovery import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from segrun.sources.read import is_frame_sequence

DEFAULT_OUTPUT_FORMATS = ("overlay", "json")
MAX_WORKERS_PER_GPU = 64

_FILE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".json", ".jsonl", ".geojson", ".csv", ".txt"}


@dataclass(frozen=True)
class JobOptions:
    """The command line of segrun.

    Attributes:
        model: The result of `fetch_model`.
        prediction_options: The keyword arguments of `Segmenter.stream` that the user gave.
        requested_formats: The value of --save, or None if it was not given.
    """

    sources: tuple[str, ...]
    model: os.PathLike[str]
    device: str
    threads: int | None
    prediction_options: StreamOptions
    output_directory: Path | None
    requested_formats: tuple[str, ...] | None
    writer_options: WriterOptions
    print_json: bool = False
    resume: bool = False
    show: bool = False
    ray_address: str | None = None
    workers_per_gpu: int | None = None

    @property
    def model_path(self) -> Path:
        """The model's local file."""
        return Path(self.model)

    @property
    def output_formats(self) -> tuple[str, ...]:
        """The formats to write: none for --json without -o."""
        if self.requested_formats:
            return self.requested_formats
        return () if self.print_json and not self.output_directory else DEFAULT_OUTPUT_FORMATS


def add_implied_tracking(options: StreamOptions, formats: tuple[str, ...] | None) -> StreamOptions:
    """Return `options` with `track` set if another option needs it. Raises `OptionError`."""
    if not (has_lines(options) or options.get("track_buffer") or "events" in (formats or ())):
        return options
    if options.get("track") is False:
        raise OptionError(
            "Lines, --track-buffer and --save events need tracking, which --no-track turns off."
        )
    return options | StreamOptions(track=True)


def check_job_options(job: JobOptions, inputs: list[Input]) -> None:
    """Raise `OptionError` if an option contradicts another, or has no effect on `inputs`."""
    _check_output_directory(job)
    _check_output_formats(job)
    has_live_input = any(item.is_live for item in inputs)
    _check_cluster_options(job, has_live_input)
    if job.resume and has_live_input:
        raise OptionError(
            "A camera or a URL cannot be resumed. To complete the tables of its run, give only "
            "--resume and -o."
        )
    if list_video_options(job.prediction_options) and not any(map(is_frame_sequence, inputs)):
        raise OptionError(
            "--line, --save events, --every, --start, --end, --skip-still, --propagate and --track "
            "need a video, a stream or pages."
        )


def _check_output_directory(job: JobOptions) -> None:
    path = job.output_directory
    if path is None:
        if job.resume:
            raise OptionError("--resume needs -o, the directory of the run to complete.")
        if job.print_json and job.requested_formats:
            raise OptionError("With --json, files are written only to a directory that -o names.")
    elif not path.is_dir() and (path.suffix.lower() in _FILE_SUFFIXES or os.path.lexists(path)):
        raise OptionError(
            f"-o names the directory for all outputs of a run, but {path} is the name of a file. "
            "With -o out, the overlays are in out/overlay and the records in out/results.jsonl."
        )


def _check_output_formats(job: JobOptions) -> None:
    for name in job.output_formats:
        if WRITERS[name].requires_tracking and not job.prediction_options.get("track"):
            raise OptionError(f"--save {name} needs --track.")

    def list_consumers(option: str) -> list[str]:
        return [name for name, writer in WRITERS.items() if option in writer.used_options]

    formats = set(job.output_formats)
    if "redacted" in formats and job.prediction_options.get("propagate"):
        raise OptionError(
            "--propagate and --save redacted cannot be combined: an object that appears between "
            "two inferred frames would stay visible."
        )
    if job.writer_options.pixel_size and formats.isdisjoint(list_consumers("pixel_size")):
        choices = " or ".join(list_consumers("pixel_size"))
        raise OptionError(f"--pixel-size is for measurements: --save {choices}.")
    if job.writer_options.simplify is not None and formats.isdisjoint(list_consumers("simplify")):
        choices = " or ".join(list_consumers("simplify"))
        raise OptionError(f"--simplify is for labelling tools: --save {choices}.")
    has_redact_option = job.writer_options.redact_style or job.writer_options.redact_background
    if has_redact_option and formats.isdisjoint(list_consumers("redact_style")):
        raise OptionError("--redact-style and --redact-background need --save redacted.")
    if job.writer_options.draw and not job.show and formats.isdisjoint(list_consumers("draw")):
        raise OptionError("--draw needs an overlay: --save overlay, or --show.")


def _check_cluster_options(job: JobOptions, has_live_input: bool) -> None:
    if job.workers_per_gpu is not None:
        if not 1 <= job.workers_per_gpu <= MAX_WORKERS_PER_GPU:
            raise OptionError(
                f"--workers-per-gpu must be from 1 to {MAX_WORKERS_PER_GPU}, "
                f"not {job.workers_per_gpu}."
            )
        if not (job.ray_address and needs_gpu(job.device, job.model_path)):
            raise OptionError("--workers-per-gpu needs --ray and --device cuda.")
    if not job.ray_address:
        return
    # For "auto", Ray takes the address from this variable.
    address = os.environ.get("RAY_ADDRESS") if job.ray_address == "auto" else job.ray_address
    if address == "local":
        raise OptionError(
            "--ray takes the address of a running cluster, not 'local': a new Ray head would "
            "contact cloud metadata addresses. On one machine, omit --ray."
        )
    if has_live_input:
        raise OptionError("--ray needs files, not a camera or a URL.")
    if job.device.startswith("cuda:"):
        raise OptionError("Ray chooses the GPUs: give --device cuda.")
    if job.show:
        raise OptionError("--show and --ray cannot be combined.")


def needs_gpu(device: str, model_path: Path) -> bool:
    """Return whether a cluster worker must reserve a GPU."""
    return device.startswith("cuda") or is_plan(model_path)
