"""Runs the peers' trackers on saved frames and detections."""

import json
from pathlib import Path

import numpy as np
import supervision
import trackers
from ultralytics.engine.results import Boxes
from ultralytics.trackers.track import TRACKER_MAP
from ultralytics.utils import YAML, IterableSimpleNamespace
from ultralytics.utils.checks import check_yaml
from worker_loop import dispatch_command

ULTRALYTICS_TRACKERS = {
    "ultralytics' default": "ultralytics-tracker",
    "ultralytics' BoT-SORT": "botsort",
    "ultralytics' ByteTrack": "bytetrack",
    "ultralytics' OC-SORT": "ocsort",
    "ultralytics' Deep OC-SORT": "deepocsort",
    "ultralytics' FastTracker": "fasttrack",
    "ultralytics' TrackTrack": "tracktrack",
}
TRACK_ID_COLUMN = 4
DETECTION_INDEX_COLUMN = 7

# For each frame, the track id and the xyxy box of each tracked detection.
type Tracks = list[list[tuple[int, list[float]]]]


def track_with_ultralytics(name: str, frames: np.ndarray, detections: list[np.ndarray]) -> Tracks:
    config = IterableSimpleNamespace(**YAML.load(check_yaml(f"{name}.yaml")))
    tracker = TRACKER_MAP[name](args=config)
    tracks = []
    for frame, rows in zip(frames, detections, strict=True):
        outputs = tracker.update(Boxes(rows, frame.shape[:2]), frame)
        # The detection's box, as for the other trackers, and not the Kalman filter's.
        boxes = [rows[int(output[DETECTION_INDEX_COLUMN]), :4].tolist() for output in outputs]
        track_ids = [int(output[TRACK_ID_COLUMN]) for output in outputs]
        tracks.append(list(zip(track_ids, boxes, strict=True)))
    return tracks


def track_with_ocsort(detections: list[np.ndarray]) -> Tracks:
    tracker = trackers.OCSORTTracker()
    tracks = []
    for rows in detections:
        tracked = tracker.update(
            supervision.Detections(
                rows[:, :4], confidence=rows[:, 4], class_id=rows[:, 5].astype(int)
            )
        )
        pairs = zip(tracked.tracker_id.tolist(), tracked.xyxy.tolist(), strict=True)
        tracks.append([(track_id, box) for track_id, box in pairs if track_id >= 0])
    return tracks


def track_video(frames: np.ndarray, detection_rows: list[list[list[float]]]) -> dict[str, Tracks]:
    """Return each tracker's `Tracks`. A detection is a row of x1, y1, x2, y2, score and class."""
    detections = [np.array(rows, np.float32).reshape(-1, 6) for rows in detection_rows]
    tracks = {
        label: track_with_ultralytics(name, frames, detections)
        for label, name in ULTRALYTICS_TRACKERS.items()
    }
    tracks["trackers' OC-SORT"] = track_with_ocsort(detections)
    return tracks


def track_videos(frames_path: str, detections_path: str, target: str) -> None:
    """Write the result of `track_video` for each array of an .npz file."""
    detections = json.loads(Path(detections_path).read_text())
    with np.load(frames_path) as videos:
        tracks = list(map(track_video, videos.values(), detections))
    Path(target).write_text(json.dumps(tracks))


if __name__ == "__main__":
    dispatch_command(track_videos)
