"""Times workers in alternating batches, so that a drift in the machine's speed affects all."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import IO, Any

import numpy as np

from benchmarks.assets import ImageSet
from benchmarks.peers import (
    MAX_LOG_CHARACTERS,
    OFFLINE_VARIABLES,
    build_worker_command,
    run_offline,
)

BATCH_SIZE = 6
# Thread pools spin for some time after their last task.
IDLE_DELAY_SECONDS = 0.1

# `library`, and the arguments of that worker's `create_segmenter`.
type WorkerConfig = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    ms_per_image: float
    instances_per_image: float
    batch_seconds: np.ndarray


@dataclass(frozen=True)
class Worker:
    process: subprocess.Popen[str]
    log_file: IO[str]

    def time_batch(self, paths: list[Path]) -> tuple[float, int]:
        """Return the seconds and the instance count for the arrays at `paths`."""
        time.sleep(IDLE_DELAY_SECONDS)
        print(json.dumps(paths, default=str), file=self.process.stdin, flush=True)
        response = self.process.stdout.readline()
        if not response:
            self.log_file.seek(0)
            log = self.log_file.read()[-MAX_LOG_CHARACTERS:]
            raise RuntimeError(f"{self.process.args} failed:\n{log}")
        return tuple(json.loads(response))


@contextmanager
def start_workers(configs: dict[str, WorkerConfig]) -> Iterator[dict[str, Worker]]:
    """Start one process for each configuration. They exit when the block ends."""
    with ExitStack() as stack:
        workers = {}
        for name, config in configs.items():
            log_file = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(
                build_worker_command(function_name="time_images", **config),
                env=os.environ | OFFLINE_VARIABLES,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                text=True,
            )
            workers[name] = Worker(stack.enter_context(process), log_file)
        yield workers


def run_benchmark(workers: dict[str, Worker], images: ImageSet) -> dict[str, Timing]:
    """Time each worker on each image once, so that no cache of an earlier call helps it."""
    for worker in workers.values():
        worker.time_batch(images.warm_up)
    responses = {name: [] for name in workers}
    for batch in batched(images.timed, BATCH_SIZE):
        for name, worker in workers.items():
            responses[name].append(worker.time_batch(list(batch)))
    timings = {}
    for name, rows in responses.items():
        batch_seconds, instance_counts = np.transpose(rows)
        timings[name] = Timing(
            ms_per_image=1000 * batch_seconds.sum() / len(images.timed),
            instances_per_image=instance_counts.sum() / len(images.timed),
            batch_seconds=batch_seconds,
        )
    return timings


@dataclass(frozen=True)
class ResourceUsage:
    seconds: float
    peak_megabytes: float


def measure_command(command: list[Any]) -> ResourceUsage:
    """Run `command` in an empty directory. The memory is that of its largest process."""
    with tempfile.TemporaryDirectory() as directory:
        report_path = Path(directory, ".peak-kibibytes")
        start_time = time.perf_counter()
        # GNU time is a small parent, and a child's peak memory starts at its parent's.
        run_offline(["/usr/bin/time", "-f", "%M", "-o", report_path, *command], Path(directory))
        seconds = time.perf_counter() - start_time
        return ResourceUsage(seconds, int(report_path.read_text()) * 1024 / 1e6)


def compare_commands(commands: list[list[Any]], repeat_count: int) -> list[ResourceUsage]:
    """Run the commands alternately. Return the median time and the peak memory of each."""
    rounds = [list(map(measure_command, commands)) for _ in range(repeat_count)]
    return [
        ResourceUsage(
            seconds=statistics.median(usage.seconds for usage in usages),
            peak_megabytes=max(usage.peak_megabytes for usage in usages),
        )
        for usages in zip(*rounds, strict=True)
    ]
