"""The statistics that a run prints at its end."""

import time
from collections import Counter, defaultdict

from segrun.job.events import RecordReady
from segrun.job.region_totals import RegionTotals
from segrun.options import Regions
from segrun.sources import describe_unsupported_files

_MAX_LISTED_CLASSES = 6


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _format_class_counts(class_counts: Counter[str], noun: str) -> str:
    total = _format_count(class_counts.total(), noun)
    listed = [f"{count} {name}" for name, count in class_counts.most_common(_MAX_LISTED_CLASSES)]
    if len(class_counts) > len(listed):
        listed.append("...")
    return f"{total} ({', '.join(listed)})" if listed else total


class RunSummary:
    """Accumulates records. `unsupported_files` counts the files that were not read, by suffix."""

    def __init__(
        self,
        skipped_input_count: int,
        unsupported_files: Counter[str],
        regions: Regions | None = None,
    ) -> None:
        self.image_count = 0
        self.failure_count = 0
        self._start_time = time.perf_counter()
        self._skipped_input_count = skipped_input_count
        self._unsupported_files = unsupported_files
        self._region_totals = RegionTotals(regions or Regions())
        self._truncated_count = 0
        self._dropped_frame_count = 0
        self._reused_frame_count = 0
        self._propagated_frame_count = 0
        self._reconnection_count = 0
        self._class_counts: Counter[str] = Counter()
        self._stage_seconds: dict[str, float] = defaultdict(float)
        self._track_class_scores: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)

    def add_record(self, event: RecordReady) -> None:
        """Count one image, frame or failure."""
        record = event.record
        if "error" in record:
            self.failure_count += 1
            return
        self.image_count += 1
        self._region_totals.add_record(record)
        self._dropped_frame_count += event.dropped_frame_count
        if "truncated" in record:
            self._truncated_count += 1
        if "reused" in record:
            self._reused_frame_count += 1
        if "propagated" in record:
            self._propagated_frame_count += 1
        if "gap" in record:
            self._reconnection_count += 1
        for stage, seconds in event.timings.items():
            self._stage_seconds[stage] += seconds
        for instance in record["instances"]:
            self._class_counts[instance["name"]] += 1
            if track_id := instance.get("track_id"):
                class_scores = self._track_class_scores[record["source"], track_id]
                class_scores[instance["name"]] += instance["confidence"]

    def format_totals(self) -> str:
        """Return the line with the numbers of images, instances and failures."""
        elapsed_seconds = time.perf_counter() - self._start_time
        images = _format_count(self.image_count, "image")
        instances = _format_class_counts(self._class_counts, "instance")
        counts = {
            "failed": self.failure_count,
            "done before": self._skipped_input_count,
            "frames dropped": self._dropped_frame_count,
            "still frames reused": self._reused_frame_count,
            "frames propagated": self._propagated_frame_count,
            "reconnected": self._reconnection_count,
        }
        notes = [f"{count} {description}" for description, count in counts.items() if count]
        return "; ".join([f"{images} in {elapsed_seconds:.2f} s: {instances}", *notes])

    def format_warnings(self) -> list[str]:
        """Return a line for each reason that the results may be incomplete."""
        lines = []
        if self._truncated_count:
            lines.append(
                f"{_format_count(self._truncated_count, 'image')} had more instances than "
                "--max-det allows, and those with the lowest scores are omitted"
            )
        if self._unsupported_files:
            lines.append(describe_unsupported_files(self._unsupported_files))
        return lines

    def format_details(self) -> list[str]:
        """Return the lines with the tracks, the regions' totals and the time per stage."""
        lines = []
        if self._track_class_scores:
            track_classes = Counter(
                scores.most_common(1)[0][0] for scores in self._track_class_scores.values()
            )
            lines.append(_format_class_counts(track_classes, "distinct object"))
        if self.image_count:
            lines += self._region_totals.format_lines()
            stages = ", ".join(
                f"{stage} {1000 * seconds / self.image_count:.1f}"
                for stage, seconds in self._stage_seconds.items()
            )
            lines.append(f"ms per image (stages overlap): {stages}")
        return lines
