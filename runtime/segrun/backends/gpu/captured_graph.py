"""Graphs of static shapes that stay on a GPU, and the cache that holds one per input shape."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np

from segrun.backends.gpu.locking import CAPTURE_LOCK
from segrun.processing import Tensors

# Each graph holds the weights and one run's activations. Photos of all aspect ratios pad to about
# a dozen shapes.
MAX_GRAPH_COUNT = 24
_MAX_INPUT_ELEMENTS = 64 * 3 * 640 * 640

type Shape = tuple[int, ...]
type InputWriter = Callable[[np.ndarray], object]


class CapturedGraph(ABC):
    """Create it, and close it, with `CAPTURE_LOCK` held exclusively."""

    @abstractmethod
    def replay(self, write_input: InputWriter, conf: float) -> AbstractContextManager[Tensors]:
        """Run on the input that `write_input` fills in. The outputs last until the block ends.

        Rows that do not score above `conf` may be left out. Many threads may call it at once.
        """

    @abstractmethod
    def run_uncaptured(self, tensor: np.ndarray) -> Tensors:
        """Run node by node, as the reference for a replay. Only valid before the first replay."""

    def run(self, tensor: np.ndarray, conf: float = 0) -> Tensors:
        with self.replay(lambda buffer: np.copyto(buffer, tensor), conf) as outputs:
            return {name: output.copy() for name, output in outputs.items()}

    def close(self) -> None:
        """Free the GPU's resources now, even if a caller still holds a reference to this graph."""
        vars(self).clear()


class GraphCache:
    """Captures a graph for each new input shape, and evicts the least recently used ones."""

    def __init__(self) -> None:
        self.graphs: dict[Shape, CapturedGraph] = {}
        self._order_lock = threading.Lock()

    @contextmanager
    def acquire_graph(
        self, shape: Shape, capture: Callable[[Shape], CapturedGraph]
    ) -> Iterator[CapturedGraph]:
        """Yield the graph for `shape`. Nothing is captured or evicted until the block ends."""
        with CAPTURE_LOCK.shared():
            if graph := self._get_graph(shape):
                yield graph
                return
        with CAPTURE_LOCK.exclusive():
            if shape not in self.graphs:
                self._evict_for(shape)
                self.graphs[shape] = capture(shape)
            yield self.graphs[shape]

    def clear(self) -> None:
        with CAPTURE_LOCK.exclusive():
            while self.graphs:
                self.graphs.popitem()[1].close()

    def _get_graph(self, shape: Shape) -> CapturedGraph | None:
        with self._order_lock:
            if graph := self.graphs.pop(shape, None):
                self.graphs[shape] = graph
            return graph

    def _evict_for(self, shape: Shape) -> None:
        """Evict before capturing, so that the new graph can use the memory."""
        while self.graphs and (
            len(self.graphs) >= MAX_GRAPH_COUNT
            or sum(map(math.prod, [*self.graphs, shape])) > _MAX_INPUT_ELEMENTS
        ):
            self.graphs.pop(next(iter(self.graphs))).close()
