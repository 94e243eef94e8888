"""A worker's view of its parent's session."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from segrun.backends import ImageSession, Session
from segrun.processes.channel import Channel, MessageType
from segrun.processing import Letterbox, ProcessingSpec, Tensors, preprocess_to_uint8

SESSION_ATTRIBUTES = (
    "device",
    "device_type",
    "metadata",
    "input",
    "onnx_path",
    "preferred_batch_size",
)


class ProxySession(Session):
    """Forwards each run to the parent. Unlike other sessions, it serves only one thread."""

    def __init__(self, channel: Channel, attributes: Mapping[str, object]) -> None:
        """`attributes` has the values of the parent's `SESSION_ATTRIBUTES`."""
        vars(self).update(attributes)
        self._channel = channel

    def execute(self, inputs: Tensors) -> Tensors:
        outputs: Tensors = self.send_request(MessageType.EXECUTE, inputs)
        return outputs

    def with_processing(self, spec: ProcessingSpec) -> ImageSession:
        return _ProxyImageSession(self, spec)

    def send_request(self, message_type: MessageType, *arguments: object) -> Any:
        """Return the parent's reply, or raise its error."""
        self._channel.send((message_type, arguments), message_type is MessageType.INFER)
        reply_type, value = self._channel.receive()
        if reply_type is MessageType.ERROR:
            raise value
        return value


class _ProxyImageSession(ImageSession):
    session: ProxySession

    def __init__(self, session: ProxySession, spec: ProcessingSpec) -> None:
        super().__init__(session, spec)
        self._batch_plans: dict[int, list[int]] = {}

    def plan_batches(self, image_count: int) -> list[int]:
        if image_count not in self._batch_plans:
            plan = self.session.send_request(MessageType.PLAN_BATCHES, image_count)
            self._batch_plans[image_count] = plan
        return self._batch_plans[image_count]

    @contextmanager
    def infer_images(
        self,
        images: Sequence[np.ndarray],
        letterboxes: Sequence[Letterbox],
        optional_inputs: Mapping[str, float],
    ) -> Iterator[Tensors]:
        # A grey model converts before it resizes, and the other order would round differently.
        if self.spec.preprocessing.allows_uint8_input and self.spec.channels != 1:
            images = list(map(_resize_image, images, letterboxes))
            letterboxes = [replace(each, source=each.scaled) for each in letterboxes]
        yield self.session.send_request(MessageType.INFER, images, letterboxes, optional_inputs)


def _resize_image(image: np.ndarray, letterbox: Letterbox) -> np.ndarray:
    if letterbox.source == letterbox.scaled:
        return image
    resized = np.empty((*letterbox.scaled, image.shape[2]), np.uint8)
    preprocess_to_uint8(image, replace(letterbox, canvas=letterbox.scaled), resized)
    return resized
