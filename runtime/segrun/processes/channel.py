"""The connection between a worker process and its parent."""

import ctypes
import mmap
import os
import pickle
import threading
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from segrun.processing import round_up

_ALIGNMENT_BYTES = 64
_MFD_CLOEXEC = 1


def create_memory_file() -> int:
    """Return the descriptor of a file in memory, outside a container's 64 MB of /dev/shm."""
    # Portable builds of Python lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"segrun", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class MessageType(Enum):
    """What a worker sends. The parent replies to the first three with `VALUE` or `ERROR`."""

    INFER = auto()
    EXECUTE = auto()
    PLAN_BATCHES = auto()
    LOG = auto()
    VALUE = auto()
    ERROR = auto()
    END = auto()


class Channel:
    """Sends pickles through a socket, and large arrays through a file in shared memory.

    It owns both descriptors. `send` and `receive` raise `OSError` or `EOFError` once the other
    process has ended.
    """

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self._connection = Connection(socket_descriptor)
        self._memory_file = os.fdopen(memory_descriptor, "r+b", buffering=0)
        self._memory = np.empty(0, np.uint8)
        self._send_lock = threading.Lock()

    def send(self, message: object, share_arrays: bool = False) -> None:
        """With `share_arrays`, the receiver gets views, valid until either side shares again."""
        buffers: list[pickle.PickleBuffer] = []
        callback = buffers.append if share_arrays else None
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=callback)
        sizes = [buffer.raw().nbytes for buffer in buffers]
        for view, buffer in zip(self._map_views(sizes), buffers, strict=True):
            # Unlike a memoryview, NumPy releases the GIL while it copies.
            np.copyto(view, np.frombuffer(buffer.raw(), np.uint8))
        with self._send_lock:
            self._connection.send((data, sizes))

    def receive(self) -> Any:
        data, sizes = self._connection.recv()
        return pickle.loads(data, buffers=self._map_views(sizes))

    def close(self) -> None:
        self._connection.close()
        self._memory_file.close()
        self._memory = np.empty(0, np.uint8)

    def _map_views(self, sizes: list[int]) -> list[np.ndarray]:
        """Return consecutive uint8 views of `sizes` bytes. The file grows to hold them."""
        offsets = [0]
        for size in sizes:
            offsets.append(round_up(offsets[-1] + size, _ALIGNMENT_BYTES))
        total_size = offsets.pop()
        if total_size > len(self._memory):
            descriptor = self._memory_file.fileno()
            if total_size > os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, total_size)
            self._memory = np.frombuffer(mmap.mmap(descriptor, total_size), np.uint8)
        return [
            self._memory[start : start + size] for start, size in zip(offsets, sizes, strict=True)
        ]
