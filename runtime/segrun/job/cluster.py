"""Distributes a run over a Ray cluster whose machines share the output directory and local inputs.

Each worker is an actor, so its model stays loaded on the GPU that Ray reserved for it.
"""

import heapq
import logging
import math
import os
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segrun.backends import get_metadata_path
from segrun.errors import SegrunError
from segrun.job.events import RecordReady, RunEvent
from segrun.job.output_log import OutputLog
from segrun.job.processor import InputProcessor
from segrun.segmenter import Segmenter
from segrun.sources import Input
from segrun.system import import_optional

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

log = logging.getLogger(__name__)

_IMAGES_PER_BATCH = 8
_MAX_RETRIES = 3
_BUFFERED_BATCHES_PER_WORKER = 4
_SCALE_UP_TIMEOUT_SECONDS = 900
_POLL_INTERVAL_SECONDS = 1
# Ray rounds fractional resources to multiples of 1 / 10,000.
_RESOURCE_UNITS = 10_000


@dataclass(frozen=True)
class WorkerSpec:
    """What each worker loads and reserves. `workers_per_gpu` is None if it needs no GPU."""

    model_path: Path
    device: str
    threads: int
    workers_per_gpu: int | None

    @property
    def resources(self) -> dict[str, float]:
        """The amounts that one worker reserves, by Ray's resource name."""
        if self.workers_per_gpu is None:
            return {"CPU": self.threads}
        gpu_fraction = _RESOURCE_UNITS // self.workers_per_gpu / _RESOURCE_UNITS
        return {"CPU": self.threads, "GPU": gpu_fraction}


class ClusterWorker:
    """The actor: one process with one loaded model."""

    def load_model(
        self,
        spec: WorkerSpec,
        model_files: dict[str, bytes],
        processor: InputProcessor,
        working_directory: Path,
    ) -> None:
        """Load the model. This is not the constructor, whose exceptions Ray would not pass on."""
        with suppress(OSError):  # Only relative paths need it, and each then fails with its name.
            os.chdir(working_directory)
        self._processor = processor
        self._output_log = OutputLog(processor.output_directory)
        with tempfile.TemporaryDirectory() as directory:
            for name, content in model_files.items():
                Path(directory, name).write_bytes(content)
            self._model = Segmenter(
                Path(directory, spec.model_path.name), spec.device, spec.threads
            )

    def process_batch(self, inputs: list[Input]) -> list[RunEvent]:
        """Process `inputs`, and return their events."""
        return list(self._processor.process_inputs(self._model, inputs, self._output_log))


@dataclass(frozen=True, order=True)
class _Batch:
    """Consecutive inputs, of which the first has the index `start` in the run."""

    start: int
    inputs: list[Input] = field(compare=False)
    retry_count: int = field(default=0, compare=False)


def process_on_cluster(
    address: str, spec: WorkerSpec, processor: InputProcessor, inputs: list[Input]
) -> Generator[RunEvent, None, None]:
    """Yield the events of `processor.process_inputs`, in the same order, from a cluster's workers.

    Raises:
        SegrunError: The cluster is unreachable, or cannot start a worker.
    """
    ray = import_optional("ray", "ray")
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise SegrunError(f"Cannot reach the Ray cluster at {address}: {error}") from error
    try:
        yield from _WorkerPool(spec, processor, inputs).generate_events()
    finally:
        ray.shutdown()  # This also ends the actors.


def _split_into_batches(inputs: list[Input]) -> Iterator[_Batch]:
    start = 0
    for is_video, group in groupby(inputs, lambda item: item.input_type == "video"):
        for members in batched(group, 1 if is_video else _IMAGES_PER_BATCH):
            yield _Batch(start, list(members))
            start += len(members)


