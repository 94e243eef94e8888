"""A parallel `map` that keeps the order of its items and bounds how many are in flight."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

# Enough for a 12 MP photo in each worker. An image above the total is processed alone.
_PENDING_PIXELS_PER_WORKER = 12_500_000
_MIN_PENDING_PIXELS = 50_000_000
_MAX_PENDING_ITEMS = 1024


@dataclass
class _PendingItem[Item, Output]:
    item: Item
    future: Future[Output]
    pixel_count: int
    uses_worker: bool


def map_ordered[Item, Output](
    function: Callable[[Item], Output],
    items: Iterable[Item],
    worker_count: int,
    count_pixels: Callable[[Item], int] = lambda _: 0,
    needs_worker: Callable[[Item], bool] = lambda _: True,
    interrupt: Callable[[], None] = lambda: None,
    queue_length: int | None = None,
) -> Generator[Output, None, None]:
    """Yield `function(item)` for each item, in order. `items` is read in the caller's thread.

    Args:
        function: Its exception is raised at the position of its item.
        items: At most `worker_count + 1` that need a worker are read ahead of the caller.
        worker_count: The number of threads. With 0, this is the built-in `map`.
        count_pixels: An item's size. The total size of the pending items is bounded.
        needs_worker: False for an item so cheap that the caller's thread computes it.
        interrupt: Called at the end, to make the calls that are still running return soon.
        queue_length: For a caller that is itself busy with the outputs. This many items that need
            a worker are read ahead, even of outputs that are ready. The caller's thread replaces
            one worker: it computes queued items instead of waiting.
    """
    if not worker_count:
        yield from map(function, items)
        return
    pending: deque[_PendingItem[Item, Output]] = deque()
    thread_count = max(worker_count - 1, 1) if queue_length else worker_count
    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="segrun")
    iterator = iter(items)
    max_pixel_count = max(worker_count * _PENDING_PIXELS_PER_WORKER, _MIN_PENDING_PIXELS)
    pending_pixel_count = 0
    pending_worker_count = 0

    def is_full(extra_pixel_count: int = 0) -> bool:
        return (
            pending_worker_count >= (queue_length or worker_count + 1)
            or pending_pixel_count + extra_pixel_count > max_pixel_count
            or len(pending) > _MAX_PENDING_ITEMS
        )

    def take_output() -> Output:
        nonlocal pending_pixel_count, pending_worker_count
        for entry in pending if queue_length else ():
            if pending[0].future.done():
                break
            if entry.future.cancel():
                entry.future = _call_inline(function, entry.item)
        entry = pending.popleft()
        pending_pixel_count -= entry.pixel_count
        pending_worker_count -= entry.uses_worker
        return entry.future.result()

    try:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception:
                # The outputs that precede the failure are still delivered.
                yield from (entry.future.result() for entry in pending)
                raise
            pixel_count = count_pixels(item)
            while pending and is_full(pixel_count):
                yield take_output()
            uses_worker = needs_worker(item)
            future = pool.submit(function, item) if uses_worker else _call_inline(function, item)
            pending.append(_PendingItem(item, future, pixel_count, uses_worker))
            pending_pixel_count += pixel_count
            pending_worker_count += uses_worker
            del item, future  # Their pixels must be freed as soon as they leave the queue.
            while pending and (is_full() or (not queue_length and pending[0].future.done())):
                yield take_output()
        while pending:
            yield take_output()
    finally:
        interrupt()
        pool.shutdown(cancel_futures=True)


def _call_inline[Item, Output](function: Callable[[Item], Output], item: Item) -> Future[Output]:
    future: Future[Output] = Future()
    try:
        future.set_result(function(item))
    except Exception as error:
        future.set_exception(error)
    return future
