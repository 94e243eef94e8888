"""A CSV table with one row per instance."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from segrun.errors import InputError
from segrun.outputs.base import OutputItem, RecordWriter, RunItems
from segrun.outputs.geo import compute_metres_per_pixel
from segrun.system import atomic_write

type Row = dict[str, object]

_COLUMNS = (
    *("source", "frame", "width", "height", "instance", "class_id", "name", "confidence"),
    *("x1", "y1", "x2", "y2", "area", "centroid_x", "centroid_y", "touches_border"),
    *("truncated", "error", "time", "track_id", "unit", "real_area"),
    *("perimeter", "major_axis", "minor_axis", "angle", "max_width", "min_width"),
)
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


class CsvWriter(RecordWriter):
    """An image without instances has one row, and so has a failed input."""

    target_name = "results.csv"
    used_options = ("pixel_size",)

    def get_record_fields(self, item: OutputItem) -> dict[str, object]:
        source_input = item.frame.input if item.frame else None
        if self.options.pixel_size or not source_input or source_input.input_type != "image":
            return {}
        metres_per_pixel = compute_metres_per_pixel(source_input)
        return {"metres_per_pixel": metres_per_pixel} if metres_per_pixel else {}

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        write_csv(self.target, _COLUMNS, (row for item in items for row in self._build_rows(item)))

    def _build_rows(self, item: OutputItem | InputError) -> Iterator[Row]:
        if isinstance(item, InputError):
            yield {"source": item.source, "error": str(item)}
            return
        result = item.result
        height, width = result.masks.image_size
        image_fields: Row = {
            "source": result.source,
            "frame": result.frame,
            "width": width,
            "height": height,
            "truncated": result.truncated or None,
            "time": result.time,
        }
        if not len(result):
            yield image_fields
        scale, unit = self.options.get_scale(item.metres_per_pixel)
        for index, mask in enumerate(result.masks):
            class_id = int(result.class_id[index])
            track_id = -1 if result.track_id is None else int(result.track_id[index])
            x1, y1, x2, y2 = result.xyxy[index].tolist()
            centroid = mask.centroid
            measurements = mask.measure(scale)
            yield image_fields | {
                "instance": index,
                "class_id": class_id,
                "name": result.names[class_id],
                "confidence": float(result.confidence[index]),
                "x1": x1,
                "y1": y1,
                "x2": x2,
                "y2": y2,
                "area": mask.area,
                "centroid_x": round(centroid[0], 2) if centroid else None,
                "centroid_y": round(centroid[1], 2) if centroid else None,
                "touches_border": mask.touches_border,
                "track_id": track_id if track_id >= 0 else None,
                "unit": unit,
                "real_area": round_measurement(measurements.area),
                "perimeter": round_measurement(measurements.perimeter),
                "major_axis": round_measurement(measurements.major_axis),
                "minor_axis": round_measurement(measurements.minor_axis),
                "angle": round_measurement(measurements.angle),
                "max_width": round_measurement(measurements.max_width),
                "min_width": round_measurement(measurements.min_width),
            }


def round_measurement(value: float) -> float:
    """Return `value` rounded to six significant digits."""
    return float(f"{value:.6g}")


def write_csv(path: Path, columns: tuple[str, ...], rows: Iterable[Row]) -> None:
    """Write a UTF-8 CSV file atomically. A column that a row lacks is left empty."""
    with (
        atomic_write(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        for row in rows:
            writer.writerow({column: escape_formula(value) for column, value in row.items()})


def escape_formula(value: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value
