"""Times segrun's routes around a replayed network."""

import json
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
from replay_session import ReplaySession

from segrun import Segmenter
from segrun.job.events import RecordReady
from segrun.job.processes import process_locally
from segrun.job.processor import InputProcessor
from segrun.outputs import WriterOptions
from segrun.sources import find_inputs

_MEMORY_INTERVAL_FRAMES = 100

# Returns the records of one pass over a route's inputs, or results if it makes no records.
type Route = Callable[[], Iterable[object]]


def create_routes(inputs: dict[str, Any]) -> dict[str, Route]:
    large_model = Segmenter(ReplaySession(Path(inputs["large_recording"])))
    small_model = Segmenter(ReplaySession(Path(inputs["small_recording"])))
    arrays = [np.load(path) for path in inputs["arrays"]]
    processor = InputProcessor({}, Path(), (), WriterOptions())

    def run_command(model: Segmenter, source: str) -> Iterator[object]:
        events = process_locally(model, processor, list(find_inputs(source)))
        return (event.record for event in events if isinstance(event, RecordReady))

    def decode_video() -> Iterator[object]:
        with av.open(inputs["video"]) as container:
            container.streams.video[0].codec_context.thread_type = "FRAME"
            yield from container.decode(video=0)

    def stream_arrays(frame_count: int) -> Iterator[object]:
        frames = list(islice(cycle(arrays), frame_count))
        return (result.to_dict() for result in large_model.stream(frames))

    return {
        "video": lambda: run_command(large_model, inputs["video"]),
        "decoding": decode_video,
        "jpegs": lambda: run_command(small_model, inputs["jpegs"]),
        "directory": lambda: run_command(small_model, inputs["directory"]),
        "arrays": lambda: stream_arrays(inputs["array_count"]),
        "call": lambda: map(large_model, islice(cycle(arrays), inputs["array_count"])),
        "memory": lambda: stream_arrays(inputs["memory_frame_count"]),
    }


def serve_routes(routes: dict[str, Route]) -> None:
    """For each route's name on standard input, print the measurements of one pass as JSON."""
    for line in sys.stdin:
        checksum = 0
        resident_pages = []
        frame_count = 0
        start_time = time.perf_counter()
        for output in routes[line.strip()]():
            if isinstance(output, dict):
                checksum = zlib.crc32(json.dumps(output).encode(), checksum)
            if frame_count % _MEMORY_INTERVAL_FRAMES == 0:
                resident_pages.append(int(Path("/proc/self/statm").read_text().split()[1]))
            frame_count += 1
        measurements = {
            "milliseconds": 1000 * (time.perf_counter() - start_time) / frame_count,
            "checksum": checksum,
            "megabytes": [count * os.sysconf("SC_PAGE_SIZE") / 1e6 for count in resident_pages],
        }
        print(json.dumps(measurements), flush=True)


if __name__ == "__main__":
    serve_routes(create_routes(json.loads(sys.argv[1])))
