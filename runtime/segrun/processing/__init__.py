"""A family's preprocessing and postprocessing as data, and the preprocessing on the host."""

from segrun.processing.host import (
    create_input,
    fill_uint8_batch,
    preprocess_image,
    preprocess_to_uint8,
)
from segrun.processing.letterbox import Letterbox, round_up
from segrun.processing.spec import (
    OPTIONAL_INPUTS,
    PADDING_VALUE,
    PIXEL_SCALE,
    PIXELS_INPUT,
    Preprocessing,
    ProcessingSpec,
    Tensors,
    TensorSpec,
    TopKSpec,
    get_channel_order,
)

__all__ = [
    "OPTIONAL_INPUTS",
    "PADDING_VALUE",
    "PIXELS_INPUT",
    "PIXEL_SCALE",
    "Letterbox",
    "Preprocessing",
    "ProcessingSpec",
    "TensorSpec",
    "Tensors",
    "TopKSpec",
    "create_input",
    "fill_uint8_batch",
    "get_channel_order",
    "preprocess_image",
    "preprocess_to_uint8",
    "round_up",
]
