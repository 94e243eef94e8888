"""The base of the sessions that run a whole file in one onnxruntime session."""

from typing import TYPE_CHECKING

import numpy as np

from segrun.backends.session import Session
from segrun.errors import ModelError
from segrun.processing import TensorSpec

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

_INPUT_DTYPES: dict[str, type[np.generic]] = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(uint8)": np.uint8,
}


def get_input_spec(ort_session: "InferenceSession") -> TensorSpec:
    """Return the one required input. Raises `ModelError` if it is not a tensor of images."""
    inputs = ort_session.get_inputs()
    if len(inputs) != 1 or inputs[0].type not in _INPUT_DTYPES:
        description = ", ".join(f"{each.name} ({each.type})" for each in inputs)
        raise ModelError(f"it takes {description or 'nothing'}, not one batch of float images")
    [images] = inputs
    shape = tuple(size if isinstance(size, int) and size > 0 else None for size in images.shape)
    return TensorSpec(images.name, _INPUT_DTYPES[images.type], shape)


class OrtSession(Session):
    def __init__(self, ort_session: "InferenceSession") -> None:
        self.input = get_input_spec(ort_session)
        self.metadata = dict(ort_session.get_modelmeta().custom_metadata_map)
        self._ort_session = ort_session
        self._output_names = [output.name for output in ort_session.get_outputs()]

    def close(self) -> None:
        self._ort_session = None
