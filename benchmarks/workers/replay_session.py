"""A session that stands in for a GPU whose network takes no time."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from segrun.backends import ImageSession, Session, Tensors, TensorSpec
from segrun.processing import Letterbox, ProcessingSpec, fill_uint8_batch

_CHECKSUM_STEP_PIXELS = 32


class ReplaySession(Session):
    """Returns recorded outputs. A checksum of each input selects them, so runs are comparable."""

    device = "replay"
    device_type = "cuda"
    preferred_batch_size = 4
    input = TensorSpec("images", np.float32, (None, 3, None, None))

    def __init__(self, recording_path: Path) -> None:
        with np.load(recording_path) as recording:
            self.metadata = json.loads(recording["metadata"].item())
            self._outputs = {name: recording[name] for name in ("detections", "prototypes")}

    def execute(self, inputs: Tensors) -> Tensors:
        raise NotImplementedError("Only images can be replayed.")

    def with_processing(self, spec: ProcessingSpec) -> ImageSession:
        return _ReplayImageSession(self, spec)

    def select_outputs(self, batch: np.ndarray) -> Tensors:
        """Return the outputs for uint8 [batch, height, width, 3], as lists, which need no copy."""
        samples = batch[:, ::_CHECKSUM_STEP_PIXELS, ::_CHECKSUM_STEP_PIXELS]
        checksums = [zlib.crc32(sample.tobytes()) for sample in samples]
        return {
            name: [recorded[checksum % len(recorded)] for checksum in checksums]
            for name, recorded in self._outputs.items()
        }


class _ReplayImageSession(ImageSession):
    """Does the host's part of `GpuImageSession`, which reads its outputs without a copy."""

    @contextmanager
    def infer_images(
        self,
        images: Sequence[np.ndarray],
        letterboxes: Sequence[Letterbox],
        optional_inputs: Mapping[str, float],
    ) -> Iterator[Tensors]:
        batch = np.empty((len(images), *letterboxes[0].canvas, self.spec.channels), np.uint8)
        fill_uint8_batch(images, letterboxes, batch)
        yield self.session.select_outputs(batch)
