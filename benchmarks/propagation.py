"""The speed and accuracy of --propagate, against inference on every frame."""

import json
import resource
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks import assets, belt
from benchmarks.peers import run_offline
from benchmarks.report import Table
from segrun import Result
from tests.support import BIN, DATA

_CAR_VIDEO = DATA / "video/car-detection.mp4"
_CAR_LINE = "road=0,200,768,200"
_BELT_LINE = "gate=160,0,160,480"
_BELT_SEED = 101
_BELT_FRAME_COUNT = 300
_KEYFRAME_INTERVAL = 5
_HIGH_SCORE = 0.5
_PASS_COUNT = 5


@dataclass(frozen=True)
class _Run:
    results: list[Result]
    seconds: float
    cpu_seconds: float


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _run_segrun(model_name: str, *arguments: object) -> _Run:
    model = assets.get_export(model_name)
    command = [BIN / "segrun", "--model", model, "--device", "cpu", "--json", *arguments]
    start_cpu_seconds = _get_child_cpu_seconds()
    start_time = time.perf_counter()
    output = run_offline(command)
    seconds = time.perf_counter() - start_time
    results = [Result.from_dict(json.loads(line)) for line in output.splitlines()]
    return _Run(results, seconds, _get_child_cpu_seconds() - start_cpu_seconds)


def _format_mean_iou(run: _Run, reference: _Run, min_score: float) -> str:
    """Average each reference mask's best IoU, which is 0 if the mask was missed."""
    ious = [
        max((mask.iou(other) for other in result.masks), default=0)
        for result, expected in zip(run.results, reference.results, strict=True)
        for mask in expected[expected.confidence > min_score].masks
    ]
    return f"{np.mean(ious):.3f}" if ious else "-"


def _get_belt_video(frame_count: int) -> Path:
    def write_video(path: Path) -> None:
        images = (image for image, _ in belt.generate_belt_video(_BELT_SEED, frame_count))
        assets.write_h264(path, images, (belt.WIDTH, belt.HEIGHT))

    return assets.get_or_create(f"belt-{_BELT_SEED}-{frame_count}.mp4", write_video)


def _compare_runs(label: str, pass_count: int, *arguments: object) -> Table:
    """Alternate the two modes, and report the run of each that took the median time."""
    passes = [
        (_run_segrun(*arguments), _run_segrun(*arguments, "--propagate", _KEYFRAME_INTERVAL))
        for _ in range(pass_count)
    ]
    reference, propagated = (
        sorted(runs, key=lambda run: run.seconds)[pass_count // 2]
        for runs in zip(*passes, strict=True)
    )
    for mode, run in {
        "every frame": reference,
        f"`--propagate {_KEYFRAME_INTERVAL}`": propagated,
    }.items():
        events = [event for result in run.results for event in result.events]
        yield [
            f"{label}, {mode}",
            f"{run.seconds:.1f}",
            f"{run.cpu_seconds:.1f}",
            f"{np.mean([not result.propagated for result in run.results]):.0%}",
            _format_mean_iou(run, reference, _HIGH_SCORE),
            _format_mean_iou(run, reference, 0),
            str(sum(event.type == "line_cross" for event in events)),
        ]


def measure_propagation(smoke: bool) -> Table:
    yield [
        *("Run", "Time, s", "CPU time, s", "Frames inferred"),
        *(f"Mask IoU, scores over {_HIGH_SCORE}", "Mask IoU, all", "Crossings"),
    ]
    flags = ["--start", 6, "--end", 6.5] if smoke else []
    pass_count = 1 if smoke else _PASS_COUNT
    yield from _compare_runs(
        "Cars", pass_count, assets.DEFAULT_MODEL, _CAR_VIDEO, "--line", _CAR_LINE, *flags
    )
    belt_video = _get_belt_video(6 if smoke else _BELT_FRAME_COUNT)
    yield from _compare_runs("Belt", pass_count, "sample", belt_video, "--line", _BELT_LINE)
