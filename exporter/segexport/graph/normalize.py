"""Gives an existing ONNX graph the form of a traced one, which the later steps expect."""

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common as passes

from segexport.errors import ExportError
from segrun.backends import OPTIONAL_INPUTS, Tensors, get_opset, inline_branch
from segrun.model import IMAGES, OUTPUTS, ModelInfo, Yolo, find_outputs

_FLOAT32 = ir.DataType.FLOAT


def normalize_graph(model: onnx.ModelProto, opset: int, keeps_pruned_head: bool) -> ir.Model:
    """Return `model` at `opset`, with named nodes, and with its weights as initializers.

    `model` is modified. Raises ExportError if it cannot be converted to `opset`.
    """
    last_node = model.graph.node[-1]
    has_pruned_head = last_node.op_type == "If"
    if has_pruned_head and not keeps_pruned_head:
        inline_branch(model, last_node, False)
    editable_model = ir.from_proto(_convert_opset(model, opset))
    graph = editable_model.graph
    optional_names = OPTIONAL_INPUTS if has_pruned_head and keeps_pruned_head else {}
    graph.inputs[:] = [
        value for value in graph.inputs if value.const_value is None or value.name in optional_names
    ]
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable_model)
    passes.IdentityEliminationPass()(editable_model)
    passes.RemoveUnusedNodesPass()(editable_model)
    return passes.NameFixPass()(editable_model).model


def _convert_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if get_opset(model) != opset:
        try:
            model = version_converter.convert_version(model, opset)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise ExportError(
                f"Converting from opset {get_opset(model)} to {opset} failed: {error}"
            ) from error
    min_ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(model.ir_version, min_ir_version)
    return model


def normalize_yolo_signature(model: ir.Model, info: ModelInfo, example_outputs: Tensors) -> None:
    """Make the input float32 IMAGES and the outputs float32 OUTPUTS, with declared shapes.

    `example_outputs` are the graph's outputs for images of `info.imgsz`.
    Other outputs, such as each level's raw maps, are removed.
    """
    graph = model.graph
    tape = ir.tape.Tape(graph)
    images = graph.inputs[0]
    is_fixed_batch = images.shape is not None and isinstance(images.shape[0], int)
    batch_size = info.batch[0] if info.batch and is_fixed_batch else "batch"
    if images.dtype != _FLOAT32:
        graph.inputs[0] = ir.val(IMAGES, _FLOAT32)
        images.replace_all_uses_with(tape.op("Cast", [graph.inputs[0]], {"to": images.dtype}))
    image_size = info.imgsz if info.fixed_size else ("height", "width")
    graph.inputs[0].name = IMAGES
    graph.inputs[0].shape = ir.Shape([batch_size, info.channels, *image_size])

    dynamic_axes = [
        {info.family.row_axis: "rows"} if isinstance(info.family, Yolo) else {},
        {2: "mask_height", 3: "mask_width"},
    ]
    outputs = []
    examples = find_outputs(example_outputs, is_batch=True)
    for name, example, axis_names in zip(OUTPUTS, examples, dynamic_axes, strict=True):
        output = next(each for each in graph.outputs if example_outputs[str(each.name)] is example)
        if output.dtype != _FLOAT32:
            output = tape.op("Cast", [output], {"to": _FLOAT32})
            output.dtype = _FLOAT32
        sizes = [
            size if info.fixed_size else axis_names.get(axis, size)
            for axis, size in enumerate(example.shape[1:], start=1)
        ]
        output.name = name
        output.shape = ir.Shape([batch_size, *sizes])
        outputs.append(output)
    graph.outputs[:] = outputs
    passes.NameFixPass()(passes.TopologicalSortPass()(passes.RemoveUnusedNodesPass()(model)))
