"""A CUDA stream, with its memory and its graphs. Each resource is freed with its last reference."""

import ctypes
import math
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from segrun.backends.cuda.driver import check_status, import_driver


class Handle:
    """Owns a resource of the driver. `int(handle)` is its address."""

    def __init__(self, value: Any, release: Callable[[Any], object]) -> None:
        self.value = value
        # At exit the driver releases everything itself.
        weakref.finalize(self, release, value).atexit = False

    def __int__(self) -> int:
        return int(self.value)


class CudaStream:
    """A non-blocking stream in the primary context of GPU `index`, which other libraries share."""

    def __init__(self, index: int) -> None:
        self._driver = driver = import_driver()
        device = check_status(driver.cuDeviceGet(index))
        self._context = check_status(driver.cuDevicePrimaryCtxRetain(device))
        self.activate_context()
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
        self.handle = self._create_handle(driver.cuStreamCreate(flags), driver.cuStreamDestroy)

    def activate_context(self) -> None:
        """Make this GPU the current one of the calling thread."""
        check_status(self._driver.cuCtxSetCurrent(self._context))

    def allocate_on_device(self, shape: tuple[int, ...], dtype: np.dtype) -> Handle:
        self.activate_context()
        byte_count = max(math.prod(shape) * dtype.itemsize, 1)
        return self._create_handle(self._driver.cuMemAlloc(byte_count), self._driver.cuMemFree)

    def allocate_pinned(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Return an array in page-locked host memory, which the GPU copies without staging."""
        self.activate_context()
        byte_count = math.prod(shape) * dtype.itemsize
        allocation = self._driver.cuMemAllocHost(max(byte_count, 1))
        handle = self._create_handle(allocation, self._driver.cuMemFreeHost)
        buffer = (ctypes.c_byte * byte_count).from_address(int(handle))
        buffer.handle = handle  # type: ignore[attr-defined]  # Every view keeps the memory alive.
        return np.frombuffer(buffer, dtype).reshape(shape)

    def upload(self, target: Handle, source: np.ndarray) -> None:
        """Enqueue a copy from the pinned array `source`."""
        arguments = target.value, source.ctypes.data, source.nbytes, self.handle.value
        check_status(self._driver.cuMemcpyHtoDAsync(*arguments))

    def download(self, target: np.ndarray, source: Handle) -> None:
        """Enqueue a copy to the pinned array `target`."""
        arguments = target.ctypes.data, source.value, target.nbytes, self.handle.value
        check_status(self._driver.cuMemcpyDtoHAsync(*arguments))

    def synchronize(self) -> None:
        check_status(self._driver.cuStreamSynchronize(self.handle.value))

    def capture_graph(self, enqueue: Callable[[], bool]) -> Handle | None:
        """Return the work that `enqueue` submits as a graph, or None if it cannot be captured."""
        driver = self._driver
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        check_status(driver.cuStreamBeginCapture(self.handle.value, mode))
        try:
            is_enqueued = enqueue()
        finally:
            status, graph = driver.cuStreamEndCapture(self.handle.value)
        if int(status):
            return None
        try:
            if not is_enqueued:
                return None
            return self._create_handle(
                driver.cuGraphInstantiate(graph, 0), driver.cuGraphExecDestroy
            )
        finally:
            driver.cuGraphDestroy(graph)

    def launch_graph(self, graph: Handle) -> None:
        check_status(self._driver.cuGraphLaunch(graph.value, self.handle.value))

    def _create_handle(self, result: tuple[Any, ...], release: Callable[[Any], object]) -> Handle:
        driver, context, process_id = self._driver, self._context, os.getpid()

        def release_in_context(value: Any) -> None:
            if os.getpid() == process_id:  # A forked child must not call the driver.
                driver.cuCtxPushCurrent(context)
                release(value)
                driver.cuCtxPopCurrent()

        return Handle(check_status(result), release_in_context)
