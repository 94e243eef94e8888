"""The graph that TensorRT builds: a static file with its processing on the device."""

from typing import TYPE_CHECKING

import numpy as np

from segrun.backends import Session, add_device_processing, detect_precision, read_model
from segrun.model import read_model_info
from segrun.system import import_optional

if TYPE_CHECKING:
    from onnx import ModelProto


def build_engine_graph(session: Session) -> "tuple[ModelProto, str]":
    """Return the model to build for the ONNX file that `session` runs, and its precision."""
    helper = import_optional("onnx", "tensorrt").helper
    assert session.onnx_path
    model = read_model(session.onnx_path)
    info = read_model_info(session)
    precision = info.precision or detect_precision(model)
    if info.symmetric:
        model = _convert_float_layers_to_half(model)

    # Other tools declare no size even for static axes.
    black_images = np.zeros((session.min_batch_size, info.channels, *info.imgsz), np.float32)
    examples = session.run({session.input.name: black_images}) | {session.input.name: black_images}
    for value in (model.graph.input[0], *model.graph.output):
        shape = [session.input.shape[0] or "batch", *examples[value.name].shape[1:]]
        data_type = value.type.tensor_type.elem_type
        value.CopyFrom(helper.make_tensor_value_info(value.name, data_type, shape))
    spec = info.family.describe_processing(info)
    if spec.preprocessing.allows_uint8_input:
        add_device_processing(model, spec)
    return model, precision


def _convert_float_layers_to_half(model: "ModelProto") -> "ModelProto":
    """An engine is strongly typed, so the layers of an INT8 file that are FP32 would run in FP32.

    The file itself keeps them, because onnxruntime, which verifies it, is exact only in that form.
    """
    onnx_ir = import_optional("onnx_ir", "convert")
    from segexport.graph.half import convert_to_half

    editable_model = onnx_ir.from_proto(model)
    convert_to_half(editable_model)
    converted: ModelProto = onnx_ir.to_proto(editable_model)
    return converted
