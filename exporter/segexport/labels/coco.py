"""Reads COCO instance annotations."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

from segexport.errors import LabelError
from segexport.labels.dataset import (
    MAX_COORDINATE_RATIO,
    Box,
    Dataset,
    Label,
    Polygon,
    Rle,
    Sample,
    has_area,
)
from segexport.labels.parsing import Document, parse_image_size, parse_numbers, read_json
from segexport.labels.paths import PathResolver, list_path_suffixes
from segrun import InputError, Mask

type _Id = str | int | float

_SECTIONS = ("images", "annotations", "categories")
# Normalized coordinates lie from 0 to 1, and labelling tools let them exceed that slightly.
_MAX_NORMALIZED_COORDINATE = 1.1


def find_coco_files(directory: Path) -> list[Path]:
    """Return the COCO files in `directory` and in its `annotations` subdirectory."""
    keys = [f'"{section}"'.encode() for section in _SECTIONS]
    coco_files = []
    for pattern in ("[!.]*.json", "annotations/[!.]*.json"):
        for path in sorted(directory.glob(pattern, case_sensitive=False)):
            content = path.read_bytes()
            if all(key in content for key in keys):
                coco_files.append(path)
    return coco_files


def read_coco(path: Path, image_directory: Path | None) -> Dataset:
    """Read a COCO file. Without `image_directory`, images are searched for near the file.

    Raises a LabelError that names the first invalid entry.
    """
    document = _load_document(path)
    names = _read_categories(path, document["categories"])
    directories = [image_directory] if image_directory else _list_default_directories(path)
    samples = _read_images(path, document["images"], directories)
    annotated_paths = set()
    labels_without_mask = []
    for index, annotation in enumerate(document["annotations"]):
        location = f"{path}, annotations[{index}]"
        with _report_errors_at(location):
            sample = _get_referenced(samples, annotation, "image_id")
            name = _get_referenced(names, annotation, "category_id")
            label = _parse_annotation(annotation, name, (sample.height, sample.width))
        annotated_paths.add(sample.path)
        if label:
            sample.labels.append(label)
        else:
            labels_without_mask.append(location)
    _check_pixel_units(path, list(samples.values()))

    has_integer_ids = all(isinstance(category_id, int) for category_id in names)
    category_ids = sorted(names) if has_integer_ids else list(names)
    return Dataset(
        names=list(dict.fromkeys(names[category_id] for category_id in category_ids)),
        samples=list(samples.values()),
        unlabelled_images=[
            sample.path for sample in samples.values() if sample.path not in annotated_paths
        ],
        supercategories=frozenset(
            str(category.get("supercategory")) for category in document["categories"]
        ),
        labels_without_mask=labels_without_mask,
    )


@contextmanager
def _report_errors_at(location: str) -> Iterator[None]:
    """Convert the exceptions that a malformed entry causes to a LabelError."""
    try:
        yield
    except KeyError as error:
        raise LabelError(f"{location}: it has no {error}.") from error
    except (AttributeError, InputError, OverflowError, TypeError, ValueError) as error:
        raise LabelError(f"{location}: {str(error).rstrip('.')}.") from error


def _load_document(path: Path) -> Document:
    document = read_json(path)
    if isinstance(document, dict):
        if "shapes" in document:
            raise LabelError(f"{path} is the LabelMe file of one image. Give its directory.")
        if all(isinstance(document.get(section), list) for section in _SECTIONS):
            return document
    raise LabelError(f"{path} is not a COCO dataset: it needs lists of {', '.join(_SECTIONS)}.")


def _read_categories(path: Path, categories: list[Document]) -> dict[_Id, str]:
    names: dict[_Id, str] = {}
    for index, category in enumerate(categories):
        with _report_errors_at(f"{path}, categories[{index}]"):
            if not isinstance(category["name"], str | int):
                raise ValueError(f"its name must be text, not {reprlib.repr(category['name'])}")
            name = str(category["name"]).strip()
            if names.setdefault(_normalize_id(category["id"]), name) != name:
                raise ValueError(f"the id {category['id']} is used twice")
    return names


def _read_images(path: Path, images: list[Document], directories: list[Path]) -> dict[_Id, Sample]:
    samples: dict[_Id, Sample] = {}
    file_names: dict[Path, PureWindowsPath] = {}
    resolver = PathResolver()
    for index, image in enumerate(images):
        with _report_errors_at(f"{path}, images[{index}]"):
            image_id = _normalize_id(image["id"])
            if image_id in samples:
                raise ValueError(f"the id {image['id']} is used twice")
            file_name = PureWindowsPath(image["file_name"])
            image_path = _resolve_image(file_name, directories, resolver)
            first_file_name = file_names.setdefault(image_path, file_name)
            if first_file_name != file_name:
                raise ValueError(
                    f"{first_file_name.as_posix()} and {file_name.as_posix()} both resolve to "
                    f"{image_path}. Name their directory with --images"
                )
            height, width = parse_image_size(image["height"], image["width"])
            samples[image_id] = Sample(image_path, height, width, [])
    return samples


def _normalize_id(value: object) -> _Id:
    """Return a dictionary key that is equal for 7, 7.0 and "7"."""
    if not isinstance(value, str | int | float):
        raise ValueError(f"an id is a number or text, not {reprlib.repr(value)}")
    if isinstance(value, str) and value.isdecimal() and value == str(int(value)):
        return int(value)
    return value


def _get_referenced[Entry](entries: dict[_Id, Entry], annotation: Document, key: str) -> Entry:
    entry_id = _normalize_id(annotation[key])
    if entry_id not in entries:
        raise ValueError(f"its {key} {annotation[key]!r} is not in the file")
    return entries[entry_id]


def _list_default_directories(path: Path) -> list[Path]:
    """Return the directories in which Roboflow, CVAT and COCO itself keep the images."""
    directory = path.resolve().parent
    split = path.stem.removeprefix("instances_")
    candidates = [
        directory,
        directory / "images",
        directory.parent / "images" / split,
        directory.parent / "images",
        directory.parent / split,
        directory.parent,
    ]
    return list(filter(Path.is_dir, candidates))


def _resolve_image(
    file_name: PureWindowsPath, directories: list[Path], resolver: PathResolver
) -> Path:
    # Some tools save a path that is only valid on the machine where the labels were drawn.
    suffixes = list_path_suffixes(file_name)
    candidates = (directory / suffix for suffix in suffixes for directory in directories)
    if image_path := resolver.resolve_first(candidates):
        return image_path
    raise ValueError(
        f"{file_name.as_posix()} is not in {directories[0]}. Name its directory with --images"
    )


def _parse_annotation(annotation: Document, name: str, size: tuple[int, int]) -> Label | None:
    """Return None if the annotation has no mask, or an empty one."""
    stated = annotation.get("segmentation") or []
    segmentation: Rle | list[Polygon] | None
    if isinstance(stated, dict):
        segmentation = _parse_rle(stated, size)
    else:
        segmentation = _parse_polygons(stated, size)
    if not segmentation:
        return None
    is_crowd = annotation.get("iscrowd") or 0
    if is_crowd not in (0, 1, "0", "1"):
        raise ValueError(f"its iscrowd must be 0 or 1, not {reprlib.repr(is_crowd)}")
    xyxy = _parse_box(annotation["bbox"]) if annotation.get("bbox") else None
    return Label(name, segmentation, xyxy, bool(int(is_crowd)))


def _parse_box(bbox: object) -> Box:
    values = parse_numbers(bbox, "bbox")
    if len(values) != 4 or min(values[2:]) < 0:
        raise ValueError(f"its bbox {reprlib.repr(values)} is not x, y, width and height")
    x, y, width, height = values
    return x, y, x + width, y + height


def _parse_rle(rle: Rle, size: tuple[int, int]) -> Rle | None:
    mask = Mask.from_rle(rle)
    if mask.image_size != size:
        raise ValueError(f"its RLE is {list(mask.image_size)}, but its image is {list(size)}")
    # Encoded again, so that the scoring library's C code only receives the canonical form.
    return mask.rle() if mask.area else None


def _parse_polygons(segmentation: object, size: tuple[int, int]) -> list[Polygon]:
    # Some tools omit the outer list when there is one polygon.
    entries = [segmentation]
    if isinstance(segmentation, list) and all(isinstance(entry, list) for entry in segmentation):
        entries = segmentation
    polygons = list(filter(has_area, (parse_numbers(entry, "polygon") for entry in entries)))
    for polygon in polygons:
        if len(polygon) % 2 or max(map(abs, polygon)) > MAX_COORDINATE_RATIO * max(size):
            raise ValueError("its polygon is not pairs of x and y in pixels of the image")
    return polygons


def _check_pixel_units(path: Path, samples: list[Sample]) -> None:
    """Refuse normalized coordinates, which a faulty conversion from YOLO leaves."""
    polygons = [
        polygon
        for sample in samples
        for label in sample.labels
        if isinstance(label.segmentation, list)
        for polygon in label.segmentation
    ]
    if polygons and all(max(polygon) <= _MAX_NORMALIZED_COORDINATE for polygon in polygons):
        raise LabelError(f"{path} has polygons from 0 to 1, but COCO's are in pixels.")
