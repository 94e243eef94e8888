"""Runs a generator in a background thread, a bounded number of items ahead of its consumer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing

_JOIN_TIMEOUT_SECONDS = 0.2
# A wait without a timeout would not see Ctrl-C on Windows.
_POLL_INTERVAL_SECONDS = 0.1


def prefetch_items[Item](
    items: Generator[Item, None, None],
    capacity: int,
    get_deadline: Callable[[], float | None] = lambda: None,
) -> Generator[Item, None, None]:
    """Yield `items` in order, then raise the exception that ended them, if any.

    Only the background thread advances and closes `items`, so it can be abandoned in a stalled
    read. Iteration ends early if no item is queued at the `time.monotonic()` value that
    `get_deadline` returns.
    """
    queue: deque[Item] = deque()
    errors: list[Exception] = []
    changed = threading.Condition()
    is_exhausted = False
    is_cancelled = False

    def fill_queue() -> None:
        nonlocal is_exhausted
        try:
            with closing(items):
                for item in items:
                    with changed:
                        queue.append(item)
                        changed.notify()
                        changed.wait_for(lambda: len(queue) < capacity or is_cancelled)
                        if is_cancelled:
                            return
        except Exception as error:
            errors.append(error)
        finally:
            with changed:
                is_exhausted = True
                changed.notify()

    thread = threading.Thread(target=fill_queue, name="segrun-prefetch", daemon=True)
    thread.start()
    try:
        while True:
            with changed:
                while not queue and not is_exhausted:
                    deadline = get_deadline()
                    if deadline is not None and time.monotonic() >= deadline:
                        return
                    changed.wait(_POLL_INTERVAL_SECONDS)
                if not queue:
                    break
                item = queue.popleft()
                changed.notify()
            yield item
        if errors:
            raise errors.pop()
    finally:
        with changed:
            is_cancelled = True
            changed.notify()
        # The garbage collector may finalize this generator in the background thread itself.
        if thread is not threading.current_thread():
            thread.join(_JOIN_TIMEOUT_SECONDS)
