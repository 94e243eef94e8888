"""Runs images on a GPU as uint8 pixels, letterboxed straight into the buffer that is uploaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np

from segrun.backends.gpu.captured_graph import CapturedGraph, GraphCache, Shape
from segrun.backends.session import ImageSession, Session, translate_errors, widen_float16
from segrun.processing import Letterbox, ProcessingSpec, Tensors, fill_uint8_batch


class BatchedSession(ImageSession):
    """Uses full batches and then the smallest ones, so that a canvas needs at most two graphs."""

    def plan_batches(self, image_count: int) -> list[int]:
        batch_sizes = []
        for batch_size in (self.session.preferred_batch_size, self.session.min_batch_size):
            batch_count, image_count = divmod(image_count, batch_size)
            batch_sizes += [batch_size] * batch_count
        return [*batch_sizes, image_count] if image_count else batch_sizes


class GpuImageSession(BatchedSession):
    def __init__(
        self,
        session: Session,
        spec: ProcessingSpec,
        cache: GraphCache,
        capture: Callable[[Shape], CapturedGraph],
        check_process: Callable[[], None],
    ) -> None:
        """`capture` returns the graph for a `PIXELS_INPUT` of the given shape."""
        super().__init__(session, spec)
        self.cache = cache
        self._capture = capture
        self._check_process = check_process

    @contextmanager
    def infer_images(
        self,
        images: Sequence[np.ndarray],
        letterboxes: Sequence[Letterbox],
        optional_inputs: Mapping[str, float],
    ) -> Iterator[Tensors]:
        write_input = partial(fill_uint8_batch, images, letterboxes)
        self._check_process()
        batch_size = max(len(images), self.session.min_batch_size)
        shape = (batch_size, *letterboxes[0].canvas, self.spec.channels)
        with ExitStack() as stack:
            with translate_errors(shape):
                graph = stack.enter_context(self.cache.acquire_graph(shape, self._capture))
                replay = graph.replay(write_input, optional_inputs.get("conf", 0))
                outputs = stack.enter_context(replay)
            yield widen_float16(outputs)

    def close(self) -> None:
        self.cache.clear()
        super().close()
