"""The types of ONNX's protobuf messages, for annotations, without importing onnx at run time."""

from typing import TYPE_CHECKING

__all__ = ["GraphProto", "ModelProto", "NodeProto", "TensorProto", "ValueInfoProto"]

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto  # noqa: TID251
else:
    GraphProto = ModelProto = NodeProto = TensorProto = ValueInfoProto = object
