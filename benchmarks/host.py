"""What a frame costs the host beside a GPU, measured with the network's outputs replayed."""

import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import assets
from benchmarks.peers import WORKERS_DIRECTORY
from benchmarks.report import Table
from segrun.backends import open_session
from segrun.graph.device_processing import TOP_ROW_COUNT
from segrun.processing import Letterbox, Preprocessing, create_input
from segrun.sources.images import read_upright_size

ROUTE_NAMES = {
    "call": "One call on a 1080p array",
    "arrays": "1080p arrays to records",
    "jpegs": "200 JPEGs of 640x480 to records",
    "directory": "1,200 of them, in worker processes",
    "video": "1080p H.264 to records",
    "decoding": "Decoding that video alone",
}
_RECORDED_IMAGE_COUNT = 18
_PASS_COUNT = 3
_CLASS_COLUMNS = slice(4, 84)

type Worker = subprocess.Popen[str]


def get_recording(size: assets.Size, image_count: int) -> Path:
    """Return what a GPU would download for COCO images of `size`: top rows and prototypes."""

    def create(path: Path) -> None:
        session = open_session(assets.get_export(assets.DEFAULT_MODEL), "cpu", threads=1)
        letterbox = Letterbox.fit(size[::-1], (640, 640), stride=32)
        outputs = {"detections": [], "prototypes": []}
        for array_path in assets.get_image_set(image_count, size, 1).timed:
            tensor = create_input([np.load(array_path)], [letterbox], Preprocessing(), (1, 3))
            [detections], [prototypes] = session.run({session.input.name: tensor}).values()
            top_rows = np.argsort(-detections[_CLASS_COLUMNS].max(0))[:TOP_ROW_COUNT]
            outputs["detections"].append(detections[:, top_rows].copy())
            outputs["prototypes"].append(prototypes)
        np.savez(path, metadata=json.dumps(session.metadata), **outputs)

    return assets.get_or_create(f"replay-{image_count}-{assets.format_size(size)}.npz", create)


def get_jpeg_directory(count: int) -> Path:
    """Return a directory with `count` links to the COCO images that are 640x480."""

    def create(path: Path) -> None:
        path.mkdir()
        sources = sorted(assets.COCO_IMAGES.iterdir())
        sources = [source for source in sources if read_upright_size(source) == assets.VGA[::-1]]
        for index, source in enumerate(islice(cycle(sources), count)):
            (path / f"{index:05}.jpg").symlink_to(source)

    return assets.get_or_create(f"vga-images-{count}", create)


def get_inputs(smoke: bool) -> dict[str, Any]:
    """Return the argument of workers/host_worker.py."""
    image_count = 2 if smoke else _RECORDED_IMAGE_COUNT
    return {
        "large_recording": get_recording(assets.FULL_HD, image_count),
        "small_recording": get_recording(assets.VGA, image_count),
        "arrays": assets.get_image_set(image_count, assets.FULL_HD, 1).timed,
        "video": assets.get_video(3 if smoke else 90, assets.FULL_HD),
        "jpegs": get_jpeg_directory(2 if smoke else 200),
        "directory": get_jpeg_directory(2 if smoke else 1200),
        "array_count": 2 if smoke else 180,
        "memory_frame_count": 200 if smoke else 10_000,
    }


@contextmanager
def start_worker(
    inputs: dict[str, Any], core_count: int, script: Path = WORKERS_DIRECTORY / "host_worker.py"
) -> Iterator[Worker]:
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:core_count]))
    command = ["taskset", "-c", cores, sys.executable, script, json.dumps(inputs, default=str)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield process


def run_route(worker: Worker, route: str) -> dict[str, Any]:
    print(route, file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def time_route(workers: list[Worker], route: str, pass_count: int) -> list[float]:
    """Return each worker's median milliseconds per frame. Their records must be equal."""
    passes = [[run_route(worker, route) for worker in workers] for _ in range(pass_count)]
    checksums = {measured["checksum"] for row in passes for measured in row}
    assert len(checksums) == 1, f"The records of {route} differ."
    return [
        statistics.median(measured["milliseconds"] for measured in column)
        for column in zip(*passes, strict=True)
    ]


def measure_host(smoke: bool) -> Table:
    inputs = get_inputs(smoke)
    yield ["Route", "One core", "Two cores", "Speedup"]
    with start_worker(inputs, 1) as one_core, start_worker(inputs, 2) as two_cores:
        for route, name in ROUTE_NAMES.items():
            pass_count = 1 if smoke or route == "directory" else _PASS_COUNT
            slow, fast = time_route([one_core, two_cores], route, pass_count)
            yield [name, f"{slow:.2f} ms", f"{fast:.2f} ms", f"{slow / fast:.2f}x"]


def measure_host_memory(smoke: bool) -> Table:
    inputs = get_inputs(smoke)
    with start_worker(inputs, 2) as worker:
        megabytes = run_route(worker, "memory")["megabytes"]
    yield ["1080p arrays to records", "Peak in the first half", "In the second half"]
    peaks = [f"{half.max():.0f} MB" for half in np.array_split(megabytes, 2)]
    yield [f"{inputs['memory_frame_count']:,} frames", *peaks]
