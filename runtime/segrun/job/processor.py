"""Segments inputs and writes their files. It runs locally and on cluster workers."""

import errno
import logging
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from segrun.commands import show_progress
from segrun.errors import SegrunError, is_out_of_memory
from segrun.job.events import InputDone, RecordReady, RunEvent
from segrun.job.output_log import OutputLog
from segrun.options import StreamOptions
from segrun.outputs import create_writers
from segrun.outputs.base import OrderedStep, OutputItem, WriterOptions
from segrun.pipeline.pipeline import FrameResult
from segrun.segmenter import Segmenter
from segrun.sources import Input
from segrun.sources.frames import EndOfSource, InputFailure

log = logging.getLogger(__name__)

# These would fail every later input too, so they stop the run, which can then be resumed.
_FATAL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


@dataclass(frozen=True)
class InputProcessor:
    """What to do with each input. It can be pickled.

    Attributes:
        options: The keyword arguments of `Segmenter.stream`.
        output_formats: Keys of `WRITERS`. With none, nothing is written.
        returns_overlays: Whether to set `RecordReady.overlay`.
    """

    options: StreamOptions
    output_directory: Path
    output_formats: tuple[str, ...]
    writer_options: WriterOptions
    returns_overlays: bool = False

    def process_inputs(
        self, model: Segmenter, inputs: list[Input], output_log: OutputLog | None = None
    ) -> Generator[RunEvent, None, None]:
        """Yield the events of `inputs` in order. A failure to read or write one is a record.

        Raises:
            OSError: The output file system is full or read-only.
        """
        writers = _WriterGroup(self, output_log or OutputLog(self.output_directory))
        pipeline = replace(
            model.create_pipeline(**self.options),
            progress=show_progress,
            keeps_images=writers.reads_images,
        )
        # Records alone are serialized with the GIL held, so more threads would only add hand-offs.
        pipeline_events = pipeline.map_source(
            writers.write_frame, inputs, uses_workers=writers.reads_images
        )
        failed_sources = set()
        with closing(writers), closing(pipeline_events):
            for event in pipeline_events:
                if isinstance(event, EndOfSource):
                    item = event.input
                    if failure := writers.close_input(item):
                        failed_sources.add(item.source)
                        yield failure
                    file_count = writers.output_log.pop_file_count(item.name)
                    if item.source not in failed_sources:
                        yield InputDone(item.source, file_count)
                    continue
                if isinstance(event, InputFailure):
                    source = event.input.source if event.input else None
                    ready = RecordReady.from_error(source, str(event.error))
                else:
                    ready = writers.run_ordered_steps(event)
                if "error" in ready.record:
                    failed_sources.add(ready.record["source"])
                yield ready


@dataclass(frozen=True)
class _WrittenFrame:
    """A frame whose record is ready once its `ordered_steps` have run."""

    input: Input
    event: RecordReady
    ordered_steps: Sequence[OrderedStep] = ()


class _WriterGroup:
    """Calls all writers of a run, and converts their exceptions to failure records."""

    def __init__(self, processor: InputProcessor, output_log: OutputLog) -> None:
        self.output_log = output_log
        self._processor = processor
        self._writers = create_writers(
            processor.output_directory, processor.output_formats, processor.writer_options
        )
        self.reads_images = processor.returns_overlays or any(
            writer.reads_images for writer in self._writers
        )
        self._open_names: set[str] = set()
        self._failed_names: set[str] = set()

    def write_frame(self, frame_result: FrameResult) -> _WrittenFrame:
        """Write the files that do not depend on frame order. It may run in any thread."""
        start_time = time.perf_counter()
        frame = frame_result.frame
        result = frame_result.result
        assert frame.input is not None  # A run has no arrays among its sources.
        self._open_names.add(frame.input.name)
        item = OutputItem(result, frame.input.name, frame)
        try:
            with self.output_log.track_writes(item.input_name):
                steps = [step for writer in self._writers if (step := writer.write_frame(item))]
            record = result.to_dict()
            for writer in self._writers:
                record |= writer.get_record_fields(item)
            overlay = None
            if self._processor.returns_overlays:
                overlay = result.plot(self._processor.writer_options.draw)
        except Exception as error:
            return _WrittenFrame(frame.input, self._report_failure(frame.input, error))
        event = RecordReady(
            record,
            timings=result.timings | {"write": time.perf_counter() - start_time},
            overlay=overlay,
            dropped_frame_count=frame.live.dropped_frame_count if frame.live else 0,
            is_live=frame.live is not None,
        )
        return _WrittenFrame(frame.input, event, steps)

    def run_ordered_steps(self, written: _WrittenFrame) -> RecordReady:
        """Complete a frame, and return its record or a failure."""
        if not written.ordered_steps:
            return written.event
        start_time = time.perf_counter()
        try:
            with self.output_log.track_writes(written.input.name):
                for step in written.ordered_steps:
                    step()
        except Exception as error:
            return self._report_failure(written.input, error)
        written.event.timings["write"] += time.perf_counter() - start_time
        return written.event

    def close_input(self, item: Input) -> RecordReady | None:
        """Complete an input's files, and return a failure if a writer raises."""
        keep = item.name not in self._failed_names
        errors = self._close_writers(item.name, keep)
        return self._report_failure(item, errors[0]) if errors else None

    def close(self) -> None:
        """Drop the open files of the inputs that were interrupted."""
        for name in list(self._open_names):
            for error in self._close_writers(name, keep=False):
                log.warning("Cannot close the outputs of %s: %s", name, describe_write_error(error))

    def _close_writers(self, name: str, keep: bool) -> list[Exception]:
        errors = []
        with self.output_log.track_writes(name):
            for writer in self._writers:
                try:
                    writer.close_input(name, keep)
                except Exception as error:
                    errors.append(error)
        self._open_names.discard(name)
        return errors

    def _report_failure(self, item: Input, error: Exception) -> RecordReady:
        if getattr(error, "errno", None) in _FATAL_ERRNOS:
            raise error
        self._failed_names.add(item.name)
        message = f"Cannot write the outputs of {item.source}: {describe_write_error(error)}"
        return RecordReady.from_error(item.source, message)


def describe_write_error(error: Exception) -> str:
    """Return the cause of a writer's exception, with its type if it is an unexpected one."""
    if is_out_of_memory(error):
        return "there is not enough memory"
    if isinstance(error, OSError | SegrunError):
        return str(error)
    return f"{type(error).__name__}: {error}"
