"""Expands paths, directories, glob patterns, URLs and camera indices into inputs."""

import glob
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path, PurePosixPath

from segrun.errors import MissingExtraError
from segrun.sources.urls import is_url, redact_url
from segrun.system.storage import (
    LocalCopy,
    RemoteFile,
    is_known_protocol,
    list_remote_files,
)
from segrun.system.storage_requests import StorageError
from segrun.system.storage_urls import get_protocol, remove_credentials

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".tif", ".tiff", ".bmp"}
    | {".gif", ".avif", ".heic", ".heif", ".hif", ".jp2", ".j2k", ".pbm", ".pgm", ".ppm", ".pnm"}
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".mpg", ".mpeg"}
    | {".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".mxf", ".vob", ".mjpeg", ".mjpg", ".y4m", ".dav"}
    | {".h264", ".264", ".h265", ".265", ".hevc"}
)
OUTPUT_MARKER = ".segrun-output"
"""The name of the file that marks an output directory, which is never searched for inputs."""

_SUPPORTED_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_IGNORED_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
# FFmpeg reads these, so they need no fsspec.
_STREAM_PROTOCOLS = frozenset(
    {"http", "https", "rtsp", "rtsps", "rtp", "srtp", "srt", "rist", "udp", "tcp", "tls", "unix"}
    | {"rtmp", "rtmps", "rtmpe", "rtmpt", "rtmpte", "rtmpts", "mms", "mmsh", "mmst", "udplite"}
)


@dataclass(frozen=True)
class Input:
    """One file, camera or URL to process."""

    location: str = field(repr=False)
    """A path, a camera index or a URL. It may contain a password: print `source` instead."""
    input_type: str
    """One of "image", "video", "camera", "url" and "missing"."""
    error_message: str = ""
    """Why a "missing" input cannot be read."""
    duplicate_suffix: str = ""
    """Appended to `source`, to distinguish URLs that differ only in their secrets."""
    name: str = ""
    """The stem of its output files: a relative path without a suffix, unique in the run."""
    is_remote: bool = False
    """Whether `location` is an fsspec URL, from which the credentials have been removed."""
    remote_file: RemoteFile | None = None
    """What to download. None if the input is local, or if listing it failed."""
    local_copy: LocalCopy | None = field(default=None, compare=False)
    """The downloaded file, which exists for as long as a frame refers to this input."""

    @property
    def path(self) -> str:
        """The local file that holds the content of an image or a video."""
        return os.fspath(self.local_copy or self.location)

    @property
    def source(self) -> str:
        """The name to print and to save: `location` without secrets."""
        location = self.location if self.is_remote else redact_url(self.location)
        return location + self.duplicate_suffix

    @property
    def is_live(self) -> bool:
        """Whether it is a camera or a URL, and so may never end."""
        return self.input_type in ("camera", "url")


def find_inputs(
    source: str | int | os.PathLike[str], unsupported_counts: Counter[str] | None = None
) -> Iterator[Input]:
    """Yield the inputs of `source` in sorted order. An existing path is never read as a pattern.

    Files of other types in a directory or a pattern are added to `unsupported_counts`, by suffix.
    Nothing is raised: a source that cannot be expanded yields an input of type "missing".
    """
    location = str(source) if isinstance(source, int) else os.fspath(source)
    if unsupported_counts is None:
        unsupported_counts = Counter()
    if is_storage_url(location):
        yield from _find_remote_inputs(location, unsupported_counts)
    elif is_url(location):
        yield Input(location, "url")
    elif redact_url(location) != location:
        yield Input(location, "missing", "a URL cannot have a quote or a space before it")
    elif isinstance(source, int) or (location.isdecimal() and not os.path.lexists(location)):
        yield Input(location, "camera")
    elif os.path.isdir(location):
        inputs = _select_supported(_walk_directory(Path(location), set()), unsupported_counts)
        yield from inputs or [Input(location, "missing", "it contains no images or videos")]
    elif os.path.lexists(location) or not glob.has_magic(location):
        yield _create_file_input(location)
    else:
        inputs = _select_supported(_expand_pattern(location), unsupported_counts)
        yield from inputs or [Input(location, "missing", "no image or video matches it")]


def is_storage_url(location: str) -> bool:
    """Return whether `location` is a URL of files, such as s3://bucket/prefix, not of a stream."""
    protocol = get_protocol(location)
    return protocol is not None and protocol not in _STREAM_PROTOCOLS


def describe_unsupported_files(unsupported_counts: Counter[str]) -> str:
    """Format `find_inputs`' counts, as in "3 other files not read (2 .dng, 1 .txt)"."""
    counts = ", ".join(
        f"{count} {suffix or 'without a suffix'}"
        for suffix, count in unsupported_counts.most_common()
    )
    total = unsupported_counts.total()
    noun = "file" if total == 1 else "files"
    return f"{total} other {noun} not read ({counts})"


def add_duplicate_suffix(item: Input, source_counts: Counter[str]) -> Input:
    """Count `item` in `source_counts`, and return it with "#N" appended if it is a repeat."""
    source_counts[item.source] += 1
    count = source_counts[item.source]
    return replace(item, duplicate_suffix=f"#{count}") if count > 1 else item


def resolve_real_path(
    location: str | Path, resolve_directory: Callable[[Path], str] = os.path.realpath
) -> Path:
    """Resolve symlinks in the parent directories only: each symlink to a file is its own input."""
    path = Path(location)
    return Path(resolve_directory(path.parent), path.name)


