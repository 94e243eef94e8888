"""Worker processes, which do the host's work and run the network on their parent's device.

This module decides whether to start any, and is cheap to import.
"""

import sys

from segrun.devices import GPU_DEVICE_TYPES
from segrun.errors import SegrunError
from segrun.segmenter import Segmenter

_MIN_PROCESS_COUNT = 2


class WorkerDiedError(SegrunError):
    """A worker process ended during a call."""


def count_worker_processes(model: Segmenter, max_count: int) -> int:
    """Return how many processes should feed `model`, up to `max_count`, or 0 for only threads.

    A network on the CPU fills the cores from threads. The shared memory needs Linux.
    """
    is_gpu = model.device_type in GPU_DEVICE_TYPES
    process_count = min(model.threads, max_count)
    if not is_gpu or process_count < _MIN_PROCESS_COUNT or sys.platform != "linux":
        return 0
    return process_count
