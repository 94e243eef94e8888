"""The entry point of every worker script: `SCRIPT COMMAND OPTIONS_AS_JSON`."""

import json
import os
import sys
import time
from collections.abc import Callable

import numpy as np

# Segments a BGR image, and returns the instance count.
type SegmentFunction = Callable[[np.ndarray], int]
type StreamFunction = Callable[[list[np.ndarray]], int]


def dispatch_command(*commands: Callable[..., object]) -> None:
    """Call the function that the command line names, with its options as keyword arguments."""
    name, options = sys.argv[1:]
    {command.__name__: command for command in commands}[name](**json.loads(options))


def serve_timing_requests(create_segmenter: Callable[[], SegmentFunction]) -> None:
    """For each line of .npy paths on standard input, print [seconds, instance count]."""

    def create_stream() -> StreamFunction:
        segment = create_segmenter()
        return lambda images: sum(map(segment, images))

    serve_stream_requests(create_stream)


def serve_stream_requests(create_stream: Callable[[], StreamFunction]) -> None:
    """As `serve_timing_requests`, for a function that takes all images of a request at once."""
    # The libraries print to standard output, so redirect it and respond on a duplicate.
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    segment_all = create_stream()
    for line in sys.stdin:
        paths = json.loads(line)
        arrays = {path: np.load(path) for path in set(paths)}
        images = [arrays[path] for path in paths]
        start_time = time.perf_counter()
        instance_count = segment_all(images)
        seconds = time.perf_counter() - start_time
        print(json.dumps([seconds, instance_count]), file=responses, flush=True)
