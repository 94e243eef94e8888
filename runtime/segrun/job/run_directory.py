"""The output directory of a run, and the state from which the run can be resumed.

A frame's files are written before its record, and the manifest marks an input as done last. These
writes are not flushed to the disk, so resuming verifies the manifest against records and files.
"""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path

from segrun.errors import InputError, OptionError, SegrunError
from segrun.job.event_log import EventLog
from segrun.job.fingerprints import read_stat_signature
from segrun.job.journal import Journal, JsonObject
from segrun.job.lock import lock_directory
from segrun.job.manifest import InputManifest, ManifestEntry
from segrun.job.migrations import migrate_version_1, migrate_version_2
from segrun.job.names import assign_output_names, get_canonical_location
from segrun.job.output_log import RUN_FILES, STATE_DIRECTORY_NAME, OutputLog, OutputVersion
from segrun.job.processor import describe_write_error
from segrun.job.run_config import FORMAT_VERSION, RunConfig, read_run_config, write_run_config
from segrun.outputs import WRITERS, create_writers
from segrun.outputs.base import OutputItem
from segrun.result import Result
from segrun.sources import Input
from segrun.sources.discovery import OUTPUT_MARKER
from segrun.system.files import remove_temporary_files

_MAX_LISTED_FILES = 5


def create_default_directory() -> Path:
    """Create and return the first of runs/segrun-1, runs/segrun-2, ... that does not exist."""
    Path("runs").mkdir(exist_ok=True)
    for number in count(1):
        path = Path(f"runs/segrun-{number}")
        try:
            path.mkdir()
        except FileExistsError:
            continue
        break
    return path


