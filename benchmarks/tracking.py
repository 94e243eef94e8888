"""Tracking accuracy on generated videos, against the peers' trackers on the same detections."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import assets, belt
from benchmarks.belt import BeltFrame, TrackedBoxes
from benchmarks.peers import run_worker
from benchmarks.report import Table
from segrun import Segmenter

# The tracker's parameters were chosen on seeds 0 to 9.
_SEEDS = range(10, 14)
_STEADY_FRAME_COUNT = 240
_FRAME_COUNT = 80
_SMOKE_FRAME_COUNT = 6
# segrun's tracker also uses detections down to this score.
_MIN_SCORE = 0.1

# Each takes a seed and a number of frames.
_VIDEO_GENERATORS: dict[str, Callable[[int, int], list[BeltFrame]]] = {
    "Steady": belt.generate_steady_frames,
    "Every third frame": lambda seed, count: belt.generate_steady_frames(seed, 3 * count)[::3],
    "Camera jumps": belt.generate_jumping_frames,
    "Indexing belt": belt.generate_indexing_frames,
    "Dropped frames": belt.generate_dropped_frames,
    "Cuts": belt.generate_cut_frames,
}


@dataclass
class _Scores:
    """One tracker's scores on several videos."""

    idf1_scores: list[float] = field(default_factory=list)
    switch_count: int = 0
    transfer_count: int = 0

    @property
    def idf1(self) -> float:
        return float(np.mean(self.idf1_scores))

    def add_video(self, frames: list[BeltFrame], tracks: list[TrackedBoxes]) -> None:
        ground_truth = [frame.ground_truth for frame in frames]
        self.idf1_scores.append(belt.compute_idf1(ground_truth, tracks))
        switch_count, transfer_count = belt.count_id_errors(ground_truth, tracks)
        self.switch_count += switch_count
        self.transfer_count += transfer_count


def _track_with_segrun(model: Segmenter, frames: list[BeltFrame]) -> list[TrackedBoxes]:
    tracker = model.create_tracker()
    tracks = []
    for frame in frames:
        result = tracker.update(frame.image, time=frame.time)
        pairs = zip(result.track_id, result.xyxy, strict=True)
        tracks.append([(track_id, box) for track_id, box in pairs if track_id > 0])
    return tracks


def _track_with_peers(
    model: Segmenter, videos: list[list[BeltFrame]]
) -> list[dict[str, list[TrackedBoxes]]]:
    detections = [
        [
            np.column_stack([result.xyxy, result.confidence, result.class_id]).tolist()
            for result in model.stream([frame.image for frame in frames], conf=_MIN_SCORE)
        ]
        for frames in videos
    ]
    with tempfile.TemporaryDirectory() as directory:
        paths = {
            "frames_path": Path(directory, "frames.npz"),
            "detections_path": Path(directory, "detections.json"),
            "target": Path(directory, "tracks.json"),
        }
        np.savez(paths["frames_path"], *([frame.image for frame in frames] for frames in videos))
        paths["detections_path"].write_text(json.dumps(detections))
        run_worker("trackers", "track_videos", **paths)
        return json.loads(paths["target"].read_text())


def measure_tracking(smoke: bool) -> Table:
    yield ["Video", "Tracker", "IDF1", "Id switches", "Id transfers"]
    model = Segmenter(assets.get_export("sample"), "cpu")
    for label, generate_frames in _VIDEO_GENERATORS.items():
        frame_count = _STEADY_FRAME_COUNT if label == "Steady" else _FRAME_COUNT
        if smoke:
            videos = [generate_frames(_SEEDS[0], _SMOKE_FRAME_COUNT)]
        else:
            videos = [generate_frames(seed, frame_count) for seed in _SEEDS]
        ours = _Scores()
        peers: dict[str, _Scores] = defaultdict(_Scores)
        for frames, peer_tracks in zip(videos, _track_with_peers(model, videos), strict=True):
            ours.add_video(frames, _track_with_segrun(model, frames))
            for name, tracks in peer_tracks.items():
                peers[name].add_video(frames, tracks)
        best_names = [
            max(peers, key=lambda name: peers[name].idf1),
            min(peers, key=lambda name: peers[name].switch_count),
        ]
        for name, scores in ({"segrun": ours} | {name: peers[name] for name in best_names}).items():
            counts = map(str, [scores.switch_count, scores.transfer_count])
            yield [label, name, f"{scores.idf1:.3f}", *counts]
        if smoke:
            return
