"""An append-only JSON Lines file that survives an interrupted write."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from segrun.errors import SegrunError
from segrun.system import atomic_write

type JsonObject = dict[str, Any]


def _encode_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


class Journal:
    """One JSON value per line. A file that does not exist is an empty journal."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, value: object) -> None:
        """Append one line, or nothing if the write fails. It is not thread-safe."""
        line = memoryview(_encode_line(value))
        unwritten = line
        with self.path.open("ab", buffering=0) as file:
            original_size = file.tell()
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except BaseException:
                # An interrupt may arrive after the write, when a reader has already seen the line.
                if file.tell() < original_size + len(line):
                    file.truncate(original_size)
                raise

    def read[Entry](self, deserialize: Callable[[Any], Entry]) -> Iterator[Entry]:
        """Yield `deserialize(value)` for each line, except blank lines and a torn last line.

        Raises:
            SegrunError: A line is not JSON, or `deserialize` rejects it.
        """
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if line.isspace():
                    continue
                try:
                    entry = deserialize(json.loads(line))
                except (ValueError, LookupError, TypeError) as error:
                    if not line.endswith(b"\n"):
                        return
                    cause = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise SegrunError(
                        f"{self.path}, line {line_number} is damaged: {cause}."
                    ) from error
                yield entry

    def rewrite(self, values: Iterable[object]) -> None:
        """Replace the content atomically. `values` may read from this journal."""
        with atomic_write(self.path) as temporary_path, temporary_path.open("wb") as file:
            file.writelines(map(_encode_line, values))
