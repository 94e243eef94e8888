"""Gives each input a unique name in the output directory, mirroring the input tree."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain, count, takewhile
from pathlib import Path

from segrun.outputs.base import sanitize_name
from segrun.sources import Input
from segrun.sources.discovery import add_duplicate_suffix, resolve_real_path
from segrun.sources.urls import is_url

# With the longest suffixes, a name stays within the usual limit of 255 bytes.
_MAX_STEM_BYTES = 220
_MAX_SUFFIX_LENGTH = 8
_FILE_TYPES = ("image", "video")


def get_canonical_location(item: Input) -> str:
    """Return a string that is equal for all spellings of one input, and holds no secret."""
    if item.is_remote or is_url(item.location) or item.is_live:
        return item.source
    return str(resolve_real_path(item.location))


def deduplicate_inputs(inputs: Iterable[Input]) -> list[Input]:
    """Return each input once, and each with a unique `source`."""
    unique: dict[str, Input] = {}
    for item in inputs:
        unique.setdefault(item.location if item.is_live else get_canonical_location(item), item)
    source_counts: Counter[str] = Counter()
    return [add_duplicate_suffix(item, source_counts) for item in unique.values()]


def assign_output_names(
    inputs: list[Input], source_directories: list[str], reserved_names: list[str]
) -> list[str]:
    """Return a relative path without a suffix for each input, none of them in `reserved_names`.

    Paths are relative to the common ancestor of the inputs and the `source_directories`.
    """
    directories = {Path(os.path.abspath(directory)) for directory in source_directories}
    for item in inputs:
        if item.input_type in _FILE_TYPES:
            directories.add(_get_absolute_path(item).parent)
        if item.remote_file:
            directories.add(_convert_remote_path(item.remote_file.directory))
    levels = zip(*(directory.parts for directory in directories), strict=False)
    common_depth = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))

    used_names = set(map(_normalize_name, reserved_names))
    names = []
    for item in inputs:
        stem, suffix = _split_name(item, common_depth)
        numbered_names = (f"{stem}_{number}" for number in count(2))
        candidates = chain([stem, f"{stem}_{suffix}"], numbered_names)
        name = next(name for name in candidates if _normalize_name(name) not in used_names)
        used_names.add(_normalize_name(name))
        names.append(name)
    return names


def _convert_remote_path(path: str) -> Path:
    # This also removes "..", which is valid in an object's key.
    return Path(os.path.abspath(f"/{path.lstrip('/')}"))


def _get_absolute_path(item: Input) -> Path:
    if item.remote_file:
        return _convert_remote_path(item.remote_file.path)
    return Path(os.path.abspath(item.location))


def _split_name(item: Input, common_depth: int) -> tuple[str, str]:
    """Return the preferred name, and the file suffix with which to resolve a collision."""
    if item.input_type == "camera":
        return sanitize_name(f"camera{item.source}"), ""
    if item.input_type not in _FILE_TYPES:
        return sanitize_name(item.source), ""
    path = _get_absolute_path(item)
    # Paths on different drives have no common ancestor, so the drive becomes a directory.
    parents = [
        sanitize_name(part) if part == path.anchor else part
        for part in path.parent.parts[common_depth:]
    ]
    stem = os.fsencode(path.stem)[:_MAX_STEM_BYTES].decode(errors="ignore").rstrip(". ")
    return "/".join([*parents, stem or "_"]), sanitize_name(path.suffix)[:_MAX_SUFFIX_LENGTH]


def _normalize_name(name: str) -> str:
    """Return a key that is equal for names that Windows or macOS treats as one file."""
    return unicodedata.normalize("NFC", name).casefold()
