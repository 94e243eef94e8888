"""Runs ultralytics, in the peers' environment."""

import json
import shutil
import tempfile
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from faster_coco_eval.core import mask as coco_mask
from ultralytics import YOLO
from ultralytics.data import utils
from ultralytics.engine.results import Results
from worker_loop import (
    SegmentFunction,
    StreamFunction,
    dispatch_command,
    serve_stream_requests,
    serve_timing_requests,
)

# Reading a dataset would download a font.
utils.check_font = lambda *_: None

OUTPUT_READERS = {
    # Box-local, like segrun's `Mask.pixels`. Reading `data` would paste them into whole frames.
    "masks": lambda result: list(result.masks.crops()),
    "dense": lambda result: result.masks.data,
    "polygons": lambda result: result.masks.xy,
    "overlay": lambda result: result.plot(),
}


def load_model(path: str, openvino_precision: str | None = None) -> YOLO:
    """ultralytics has no option for OpenVINO's precision, which is BF16 on CPUs that have it."""
    if openvino_precision:
        import openvino

        compile_model = openvino.Core.compile_model
        hint = {"INFERENCE_PRECISION_HINT": openvino_precision}
        openvino.Core.compile_model = lambda core, model, device_name, config: compile_model(
            core, model, device_name, config | hint
        )
    return YOLO(path, task="segment")


def create_segmenter(
    model: str,
    output_type: str = "masks",
    device: str = "cpu",
    openvino_precision: str | None = None,
    **options: Any,
) -> SegmentFunction:
    yolo = load_model(model, openvino_precision)
    read_output = OUTPUT_READERS[output_type]

    def segment(image: np.ndarray) -> int:
        [result] = yolo.predict(image, retina_masks=True, device=device, verbose=False, **options)
        if len(result):
            read_output(result)
        if device != "cpu":
            torch.cuda.synchronize()
        return len(result)

    return segment


def create_stream(model: str, batch: int, **options: Any) -> StreamFunction:
    """For a GPU. ultralytics runs a list as one batch, so this passes `batch` images at a time."""
    yolo = load_model(model)

    def segment_all(images: list[np.ndarray]) -> int:
        instance_count = 0
        for chunk in batched(images, batch):
            for result in yolo.predict(list(chunk), retina_masks=True, verbose=False, **options):
                if len(result):
                    instance_count += len(OUTPUT_READERS["masks"](result))
        torch.cuda.synchronize()
        return instance_count

    return segment_all


def time_images(is_stream: bool = False, **options: Any) -> None:
    if is_stream:
        serve_stream_requests(lambda: create_stream(**options))
    else:
        serve_timing_requests(lambda: create_segmenter(**options))


def export_model(source: str, target: str, **options: Any) -> None:
    """ultralytics writes beside the checkpoint, so this exports a temporary copy of `source`."""
    with tempfile.TemporaryDirectory(dir=Path(target).parent) as directory:
        Path(YOLO(shutil.copy(source, directory)).export(**options)).replace(target)


def generate_noise_batch(size: int) -> torch.Tensor:
    """Return [3, 3, size, size] noise at three scales.

    With the BatchNorm statistics of one scale, a deep network amplifies the others without bound.
    """
    images = [torch.rand(1, 3, side, side) for side in (4, 16, size)]
    return torch.cat([torch.nn.functional.interpolate(image, size) for image in images])


def save_random_checkpoint(config: str, target: str, force_detections: bool = False) -> None:
    """Save the model that `config` describes, with seeded weights and real BatchNorm statistics.

    With `force_detections`, it detects class 0 at every cell of its coarsest level, and no other.
    """
    torch.manual_seed(0)
    model = YOLO(config).model.train()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            # With gains of 1, a deep random network amplifies rounding errors without bound.
            torch.nn.init.uniform_(layer.weight, 0.2, 0.5)
            torch.nn.init.normal_(layer.bias, 0, 0.3)
    model(generate_noise_batch(256))
    if force_detections:
        *finer_layers, coarsest_layer = (branch[-1] for branch in model.model[-1].cv3)
        # Random class weights would detect hundreds of instances in a real image.
        for layer in finer_layers:
            torch.nn.init.zeros_(layer.weight)
        torch.nn.init.zeros_(coarsest_layer.weight[1:])
        torch.nn.init.constant_(coarsest_layer.bias[:1], 2)
    torch.save({"model": model.eval().half(), "train_args": {"task": "segment"}}, target)


def process_source(
    model: str,
    source: str,
    track: bool = False,
    openvino_precision: str | None = None,
    **options: Any,
) -> None:
    """Run the prediction or tracking loop over `source`, which must have instances."""
    yolo = load_model(model, openvino_precision)
    run_loop = yolo.track if track else yolo.predict
    results = run_loop(source, stream=True, retina_masks=True, verbose=False, **options)
    assert sum(map(len, results)) > 0


def serialize_instances(result: Results) -> list[dict[str, Any]]:
    """Return the instances with the fields of segrun's records."""
    if not len(result):
        return []
    rles = coco_mask.encode(np.asfortranarray(result.masks.data.byte().permute(1, 2, 0)))
    return [
        {
            "class_id": int(class_id),
            "name": result.names[int(class_id)],
            "confidence": confidence,
            "box": box,
            "rle": {"size": rle["size"], "counts": rle["counts"].decode()},
        }
        for (*box, confidence, class_id), rle in zip(result.boxes.data.tolist(), rles, strict=True)
    ]


def save_records(model: str, sources: list[str], target: str, **options: Any) -> None:
    """Write a record in segrun's format for each image in `sources`."""
    yolo = load_model(model)
    with Path(target).open("w") as file:
        for source in sources:
            [result] = yolo.predict(source, verbose=False, **options)
            height, width = result.orig_shape
            record = {"source": source, "frame": None, "width": width, "height": height}
            print(json.dumps(record | {"instances": serialize_instances(result)}), file=file)


def validate_model(model: str, data: str) -> None:
    load_model(model).val(data=data, plots=False, verbose=False)


if __name__ == "__main__":
    dispatch_command(
        time_images,
        export_model,
        save_random_checkpoint,
        process_source,
        save_records,
        validate_model,
    )
