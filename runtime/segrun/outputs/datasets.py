"""Functions that the writers of datasets share."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TextIO

import cv2

from segrun.outputs.base import OutputItem
from segrun.system import atomic_write
from segrun.system.image_files import choose_image_suffix, write_image

_JPEG_QUALITY = 95


def save_dataset_image(directory: Path, name: str, item: OutputItem) -> Path:
    """Save the item's image as `name` plus a suffix, and return the path.

    The source file is copied if every tool decodes it to the same pixels, and encoded otherwise.
    """
    result = item.result
    copy_suffix = item.frame.file.copy_suffix if item.frame else None
    path = directory / f"{name}{copy_suffix or choose_image_suffix(result.image)}"
    if copy_suffix and item.frame and item.frame.input:
        with atomic_write(path) as temporary_path:
            shutil.copyfile(item.frame.input.path, temporary_path)
    else:
        write_image(path, result.image, cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY)
    return path


def find_dataset_image(directory: Path, name: str) -> str:
    """Return the relative path that `save_dataset_image` gave to `name`."""
    return f"{name}.png" if (directory / f"{name}.png").exists() else f"{name}.jpg"


def write_json_array(file: TextIO, entries: Iterable[Mapping[str, object]]) -> None:
    """Write a JSON array with one entry per line, without holding the entries in memory."""
    file.write("[")
    separator = "\n"
    for entry in entries:
        file.write(separator + json.dumps(entry))
        separator = ",\n"
    file.write("]")
