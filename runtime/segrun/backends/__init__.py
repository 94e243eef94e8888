"""Backends execute models. Each has a package of its own, which is imported when it is used."""

from segrun.backends.loading import open_session
from segrun.backends.session import ImageSession, Session
from segrun.backends.tensorrt.plan import PLAN_SUFFIXES, get_metadata_path, is_plan, read_plan
from segrun.graph.device_processing import add_device_processing, add_row_scores
from segrun.graph.editing import (
    GraphBuilder,
    get_dimensions,
    get_metadata,
    get_opset,
    inline_branch,
)
from segrun.graph.inspection import detect_precision, read_model
from segrun.ort import import_onnxruntime
from segrun.processing import OPTIONAL_INPUTS, PIXELS_INPUT, Tensors, TensorSpec

__all__ = [
    "OPTIONAL_INPUTS",
    "PIXELS_INPUT",
    "PLAN_SUFFIXES",
    "GraphBuilder",
    "ImageSession",
    "Session",
    "TensorSpec",
    "Tensors",
    "add_device_processing",
    "add_row_scores",
    "detect_precision",
    "get_dimensions",
    "get_metadata",
    "get_metadata_path",
    "get_opset",
    "import_onnxruntime",
    "inline_branch",
    "is_plan",
    "open_session",
    "read_model",
    "read_plan",
]
