"""INT8 calibration: the range of values to represent, for each activation of a graph."""

from collections.abc import Iterable, Mapping

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx_ir.passes.common import RemoveUnusedNodesPass

from segexport.calibration import CalibrationSet
from segexport.graph.partitions import MIN_SCORE_NAME
from segrun.backends import OPTIONAL_INPUTS, import_onnxruntime
from segrun.model import IMAGES

ActivationRanges = dict[str, tuple[np.float32, np.float32]]
"""The (minimum, maximum) of each activation, by name."""

# Below this, SiLU is within 0.015 of zero, so the range need not extend further.
_SILU_INPUT_FLOOR = np.float32(-6)
# Half the images exceed the mean of the maxima, and clipping them lowers the scores.
_HEADROOM_FACTOR = 1.2
# AVX2 adds pairs of products in 16 bits, which a constant activation near the maximum overflows.
_CONSTANT_HEADROOM_FACTOR = 2


def measure_ranges(
    partitions: list[ir.Model], nodes: list[list[ir.Node]], calibration: CalibrationSet
) -> list[ActivationRanges]:
    """Return, for each partition, the ranges of the first input and the outputs of its `nodes`.

    `partitions` is one graph, or a backbone and its heads. A range is the mean of the ranges of
    the calibration batches, so that one outlier cannot widen it, plus headroom.
    """
    backbone, *heads = partitions
    head_input_names = _list_names(value for head in heads for value in head.graph.inputs)
    backbone_probe = _RangeProbe(backbone, nodes[0], head_input_names)
    head_probes = [
        _RangeProbe(head, head_nodes, []) for head, head_nodes in zip(heads, nodes[1:], strict=True)
    ]
    input_shape = backbone.graph.inputs[0].shape or ()
    batch_size, channels, height, _ = (size if isinstance(size, int) else 0 for size in input_shape)
    # No cell reaches a score of 1, so the pruned head computes only the row that it always keeps.
    # A minimum score of 0 and the default reach then give it the dense head's whole prototype map.
    optional_inputs = {
        "conf": np.array(1, np.float32),
        "reach": np.array(OPTIONAL_INPUTS["reach"], np.float32),
    }
    for images in calibration.iterate_batches(batch_size or 1, channels, is_static=bool(height)):
        head_inputs = backbone_probe.run_batch(optional_inputs | {IMAGES: images})
        head_inputs[MIN_SCORE_NAME] = np.array(0, np.float32)
        for probe in head_probes:
            probe.run_batch(head_inputs)
    return [probe.compute_ranges() for probe in (backbone_probe, *head_probes)]


def adjust_ranges_for_cpu(ranges: ActivationRanges, nodes: list[ir.Node]) -> None:
    """Adapt `ranges` in place to onnxruntime's integer kernels, which quantize every output."""
    for node in reversed(nodes):
        [name] = _list_names(node.outputs)
        if node.op_type == "Sigmoid":
            ranges[name] = (np.float32(0), np.float32(1))
        is_silu_input = sorted(user.op_type for user in node.successors()) == ["Mul", "Sigmoid"]
        if is_silu_input:
            minimum, maximum = ranges[name]
            ranges[name] = (np.maximum(minimum, _SILU_INPUT_FLOOR), maximum)
        if node.op_type == "Concat":
            # If its inputs have the scale of its output, it copies without requantizing.
            ranges.update(dict.fromkeys(_list_names(node.inputs), ranges[name]))


class _RangeProbe:
    """Runs a copy of `model`, and records the extremes of the activations around `nodes`."""

    def __init__(self, model: ir.Model, nodes: list[ir.Node], output_names: list[str]) -> None:
        self.output_names = output_names
        self.activation_names = _list_names(
            value
            for node in nodes
            if node.op_type != "Sigmoid"  # Its range is known.
            for value in (node.inputs[0], *node.outputs)
        )
        self.extremes_by_batch: list[list[NDArray[np.float32]]] = []

        model = model.clone()
        values = ir.convenience.create_value_mapping(model.graph)
        tape = ir.tape.Tape(model.graph)
        extremes = [
            tape.op(op_type, [values[name]], {"keepdims": 0})
            for name in self.activation_names
            for op_type in ("ReduceMin", "ReduceMax")
        ]
        model.graph.outputs[:] = [values[name] for name in output_names] + extremes
        serialized = ir.to_proto(RemoveUnusedNodesPass()(model).model).SerializeToString()
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        # The partitions run in sequence, and the spinning threads of one would delay the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])

    def run_batch(
        self, inputs: Mapping[str, NDArray[np.float32]]
    ) -> dict[str, NDArray[np.float32]]:
        """Record one batch's extremes, and return the values of `output_names`."""
        feeds = {spec.name: inputs[spec.name] for spec in self.session.get_inputs()}
        outputs = self.session.run(None, feeds)
        self.extremes_by_batch.append(outputs[len(self.output_names) :])
        return dict(zip(self.output_names, outputs, strict=False))

    def compute_ranges(self) -> ActivationRanges:
        minima, maxima = np.mean(self.extremes_by_batch, axis=0).reshape(-1, 2).T
        maxima *= np.where(minima < maxima, _HEADROOM_FACTOR, _CONSTANT_HEADROOM_FACTOR)
        return dict(zip(self.activation_names, zip(minima, maxima, strict=True), strict=True))


def _list_names(values: Iterable[ir.Value | None]) -> list[str]:
    return sorted({str(value.name) for value in values if value})
