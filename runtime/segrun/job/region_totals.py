"""The totals of each line and zone, for a run's summary."""

from collections import Counter, defaultdict

from segrun.events import CounterKey, Event
from segrun.job.journal import JsonObject
from segrun.options import Regions


class RegionTotals:
    """Accumulates the records of all sources."""

    def __init__(self, regions: Regions) -> None:
        self._regions = regions
        self._record_count = 0
        self._has_tracking = False
        self._event_counts: Counter[CounterKey | None] = Counter()
        self._pending_events_by_source: dict[str, list[JsonObject]] = {}
        # All by zone name.
        self._max_counts: Counter[str] = Counter()
        self._coverage_sums: dict[str, float] = defaultdict(float)
        self._dwell_sums: dict[str | None, float] = defaultdict(float)
        self._dwell_counts: Counter[str | None] = Counter()

    def add_record(self, record: JsonObject) -> None:
        """Count the record of one image or frame."""
        self._record_count += 1
        self._has_tracking |= "events" in record
        for name, zone in record.get("zones", {}).items():
            self._max_counts[name] = max(self._max_counts[name], zone["count"])
            self._coverage_sums[name] += zone["coverage"]
        self._add_events(record.get("events", []))
        if "timestamp" in record:
            self._pending_events_by_source[record["source"]] = record.get("pending_events", [])

    def _add_events(self, events: list[JsonObject]) -> None:
        for event in map(Event.from_dict, events):
            self._event_counts[event.counter_key] += 1
            if event.dwell_seconds is not None:
                self._dwell_sums[event.zone] += event.dwell_seconds
                self._dwell_counts[event.zone] += 1

    def format_lines(self) -> list[str]:
        """Return a line of text for each line and zone, after the last of one or more records."""
        while self._pending_events_by_source:
            self._add_events(self._pending_events_by_source.popitem()[1])
        counts = self._event_counts
        lines = [
            f"line {name}: {counts[name, 'forward']} forward, {counts[name, 'backward']} backward"
            for name, _ in self._regions.lines
        ]
        for name, _ in self._regions.zones:
            mean_coverage = self._coverage_sums[name] / self._record_count
            figures = [f"at most {self._max_counts[name]} inside"]
            figures.append(f"{mean_coverage:.1%} covered on average")
            if self._has_tracking:
                figures.append(f"{counts[name, 'zone_enter']} entered")
            if dwell_count := self._dwell_counts[name]:
                figures.append(f"mean dwell {self._dwell_sums[name] / dwell_count:.2f} s")
            lines.append(f"zone {name}: {', '.join(figures)}")
        return lines
