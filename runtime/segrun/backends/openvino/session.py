"""The sessions of the OpenVINO backend."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from segrun.backends.openvino.compiler import Compiler
from segrun.backends.openvino.network import Network
from segrun.backends.session import (
    ImageSession,
    Session,
    convert_optional_inputs,
    translate_errors,
    widen_float16,
)
from segrun.graph.editing import get_metadata
from segrun.graph.schema import parse_model
from segrun.graph.winograd import MIN_FILE_BYTES, apply_winograd, is_winograd_faster
from segrun.processing import PIXELS_INPUT, Letterbox, ProcessingSpec, Tensors, fill_uint8_batch

# Height over width: tiles, and the frames of cameras.
_COMMON_ASPECT_RATIOS = (1, 3 / 4, 9 / 16)
_MAX_PADDING_PIXELS = 32


class OpenVinoSession(Session):
    """Unless `force_fp32`, OpenVINO uses the processor's fastest precision, often BF16."""

    device_type = "openvino"

    def __init__(self, path: Path, threads: int, force_fp32: bool) -> None:
        compiler = Compiler(threads, force_fp32)
        content = path.read_bytes()
        model = parse_model(content)
        network = Network(model, compiler)
        self.input = network.input
        self.metadata = get_metadata(model)
        precision = f"int8 and {compiler.precision}" if network.is_int8 else compiler.precision
        self.device = f"openvino ({precision})"
        self.networks = [network]
        """The plain network and, if it has wide layers, the one for large inputs."""
        allows_winograd = precision == "f32" and network.head and len(content) >= MIN_FILE_BYTES
        if allows_winograd and apply_winograd(model):
            self.networks.append(Network(model, compiler))

    def execute(self, inputs: Tensors) -> Tensors:
        return self.run_network(self.input.name, inputs, inputs[self.input.name].shape[-2:])

    def run_network(self, input_name: str, inputs: Tensors, size: tuple[int, ...]) -> Tensors:
        network = self.networks[-1 if is_winograd_faster(*size) else 0]
        is_static = len(inputs[input_name]) == 1 and _is_common_shape(*size)
        return network.run(input_name, inputs, is_static)

    def with_processing(self, spec: ProcessingSpec) -> ImageSession:
        if spec.preprocessing.allows_uint8_input and all(
            network.add_pixels_input() for network in self.networks
        ):
            return _Uint8Session(self, spec)
        return super().with_processing(spec)

    def close(self) -> None:
        self.networks = []


class _Uint8Session(ImageSession):
    session: OpenVinoSession

    @contextmanager
    def infer_images(
        self,
        images: Sequence[np.ndarray],
        letterboxes: Sequence[Letterbox],
        optional_inputs: Mapping[str, float],
    ) -> Iterator[Tensors]:
        canvas = letterboxes[0].canvas
        batch = np.empty((len(images), *canvas, self.spec.channels), np.uint8)
        fill_uint8_batch(images, letterboxes, batch)
        inputs = convert_optional_inputs(optional_inputs) | {PIXELS_INPUT: batch}
        with translate_errors(batch.shape):
            outputs = self.session.run_network(PIXELS_INPUT, inputs, canvas)
        yield widen_float16(outputs)


def _is_common_shape(height: int, width: int) -> bool:
    """Return whether the input is a tile or a camera's frame, with its padding.

    A model compiled for a static shape is a tenth faster, but takes up to a second to compile. It
    also rounds differently, so the choice must depend on nothing but the shape.
    """
    return any(0 <= height - width * ratio < _MAX_PADDING_PIXELS for ratio in _COMMON_ASPECT_RATIOS)
