"""Copies a caller's array in another thread, while the model reads the original."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from segrun.options import MAX_PIXELS
from segrun.sources.samples import DecodeOptions

# A smaller image is copied in less time than a thread takes to start.
_MIN_PIXELS = 1_000_000


def can_copy_in_background(image: object, options: DecodeOptions) -> bool:
    """Return whether `image` is a large array that decoding would only copy."""
    return (
        type(image) is np.ndarray
        and image.dtype == np.uint8
        and image.shape[2:] == (3,)
        and image.flags.c_contiguous
        and _MIN_PIXELS <= image.shape[0] * image.shape[1] <= MAX_PIXELS
        and options.color == "bgr"
        and options.has_default_conversion
        and options.thread_count != 1
    )


@contextmanager
def copy_in_background(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a new array, which equals `array` once the block has ended."""
    # Allocated in this thread, whose heap can reuse the memory of the previous copy.
    copy = np.empty_like(array)
    thread = threading.Thread(target=np.copyto, args=(copy, array), name="segrun-copy")
    thread.start()
    try:
        yield copy
    finally:
        thread.join()
