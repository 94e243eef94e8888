"""Runs a source's frames through stages and inference, overlapping the work and keeping order."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import batched, chain

import numpy as np

from segrun.errors import InputError
from segrun.options import PipelineSettings
from segrun.pipeline.parallel import map_ordered
from segrun.pipeline.predict import Predictor
from segrun.pipeline.regions import apply_regions, check_regions, load_roi, restore_from_roi
from segrun.pipeline.tiling import predict_tiled
from segrun.pipeline.transparency import exclude_transparent_pixels
from segrun.result import Result
from segrun.sources import DecodeOptions, Input, Source, read_segments
from segrun.sources.frames import EndOfSource, Frame, InputFailure, SourceEvent
from segrun.sources.samples import to_bgr
from segrun.stages import FrameContext, PropagationStage, StageChain

# Keeps the workers busy while the caller's thread computes flow, or a series of early keyframes.
_QUEUED_KEYFRAME_COUNT = 12


@dataclass(frozen=True)
class FrameResult:
    """A frame and its instances."""

    frame: Frame
    result: Result


type PipelineEvent = FrameResult | InputFailure | EndOfSource


@dataclass(frozen=True)
class _StagedFrame:
    """A frame between the two hooks of its source's stages."""

    stages: StageChain
    context: FrameContext


# Events in source order, of which at most `preferred_batch_size` are frames.
type _Batch = list[_StagedFrame | InputFailure | EndOfSource]


