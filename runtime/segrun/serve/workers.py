"""Queues requests for the threads and processes that answer them. All share one model."""

import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any

import numpy as np
from starlette.responses import Response

from segrun.pipeline.pipeline import Pipeline
from segrun.processes import WorkerDiedError
from segrun.processes.worker import WorkerProcess
from segrun.serve.limits import Limits
from segrun.serve.metrics import Metrics
from segrun.serve.schema import ResponseOptions
from segrun.serve.segmentation import (
    BatchDone,
    Upload,
    UploadEvent,
    process_uploads,
    process_uploads_in_worker,
    report_error,
)


@dataclass(eq=False)
class SegmentTask:
    """One request to /segment, whose body has been read."""

    body: bytes
    content_type: str
    pipeline: Pipeline
    response_options: ResponseOptions
    response: Future[Response] = field(default_factory=Future)

    def to_upload(self) -> Upload:
        # The query's own class is created at run time, so it cannot be pickled.
        values = {
            name: getattr(self.response_options, name) for name in ResponseOptions.model_fields
        }
        return Upload(self.body, self.content_type, ResponseOptions(**values))


class WorkerPool:
    """Runs tasks in order of arrival. A batch takes the tasks that are queued, and never waits."""

    def __init__(
        self,
        default_pipeline: Pipeline,
        limits: Limits,
        metrics: Metrics,
        processes: Sequence[WorkerProcess] = (),
    ) -> None:
        """With `processes`, which `shutdown` closes, each thread hands its batch to one of them."""
        self.limits = limits
        self.metrics = metrics
        self._default_pipeline = default_pipeline
        self._thread_count = len(processes) or default_pipeline.worker_count or 1
        self._processes = processes
        self._idle_processes: SimpleQueue[WorkerProcess] = SimpleQueue()
        for process in processes:
            self._idle_processes.put(process)
        self._executor = ThreadPoolExecutor(self._thread_count, "segserve")
        self._queue: list[SegmentTask] = []
        self._queue_lock = threading.Lock()

    def warm_up(self) -> None:
        """Run a blank image in all threads, since a backend may load more when runs overlap."""
        predictor = self._default_pipeline.predictor
        settings = self._default_pipeline.settings.inference
        channel_count = 3 if predictor.info.channels == 1 else predictor.info.channels
        blank_image = np.zeros((*settings.imgsz, channel_count), np.uint8)
        futures: list[Future[Any]] = [
            self._executor.submit(predictor, [blank_image], settings)
            for _ in range(self._thread_count)
        ]
        futures += [self._executor.submit(self._start_process, each) for each in self._processes]
        for future in futures:
            future.result()

    def submit(self, *tasks: SegmentTask) -> None:
        """Queue `tasks`. Each one's `response` is set when it is done."""
        with self._queue_lock:
            self._queue.extend(tasks)
        for _ in tasks:
            self._executor.submit(self._process_next_batch)

    def cancel(self, task: SegmentTask) -> None:
        """Cancel the response of `task`, unless a worker has started on it."""
        with self._queue_lock:
            if task in self._queue:
                self._queue.remove(task)
                task.response.cancel()

    def shutdown(self) -> None:
        """Finish the queued tasks, and stop the threads and the processes."""
        self._executor.shutdown()
        for process in self._processes:
            process.stop()
        for process in self._processes:
            process.close()

    def _start_process(self, process: WorkerProcess) -> None:
        settings = self._default_pipeline.settings
        list(process.call(process_uploads_in_worker, settings, {}, self.limits))

    def _process_next_batch(self) -> None:
        if tasks := self._dequeue_batch():
            self._process_tasks(tasks)

    def _process_tasks(self, tasks: list[SegmentTask]) -> None:
        try:
            for event in self._generate_events(tasks):
                if isinstance(event, BatchDone):
                    self.metrics.batch_sizes.observe(event.image_count)
                    continue
                if event.result is not None:
                    self.metrics.record_result(event.result)
                tasks[event.index].response.set_result(event.response)
        except Exception as error:
            for index, task in enumerate(tasks):
                if task.response.done():
                    continue
                # Retried alone, so that only an image that crashes its worker fails.
                if isinstance(error, WorkerDiedError) and len(tasks) > 1:
                    self._process_tasks([task])
                else:
                    task.response.set_result(report_error(index, error).response)

    def _generate_events(self, tasks: list[SegmentTask]) -> Generator[UploadEvent, None, None]:
        pipeline = tasks[0].pipeline
        uploads = {index: task.to_upload() for index, task in enumerate(tasks)}
        # The tiles of one image run in parallel threads.
        if not self._processes or pipeline.settings.inference.tile:
            yield from process_uploads(pipeline, uploads, self.limits)
            return
        process = self._idle_processes.get()
        try:
            yield from process.call(
                process_uploads_in_worker, pipeline.settings, uploads, self.limits
            )
        finally:
            self._idle_processes.put(process)

    def _dequeue_batch(self) -> list[SegmentTask]:
        """Remove the oldest task and, up to the batch size, those with the same settings."""
        with self._queue_lock:
            if not self._queue:
                return []
            settings = self._queue[0].pipeline.settings
            matching_tasks = [task for task in self._queue if task.pipeline.settings == settings]
            batch = matching_tasks[: self._default_pipeline.predictor.preferred_batch_size]
            for task in batch:
                self._queue.remove(task)
            return batch
