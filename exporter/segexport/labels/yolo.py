"""Reads YOLO datasets: a data.yaml, and one text file of polygons per image."""

import logging
from collections import Counter
from pathlib import Path, PureWindowsPath

import numpy as np

from segexport.errors import LabelError
from segexport.labels.data_yaml import DataYaml
from segexport.labels.dataset import MIN_POLYGON_VERTICES, Dataset, Label, Sample, has_area
from segexport.labels.images import find_images
from segexport.labels.label_files import find_orphaned_files, pair_label_files
from segexport.labels.parsing import read_lines
from segexport.labels.paths import PathResolver, list_path_suffixes
from segrun.sources import read_upright_size

log = logging.getLogger(__name__)

# Labelling tools let vertices lie outside the image, by up to this fraction of its size.
_COORDINATE_TOLERANCE = 0.1
_BOX_VALUE_COUNT = 4
_DATASET_FILE_SUFFIXES = (".txt", ".yaml", ".yml", ".cache")


def read_yolo(path: Path, image_directory: Path | None, split: str) -> Dataset:
    """Read `split` of the data.yaml at `path`, or the images in `image_directory` if given.

    Raises a LabelError that names the file and line of the first invalid label.
    """
    data_yaml = DataYaml(path)
    names = data_yaml.parse_class_names()
    entries = [image_directory] if image_directory else data_yaml.resolve_split(split)
    unsupported_files: Counter[str] = Counter()
    image_paths = []
    for entry in entries:
        if entry.suffix.lower() == ".txt":
            image_paths += _read_image_list(entry, [entry.parent, path.parent])
        else:
            image_paths += find_images(entry, unsupported_files)
    image_paths = list(dict.fromkeys(image_paths))
    for suffix in _DATASET_FILE_SUFFIXES:
        del unsupported_files[suffix]

    label_files = pair_label_files(image_paths)
    reader = _LabelFileReader(names)
    samples = []
    for image_path in image_paths:
        height, width = read_upright_size(image_path)
        label_file = label_files.get(image_path)
        labels = reader.read_file(label_file, height, width) if label_file else []
        samples.append(Sample(image_path, height, width, labels))
    if reader.duplicate_count:
        log.warning("Duplicate label lines, which are skipped: %d.", reader.duplicate_count)
    # An image list is a selection, so unused label files beside it may belong to another split.
    orphaned_files = find_orphaned_files(filter(Path.is_dir, entries), label_files.values())
    return Dataset(
        names=list(names.values()),
        samples=samples,
        unlabelled_images=[image for image in image_paths if image not in label_files],
        orphaned_label_files=orphaned_files,
        unsupported_files=unsupported_files,
        labels_without_mask=reader.labels_without_mask,
    )


def _read_image_list(list_file: Path, roots: list[Path]) -> list[Path]:
    resolver = PathResolver()
    stated_paths: dict[Path, PureWindowsPath] = {}
    relocated_images = []
    for line_number, line in read_lines(list_file):
        stated_path = PureWindowsPath(line)
        full_path, *suffixes = list_path_suffixes(stated_path)
        image_path = resolver.resolve_first(root / full_path for root in roots)
        if not image_path:
            candidates = (root / suffix for suffix in suffixes for root in roots)
            image_path = resolver.resolve_first(candidates)
            if not image_path or stated_paths.get(image_path, stated_path) != stated_path:
                raise LabelError(
                    f"{list_file}, line {line_number}: {line} does not exist, and is not beside "
                    "that file. Correct it, or give segeval --images."
                )
            relocated_images.append(image_path)
        stated_paths[image_path] = stated_path
    if relocated_images:
        message = "Images that are not where %s says, but were found beside it: %d, such as %s."
        log.warning(message, list_file, len(relocated_images), relocated_images[0])
    return list(stated_paths)


class _LabelFileReader:
    """Parses label files, and records the lines that it skips."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names
        self.duplicate_count = 0
        self.labels_without_mask: list[str] = []

    def read_file(self, path: Path, height: int, width: int) -> list[Label]:
        labels: dict[tuple[float, ...], Label] = {}
        for line_number, line in read_lines(path):
            try:
                class_id, coordinates = self._parse_line(line)
            except ValueError as error:
                raise LabelError(f"{path}, line {line_number}: {error}.") from error
            vertices = np.reshape(coordinates, (-1, 2)).clip(0, 1) * (width, height)
            polygon = vertices.ravel().tolist()
            key = (class_id, *polygon)
            if not has_area(polygon):
                self.labels_without_mask.append(f"{path}, line {line_number}")
            elif key in labels:
                # A duplicate line counts once, as in the training libraries.
                self.duplicate_count += 1
            else:
                labels[key] = Label(self._names[class_id], [polygon])
        return list(labels.values())

    def _parse_line(self, line: str) -> tuple[int, list[float]]:
        """Return the class id and the normalized coordinates of a polygon or a box."""
        class_id, *values = map(float, line.split())
        if class_id not in self._names:
            raise ValueError(
                f"class {class_id:g} is not among the {len(self._names)} names of the data.yaml"
            )
        is_polygon = len(values) >= 2 * MIN_POLYGON_VERTICES and len(values) % 2 == 0
        if not is_polygon and len(values) != _BOX_VALUE_COUNT:
            raise ValueError(
                f"a polygon is three or more pairs of x and y, not {len(values)} numbers"
            )
        if not all(-_COORDINATE_TOLERANCE <= v <= 1 + _COORDINATE_TOLERANCE for v in values):
            raise ValueError("coordinates must be fractions of the width and height, from 0 to 1")
        return int(class_id), values
