"""The list of a run's inputs, identified by content as well as by path."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from segrun.errors import OptionError
from segrun.job.fingerprints import compute_file_digest, read_stat_signature
from segrun.job.journal import Journal, JsonObject
from segrun.job.names import get_canonical_location
from segrun.sources import Input
from segrun.system.storage_urls import get_protocol


@dataclass(frozen=True)
class ManifestEntry:
    """The state of one input.

    Attributes:
        location: The input's canonical location.
        name: Its name in the output directory.
        stat_signature: Of the input file as it was read; None if it was not a regular file.
            For a remote file, its `RemoteFile.signature`.
        digest: Of the input file, once it is done. None for a remote file.
        record_count: The number of records that it is known to have had.
        file_count: The number of output files that it had when it was done.
    """

    location: str
    source: str
    name: str
    is_done: bool = False
    stat_signature: str | None = None
    digest: str | None = None
    record_count: int | None = None
    file_count: int = 0

    def serialize(self) -> JsonObject:
        """Return the stored form. Its keys never change."""
        return {
            "place": self.location,
            "source": self.source,
            "name": self.name,
            "is_done": self.is_done,
            "stamp": self.stat_signature,
            "digest": self.digest,
            "record_count": self.record_count,
            "file_count": self.file_count,
        }

    @classmethod
    def deserialize(cls, stored: JsonObject) -> "ManifestEntry":
        """Read the stored form. Version 2 has no counts."""
        return cls(
            location=stored["place"],
            source=stored["source"],
            name=stored["name"],
            is_done=stored["is_done"],
            stat_signature=stored["stamp"],
            digest=stored["digest"],
            record_count=stored.get("record_count"),
            file_count=stored.get("file_count", 0),
        )


class InputManifest:
    """Entries by source, stored in a journal in which the last line of a source is current."""

    def __init__(self, path: Path, output_directory: Path) -> None:
        self._journal = Journal(path)
        self._output_directory = output_directory
        self.entries = {
            entry.source: entry for entry in self._journal.read(ManifestEntry.deserialize)
        }

    def match_inputs(self, inputs: list[Input]) -> dict[Input, ManifestEntry]:
        """Return the entries of the inputs that an earlier attempt listed, at today's locations.

        Raises:
            OptionError: An input was changed or renamed, or its path now names another file.
        """
        if not self.entries:
            return {}
        by_location = {entry.location: entry for entry in self.entries.values()}
        matches = {item: entry for item in inputs if (entry := self._find_entry(item, by_location))}
        matched_sources = {entry.source for entry in matches.values()}
        self._check_not_renamed(
            [item for item in inputs if item not in matches],
            [entry for entry in self.entries.values() if entry.source not in matched_sources],
        )
        return matches

    def save_entries(self, entries: Iterable[ManifestEntry]) -> None:
        """Replace all entries."""
        self.entries = {entry.source: entry for entry in entries}
        self._journal.rewrite(entry.serialize() for entry in self.entries.values())

    def update_entry(self, entry: ManifestEntry) -> None:
        """Replace the entry that has the same source."""
        self._journal.append(entry.serialize())
        self.entries[entry.source] = entry

    def mark_done(self, source: str, record_count: int, file_count: int) -> None:
        """Record that an input's records and files are written, unless it changed meanwhile."""
        entry = self.entries[source]
        digest = None
        if entry.stat_signature and (signature := read_stat_signature(entry.location)):
            if signature != entry.stat_signature:
                return
            digest = _compute_input_digest(entry.location)
        self.update_entry(
            replace(
                entry, is_done=True, digest=digest, record_count=record_count, file_count=file_count
            )
        )

    def _find_entry(
        self, item: Input, by_location: dict[str, ManifestEntry]
    ) -> ManifestEntry | None:
        location = get_canonical_location(item)
        entry = self.entries.get(item.source) or by_location.get(location)
        if entry is None:
            return None
        if item.is_remote:
            signature = item.remote_file.signature if item.remote_file else entry.stat_signature
            if entry.is_done and signature != entry.stat_signature:
                self._refuse_resume(f"{item.source} is not the file that was segmented. Restore it")
            return entry
        if entry.location != location and os.path.lexists(entry.location):
            self._refuse_resume(
                f"its {item.source} was {entry.location}, not {location}. "
                "Run from the same working directory"
            )
        signature = read_stat_signature(location)
        is_untouched = signature == entry.stat_signature and location == entry.location
        if entry.is_done and signature and not is_untouched:
            digest = _compute_input_digest(location)
            if digest and entry.digest not in (None, digest):
                self._refuse_resume(f"{item.source} is not the file that was segmented. Restore it")
            if digest:
                entry = replace(entry, stat_signature=signature, digest=digest)
        return replace(entry, location=location)

    def _check_not_renamed(self, new_inputs: list[Input], unmatched: list[ManifestEntry]) -> None:
        """Refuse an input that is listed under another name: it would get its records twice."""
        missing = [
            entry
            for entry in unmatched
            if not get_protocol(entry.location) and not os.path.lexists(entry.location)
        ]
        by_digest = {entry.digest: entry for entry in missing if entry.digest}
        by_file_name = {
            Path(entry.location).name: entry
            for entry in missing
            if not entry.digest and (entry.is_done or entry.stat_signature)
        }
        for item in new_inputs:
            entry = by_file_name.get(Path(item.location).name)
            if entry is None and by_digest and os.path.isfile(item.location):
                entry = by_digest.get(_compute_input_digest(item.location) or "")
            if entry:
                self._refuse_resume(f"{item.source} was named {entry.source}. Restore that name")

    def _refuse_resume(self, reason: str) -> NoReturn:
        raise OptionError(
            f"Cannot resume {self._output_directory}: {reason}, or use another output directory."
        )


def _compute_input_digest(location: str) -> str | None:
    """Return the digest, or None if the file is unreadable, which must not end the whole run."""
    try:
        return compute_file_digest(location)
    except OSError:
        return None
