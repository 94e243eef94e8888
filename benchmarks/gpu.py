"""The library against ultralytics on an NVIDIA GPU, in FP16: single calls, and a stream."""

from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from benchmarks import assets
from benchmarks.configurations import configure_peer, configure_segrun, select_fastest
from benchmarks.report import Table, format_speedup
from benchmarks.timing import Timing, Worker, WorkerConfig, start_workers

_SIZES = (assets.VGA, assets.FULL_HD)
_DISTINCT_IMAGE_COUNT = 16
_IMAGES_PER_ROUND = {"One call": 32, "Stream": 256}
_ROUND_COUNT = 5
_PEER_BATCH_SIZE = 32


def _configure_workers(model_name: str) -> dict[tuple[str, str], WorkerConfig]:
    """Return the workers by (mode, name)."""
    checkpoint = assets.get_checkpoint(model_name)
    segrun = configure_segrun(model_name, "fp16", device="cuda")
    eager = configure_peer(model_name, checkpoint, device="0", quantize=16)
    compiled = eager | {"compile": "reduce-overhead"}
    batched = {"is_stream": True, "batch": _PEER_BATCH_SIZE}
    return {
        ("One call", "segrun"): segrun,
        ("One call", "PyTorch"): eager,
        ("One call", "PyTorch, compiled"): compiled,
        ("Stream", "segrun"): segrun | {"is_stream": True},
        ("Stream", "PyTorch, batch 32"): eager | batched,
        ("Stream", "PyTorch, compiled, batch 32"): compiled | batched,
    }


def _time_rounds(
    workers: dict[str, Worker], paths: list[Path], round_count: int
) -> dict[str, Timing]:
    responses = {name: [] for name in workers}
    for _ in range(round_count):
        for name, worker in workers.items():
            responses[name].append(worker.time_batch(paths))
    timings = {}
    for name, rows in responses.items():
        seconds, instance_counts = np.transpose(rows)
        timings[name] = Timing(
            1000 * seconds.mean() / len(paths), instance_counts.mean() / len(paths), seconds
        )
    return timings


def measure_gpu(smoke: bool) -> Table:
    yield ["Mode", "Image", "Instances", "segrun, ms", "Peer, ms", "Peer's fastest", "Speedup"]
    configs = _configure_workers(assets.DEFAULT_MODEL)
    for size in _SIZES[-1:] if smoke else _SIZES:
        images = assets.get_image_set(_DISTINCT_IMAGE_COUNT, size, warm_up_count=1).timed
        paths = {mode: list(islice(cycle(images), n)) for mode, n in _IMAGES_PER_ROUND.items()}
        # New processes for each size, because a compiled model is specialized to its first shape.
        with start_workers(configs) as workers, ThreadPoolExecutor(len(workers)) as pool:
            for _ in range(2):  # The warm-up compiles and captures, in all workers at once.
                futures = [
                    pool.submit(w.time_batch, paths[mode]) for (mode, _), w in workers.items()
                ]
                for future in futures:
                    future.result()
            for mode in _IMAGES_PER_ROUND:
                selected = {name: worker for (m, name), worker in workers.items() if m == mode}
                timings = _time_rounds(selected, paths[mode], 1 if smoke else _ROUND_COUNT)
                segrun = timings.pop("segrun")
                fastest = select_fastest(timings, segrun)
                yield [
                    mode,
                    assets.format_size(size),
                    f"{segrun.instances_per_image:.1f}",
                    f"{segrun.ms_per_image:.2f}",
                    f"{timings[fastest].ms_per_image:.2f}",
                    fastest,
                    format_speedup(timings[fastest], segrun),
                ]
