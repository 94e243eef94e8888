"""Reading and rewriting ONNX graphs, for the backends.

`schema`, `editing`, `partition` and `winograd` need only protobuf, because the CPU install has no
onnx package. The other modules import onnx when they are called.
"""