def _select_supported(candidates: Iterable[Input], unsupported_counts: Counter[str]) -> list[Input]:
    """Drop duplicates, and count and drop the files that are neither images nor videos."""
    inputs_by_path: dict[Path, Input] = {}
    resolve_directory = cache(os.path.realpath)
    for item in candidates:
        inputs_by_path.setdefault(resolve_real_path(item.location, resolve_directory), item)
    inputs = []
    for path, item in inputs_by_path.items():
        suffix = path.suffix.lower()
        if item.input_type == "missing" or suffix in _SUPPORTED_SUFFIXES:
            inputs.append(item)
        else:
            unsupported_counts[suffix] += 1
    return inputs


def _get_file_type(path: str) -> str:
    return "video" if Path(path).suffix.lower() in VIDEO_SUFFIXES else "image"


def _create_file_input(location: str) -> Input:
    return Input(location, _get_file_type(location))


def _find_remote_inputs(url: str, unsupported_counts: Counter[str]) -> list[Input]:
    def create_input(file: RemoteFile) -> Input:
        return Input(file.source, _get_file_type(file.path), is_remote=True, remote_file=file)

    # A mistyped stream URL may have a key as its path, so it is not marked as remote.
    try:
        if not is_known_protocol(get_protocol(url) or ""):
            return [Input(url, "url")]
    except MissingExtraError as error:
        return [Input(url, "missing", str(error))]
    try:
        listing = list_remote_files(url, OUTPUT_MARKER)
    except StorageError as error:
        return [Input(remove_credentials(url), "missing", str(error), is_remote=True)]
    if isinstance(listing, RemoteFile):
        return [create_input(listing)]
    listed_paths = {file.path for file in listing}
    inputs = []
    for file in _exclude_ignored_files(listing, url):
        suffix = PurePosixPath(file.path).suffix.lower()
        if suffix in _SUPPORTED_SUFFIXES:
            sidecar_paths = sorted(listed_paths & _list_sidecar_paths(file.path))
            inputs.append(create_input(replace(file, sidecar_paths=tuple(sidecar_paths))))
        else:
            unsupported_counts[suffix] += 1
    message = "it contains no images or videos"
    return inputs or [Input(remove_credentials(url), "missing", message, is_remote=True)]


def _list_sidecar_paths(image_path: str) -> set[str]:
    """Return the paths at which `read_georeference` looks for an image's georeference."""
    stem, suffix = os.path.splitext(image_path)  # noqa: PTH122
    endings = (".wld", ".prj", f"{suffix}w", f"{suffix[:2]}{suffix[-1]}w", f"{suffix}.aux.xml")
    return {stem + variant for text in endings for variant in (text, text.lower(), text.upper())}


def _exclude_ignored_files(files: list[RemoteFile], url: str) -> Iterator[RemoteFile]:
    """Drop hidden files and earlier outputs, but not for a directory that `url` names."""
    named_parts = {".", *url.replace("::", "/").split("/")}
    output_directories = tuple(
        file.path.removesuffix(OUTPUT_MARKER)
        for file in files
        if file.path.endswith(f"/{OUTPUT_MARKER}")
        and PurePosixPath(file.path).parent.name not in named_parts
    )
    for file in files:
        unnamed_parts = set(file.path.split("/")) - named_parts
        is_hidden = any(part.startswith(".") or part in _IGNORED_NAMES for part in unnamed_parts)
        if not is_hidden and not file.path.startswith(output_directories):
            yield file


def _is_ignored(path: Path) -> bool:
    return path.name in _IGNORED_NAMES or os.path.lexists(path / OUTPUT_MARKER)


def _walk_directory(
    directory: Path, visited: set[Path], directories_only: bool = False
) -> Iterator[Input]:
    """Yield the files, or the directories, under `directory`. `visited` breaks symlink cycles."""
    real_path = directory.resolve()
    if real_path in visited:
        return
    visited.add(real_path)
    try:
        entries = sorted(directory.iterdir())
    except OSError as error:
        yield Input(str(directory), "missing", str(error.strerror))
        return
    if directories_only:
        yield Input(str(directory), "directory")
    for path in entries:
        if path.name.startswith(".") or path.name in _IGNORED_NAMES:
            continue
        if not os.path.isdir(path):
            if not directories_only:
                yield _create_file_input(str(path))
        elif not _is_ignored(path):
            yield from _walk_directory(path, visited, directories_only)


def _match_pattern(pattern: str) -> Iterator[Input]:
    """Match like `glob.glob(recursive=True)`, but without following symlink cycles."""
    parts = Path(pattern).parts
    if "**" not in parts:
        yield from map(_create_file_input, glob.glob(pattern))  # noqa: PTH207
        return
    wildcard_index = parts.index("**")
    roots = sorted(glob.glob(str(Path(*parts[:wildcard_index]))))  # noqa: PTH207
    visited = set[Path]()
    for root in filter(os.path.isdir, roots):
        for directory in _walk_directory(Path(root), visited, directories_only=True):
            if directory.input_type == "missing":
                yield directory
            else:
                subpattern = Path(glob.escape(directory.location), *parts[wildcard_index + 1 :])
                yield from _match_pattern(str(subpattern))


def _expand_pattern(pattern: str) -> Iterator[Input]:
    """Yield the files that match `pattern`, and those under the directories that match it."""
    visited = set[Path]()
    for item in sorted(_match_pattern(pattern), key=lambda item: item.location):
        path = Path(item.location)
        # A directory that the pattern names literally is never ignored.
        wildcard_matches = [
            ancestor
            for ancestor in (path, *path.parents)
            if not Path(pattern).is_relative_to(ancestor)
        ]
        if any(map(_is_ignored, wildcard_matches)):
            continue
        if os.path.isdir(path):
            yield from _walk_directory(path, visited)
        else:
            yield item
