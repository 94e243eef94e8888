"""Pairs the images of a YOLO dataset with their label files."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from segexport.labels.paths import PathResolver, normalize_name

# Labelling tools store the class names in this file, among the label files.
_CLASS_LIST_NAME = "classes.txt"

# Exact names are paired first, so that A.jpg never takes the label file of a.jpg.
_PAIRING_RULES: tuple[Callable[[Path, Path], bool], ...] = (
    lambda image, label_file: label_file.name == f"{image.stem}.txt",
    lambda image, label_file: label_file.stem in (image.stem, image.name),
    lambda image, label_file: True,
)


def pair_label_files(image_paths: list[Path]) -> dict[Path, Path]:
    """Return the label file of each image that has one."""
    resolver = PathResolver()
    label_directories = {
        directory: _list_label_directories(directory, resolver)
        for directory in {image.parent for image in image_paths}
    }
    candidates = {
        image: [
            label_file
            for directory in label_directories[image.parent]
            for name in (image.stem, image.name)
            for label_file in resolver.list_variants(directory, f"{name}.txt")
        ]
        for image in image_paths
    }
    pairs: dict[Path, Path] = {}
    for is_match in _PAIRING_RULES:
        used_files = set(pairs.values())
        for image, label_files in candidates.items():
            for label_file in label_files:
                is_available = image not in pairs and label_file not in used_files
                if is_available and is_match(image, label_file):
                    pairs[image] = label_file
    return pairs


def find_orphaned_files(
    image_directories: Iterable[Path], used_files: Iterable[Path]
) -> list[Path]:
    """Return the label files of `image_directories` that are not among `used_files`."""
    used_keys = set(map(_get_file_key, used_files))
    label_files = {
        path
        for image_directory in image_directories
        for directory in _list_label_directories(image_directory, PathResolver())
        for path in directory.rglob("*.txt", case_sensitive=False)
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and normalize_name(path.name) != _CLASS_LIST_NAME
    }
    return sorted(path for path in label_files if _get_file_key(path) not in used_keys)


def _get_file_key(path: Path) -> tuple[str, str]:
    return normalize_name(str(path.parent)), path.name


def _list_label_directories(image_directory: Path, resolver: PathResolver) -> list[Path]:
    """Return the path with labels/ in place of images/, if it exists, and `image_directory`."""
    image_directory = image_directory.absolute()
    candidates: list[Path | None] = [image_directory]
    for ancestor in (image_directory, *image_directory.parents):
        if normalize_name(ancestor.name) == "images":
            counterpart = ancestor.with_name("labels") / image_directory.relative_to(ancestor)
            candidates.insert(0, resolver.resolve_path(counterpart))
            break
    return [directory for directory in candidates if directory and os.path.isdir(directory)]
