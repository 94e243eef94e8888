"""Executes a run, from finding its inputs to printing its summary."""

import json
import os
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from pathlib import Path

from segrun.backends import is_plan
from segrun.commands import print_status, print_warning, show_progress
from segrun.errors import OptionError, SegrunError
from segrun.job.events import InputDone, RecordReady, RunEvent
from segrun.job.fingerprints import compute_file_digest
from segrun.job.names import deduplicate_inputs
from segrun.job.options import JobOptions, check_job_options, needs_gpu
from segrun.job.processes import process_locally
from segrun.job.processor import InputProcessor
from segrun.job.run_config import RunConfig, read_run_config
from segrun.job.run_directory import RunDirectory, create_default_directory
from segrun.job.source_lists import find_all_inputs
from segrun.job.stored_settings import serialize_settings
from segrun.job.summary import RunSummary
from segrun.job.window import OverlayWindow
from segrun.options import StreamOptions
from segrun.segmenter import Segmenter
from segrun.sources import Input
from segrun.system import quote_path


def run_job(job: JobOptions) -> bool:
    """Process all inputs, and return whether every input and every output succeeded.

    Raises:
        SegrunError: The options, the model or the output directory cannot be used.
        OSError: The output file system is full or read-only.
    """
    unsupported_files: Counter[str] = Counter()
    inputs = deduplicate_inputs(find_all_inputs(job.sources, unsupported_files))
    check_job_options(job, inputs)
    model, device_name, device_type = _load_model(job)
    options = _apply_recorded_thresholds(job, model)
    settings = model.resolve_settings(**options)
    window = OverlayWindow() if job.show else None
    height, width = settings.inference.imgsz
    print_status(f"Running {job.model} on {device_name} at {height}x{width}.")

    with ExitStack() as stack:
        directory = None
        pending_inputs = inputs
        if job.output_formats:
            config = RunConfig(
                model_digest=compute_file_digest(job.model_path),
                device_type=device_type,
                settings=serialize_settings(settings),
                output_formats=job.output_formats,
                writer_options=job.writer_options,
                class_names=model.names,
            )
            directory = RunDirectory(job.output_directory or create_default_directory(), config)
            stack.enter_context(directory.open(job.resume, given_options=options))
            pending_inputs = directory.plan_inputs(inputs, list(filter(os.path.isdir, job.sources)))

        processor = InputProcessor(
            options,
            directory.path if directory else Path(),
            job.output_formats,
            job.writer_options,
            returns_overlays=job.show,
        )
        summary = RunSummary(
            len(inputs) - len(pending_inputs), unsupported_files, settings.inference.regions
        )
        events = _start_processing(job, model, processor, pending_inputs)
        is_complete = _consume_events(
            events, pending_inputs, summary, directory, window, job.print_json
        )
        write_errors = directory.write_run_files() if directory else []

    _print_summary(summary, write_errors)
    if directory:
        has_live_input = any(item.is_live for item in inputs)
        _print_next_step(directory.path, not is_complete and not has_live_input)
    return is_complete and not summary.failure_count and not write_errors


def complete_run(path: Path) -> None:
    """Write the tables and datasets of the run in `path` from its records, without a model.

    Raises:
        SegrunError: They cannot be written without loss, or some input files are not done.
    """
    config = read_run_config(path)
    if config is None:
        raise OptionError(f"{path} holds no run to complete.")
    if config.class_names is None:
        raise OptionError(f"An earlier release began {path}. Repeat its command with --resume.")
    with RunDirectory(path, config).open(resume=True) as directory:
        directory.check_run_files_replaceable()
        if write_errors := directory.write_run_files():
            raise SegrunError("; ".join(write_errors))
        if unfinished_count := directory.count_unfinished_files():
            raise SegrunError(
                f"The tables in {path} hold all that was done, but {unfinished_count} of its files "
                "are not done. Repeat the whole command, with --resume."
            )


