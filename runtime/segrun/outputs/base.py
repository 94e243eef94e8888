"""The interface of a writer, which produces one output format."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segrun.errors import InputError, OptionError
from segrun.result import Result
from segrun.sources.frames import Frame
from segrun.system import import_optional

type OrderedStep = Callable[[], None]
"""The part of writing a frame that must run in frame order."""
type RunItems = Iterable[OutputItem | InputError]
"""One item per record of a run. The results have no pixels, and the items have no `frame`."""

_MIN_PIXEL_SIZE = 1e-30
_MAX_PIXEL_SIZE = 1e30
_MAX_SIMPLIFY_PIXELS = 1000
_MAX_SANITIZED_LENGTH = 48


@dataclass(frozen=True)
class OutputItem:
    """A result to write.

    Attributes:
        input_name: The input's relative path without a suffix, unique within the run.
        frame: The frame that the result came from, or None if it was read from a record.
        metres_per_pixel: For a record of a georeferenced image, the 2x2 matrix to metres.
    """

    result: Result
    input_name: str
    frame: Frame | None = None
    metres_per_pixel: list[list[float]] | None = None

    @property
    def name(self) -> str:
        """The relative path, without a suffix, of this image's or frame's output files."""
        index = self.result.frame
        return self.input_name if index is None else f"{self.input_name}.frames/{index:06}"


@dataclass(frozen=True)
class WriterOptions:
    """The options that affect the output files, but not the results.

    Attributes:
        draw: The parts of an overlay, or None for all.
        pixel_size: The side of a pixel in the user's unit.
        redact_style: A key of `REDACTION_FILTERS`, or None for blur.
        redact_background: Whether redaction covers all but the instances.
        simplify: The tolerance in pixels of polygons for labelling tools, or None to adapt it.
    """

    draw: tuple[str, ...] | None = None
    pixel_size: float | None = None
    redact_style: str | None = None
    redact_background: bool = False
    simplify: float | None = None

    def __post_init__(self) -> None:
        if self.pixel_size is not None and not (
            _MIN_PIXEL_SIZE <= self.pixel_size <= _MAX_PIXEL_SIZE
        ):
            raise OptionError(f"--pixel-size must be a number above 0, not {self.pixel_size}.")
        if self.simplify is not None and not 0 <= self.simplify <= _MAX_SIMPLIFY_PIXELS:
            raise OptionError(
                f"--simplify must be from 0 to {_MAX_SIMPLIFY_PIXELS} pixels, not {self.simplify}."
            )

    def get_scale(self, metres_per_pixel: list[list[float]] | None) -> tuple[np.ndarray, str]:
        """Return the 2x2 matrix from pixels to the unit of measurement, and the unit's name."""
        if self.pixel_size:
            return self.pixel_size * np.eye(2), "unit"
        if metres_per_pixel:
            return np.array(metres_per_pixel), "m"
        return np.eye(2), "px"


class Writer:
    """Writes one output format to `target`, a file or a directory in the run directory.

    Write every file with `atomic_write`, in the calling thread: the run logs those files, so that
    it never replaces one that the user has changed. An exception fails only the current input.
    """

    target_name = ""
    frame_directories: tuple[str, ...] = ()
    """The directories under `target` that hold files named after `OutputItem.name`."""
    required_extra: tuple[str, str] | None = None
    """An optional module that the writer imports, and the extra that installs it."""
    requires_tracking = False
    reads_images = True
    """Whether it reads `Result.image`. If no writer of a run does, the images are black."""
    used_options: tuple[str, ...] = ()
    """The fields of `WriterOptions` that it reads. An option that no writer reads is refused."""

    def __init__(self, output_directory: Path, options: WriterOptions) -> None:
        self.target = output_directory / self.target_name
        self.options = options
        if self.required_extra:
            import_optional(*self.required_extra)

    def write_frame(self, item: OutputItem) -> OrderedStep | None:
        """Write the files of one image or frame. It may run in any thread, in any order."""
        return None

    def get_record_fields(self, item: OutputItem) -> dict[str, object]:
        """Return extra fields for the item's record, which `write_run_files` will need."""
        return {}

    def close_input(self, input_name: str, keep: bool) -> None:
        """Complete an input's open files or, unless `keep` is set, delete them."""

    def list_frame_directories(self, input_name: str) -> list[Path]:
        """Return the directories that hold the files of an input's frames."""
        return [self.target / name / f"{input_name}.frames" for name in self.frame_directories]

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        """Write the files that cover the whole run, including what an earlier attempt did."""


class RecordWriter(Writer):
    """A format that is derived from the records alone."""

    reads_images = False


def sanitize_name(text: str) -> str:
    """Return `text` reduced to characters that are safe in a file name on every platform."""
    return re.sub(r"[^\w-]+", "_", text).strip("_")[:_MAX_SANITIZED_LENGTH]
