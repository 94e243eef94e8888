"""The CSV tables of tracking: one row per track, and one per event."""

from collections import defaultdict
from dataclasses import dataclass, field

from segrun.outputs.base import OutputItem, RecordWriter, RunItems
from segrun.outputs.table import Row, round_measurement, write_csv
from segrun.result import Result

_COLUMNS = (
    *("source", "track_id", "class_id", "name", "first_time", "last_time"),
    *("first_frame", "last_frame", "frames", "area", "confidence", "unit", "real_area"),
)


@dataclass
class _TrackStatistics:
    """Running totals of one track, whose size does not depend on its duration."""

    first_frame: int | None
    first_time: float | None
    last_frame: int | None = None
    last_time: float | None = None
    frame_count: int = 0
    total_area: int = 0
    max_confidence: float = 0.0
    class_scores: dict[tuple[int, str], float] = field(default_factory=lambda: defaultdict(float))

    def add_instance(self, result: Result, index: int) -> None:
        score = float(result.confidence[index])
        class_id = int(result.class_id[index])
        self.last_frame = result.frame
        self.last_time = result.time
        self.frame_count += 1
        self.total_area += result.masks[index].area
        self.max_confidence = max(self.max_confidence, score)
        self.class_scores[class_id, result.names[class_id]] += score


class EventWriter(RecordWriter):
    """The run directory appends to this file itself, beside the records."""

    target_name = "events.csv"


class TrackWriter(RecordWriter):
    """A track's class is the one with the highest total score, and its area is the mean."""

    target_name = "tracks.csv"
    requires_tracking = True
    used_options = ("pixel_size",)

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        tracks: dict[tuple[str | None, int], _TrackStatistics] = {}
        for item in items:
            if not isinstance(item, OutputItem) or item.result.track_id is None:
                continue
            result = item.result
            for index, track_id in enumerate(item.result.track_id.tolist()):
                if track_id < 0:
                    continue
                key = (result.source, track_id)
                if key not in tracks:
                    tracks[key] = _TrackStatistics(result.frame, result.time)
                tracks[key].add_instance(result, index)
        rows = (self._build_row(*key, track) for key, track in tracks.items())
        write_csv(self.target, _COLUMNS, rows)

    def _build_row(self, source: str | None, track_id: int, track: _TrackStatistics) -> Row:
        class_id, class_name = max(track.class_scores, key=track.class_scores.__getitem__)
        mean_area = track.total_area / track.frame_count
        scale, unit = self.options.get_scale(None)
        return {
            "source": source,
            "track_id": track_id,
            "class_id": class_id,
            "name": class_name,
            "first_time": track.first_time,
            "last_time": track.last_time,
            "first_frame": track.first_frame,
            "last_frame": track.last_frame,
            "frames": track.frame_count,
            "area": round(mean_area, 1),
            "confidence": track.max_confidence,
            "unit": unit,
            "real_area": round_measurement(mean_area * scale[0, 0] ** 2),
        }