def _load_model(job: JobOptions) -> tuple[Segmenter, str, str]:
    """Return the model, and the name and the type of the device that will run the inputs."""
    device = _get_worker_device(job) if job.ray_address else job.device
    if job.ray_address and device == "cuda" and not is_plan(job.model_path):
        # This machine only reads the model's metadata, so it needs no GPU.
        return Segmenter(job.model, "cpu", job.threads), device, device
    model = Segmenter(job.model, device, job.threads)
    return model, model.device, model.device_type


def _get_worker_device(job: JobOptions) -> str:
    # Ray exposes every GPU to workers that reserve none, so with "auto" all would open the first.
    if job.device == "auto" and not is_plan(job.model_path):
        return "cpu"
    return job.device


def _apply_recorded_thresholds(job: JobOptions, model: Segmenter) -> StreamOptions:
    """Return the options, with the thresholds of a resumed run in place of today's defaults."""
    options = job.prediction_options.copy()
    stored = read_run_config(job.output_directory) if job.resume and job.output_directory else None
    if stored is None or stored.model_digest != compute_file_digest(job.model_path):
        return options
    current = serialize_settings(model.resolve_settings(**options))
    for name in ("conf", "iou"):
        recorded = stored.settings.get(name)
        if options.get(name) is None and recorded not in (None, current[name]):
            options[name] = recorded
            print_status(f"Resuming with the run's recorded {name}, {recorded}.")
    return options


def _start_processing(
    job: JobOptions, model: Segmenter, processor: InputProcessor, inputs: list[Input]
) -> Generator[RunEvent, None, None]:
    if not job.ray_address:
        return process_locally(model, processor, inputs)
    from segrun.job.cluster import WorkerSpec, process_on_cluster  # Most runs never need it.

    spec = WorkerSpec(
        model_path=job.model_path,
        device=_get_worker_device(job),
        threads=job.threads or 1,
        workers_per_gpu=(job.workers_per_gpu or 1)
        if needs_gpu(job.device, job.model_path)
        else None,
    )
    return process_on_cluster(job.ray_address, spec, processor, inputs)


def _consume_events(
    events: Generator[RunEvent, None, None],
    inputs: list[Input],
    summary: RunSummary,
    directory: RunDirectory | None,
    window: OverlayWindow | None,
    print_json: bool,
) -> bool:
    """Store and report each event. Return False if an interrupt left an input unfinished."""
    image_count = len(inputs) if all(item.input_type == "image" for item in inputs) else None
    unfinished_sources = {item.source for item in inputs}

    def store_completions() -> Iterator[RecordReady]:
        for event in events:
            if not isinstance(event, InputDone):
                yield event
                continue
            unfinished_sources.discard(event.source)
            if directory:
                directory.mark_done(event.source, event.file_count)

    try:
        with closing(events):
            for event in show_progress(store_completions(), image_count):
                if directory:
                    directory.append_record(event.record)
                if print_json:
                    print(json.dumps(event.record), flush=True)
                if "error" in event.record:
                    print_warning(event.record["error"])
                summary.add_record(event)
                if event.is_live:  # An interrupt is the normal end of a live source.
                    unfinished_sources.discard(event.record["source"])
                if window and event.overlay is not None:
                    window.show_image(event.overlay, summary.image_count == image_count)
    except KeyboardInterrupt:
        return not unfinished_sources
    return True


def _print_summary(summary: RunSummary, write_errors: list[str]) -> None:
    print_totals = print_warning if summary.failure_count else print_status
    print_totals(summary.format_totals())
    for line in summary.format_details():
        print_status(line)
    for line in summary.format_warnings() + write_errors:
        print_warning(line)


def _print_next_step(path: Path, suggest_resume: bool) -> None:
    if suggest_resume:
        arguments = f"--resume -o {quote_path(path)}"
        print_warning(f"Stopped. To complete the run, repeat the command with {arguments}")
        return
    overlays = list(islice((path / "overlay").glob("[!.]*"), 2))
    print_status(f"Results are in {path}" + (f"; see {overlays[0]}" if len(overlays) == 1 else ""))
