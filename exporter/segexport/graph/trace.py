"""Traces a torch module to a simplified ONNX graph, and applies the layout rewrites."""

import io
import warnings

import onnx
import onnx_ir as ir
import onnxsim
import torch
from torch import Tensor, nn

from segexport.errors import ExportError
from segexport.rewrites.layout import rewrite_layout

DynamicAxes = dict[str, dict[int, str]]
"""For each input or output name: the symbolic name of each axis whose size may vary."""


@torch.no_grad()
def trace_module(
    module: nn.Module,
    example_inputs: dict[str, Tensor],
    output_names: list[str],
    dynamic_axes: DynamicAxes,
    opset: int,
) -> ir.Model:
    """Return the graph of `module`, which takes `example_inputs` in order. Raises ExportError."""
    buffer = io.BytesIO()
    try:
        example_outputs = module.eval()(*example_inputs.values())
        with warnings.catch_warnings():
            # The tracer warns of possible errors; the self-check detects the actual ones.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                tuple(example_inputs.values()),
                buffer,  # type: ignore[arg-type]
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_axes=dynamic_axes,
                opset_version=opset,
                dynamo=False,
            )
        simplified, _ = onnxsim.simplify(onnx.load_from_string(buffer.getvalue()))
    except Exception as error:  # With --trust, this runs third-party code.
        first_line = str(error).strip().partition("\n")[0]
        raise ExportError(f"Tracing at opset {opset} failed: {first_line}") from error
    model = ir.from_proto(onnx.shape_inference.infer_shapes(simplified))
    model.metadata_props.clear()  # The simplifier's log.
    # Tracing leaves even the static axes symbolic, but other programs size buffers by them.
    outputs = zip(output_names, model.graph.outputs, example_outputs, strict=True)
    for name, output, example in outputs:
        axis_names = dynamic_axes.get(name, {})
        dimensions = [axis_names.get(axis, size) for axis, size in enumerate(example.shape)]
        output.shape = ir.Shape(dimensions)
    return rewrite_layout(model)
