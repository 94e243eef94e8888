"""A write-ahead log of output files, which tells the run's own files from the user's edits."""

import logging
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

from segrun.errors import SegrunError
from segrun.job.fingerprints import compute_file_digest
from segrun.job.journal import Journal, JsonObject
from segrun.system import find_unused_path
from segrun.system.files import intercept_atomic_writes

log = logging.getLogger(__name__)

STATE_DIRECTORY_NAME = ".segrun"
RUN_FILES = ""
"""In place of an input's name: the owner of the files that cover the whole run."""


@dataclass(frozen=True)
class OutputVersion:
    """An output file as the run wrote it. `path` is relative to the run directory."""

    owner: str
    path: str
    digest: str
    size: int
    mtime_ns: int

    def serialize(self) -> JsonObject:
        """Return the stored form. Its keys never change."""
        return {
            "owner": self.owner,
            "path": self.path,
            "digest": self.digest,
            "size": self.size,
            "mtime_ns": self.mtime_ns,
        }

    @classmethod
    def deserialize(cls, stored: JsonObject) -> "OutputVersion":
        """Read the stored form."""
        path = PurePath(stored["path"])
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{path} is outside the run directory")
        return cls(
            stored["owner"], stored["path"], stored["digest"], stored["size"], stored["mtime_ns"]
        )

    def is_truncated(self, status: os.stat_result) -> bool:
        """Return whether the content never reached the disk: it is empty, with no later write."""
        return self.size > 0 and status.st_size == 0 and status.st_mtime_ns <= self.mtime_ns


class OutputLog:
    """Logs each output file before it gets its name, and lets no write replace an edited file.

    Each instance appends to a journal of its own, because cluster workers share the directory.
    """

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._log_directory = run_directory / STATE_DIRECTORY_NAME / "outputs"
        self._backup_directory = run_directory / STATE_DIRECTORY_NAME / "backup"
        self._journal = Journal(self._log_directory / f"{os.urandom(6).hex()}.jsonl")
        self._lock = threading.Lock()
        self._has_log_directory = False
        self._file_counts: Counter[str] = Counter()

    def track_writes(self, owner: str) -> AbstractContextManager[None]:
        """Log this thread's atomic writes as files of `owner`: an input's name, or `RUN_FILES`.

        A write that would replace a file that the user changed or created raises `SegrunError`.
        """
        return intercept_atomic_writes(partial(self._log_write, owner))

    def pop_file_count(self, owner: str) -> int:
        """Return how many files this instance has logged for `owner`, and reset the count."""
        with self._lock:
            return self._file_counts.pop(owner, 0)

    def read_versions(self) -> dict[str, list[OutputVersion]]:
        """Return the logged files of all instances, by owner."""
        by_owner = defaultdict(list)
        for version in self._iterate_versions():
            by_owner[version.owner].append(version)
        return by_owner

    def is_intact(self, version: OutputVersion) -> bool:
        """Return whether the file exists and was not truncated. An edited file is intact."""
        try:
            return not version.is_truncated((self._run_directory / version.path).stat())
        except OSError:
            return False

    def find_edited_files(self, versions: list[OutputVersion]) -> list[Path]:
        """Return the files of `versions` that exist and match none of their logged versions."""
        by_path = defaultdict(list)
        for version in versions:
            by_path[self._run_directory / version.path].append(version)
        return [path for path in by_path if path.is_file() and _is_edited(path, by_path[path])]

    def remove_files(self, owners: Collection[str]) -> None:
        """Delete the files of `owners`, and merge the other entries into one journal."""
        old_journal_paths = list(self._log_directory.glob("*.jsonl"))
        if not old_journal_paths:
            return
        remaining = []
        for version in self._iterate_versions():
            if version.owner not in owners:
                remaining.append(version.serialize())
                continue
            path = self._run_directory / version.path
            path.unlink(missing_ok=True)
            with suppress(OSError):  # It stops at the first directory that is not empty.
                os.removedirs(path.parent)
        # Replacing an existing journal flushes the new content before the others are deleted.
        Journal(old_journal_paths[0]).rewrite(remaining)
        for path in old_journal_paths[1:]:
            path.unlink()

    def enable_backups(self) -> None:
        """Move unlogged files aside instead of refusing to replace them.

        Run directories before version 3 have no log, so their files cannot be told from edits.
        """
        self._backup_directory.mkdir(exist_ok=True)

    def back_up_unlogged(self, path: Path) -> bool:
        """Move a file or a directory aside if backups are enabled, and return whether it moved."""
        if not (self._backup_directory.is_dir() and path.exists()):
            return False
        backup = find_unused_path(self._backup_directory / self._get_relative_path(path))
        backup.parent.mkdir(parents=True, exist_ok=True)
        path.rename(backup)
        log.warning(
            "An earlier release wrote %s. In case you edited it, it is now %s", path, backup
        )
        return True

    def _iterate_versions(self) -> Iterator[OutputVersion]:
        for path in sorted(self._log_directory.glob("*.jsonl")):
            yield from Journal(path).read(OutputVersion.deserialize)

    def _get_relative_path(self, path: Path) -> str:
        return os.path.relpath(path, self._run_directory).replace(os.sep, "/")

    def _log_write(self, owner: str, temporary_path: Path, path: Path) -> None:
        status = temporary_path.stat()
        version = OutputVersion(
            owner,
            self._get_relative_path(path),
            compute_file_digest(temporary_path),
            status.st_size,
            status.st_mtime_ns,
        )
        if path.is_file():
            self._check_replaceable(path, version)
        with self._lock:
            if not self._has_log_directory:
                self._log_directory.mkdir(parents=True, exist_ok=True)
                self._has_log_directory = True
            self._journal.append(version.serialize())
            self._file_counts[owner] += 1

    def _check_replaceable(self, path: Path, replacement: OutputVersion) -> None:
        if compute_file_digest(path) == replacement.digest:
            return
        versions = [each for each in self._iterate_versions() if each.path == replacement.path]
        if versions:
            is_replaceable = not _is_edited(path, versions)
        else:
            is_replaceable = not path.stat().st_size or self.back_up_unlogged(path)
        if not is_replaceable:
            raise SegrunError(f"{path} was changed or created outside this run. Move it away")


def _is_edited(path: Path, versions: list[OutputVersion]) -> bool:
    digest = compute_file_digest(path)
    status = path.stat()
    return not any(version.digest == digest or version.is_truncated(status) for version in versions)
