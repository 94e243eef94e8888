"""Builds and transforms ONNX graphs. `half`, `quantize` and `ranges` do not import torch."""
