"""Fuzzes `Mask.from_rle`: it must refuse with `InputError`, or give pycocotools' mask.

Needs atheris. Run: python -m tests.fuzz.rle -max_total_time=600 -rss_limit_mb=2048
"""

import contextlib
import json
import sys

import atheris
import numpy as np
from pycocotools import mask as coco

from segrun import InputError, Mask
from segrun.masks import rle


def generate_rle(provider):
    """An RLE with one part fuzzed. Chance alone seldom makes counts add up, so most start good."""
    size = [
        provider.ConsumeIntInRange(1, provider.PickValueInList([4, 99, 2**15, 2**29])) for _ in "hw"
    ]
    counts = [provider.ConsumeIntInRange(0, 255) for _ in range(provider.ConsumeIntInRange(0, 9))]
    encoded = {"size": size, "counts": [*counts, size[0] * size[1] - sum(counts)]}
    part, start, length = (provider.ConsumeIntInRange(0, n) for n in (4, 20, 3))
    data = provider.ConsumeBytes(provider.remaining_bytes())
    if part < 2:
        with contextlib.suppress(ValueError, RecursionError):
            encoded[("size", "counts")[part]] = json.loads(data)
    elif 0 <= encoded["counts"][-1] < 2**31:
        text = coco.frPyObjects(encoded, *size)["counts"]
        text = text[:start] + data + text[start + length :]
        encoded["counts"] = text if part == 2 else text.decode("latin-1")
    return encoded


def check_input(data):
    encoded = generate_rle(atheris.FuzzedDataProvider(data))
    try:
        mask = Mask.from_rle(encoded)
    except InputError:
        return
    assert Mask.from_rle(mask.rle()).area == mask.area
    height, width = encoded["size"] = mask.image_size
    if height * width < 10**6:
        if isinstance(encoded["counts"], list):
            encoded = coco.frPyObjects(encoded, height, width)
        # Not ==, because atheris never frees the result of a comparison that it watches.
        assert np.array_equal(mask.dense(), coco.decode(encoded))


if __name__ == "__main__":
    for function in (
        generate_rle,
        check_input,
        rle.decode,
        rle._is_count_list,
        rle._decompress_counts,
        rle._convert_to_runs,
    ):
        atheris.instrument_func(function)
    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()