class RunDirectory:
    """The records, output files and state of one run. Use it inside `open`."""

    def __init__(self, path: Path, config: RunConfig) -> None:
        self.path = path
        self._config = config
        self._state_directory = path / STATE_DIRECTORY_NAME
        self._writers = create_writers(path, config.output_formats, config.writer_options)
        self._targets = [writer.target for writer in self._writers if writer.target_name]
        records_directory = path if "json" in config.output_formats else self._state_directory
        self._records = Journal(records_directory / "results.jsonl")
        self._record_counts: Counter[str] = Counter()
        self._event_log = None
        if "events" in config.output_formats:
            self._event_log = EventLog(path / WRITERS["events"].target_name)
        self._output_log = OutputLog(path)
        self._manifest: InputManifest

    @contextmanager
    def open(self, resume: bool, given_options: Collection[str] = ()) -> Iterator["RunDirectory"]:
        """Lock the directory, and create or load its state.

        Raises:
            OptionError: It holds other files, or a run that cannot be resumed with these options.
            SegrunError: It is in use, or its state is damaged.
        """
        if read_run_config(self.path) is None:
            self._check_targets_absent()
        self._state_directory.mkdir(parents=True, exist_ok=True)
        with lock_directory(self.path, self._state_directory / "lock"):
            # Read again, because another run may have ended before the lock was taken.
            stored_config = read_run_config(self.path)
            if stored_config:
                self._check_resumable(stored_config, resume, given_options)
                remove_temporary_files(self.path)
            self._manifest = InputManifest(self._state_directory / "ledger.jsonl", self.path)
            if stored_config:
                self._migrate_state(stored_config.version)
            if stored_config is None or stored_config.version < FORMAT_VERSION:
                write_run_config(self.path, self._config)
            self._record_counts = Counter(record["source"] for record in self._read_records())
            for target in self._targets:
                if not target.suffix:
                    target.mkdir(exist_ok=True)
                    (target / OUTPUT_MARKER).touch()
            yield self

    def plan_inputs(self, inputs: list[Input], source_directories: list[str]) -> list[Input]:
        """Return the inputs to process, each with its name, and remove their earlier outputs.

        Raises:
            OptionError: Resuming would mix results or lose the user's edits. Nothing is removed.
            SegrunError: The manifest lacks an input that has records.
        """
        inputs = self._exclude_own_outputs(inputs)
        matches = self._manifest.match_inputs(inputs)
        versions = self._output_log.read_versions()
        retried = {
            item: entry
            for item, entry in matches.items()
            if self._needs_retry(item, entry, versions[entry.name])
        }
        new_inputs = [item for item in inputs if item not in matches]
        stale_sources = {entry.source for entry in retried.values()}
        stale_sources.update(item.source for item in new_inputs)
        retried_names = {entry.name for entry in retried.values()}
        self._check_records_complete(
            stale_sources
            - {entry.source for item, entry in retried.items() if _is_missing(item, entry)},
            versions[RUN_FILES],
        )
        self._check_not_edited(
            [version for owner in (RUN_FILES, *retried_names) for version in versions[owner]]
        )

        reserved_names = [entry.name for entry in self._manifest.entries.values()]
        new_names = assign_output_names(new_inputs, source_directories, reserved_names)
        names = dict(zip(new_inputs, new_names, strict=True))
        names.update((item, entry.name) for item, entry in retried.items())

        self._remove_earlier_outputs(stale_sources, retried_names)
        entries = self._manifest.entries | {entry.source: entry for entry in matches.values()}
        for entry in retried.values():
            del entries[entry.source]
        for item, name in names.items():
            location = get_canonical_location(item)
            remote_file = item.remote_file
            signature = remote_file.signature if remote_file else read_stat_signature(location)
            entries[item.source] = ManifestEntry(
                location, item.source, name, stat_signature=signature
            )
        self._manifest.save_entries(entries.values())
        return [replace(item, name=names[item]) for item in inputs if item in names]

    def check_run_files_replaceable(self) -> None:
        """Raise `SegrunError` if writing the run's tables again would lose rows or edits."""
        versions = self._output_log.read_versions()[RUN_FILES]
        self._check_records_complete((), versions)
        self._check_not_edited(versions)

    def append_record(self, record: JsonObject) -> None:
        """Append the record of an image, a frame or a failure."""
        self._records.append(record)
        self._record_counts[record["source"]] += 1
        if self._event_log:
            self._event_log.append_record(record)

    def mark_done(self, source: str, file_count: int) -> None:
        """Record that all records and the `file_count` output files of `source` are written."""
        self._manifest.mark_done(source, self._record_counts[source], file_count)

    def count_unfinished_files(self) -> int:
        """Return the number of input files that are not done."""
        return sum(
            not entry.is_done or self._has_lost_records(entry)
            for entry in self._manifest.entries.values()
            if entry.stat_signature
        )

    def write_run_files(self) -> list[str]:
        """Write the outputs that cover the whole run, and return a message for each that failed."""
        for entry in list(self._manifest.entries.values()):
            # The tables will hold these records, so a later attempt must notice their loss.
            record_count = self._record_counts[entry.source]
            if not entry.is_done and record_count != (entry.record_count or 0):
                self._manifest.update_entry(replace(entry, record_count=record_count))
        messages = []
        for writer in self._writers:
            try:
                with self._output_log.track_writes(RUN_FILES):
                    writer.write_run_files(self._read_items(), self._config.class_names or {})
            except Exception as error:
                messages.append(f"Cannot write {writer.target}: {describe_write_error(error)}")
        if self._event_log:
            try:
                self._event_log.complete_rows(self._read_records())
            except (OSError, SegrunError) as error:
                messages.append(f"Cannot complete the events: {error}")
        return messages

    def _read_records(self) -> Iterator[JsonObject]:
        return self._records.read(_validate_record)

    def _read_items(self) -> Iterator[OutputItem | InputError]:
        return self._records.read(self._deserialize_item)

    def _deserialize_item(self, record: JsonObject) -> OutputItem | InputError:
        if "error" in record:
            return InputError(record["error"], record["source"])
        return OutputItem(
            Result.from_dict(record),
            self._manifest.entries[record["source"]].name,
            metres_per_pixel=record.get("metres_per_pixel"),
        )

    def _migrate_state(self, version: int) -> None:
        if version <= 1:
            migrate_version_1(self._state_directory, self._manifest, self._read_records())
        if version <= 2:
            migrate_version_2(self._manifest, self._read_records())
            self._output_log.enable_backups()

    def _exclude_own_outputs(self, inputs: list[Input]) -> list[Input]:
        """Drop the run's own outputs, which a glob that the shell expanded may have matched."""
        prefixes = tuple(f"{target.resolve()}{os.sep}" for target in self._targets)
        return [item for item in inputs if not get_canonical_location(item).startswith(prefixes)]

    def _has_lost_records(self, entry: ManifestEntry) -> bool:
        return self._record_counts[entry.source] < (entry.record_count or 0)

    def _needs_retry(
        self, item: Input, entry: ManifestEntry, versions: list[OutputVersion]
    ) -> bool:
        if not entry.is_done:
            return True
        is_complete = (
            self._record_counts[entry.source] == entry.record_count
            and len(versions) >= entry.file_count
            and all(map(self._output_log.is_intact, versions))
        )
        return not is_complete and not _is_missing(item, entry)

    def _remove_earlier_outputs(self, sources: set[str], input_names: set[str]) -> None:
        if self._event_log:
            self._event_log.check_not_edited(self._read_records())
            self._event_log.rewrite_rows([])  # It must never hold more than the records.
        # Rewriting also removes a torn last line, to which the next record would be appended.
        if self._records.path.exists():
            self._records.rewrite(
                record for record in self._read_records() if record["source"] not in sources
            )
        if self._event_log:
            self._event_log.rewrite_rows(self._read_records())
        for source in sources:
            del self._record_counts[source]
        self._output_log.remove_files(input_names)
        for writer in self._writers:
            for name in input_names:
                for directory in writer.list_frame_directories(name):
                    self._output_log.back_up_unlogged(directory)

    def _check_targets_absent(self) -> None:
        for target in (self._records.path, *self._targets):
            if target.exists():
                raise OptionError(
                    f"{target} exists, and would be written to. Name another directory."
                )

    def _check_resumable(
        self, stored_config: RunConfig, resume: bool, given_options: Collection[str]
    ) -> None:
        if not resume:
            raise OptionError(
                f"{self.path} holds an earlier run. Add --resume, or name another directory."
            )
        if conflict := self._config.find_conflict(stored_config, given_options):
            raise OptionError(
                f"Cannot resume {self.path}: {conflict}. "
                "Use the same model and options, or another directory."
            )

    def _check_records_complete(
        self, repeated_sources: Collection[str], run_files: list[OutputVersion]
    ) -> None:
        """Check that the records match the manifest, except those of `repeated_sources`."""
        for source in self._record_counts:
            if source not in self._manifest.entries and source not in repeated_sources:
                raise SegrunError(
                    f"Cannot resume {self.path}: {source} has records, but the run's list of "
                    "inputs lacks it. Repeat the whole command with that input, and --resume."
                )
        tables = [version.path for version in run_files if self._output_log.is_intact(version)]
        for entry in self._manifest.entries.values():
            if tables and self._has_lost_records(entry) and entry.source not in repeated_sources:
                raise OptionError(
                    f"Cannot resume {self.path}: records of {entry.source} are missing from "
                    f"{self._records.path}, so {self.path / tables[0]} would lose them. Repeat "
                    "the whole command with that input and --resume, or move that file away."
                )

    def _check_not_edited(self, versions: list[OutputVersion]) -> None:
        paths = self._output_log.find_edited_files(versions)
        if not paths:
            return
        listed = ", ".join(map(str, paths[:_MAX_LISTED_FILES]))
        if len(paths) > _MAX_LISTED_FILES:
            listed += f" and {len(paths) - _MAX_LISTED_FILES} more"
        raise OptionError(
            f"Cannot resume {self.path}: it would replace files that were changed after the run "
            f"wrote them: {listed}. Move them away, or use another output directory."
        )


def _is_missing(item: Input, entry: ManifestEntry) -> bool:
    """Return whether the input was a file that no longer exists, so it cannot run again."""
    return bool(entry.stat_signature) and not (item.remote_file or os.path.isfile(entry.location))


def _validate_record(record: JsonObject) -> JsonObject:
    if not isinstance(record["source"], str):
        raise TypeError("its source is not a string")
    return record
