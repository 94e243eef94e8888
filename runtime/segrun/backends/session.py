"""The contract between the runtime and whatever executes the network."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from segrun.errors import ModelError, SegrunError
from segrun.processing import (
    OPTIONAL_INPUTS,
    Letterbox,
    ProcessingSpec,
    Tensors,
    TensorSpec,
    create_input,
)


class Session(ABC):
    """A loaded graph: named tensors in, named tensors out. Many threads may `run` it at once."""

    device: str
    """Where it runs and in what precision, for display."""
    device_type = "cpu"
    metadata: dict[str, str]
    input: TensorSpec
    """The one input that has no default."""
    onnx_path: Path | None = None
    preferred_batch_size = 1

    @property
    def min_batch_size(self) -> int:
        return self.input.shape[0] or 1

    def run(self, inputs: Mapping[str, ArrayLike]) -> Tensors:
        """Return the outputs, with floats as float32, in memory that later calls do not change.

        `OPTIONAL_INPUTS` only save work, so a file or a backend may ignore them. Raises
        `ModelError` or `DeviceError`.
        """
        tensor = np.asarray(inputs[self.input.name], self.input.dtype)
        with translate_errors(tensor.shape):
            outputs = self.execute(convert_optional_inputs(inputs) | {self.input.name: tensor})
        return widen_float16(outputs)

    @abstractmethod
    def execute(self, inputs: Tensors) -> Tensors:
        """As `run`, in the file's own dtypes."""

    def with_processing(self, spec: ProcessingSpec) -> "ImageSession":
        """Return a session that takes images. The backend does what it can of `spec` itself."""
        return ImageSession(self, spec)

    def close(self) -> None:  # noqa: B027
        """Release the threads and the device memory. A run in progress completes or raises."""

    def reset_after_fork(self) -> None:  # noqa: B027
        """Called in a forked child, which has none of the parent's threads."""


class ImageSession:
    """A session with its family's processing. This base class preprocesses on the host."""

    def __init__(self, session: Session, spec: ProcessingSpec) -> None:
        self.session = session
        self.spec = spec

    def plan_batches(self, image_count: int) -> list[int]:
        """Return the batch sizes in which to run `image_count` images that share a canvas."""
        return [image_count]

    @contextmanager
    def infer_images(
        self,
        images: Sequence[np.ndarray],
        letterboxes: Sequence[Letterbox],
        optional_inputs: Mapping[str, float],
    ) -> Iterator[Tensors]:
        """Run uint8 BGR `images`, whose `letterboxes` share one canvas, as one batch.

        The outputs are float32 where they are floats, and valid until the block ends.
        """
        session = self.session
        shape = max(len(images), session.min_batch_size), self.spec.channels
        batch = create_input(images, letterboxes, self.spec.preprocessing, shape)
        yield session.run({**optional_inputs, session.input.name: batch})

    def close(self) -> None:
        self.session.close()


def convert_optional_inputs(inputs: Mapping[str, ArrayLike]) -> Tensors:
    return {name: np.array(inputs[name], np.float32) for name in inputs.keys() & OPTIONAL_INPUTS}


def widen_float16(outputs: Tensors) -> Tensors:
    return {
        name: output.astype(np.float32) if output.dtype == np.float16 else output
        for name, output in outputs.items()
    }


@contextmanager
def translate_errors(input_shape: Sequence[int]) -> Iterator[None]:
    """Raise the errors of an inference library as `ModelError`."""
    try:
        yield
    except (SegrunError, MemoryError):
        raise
    except Exception as error:  # The libraries' errors share no base class.
        raise ModelError(
            f"The model failed on an input of shape {list(input_shape)}: {str(error).strip()}"
        ) from error
