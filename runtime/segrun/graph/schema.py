"""Parses ONNX files with protobuf alone, because the CPU install has no onnx.

Only the fields that our rewrites use are declared. Protobuf preserves the others.
"""

from functools import cache
from typing import TYPE_CHECKING, cast

from segrun.errors import ModelError
from segrun.graph.protos import ModelProto
from segrun.ort import NOT_ONNX_MESSAGE

if TYPE_CHECKING:
    from google.protobuf.message import Message

# Each field's number and type. A list marks a repeated field.
_MESSAGES: dict[str, dict[str, tuple[int, str | list[str]]]] = {
    "Model": {
        "graph": (7, "Graph"),
        "opset_import": (8, ["Opset"]),
        "metadata_props": (14, ["Entry"]),
    },
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Opset": {"domain": (1, "string"), "version": (2, "int64")},
    "Graph": {
        "node": (1, ["Node"]),
        "initializer": (5, ["Tensor"]),
        "input": (11, ["Value"]),
        "output": (12, ["Value"]),
        "value_info": (13, ["Value"]),
    },
    "Node": {
        "input": (1, ["string"]),
        "output": (2, ["string"]),
        "name": (3, "string"),
        "op_type": (4, "string"),
        "attribute": (5, ["Attribute"]),
        "domain": (7, "string"),
    },
    "Attribute": {
        "name": (1, "string"),
        "i": (3, "int64"),
        "s": (4, "bytes"),
        "t": (5, "Tensor"),
        "g": (6, "Graph"),
        "ints": (8, ["int64"]),
        "type": (20, "int32"),
    },
    "Tensor": {
        "dims": (1, ["int64"]),
        "data_type": (2, "int32"),
        "name": (8, "string"),
        "raw_data": (9, "bytes"),
        "data_location": (14, "int32"),
    },
    "Value": {"name": (1, "string"), "type": (2, "Type")},
    "Type": {"tensor_type": (1, "TensorType")},
    "TensorType": {"elem_type": (1, "int32"), "shape": (2, "Shape")},
    "Shape": {"dim": (1, ["Dimension"])},
    "Dimension": {"dim_value": (1, "int64")},
}


@cache
def _build_model_class() -> "type[Message]":
    from google.protobuf import descriptor_pb2, message_factory  # Slow to import.

    file = descriptor_pb2.FileDescriptorProto(name="onnx")
    descriptor = descriptor_pb2.FieldDescriptorProto
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, field_type) in fields.items():
            field = message.field.add(name=name, number=number, label=descriptor.LABEL_OPTIONAL)
            if isinstance(field_type, list):
                field.label = descriptor.LABEL_REPEATED
                [field_type] = field_type
            if field_type in _MESSAGES:
                field.type = descriptor.TYPE_MESSAGE
                field.type_name = field_type
            else:
                field.type = getattr(descriptor, f"TYPE_{field_type.upper()}")
    return message_factory.GetMessages([file])["Model"]


def parse_model(content: bytes) -> ModelProto:
    """Return a message with the declared subset of `ModelProto`. Raises `ModelError`."""
    from google.protobuf.message import DecodeError

    try:
        return cast(ModelProto, _build_model_class().FromString(content))
    except DecodeError as error:
        raise ModelError(NOT_ONNX_MESSAGE) from error
