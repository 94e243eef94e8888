"""A model on OpenVINO: our default file as a backbone and a head, and any other file whole."""

import numpy as np

from segrun import disk_cache
from segrun.backends.openvino import passes
from segrun.backends.openvino.compiler import Compiler, LazyModel
from segrun.errors import ModelError
from segrun.graph.partition import HeadPartition, extract_backbone, has_pruned_head
from segrun.graph.protos import ModelProto
from segrun.ort import create_ort_session
from segrun.processing import PIXELS_INPUT, Tensors


class _Part(LazyModel):
    """A serialized ONNX model, with our passes applied."""

    def __init__(self, content: bytes, compiler: Compiler, nhwc_outputs: bool) -> None:
        model = compiler.read_model(content)
        self.is_int8 = passes.remove_redundant_quantization(model)
        if nhwc_outputs:
            model = passes.convert_outputs_to_nhwc(model)
        super().__init__(model, compiler, f"{disk_cache.compute_key(content)} {nhwc_outputs}")


class Network:
    def __init__(self, model: ModelProto, compiler: Compiler) -> None:
        is_partitioned = has_pruned_head(model)
        content = extract_backbone(model) if is_partitioned else model.SerializeToString()
        backbone = _Part(content, compiler, nhwc_outputs=is_partitioned)
        if len(backbone.inputs) != 1:
            raise ModelError(f"it has {len(backbone.inputs)} inputs, not one batch of images")
        [self.input] = backbone.inputs.values()
        self.is_int8 = backbone.is_int8
        self.head = None
        if is_partitioned:
            self.head = _Head(HeadPartition(model, backbone.outputs.values()), compiler)
        self._compiler = compiler
        self._backbones: dict[str, LazyModel] = {self.input.name: backbone}

    def add_pixels_input(self) -> bool:
        """Let `run` take `PIXELS_INPUT` too, if that is free. Returns whether it now does."""
        backbone = self._backbones[self.input.name]
        if self.head and (model := passes.fold_normalization(backbone.model)):
            identity = f"{backbone.identity} {PIXELS_INPUT}"
            self._backbones[PIXELS_INPUT] = LazyModel(model, self._compiler, identity)
        return PIXELS_INPUT in self._backbones

    def run(self, input_name: str, inputs: Tensors, is_static: bool) -> Tensors:
        backbone = self._backbones[input_name]
        if not self.head:
            return backbone.run(inputs)
        with backbone.run_in_place(inputs, is_static) as features:
            return self.head.run(inputs | features, is_static)


class _Head:
    """OpenVINO compiles kernels for each new shape, so it runs only the parts whose shapes repeat.

    The rows above `conf`, whose number differs from image to image, are left to onnxruntime.
    """

    def __init__(self, partition: HeadPartition, compiler: Compiler) -> None:
        self._detections_name = partition.detections_name
        self._prototypes_name = partition.prototypes_name
        self._cell_mask_names = partition.cell_mask_names
        self._gate = _SingleThreadedPart(partition.extract_gate())
        self._pruned_detections = _SingleThreadedPart(partition.extract_pruned_detections())
        self._dense_detections = _Part(partition.extract_dense_detections(), compiler, False)
        self._prototypes = _Part(partition.extract_dense_prototypes(), compiler, True)
        # The shapes of the cell masks and of the prototypes, in the last run that computed both.
        self._last_shapes: tuple[list[tuple[int, ...]], tuple[int, ...]] = [], ()

    def run(self, values: Tensors, is_static: bool) -> Tensors:
        is_pruned, *cell_masks = self._gate.run(values)
        if is_pruned:
            named_masks = dict(zip(self._cell_mask_names, cell_masks, strict=True))
            [detections] = self._pruned_detections.run(values | named_masks)
        else:
            [detections] = self._dense_detections.run(values).values()

        mask_shapes = [mask.shape for mask in cell_masks]
        last_mask_shapes, prototypes_shape = self._last_shapes
        is_empty = is_pruned and not any(mask.any() for mask in cell_masks)
        if is_empty and mask_shapes == last_mask_shapes:
            prototypes = np.zeros(prototypes_shape, np.float32)
        else:
            [prototypes] = self._prototypes.run(values, is_static).values()
            self._last_shapes = mask_shapes, prototypes.shape
        return {
            self._detections_name: detections,
            self._prototypes_name: prototypes.transpose(0, 3, 1, 2),
        }


class _SingleThreadedPart:
    """A part too small to share among threads, which would also spin against OpenVINO's."""

    def __init__(self, content: bytes) -> None:
        self._ort_session = create_ort_session(content, threads=1)
        inputs = self._ort_session.get_inputs() + self._ort_session.get_overridable_initializers()
        self._input_names = {each.name for each in inputs}

    def run(self, values: Tensors) -> list[np.ndarray]:
        feeds = {name: values[name] for name in self._input_names & values.keys()}
        return list(self._ort_session.run(None, feeds))
