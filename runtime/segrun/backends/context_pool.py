"""A pool of execution contexts, each of which serves one run at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class ContextPool[Context]:
    """Grows to the largest number of concurrent callers. A single caller reuses one context."""

    def __init__(self, create_context: Callable[[], Context]) -> None:
        self._create_context = create_context
        self._idle: deque[Context] = deque()

    @contextmanager
    def acquire_context(self) -> Iterator[Context]:
        """A context whose block raises is discarded, because its state is unknown."""
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._create_context()
        yield context
        self._idle.append(context)
