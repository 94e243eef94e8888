"""Controls when glibc returns freed memory to the operating system."""

import ctypes
import platform

import numpy as np

# Just under the 32 MiB up to which glibc adapts its thresholds.
_MAX_RETAINED_BLOCK_BYTES = 31 * 2**20


def retain_freed_memory() -> None:
    """Let the next frame reuse freed buffers, which saves 1 to 6 ms of page faults at 1080p.

    Once glibc has unmapped a block, it takes smaller ones from its heaps, and lets each heap keep
    twice that size free. Unlike `mallopt`, this respects the thresholds that a program has set.
    """
    np.empty(_MAX_RETAINED_BLOCK_BYTES, np.uint8)


def release_freed_memory() -> None:
    """glibc keeps freed blocks in the middle of its heap, where large arrays never reuse them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
