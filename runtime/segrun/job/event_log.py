"""events.csv: a view of the records' events, which grows as they are appended."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

from segrun.errors import OptionError
from segrun.events import Event
from segrun.job.journal import JsonObject
from segrun.outputs.table import Row, escape_formula
from segrun.system import atomic_write

_COLUMNS = (
    *("source", "type", "track_id", "name", "frame", "time", "timestamp"),
    *("line", "direction", "zone", "dwell_seconds"),
)
_DWELL_DECIMALS = 6


class EventLog:
    """A record is stored before its rows, so an unedited file is a prefix of the records' table."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append_record(self, record: JsonObject) -> None:
        """Append the rows of a record's events."""
        if record.get("events"):
            with self.path.open("ab") as file:
                file.write(_encode_rows(_build_reported_rows(record)))

    def check_not_edited(self, records: Iterable[JsonObject]) -> None:
        """Raise `OptionError` if the file holds anything that `records` cannot restore."""
        self._find_missing_content(records)

    def rewrite_rows(self, records: Iterable[JsonObject]) -> None:
        """Replace the file by the events of `records`, so that more records can be appended."""
        with atomic_write(self.path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(_encode_table(records))

    def complete_rows(self, records: Iterable[JsonObject]) -> None:
        """Append what the file lacks. Raises `OptionError` if it was edited."""
        content = self._find_missing_content(records)
        with self.path.open("ab") as file:
            file.write(content)

    def _find_missing_content(self, records: Iterable[JsonObject]) -> bytes:
        open_tracks = _OpenLiveTracks()
        expected = b"".join(_encode_table(map(open_tracks.add_record, records)))
        expected += _encode_rows(open_tracks.build_final_rows())
        content = self.path.read_bytes() if self.path.exists() else b""
        if not expected.startswith(content):
            raise OptionError(
                f"{self.path} was changed, or holds events whose records are missing. Move it "
                "away, and --resume writes it again."
            )
        return expected[len(content) :]


class _OpenLiveTracks:
    """Ends the tracks of live sources, which stop without a last frame to report that in."""

    def __init__(self) -> None:
        self._last_records: dict[str, JsonObject] = {}
        # Both by source and track id.
        self._last_sightings: dict[tuple[str, int], tuple[JsonObject, Event]] = {}
        self._zone_entries: dict[tuple[str, int], dict[str | None, Event]] = {}

    def add_record(self, record: JsonObject) -> JsonObject:
        """Update the open tracks, and return `record`."""
        if "timestamp" not in record:
            return record
        self._last_records[record["source"]] = record
        for instance in record["instances"]:
            if track_id := instance.get("track_id"):
                end = Event(
                    "track_end", track_id, instance["name"], record["frame"], record["time"]
                )
                self._last_sightings[record["source"], track_id] = (record, end)
        for event in map(Event.from_dict, record.get("events", ())):
            key = (record["source"], event.track_id)
            if event.type == "zone_enter":
                self._zone_entries.setdefault(key, {})[event.zone] = event
            elif event.type == "zone_exit":
                self._zone_entries.get(key, {}).pop(event.zone, None)
            elif event.type == "track_end":
                self._last_sightings.pop(key, None)
                self._zone_entries.pop(key, None)
        return record

    def build_final_rows(self) -> Iterator[Row]:
        for source, record in self._last_records.items():
            for event in record.get("pending_events", ()):
                self._zone_entries.get((source, event["track_id"]), {}).pop(event.get("zone"), None)
                yield _build_row(record, event)
        for key, (record, end) in self._last_sightings.items():
            for zone, entry in self._zone_entries.get(key, {}).items():
                dwell_seconds = round(record["time"] - entry.time, _DWELL_DECIMALS)
                zone_exit = replace(end, type="zone_exit", zone=zone, dwell_seconds=dwell_seconds)
                yield _build_row(record, zone_exit.to_dict())
            yield _build_row(record, end.to_dict())


def _encode_table(records: Iterable[JsonObject]) -> Iterator[bytes]:
    yield _encode_rows([{column: column for column in _COLUMNS}])
    for record in records:
        if record.get("events"):
            yield _encode_rows(_build_reported_rows(record))


def _build_reported_rows(record: JsonObject) -> list[Row]:
    return [_build_row(record, event) for event in record["events"]]


def _build_row(record: JsonObject, event: JsonObject) -> Row:
    row: Row = {"source": record["source"], **event}
    if "timestamp" in record:
        delay = timedelta(seconds=record["time"] - event["time"])
        timestamp = datetime.fromisoformat(record["timestamp"]) - delay
        row["timestamp"] = timestamp.isoformat(timespec="milliseconds")
    return row


def _encode_rows(rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows([escape_formula(row.get(key)) for key in _COLUMNS] for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