class _WorkerPool:
    """Assigns batches to idle actors, and replaces actors that die.

    While batches are queued, it requests more actors than the cluster can place. That unmet
    demand is what makes Ray's autoscaler add machines.
    """

    def __init__(self, spec: WorkerSpec, processor: InputProcessor, inputs: list[Input]) -> None:
        self._ray = import_optional("ray", "ray")
        self._spec = spec
        self._processor = processor
        self._input_count = len(inputs)
        paths = (spec.model_path, get_metadata_path(spec.model_path))
        self._model_files = self._ray.put(
            {path.name: path.read_bytes() for path in paths if path.exists()}
        )
        self._actor_class = self._ray.remote(
            num_cpus=spec.threads, num_gpus=spec.resources.get("GPU", 0)
        )(ClusterWorker)
        self._queue = list(_split_into_batches(inputs))  # A heap; sorted lists are heaps.
        self._starting: dict[ObjectRef[Any], ActorHandle[Any]] = {}
        self._idle: list[ActorHandle[Any]] = []
        self._running: dict[ObjectRef[Any], tuple[ActorHandle[Any], _Batch]] = {}
        self._completed: dict[int, tuple[_Batch, list[RunEvent]]] = {}
        self._next_index = 0
        self._startup_failure_count = 0
        self._scale_up_deadline: float | None = None

    def generate_events(self) -> Iterator[RunEvent]:
        self._request_workers(self._count_worker_slots())
        while self._next_index < self._input_count:
            self._dispatch_batches()
            if self._next_index in self._completed:
                batch, events = self._completed.pop(self._next_index)
                self._next_index += len(batch.inputs)
                yield from events
                continue
            self._request_workers(max(len(self._idle) + len(self._running), 1))
            self._check_capacity()
            self._collect_results()

    def _count_worker_slots(self) -> int:
        """Return how many workers the cluster's current machines can hold."""
        return sum(
            min(
                math.floor(node["Resources"].get(name, 0) / amount)
                for name, amount in self._spec.resources.items()
            )
            for node in self._ray.nodes()
            if node["Alive"]
        )

    def _request_workers(self, starting_count: int) -> None:
        """Create actors until `starting_count` are starting, but no more than there is work for."""
        while len(self._starting) < min(starting_count, len(self._queue) - len(self._idle)):
            actor = self._actor_class.remote()
            loaded = actor.load_model.remote(
                self._spec, self._model_files, self._processor, Path.cwd()
            )
            self._starting[loaded] = actor

    def _check_capacity(self) -> None:
        if self._idle or self._running or self._count_worker_slots():
            self._scale_up_deadline = None
            return
        message = (
            f"No machine of the cluster has the resources of one worker, {self._spec.resources}"
        )
        if self._scale_up_deadline is None:
            self._scale_up_deadline = time.monotonic() + _SCALE_UP_TIMEOUT_SECONDS
            log.warning("%s. Waiting up to %d s for one.", message, _SCALE_UP_TIMEOUT_SECONDS)
        elif time.monotonic() > self._scale_up_deadline:
            raise SegrunError(f"{message}, and none was added in {_SCALE_UP_TIMEOUT_SECONDS} s.")

    def _dispatch_batches(self) -> None:
        # Results wait in memory for all earlier inputs, so their number is bounded.
        max_buffered = _BUFFERED_BATCHES_PER_WORKER * (len(self._idle) + len(self._running))
        while self._idle and self._queue:
            if len(self._completed) >= max_buffered and self._queue[0].start != self._next_index:
                return
            batch = heapq.heappop(self._queue)
            actor = self._idle.pop()
            self._running[actor.process_batch.remote(batch.inputs)] = (actor, batch)

    def _collect_results(self) -> None:
        references = [*self._starting, *self._running]
        ready, _ = self._ray.wait(references, timeout=_POLL_INTERVAL_SECONDS)
        for reference in ready:
            try:
                events = self._ray.get(reference)
            except self._ray.exceptions.RayTaskError as error:
                raise error.cause from None
            except self._ray.exceptions.RayError as error:
                self._handle_lost_worker(reference, type(error).__name__)
                continue
            if reference in self._starting:
                actor = self._starting.pop(reference)
                self._startup_failure_count = 0
            else:
                actor, batch = self._running.pop(reference)
                self._completed[batch.start] = (batch, events)
            self._idle.append(actor)

    def _handle_lost_worker(self, reference: "ObjectRef[Any]", cause: str) -> None:
        if reference in self._starting:
            self._ray.kill(self._starting.pop(reference))
            self._startup_failure_count += 1
            if self._startup_failure_count > _MAX_RETRIES and not (self._idle or self._running):
                raise SegrunError(
                    f"{self._startup_failure_count} workers died while loading the model ({cause})."
                )
            return
        actor, batch = self._running.pop(reference)
        self._ray.kill(actor)
        # Retried one by one, so that an input that crashes its worker fails alone.
        for index, item in enumerate(batch.inputs, batch.start):
            retry = _Batch(index, [item], batch.retry_count + 1)
            if batch.retry_count < _MAX_RETRIES:
                heapq.heappush(self._queue, retry)
                continue
            reason = f"its worker died {retry.retry_count} times ({cause})"
            message = f"Cannot process {item.source}: {reason}."
            self._completed[index] = (retry, [RecordReady.from_error(item.source, message)])
