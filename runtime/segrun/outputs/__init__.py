"""The output formats of `segrun --save`. Each has one writer, and one entry in `WRITERS`."""

from collections.abc import Iterable
from pathlib import Path

from segrun.errors import OptionError
from segrun.outputs.base import RecordWriter, Writer, WriterOptions
from segrun.outputs.coco import CocoWriter
from segrun.outputs.geo import GeoJsonWriter
from segrun.outputs.images import CropWriter, MaskWriter, OverlayWriter, RedactedWriter
from segrun.outputs.label_studio import LabelStudioWriter
from segrun.outputs.labelme import LabelMeWriter
from segrun.outputs.table import CsvWriter
from segrun.outputs.tracks import EventWriter, TrackWriter
from segrun.outputs.yolo import YoloWriter

__all__ = ["WRITERS", "WriterOptions", "create_writers", "parse_output_formats"]

WRITERS: dict[str, type[Writer]] = {
    "overlay": OverlayWriter,
    "json": RecordWriter,  # The run directory writes the records itself.
    "csv": CsvWriter,
    "coco": CocoWriter,
    "yolo": YoloWriter,
    "masks": MaskWriter,
    "crops": CropWriter,
    "tracks": TrackWriter,
    "events": EventWriter,
    "redacted": RedactedWriter,
    "geojson": GeoJsonWriter,
    "labelme": LabelMeWriter,
    "label-studio": LabelStudioWriter,
}


def parse_output_formats(text: str) -> tuple[str, ...]:
    """Return the formats in a comma-separated list, in the order of `WRITERS`.

    Raises:
        OptionError: A name is not a key of `WRITERS`.
    """
    requested = {name.strip().lower() for name in text.split(",")}
    if unknown := sorted(requested - WRITERS.keys()):
        raise OptionError(f"--save has no format {unknown[0]!r}. There are: {', '.join(WRITERS)}.")
    return tuple(name for name in WRITERS if name in requested)


def create_writers(
    output_directory: Path, output_formats: Iterable[str], options: WriterOptions
) -> list[Writer]:
    """Return a writer for each format. Raises `MissingExtraError` if one needs an extra."""
    return [WRITERS[name](output_directory, options) for name in output_formats]