@dataclass(frozen=True)
class Pipeline:
    """A model with the settings of one call. Each `process_` call has its own stages."""

    predictor: Predictor
    settings: PipelineSettings
    thread_count: int
    progress: Callable[[Iterable[Result], int, str], Iterable[Result]] | None = None
    """Wraps the results of an image's tiles. Also receives their count and a label."""
    keeps_images: bool = True
    """If False, each result's `image` is black, and video frames are converted only as needed."""

    @property
    def worker_count(self) -> int:
        """The number of threads that process batches, beside the caller's."""
        return 0 if self.thread_count == 1 else self.thread_count

    def get_decode_options(self, color: str = "bgr") -> DecodeOptions:
        """Return how sources are decoded. Raises `OptionError` unless `color` is bgr or rgb."""
        decoding = self.settings.decoding
        return DecodeOptions(
            color,
            sample_range=decoding.sample_range,
            bands=decoding.bands,
            channels=self.predictor.info.channels,
            every=decoding.every,
            start=decoding.start,
            end=decoding.end,
            thread_count=self.thread_count,
        )

    def process_source(
        self, source: Source, color: str = "bgr"
    ) -> Generator[PipelineEvent, None, None]:
        """Yield a result or a failure for each frame of `source`, and the end of each input."""
        with closing(self._process_segments(source, color)) as segments:
            for events, _ in segments:
                yield from events

    def map_source[Output](
        self,
        function: Callable[[FrameResult], Output],
        source: Source,
        color: str = "bgr",
        uses_workers: bool = True,
    ) -> Generator[Output | InputFailure | EndOfSource, None, None]:
        """Like `process_source`, but apply `function` to each result.

        It runs in worker threads if `uses_workers`, which pays only if it releases the GIL.
        """

        def map_event(event: PipelineEvent) -> Output | InputFailure | EndOfSource:
            return function(event) if isinstance(event, FrameResult) else event

        def count_pixels(event: PipelineEvent) -> int:
            return event.frame.image.pixel_count if isinstance(event, FrameResult) else 0

        with closing(self._process_segments(source, color)) as segments:
            for events, is_serial in segments:
                yield from map_ordered(
                    map_event,
                    events,
                    self.worker_count if uses_workers and not is_serial else 0,
                    count_pixels,
                    needs_worker=lambda event: isinstance(event, FrameResult),
                )

    def process_frames(self, frames: Sequence[Frame]) -> Generator[PipelineEvent, None, None]:
        """Yield a result or a failure for each frame, in order."""
        is_serial = len(frames) == 1 or bool(self.settings.inference.tile)
        return self._process_events(frames, {}, is_serial)

    def process_batch(self, frames: Sequence[Frame]) -> list[FrameResult | InputFailure]:
        """Decode and segment `frames` together in this thread, without stages."""
        return list(map(_create_event, frames, self._infer_frames(frames)))

    def create_stages(self) -> StageChain:
        """Return the stages for a new source."""
        return StageChain(self.settings, self)

    def process_frame(self, frame: Frame, stages: StageChain) -> Result | InputError:
        """Run the next frame of a source through its `stages` and inference, in this thread."""
        context = stages.begin_frame(frame)
        if context.needs_inference:
            context.outcome = self.infer_frame(frame)
        return stages.finish_frame(context)

    def infer_frame(self, frame: Frame) -> Result | InputError:
        """Segment `frame` in this thread, without stages."""
        return self._infer_frames([frame])[0]

    def filter_result(self, result: Result) -> Result:
        """Apply the region options to a result that a stage has computed."""
        return apply_regions(result, self.settings)

    def load_result_image(self, frame: Frame) -> np.ndarray:
        """Return the `image` of a result of `frame`. Raises `InputError`."""
        if self.keeps_images:
            return to_bgr(frame.image.load())
        return np.broadcast_to(np.uint8(0), (*frame.image.load_size(), 3))

    def _process_segments(
        self, source: Source, color: str
    ) -> Generator[tuple[Iterator[PipelineEvent], bool], None, None]:
        """Yield each segment's events, and whether they must be consumed without read-ahead."""
        stages_by_input: dict[Input | None, StageChain] = {}
        with closing(read_segments(source, self.get_decode_options(color))) as segments:
            for segment in segments:
                # Read-ahead would make live frames stale, and tiles already occupy the workers.
                is_serial = (
                    segment.is_live or segment.is_single_array or bool(self.settings.inference.tile)
                )
                events = self._process_events(
                    segment.events, stages_by_input, is_serial, segment.has_ready_event
                )
                with closing(events):
                    yield events, is_serial

    def _process_events(
        self,
        events: Iterable[SourceEvent],
        stages_by_input: dict[Input | None, StageChain],
        is_serial: bool,
        has_ready_event: Callable[[], bool] = lambda: True,
    ) -> Generator[PipelineEvent, None, None]:
        batch_size = 1 if self.settings.inference.tile else self.predictor.preferred_batch_size
        is_propagating = PropagationStage.is_enabled(self.settings)
        staged_events = self._begin_frames(events, stages_by_input)
        batches = map_ordered(
            self._infer_batch,
            _group_into_batches(staged_events, batch_size, has_ready_event),
            0 if is_serial else self.worker_count,
            count_pixels=_count_batch_pixels,
            # Other batches do not count as read-ahead, so that distant keyframes run concurrently.
            needs_worker=lambda batch: any(each.needs_inference for each in _list_contexts(batch)),
            queue_length=self.worker_count + _QUEUED_KEYFRAME_COUNT if is_propagating else None,
        )
        with closing(batches):
            for event in chain.from_iterable(batches):
                if isinstance(event, _StagedFrame):
                    outcome = event.stages.finish_frame(event.context)
                    yield _create_event(event.context.frame, outcome)
                else:
                    yield event

    def _begin_frames(
        self, events: Iterable[SourceEvent], stages_by_input: dict[Input | None, StageChain]
    ) -> Iterator[_StagedFrame | InputFailure | EndOfSource]:
        """Run the stages before inference. All frames without an input form one sequence."""
        for event in events:
            if isinstance(event, Frame):
                if event.input not in stages_by_input:
                    stages_by_input[event.input] = self.create_stages()
                stages = stages_by_input[event.input]
                yield _StagedFrame(stages, stages.begin_frame(event))
            else:
                if isinstance(event, EndOfSource):
                    stages_by_input.pop(event.input, None)
                yield event

    def _infer_batch(self, batch: _Batch) -> _Batch:
        """Set the outcome of each frame that needs inference."""
        contexts = [context for context in _list_contexts(batch) if context.needs_inference]
        if contexts:
            outcomes = self._infer_frames([context.frame for context in contexts])
            for context, outcome in zip(contexts, outcomes, strict=True):
                context.outcome = outcome
        return batch

    def _infer_frames(self, frames: Sequence[Frame]) -> list[Result | InputError]:
        """Convert and segment `frames`. It keeps no state, so they may be of any sources."""
        start_time = time.perf_counter()
        images: dict[int, np.ndarray] = {}
        sizes: dict[int, tuple[int, int]] = {}
        outcomes: dict[int, Result | InputError] = {}
        for index, frame in enumerate(frames):
            try:
                images[index], sizes[index] = self._load_input(frame)
            except InputError as error:
                outcomes[index] = error
        convert_seconds = (time.perf_counter() - start_time) / max(len(frames), 1)

        predictions = self._predict_images(list(images.values()), list(sizes.values()))
        for index, prediction in zip(images, predictions, strict=True):
            if isinstance(prediction, Result):
                prediction = restore_from_roi(prediction, frames[index], self.settings.inference)
                is_transparent = frames[index].image.load_transparency()
                prediction = exclude_transparent_pixels(prediction, is_transparent)
                prediction = apply_regions(prediction, self.settings)
            outcomes[index] = self._add_frame_details(prediction, frames[index], convert_seconds)
        return [outcomes[index] for index in range(len(frames))]

    def _load_input(self, frame: Frame) -> tuple[np.ndarray, tuple[int, int]]:
        """Return what the model sees of `frame`, or only its sampled rows, and its full size."""
        settings = self.settings.inference
        check_regions(frame, settings)
        has_roi = settings.regions is not None and settings.regions.roi is not None
        if frame.image.convert_rows and not (self.keeps_images or has_roi or settings.tile):
            size = frame.image.load_size()
            if (rows := self.predictor.find_sampled_rows(size, settings)) is not None:
                return frame.image.convert_rows(rows), size
        image = load_roi(frame, settings)
        return image, image.shape[:2]

    def _add_frame_details(
        self, prediction: Result | InputError, frame: Frame, convert_seconds: float
    ) -> Result | InputError:
        if isinstance(prediction, InputError):
            return InputError(f"Cannot use {frame.source or 'the image'}: {prediction}")
        return replace(
            prediction,
            image=self.load_result_image(frame),
            source=frame.source,
            frame=frame.index,
            time=frame.time,
            gap=frame.live.gap_seconds if frame.live else None,
            timings={"decode": frame.image.read_seconds + convert_seconds, **prediction.timings},
        )

    def _predict_images(
        self, images: list[np.ndarray], sizes: list[tuple[int, int]]
    ) -> Iterable[Result | InputError]:
        if self.settings.inference.tile:
            return map(self._predict_tiled_image, images)
        return self.predictor(images, self.settings.inference, sizes)

    def _predict_tiled_image(self, image: np.ndarray) -> Result | InputError:
        try:
            result = predict_tiled(self._predict_tiles, image, self.settings.inference)
        except InputError as error:
            return error
        # A blank image has no tile that could supply the class names.
        return replace(result, names=result.names or self.predictor.info.names)

    def _predict_tiles(self, tiles: list[np.ndarray]) -> Iterable[Result]:
        batch_results = map_ordered(
            lambda batch: self.predictor(list(batch), self.settings.inference),
            batched(tiles, self.predictor.preferred_batch_size),
            self.worker_count,
        )
        results = chain.from_iterable(batch_results)
        return self.progress(results, len(tiles), "tiles") if self.progress else results


def _group_into_batches(
    events: Iterable[_StagedFrame | InputFailure | EndOfSource],
    batch_size: int,
    has_ready_event: Callable[[], bool],
) -> Iterator[_Batch]:
    """Yield a batch once it has `batch_size` frames, or would have to wait for a camera."""
    batch: _Batch = []
    frame_count = 0
    for event in events:
        batch.append(event)
        if isinstance(event, _StagedFrame):
            frame_count += 1
        if frame_count in (0, batch_size) or not has_ready_event():
            yield batch
            batch = []
            frame_count = 0
    if batch:
        yield batch


def _list_contexts(batch: _Batch) -> list[FrameContext]:
    return [event.context for event in batch if isinstance(event, _StagedFrame)]


def _count_batch_pixels(batch: _Batch) -> int:
    return sum(context.frame.image.pixel_count for context in _list_contexts(batch))


def _create_event(frame: Frame, outcome: Result | InputError) -> FrameResult | InputFailure:
    if isinstance(outcome, InputError):
        return InputFailure(frame.input, outcome)
    return FrameResult(frame, outcome)
