"""Spreads a large local run over worker processes, where threads could not keep a GPU busy."""

import math
import os
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from itertools import batched, groupby
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from segrun.errors import InputError, MissingExtraError
from segrun.job.events import RecordReady, RunEvent
from segrun.job.output_log import OutputLog
from segrun.job.processor import InputProcessor
from segrun.pipeline.parallel import map_ordered
from segrun.processes import WorkerDiedError, count_worker_processes
from segrun.segmenter import Segmenter
from segrun.sources import Input
from segrun.sources.images import open_pages
from segrun.sources.round_robin import RoundRobinReader, SourceReader

if TYPE_CHECKING:
    from segrun.processes.worker import WorkerProcess

# On two cores, fewer images do not repay the half second that a process takes to start.
_MIN_IMAGES_PER_PROCESS = 600
_MIN_CAMERAS_PER_PROCESS = 4
_IMAGES_PER_BATCH = 32
# Larger images spend their time outside the GIL, and threads bound their memory together.
_MAX_IMAGE_PIXELS = 3840 * 2160


def process_locally(
    model: Segmenter, processor: InputProcessor, inputs: list[Input]
) -> Generator[RunEvent, None, None]:
    """Yield the events of `processor.process_inputs`, in the same order."""
    output_log = OutputLog(processor.output_directory)
    if processor.returns_overlays or model.resolve_settings(**processor.options).inference.tile:
        return processor.process_inputs(model, inputs, output_log)
    # An HTTP URL may be a file, whose records have an order.
    if all(item.is_live and not item.location.lower().startswith("http") for item in inputs):
        if count := count_worker_processes(model, len(inputs) // _MIN_CAMERAS_PER_PROCESS):
            return _process_cameras(model, processor, inputs, count)
    elif not any(item.is_live for item in inputs):
        return _process_files(model, processor, inputs, output_log)
    return processor.process_inputs(model, inputs, output_log)


def _process_files(
    model: Segmenter, processor: InputProcessor, inputs: list[Input], output_log: OutputLog
) -> Generator[RunEvent, None, None]:
    """Give each long sequence of images to processes, and all other inputs to threads."""
    pending: list[Input] = []
    for is_image, group in groupby(inputs, lambda item: item.input_type == "image"):
        members = list(group)
        count = count_worker_processes(model, len(members) // _MIN_IMAGES_PER_PROCESS)
        if not (is_image and count and _is_small_image(members[0])):
            pending += members
            continue
        yield from processor.process_inputs(model, pending, output_log)
        pending = []
        with _open_workers(model, count) as workers:
            yield from _process_images(model, processor, members, workers, output_log)
    yield from processor.process_inputs(model, pending, output_log)


@contextmanager
def _open_workers(model: Segmenter, count: int) -> Iterator[list["WorkerProcess"]]:
    from segrun.processes.worker import WorkerProcess  # Most runs never need it.

    with ExitStack() as stack:
        workers = [stack.enter_context(closing(WorkerProcess(model))) for _ in range(count)]
        stack.callback(_stop_workers, workers)
        yield workers


def _stop_workers(workers: list["WorkerProcess"]) -> None:
    for worker in workers:
        worker.stop()


def _process_images(
    model: Segmenter,
    processor: InputProcessor,
    inputs: list[Input],
    workers: list["WorkerProcess"],
    output_log: OutputLog,
) -> Generator[RunEvent, None, None]:
    idle_workers: SimpleQueue[WorkerProcess] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def process_batch(batch: Sequence[Input]) -> tuple[Sequence[Input], list[RunEvent] | None]:
        worker = idle_workers.get()
        try:
            return batch, _process_with_retry(worker, processor, batch)
        finally:
            idle_workers.put(worker)

    # With two threads for each worker, a batch is always waiting when one becomes idle.
    outcomes = map_ordered(
        process_batch,
        batched(inputs, _IMAGES_PER_BATCH),
        2 * len(workers),
        interrupt=partial(_stop_workers, workers),
    )
    with closing(outcomes):
        for batch, events in outcomes:
            yield from events or processor.process_inputs(model, list(batch), output_log)


def _process_with_retry(
    worker: "WorkerProcess", processor: InputProcessor, batch: Sequence[Input]
) -> list[RunEvent] | None:
    """Return the events of `batch`, or None if the worker left it to the parent's threads."""
    with suppress(WorkerDiedError):
        [events] = worker.call(_process_small_images, processor, batch)
        return events
    # One by one, so that an input that crashes its worker fails alone.
    events = []
    for item in batch:
        try:
            events += list(worker.call(_process_in_worker, processor, [item]))
        except WorkerDiedError as error:
            events.append(_report_death(item, error))
    return events


def _process_cameras(
    model: Segmenter, processor: InputProcessor, inputs: list[Input], process_count: int
) -> Generator[RunEvent, None, None]:
    def read_events(
        worker: "WorkerProcess", cameras: list[Input], _: threading.Event
    ) -> Generator[RunEvent, None, None]:
        try:
            yield from worker.call(_process_in_worker, processor, cameras)
        except WorkerDiedError as error:
            # A new process would start their frame numbers, tracks and recordings again.
            yield from (_report_death(item, error) for item in cameras)

    with _open_workers(model, process_count) as workers:
        readers = [
            SourceReader(partial(read_events, worker, inputs[index::process_count]), is_live=True)
            for index, worker in enumerate(workers)
        ]
        with closing(RoundRobinReader(readers)) as events:
            yield from events


def _report_death(item: Input, error: WorkerDiedError) -> RecordReady:
    return RecordReady.from_error(item.source, f"Cannot process {item.source}. {error}")


def _is_small_image(item: Input) -> bool:
    """Return whether `item` is a local file with one page of a moderate size, or is unreadable."""
    if not os.path.isfile(item.location):
        return False
    with suppress(InputError, MissingExtraError), open_pages(item.location) as pages:
        return len(pages) == 1 and math.prod(pages[0].size) <= _MAX_IMAGE_PIXELS
    return True


def _process_small_images(
    model: Segmenter, processor: InputProcessor, inputs: Sequence[Input]
) -> Generator[list[RunEvent] | None, None, None]:
    is_small = all(map(_is_small_image, inputs))
    yield list(_process_in_worker(model, processor, inputs)) if is_small else None


def _process_in_worker(
    model: Segmenter, processor: InputProcessor, inputs: Sequence[Input]
) -> Generator[RunEvent, None, None]:
    output_log = _get_worker_output_log(processor.output_directory)
    return processor.process_inputs(model, list(inputs), output_log)


@cache
def _get_worker_output_log(output_directory: Path) -> OutputLog:
    return OutputLog(output_directory)
