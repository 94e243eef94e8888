"""Reads LabelMe directories, which hold one JSON file of shapes per image."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from segexport.errors import LabelError
from segexport.labels.dataset import Dataset, Sample
from segexport.labels.images import find_images
from segexport.labels.labelme_shapes import parse_shapes
from segexport.labels.parsing import Document, parse_image_size, read_json
from segexport.labels.paths import PathResolver, list_path_suffixes, normalize_name
from segrun.sources import read_upright_size


def is_labelme_directory(directory: Path) -> bool:
    """Return whether any JSON file under `directory` has LabelMe's "shapes" key."""
    return any(b'"shapes"' in path.read_bytes() for path in _walk_json_files(directory))


def read_labelme(directory: Path, image_directory: Path | None) -> Dataset:
    """Read the LabelMe files under `directory`. Images default to the same directory.

    Raises LabelError if a file is invalid, two files label one image, or no image is found.
    """
    unsupported_files: Counter[str] = Counter()
    image_root = image_directory or directory
    # If there are only JSON files, each one's imagePath locates its image.
    image_paths = []
    if image_directory or not all(map(_is_json_file, _walk_files(directory))):
        image_paths = find_images(image_root, unsupported_files)
    locator = _ImageLocator(image_paths)

    # Both are keyed by the image's absolute path.
    samples: dict[str, Sample] = {}
    label_files: dict[str, Path] = {}
    orphaned_files = []
    labels_without_mask: list[str] = []
    for label_file in _walk_json_files(directory):
        document = read_json(label_file)
        if not isinstance(document, dict) or "shapes" not in document:
            continue
        if label_file.is_relative_to(image_root):
            unsupported_files[".json"] -= 1
        search_directory = image_root / label_file.parent.relative_to(directory)
        image_path = locator.locate_image(label_file.stem, document, search_directory)
        if not image_path:
            orphaned_files.append(label_file)
            continue
        key = os.path.abspath(image_path)
        if key in label_files:
            raise LabelError(
                f"{label_files[key]} and {label_file} both label {image_path}. Remove one of them."
            )
        label_files[key] = label_file
        samples[key], skipped_indices = _parse_sample(label_file, document, image_path)
        labels_without_mask += [f"{label_file}, shapes[{index}]" for index in skipped_indices]
    if not samples:
        raise LabelError(f"No LabelMe file in {directory} has its image. Give --images.")

    unlabelled_images = [path for path in image_paths if os.path.abspath(path) not in samples]
    empty_samples = [Sample(path, *read_upright_size(path), []) for path in unlabelled_images]
    return Dataset(
        names=sorted({label.name for sample in samples.values() for label in sample.labels}),
        samples=[*samples.values(), *empty_samples],
        unlabelled_images=unlabelled_images,
        orphaned_label_files=orphaned_files,
        unsupported_files=+unsupported_files,
        labels_without_mask=labels_without_mask,
    )


class _ImageLocator:
    def __init__(self, image_paths: list[Path]) -> None:
        self._resolver = PathResolver()
        self._images_by_stem: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        for path in image_paths:
            self._images_by_stem[path.parent, normalize_name(path.stem)].append(path)

    def locate_image(self, stem: str, document: Document, directory: Path) -> Path | None:
        """Prefer the label file's `stem`: after a pair is renamed, its imagePath is stale."""
        stated_path = PureWindowsPath(str(document.get("imagePath") or ""))
        candidates = sorted(
            self._images_by_stem[directory, normalize_name(stem)],
            key=lambda path: (path.stem != stem, path.suffix != stated_path.suffix),
        )
        candidates += [directory / suffix for suffix in list_path_suffixes(stated_path)]
        image_path = self._resolver.resolve_first(candidates)
        return image_path if image_path and image_path.is_file() else None


def _walk_files(directory: Path) -> Iterator[Path]:
    for parent, subdirectories, file_names in os.walk(directory):
        # A run directory holds a model's output, not ground truth.
        subdirectories[:] = sorted(
            name
            for name in subdirectories
            if not name.startswith(".") and not any(Path(parent, name).glob(".segrun*"))
        )
        yield from (Path(parent, name) for name in sorted(file_names) if not name.startswith("."))


def _is_json_file(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def _walk_json_files(directory: Path) -> Iterator[Path]:
    return filter(_is_json_file, _walk_files(directory))


def _parse_sample(
    label_file: Path, document: Document, image_path: Path
) -> tuple[Sample, list[int]]:
    """Return the sample, and the indices of the shapes that have no mask."""
    stated_size = document.get("imageHeight"), document.get("imageWidth")
    try:
        if None in stated_size:
            height, width = read_upright_size(image_path)
        else:
            height, width = parse_image_size(*stated_size)
        labels, skipped_indices = parse_shapes(document["shapes"], height, width)
    except ValueError as error:
        raise LabelError(f"{label_file}: {error}.") from error
    return Sample(image_path, height, width, labels), skipped_indices
