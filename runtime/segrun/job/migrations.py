"""Upgrades the state of run directories that earlier releases wrote."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from segrun.job.journal import Journal, JsonObject
from segrun.job.manifest import InputManifest, ManifestEntry
from segrun.sources.discovery import resolve_real_path


def migrate_version_1(
    state_directory: Path, manifest: InputManifest, records: Iterable[JsonObject]
) -> None:
    """Build the manifest from version 1's lists, which identified inputs by path alone."""
    done_sources = set(Journal(state_directory / "videos.jsonl").read(str))
    for record in records:
        if "error" not in record and record["frame"] is None:
            done_sources.add(record["source"])

    def build_entry(stored: list[str]) -> ManifestEntry:
        location, source, name = stored
        return ManifestEntry(str(resolve_real_path(location)), source, name, source in done_sources)

    manifest.save_entries(Journal(state_directory / "inputs.jsonl").read(build_entry))


def migrate_version_2(manifest: InputManifest, records: Iterable[JsonObject]) -> None:
    """Add record counts: one per distinct frame, and at least one for an input that is done."""
    frame_indices: dict[str, set[int | None]] = defaultdict(set)
    for record in records:
        frame_indices[record["source"]].add(record.get("frame"))
    manifest.save_entries(
        replace(entry, record_count=len(frame_indices[entry.source]) or 1)
        if entry.is_done
        else entry
        for entry in manifest.entries.values()
    )
