"""Times segrun's library."""

from typing import Any

import numpy as np
from worker_loop import (
    SegmentFunction,
    StreamFunction,
    dispatch_command,
    serve_stream_requests,
    serve_timing_requests,
)

from segrun import Segmenter

# Masks are lazy, so each output type requests its values.
OUTPUT_READERS = {
    "masks": lambda result: [mask.pixels for mask in result.masks],
    "dense": lambda result: result.masks.dense(),
    "polygons": lambda result: result.masks.xy,
    "overlay": lambda result: result.plot(),
}


def create_segmenter(
    model: str, output_type: str = "masks", device: str = "cpu", **options: Any
) -> SegmentFunction:
    segmenter = Segmenter(model, device)
    read_output = OUTPUT_READERS[output_type]

    def segment(image: np.ndarray) -> int:
        result = segmenter(image, **options)
        read_output(result)
        return len(result)

    return segment


def create_stream(model: str, device: str, **options: Any) -> StreamFunction:
    segmenter = Segmenter(model, device)

    def segment_all(images: list[np.ndarray]) -> int:
        results = segmenter.stream(images, **options)
        return sum(len(OUTPUT_READERS["masks"](result)) for result in results)

    return segment_all


def time_images(is_stream: bool = False, **options: Any) -> None:
    if is_stream:
        serve_stream_requests(lambda: create_stream(**options))
    else:
        serve_timing_requests(lambda: create_segmenter(**options))


if __name__ == "__main__":
    dispatch_command(time_images)
