"""Whole commands, from process start to exit: their time and their peak memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import assets
from benchmarks.configurations import compute_input_size, get_thresholds
from benchmarks.peers import build_worker_command
from benchmarks.report import Table, format_with_ratio
from benchmarks.timing import compare_commands, measure_command
from tests.support import BIN

_MODEL_NAME = assets.DEFAULT_MODEL
_TILE_SIZE = 640
_SHORT_TASK_REPEAT_COUNT = 3


@dataclass(frozen=True)
class Task:
    label: str
    command: list[Any]
    peer_command: list[Any]
    repeat_count: int = 1


def _build_segrun_command(source: Path, *flags: object) -> list[Any]:
    model = assets.get_export(_MODEL_NAME)
    return [BIN / "segrun", source, "--model", model, "--device", "cpu", *flags]


def _create_prediction_task(
    label: str, source: Path, flags: list[Any], repeat_count: int = 1, **peer_options: Any
) -> Task:
    """The peer writes label files, and runs its dynamic ONNX export unless `model` is given."""
    thresholds = get_thresholds(_MODEL_NAME)
    threshold_flags = [f"--{name}={value}" for name, value in thresholds.items()]
    defaults = {"model": assets.get_peer_export(_MODEL_NAME), "save_txt": True, **thresholds}
    peer_command = build_worker_command(
        "ultralytics", "process_source", source=source, **(defaults | peer_options)
    )
    command = _build_segrun_command(source, *threshold_flags, *flags)
    return Task(label, command, peer_command, repeat_count)


def _create_prediction_tasks(smoke: bool) -> Iterator[Task]:
    image_count = 2 if smoke else 128
    frame_count = 3 if smoke else 150
    side = 1000 if smoke else 5000
    directory = assets.get_image_directory(image_count)
    video = assets.get_video(frame_count, assets.FULL_HD)
    large_image = assets.get_large_jpeg((side, side))
    # A video has one frame size, so the peer can use a static OpenVINO export.
    input_size = compute_input_size(assets.FULL_HD)
    openvino = {
        "model": assets.get_peer_export(_MODEL_NAME, "openvino", input_size),
        "openvino_precision": "f32",
    }
    json_flags = ["--save", "json"]
    overlay_flags = ["--save", "json,overlay"]
    images_label = f"{image_count} COCO images"
    video_label = f"{frame_count} frames of 1080p"
    yield _create_prediction_task(
        "One image, overlay",
        assets.CROWDED_IMAGE,
        overlay_flags,
        _SHORT_TASK_REPEAT_COUNT,
        save=True,
    )
    yield _create_prediction_task(images_label, directory, json_flags)
    yield _create_prediction_task(f"{images_label}, overlays", directory, overlay_flags, save=True)
    yield _create_prediction_task(video_label, video, json_flags, **openvino)
    yield _create_prediction_task(
        f"{video_label}, overlays", video, overlay_flags, save=True, **openvino
    )
    yield _create_prediction_task(
        f"{video_label}, tracking", video, [*json_flags, "--track"], track=True, **openvino
    )
    yield _create_prediction_task(
        f"{side**2 // 10**6} MP in tiles of {_TILE_SIZE}",
        large_image,
        [*json_flags, "--tile", _TILE_SIZE],
        tile=_TILE_SIZE,
    )


def _create_model_tasks() -> Iterator[Task]:
    checkpoint = assets.get_checkpoint(_MODEL_NAME)
    export_options = {"source": checkpoint, "target": "a.onnx", "format": "onnx", "dynamic": True}
    yield Task(
        "Export",
        [BIN / "segexport", checkpoint, "-o", "a.onnx"],
        build_worker_command("ultralytics", "export_model", **export_options),
    )
    dataset = assets.get_calibration_dataset()
    model = assets.get_export(_MODEL_NAME)
    peer_model = assets.get_peer_export(_MODEL_NAME)
    yield Task(
        "Evaluate 64 images",
        [BIN / "segeval", "--model", model, "--device", "cpu", "--data", dataset],
        build_worker_command("ultralytics", "validate_model", model=peer_model, data=dataset),
    )


def measure_commands(smoke: bool) -> Table:
    yield ["Task", "Ours, s", "Peer, s", "Ours, MB", "Peer, MB"]
    for task in [*_create_prediction_tasks(smoke), *_create_model_tasks()]:
        repeat_count = 1 if smoke else task.repeat_count
        usage, peer_usage = compare_commands([task.command, task.peer_command], repeat_count)
        yield [
            task.label,
            f"{usage.seconds:.2f}",
            format_with_ratio(peer_usage.seconds, usage.seconds, digits=2),
            f"{usage.peak_megabytes:.0f}",
            f"{peer_usage.peak_megabytes:.0f}",
        ]


def measure_memory(smoke: bool) -> Table:
    yield ["Task", "Peak MB"]
    side = 1000 if smoke else 10_000
    counts = [2] if smoke else [1000, 10_000]
    small_size_flags = ["--imgsz", 128, "--save", "overlay,json,csv"]
    commands = {
        "1,000 instances on 12 MP": _build_segrun_command(
            assets.get_large_jpeg(assets.TWELVE_MEGAPIXELS), "--conf", 0.00001, "--iou", 0.9
        ),
        f"{side**2 // 10**6} MP in tiles of {_TILE_SIZE}": _build_segrun_command(
            assets.get_large_jpeg((side, side)), "--tile", _TILE_SIZE
        ),
    }
    for count in counts:
        directory = assets.get_image_directory(count)
        commands[f"{count:,} images"] = _build_segrun_command(directory, *small_size_flags)
    for count in counts:
        video = assets.get_video(count, (320, 240))
        commands[f"{count:,} frames"] = _build_segrun_command(video, *small_size_flags)
    for label, command in commands.items():
        yield [label, f"{measure_command(command).peak_megabytes:.0f}"]
