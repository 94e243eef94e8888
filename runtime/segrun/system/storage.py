"""Lists and downloads files through fsspec."""

import glob
import os
import shutil
import threading
import weakref
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile
from pathlib import Path, PurePosixPath
from typing import Any

from segrun.system.extras import import_optional
from segrun.system.storage_requests import reset_connection, send_request
from segrun.system.storage_urls import get_protocol, remove_credentials

# Each file system names a file's version differently. Content hashes are preferred.
_VERSION_KEYS = (
    *("ETag", "md5Hash", "etag", "sha", "CRC"),
    *("mtime", "LastModified", "last_modified", "modify", "updated"),
)
_MAX_SUFFIX_LENGTH = 16


@dataclass(frozen=True)
class RemoteFile:
    """A file on an fsspec file system.

    Attributes:
        filesystem_url: The URL that was listed. It may contain credentials.
        path: The file's path in the file system.
        source: The file's URL, without credentials.
        directory: The path of the listed directory, or else of the file's parent.
        signature: The size and the version, which change when the content does.
        sidecar_paths: Files such as a world file, whose paths differ from `path` in the suffix.
    """

    filesystem_url: str = field(repr=False)
    path: str
    source: str
    directory: str
    size_bytes: int
    signature: str
    sidecar_paths: tuple[str, ...] = ()


class LocalCopy(os.PathLike[str]):
    """A temporary file that is deleted with this object. `str` gives the name of its origin."""

    def __init__(self, source: str, suffix: str) -> None:
        import tempfile  # Most runs download nothing.

        directory = tempfile.mkdtemp(prefix="segrun-download-")
        weakref.finalize(self, _remove_directory, directory, os.getpid())
        self._path = Path(directory, f"file{suffix[:_MAX_SUFFIX_LENGTH]}")
        self._source = source

    def __fspath__(self) -> str:
        return str(self._path)

    def __str__(self) -> str:
        return self._source


def _remove_directory(directory: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A forked child inherits the finalizer.
        shutil.rmtree(directory, ignore_errors=True)


def is_known_protocol(protocol: str) -> bool:
    """Return whether fsspec has an implementation of `protocol`. Raises `MissingExtraError`."""
    fsspec = import_optional("fsspec", "remote")
    return protocol in fsspec.registry or protocol in fsspec.available_protocols()


def list_remote_files(url: str, marker_name: str) -> RemoteFile | list[RemoteFile]:
    """Return the file at `url`, or the sorted files under a directory or matching a pattern.

    Files named `marker_name` in directories that a wildcard covers are returned with the matches.
    Raises `StorageError` or `MissingExtraError`.
    """

    def request_listing(filesystem: Any, root: str) -> RemoteFile | list[RemoteFile]:
        filesystem.invalidate_cache()
        directory = None
        try:
            info = filesystem.info(root)
        except FileNotFoundError:
            if not glob.has_magic(root):
                raise
            matches = filesystem.glob(root, detail=True)
            parents = root.split("/")[:-1]
            if any(map(glob.has_magic, parents)):
                literal_parents = takewhile(lambda part: not glob.has_magic(part), parents)
                marker_pattern = "/".join([*literal_parents, "**", marker_name])
                matches |= filesystem.glob(marker_pattern, detail=True)
        else:
            if info["type"] != "directory":
                return _describe_file(filesystem, url, root, root, info, None)
            matches = {root: info}
            directory = root
        infos = {}
        for path, info in matches.items():
            if info["type"] != "directory":
                infos[path] = info
            elif path == root or str(PurePosixPath(path).parent) not in matches:
                # By default, a directory walk omits what it cannot list. Object stores, which are
                # asynchronous, list a whole prefix instead, and do not take this option.
                options = {} if filesystem.async_impl else {"on_error": "raise"}
                infos.update(filesystem.find(path, detail=True, **options))
        return [
            _describe_file(filesystem, url, root, path, infos[path], directory)
            for path in sorted(infos, key=lambda path: path.split("/"))
            if not path.endswith("/")  # Consoles store a directory as an empty object.
        ]

    reset_connection()
    return send_request(url, remove_credentials(url), request_listing, threading.Event())


def download_file(file: RemoteFile, cancelled: threading.Event) -> LocalCopy:
    """Download a listed file, until `cancelled` is set. Raises `StorageError`."""
    local_copy = LocalCopy(file.source, PurePosixPath(file.path).suffix)

    def check_cancelled(*_: object, **__: object) -> None:
        if cancelled.is_set():
            raise InterruptedError

    def request_file(filesystem: Any, _: str) -> None:
        callback = import_optional("fsspec", "remote").Callback(hooks={"cancel": check_cancelled})
        filesystem.get_file(file.path, os.fspath(local_copy), callback=callback)
        for path in file.sidecar_paths:
            suffix = path.removeprefix(os.path.splitext(file.path)[0])  # noqa: PTH122
            filesystem.get_file(path, str(Path(local_copy).with_suffix(suffix)))

    send_request(file.filesystem_url, file.source, request_file, cancelled)
    return local_copy


def download_url(url: str, destination: os.PathLike[str]) -> None:
    """Download one file without listing it. Raises `StorageError` or `MissingExtraError`."""

    def request_file(filesystem: Any, path: str) -> None:
        filesystem.get_file(path, os.fspath(destination))

    reset_connection()
    send_request(url, remove_credentials(url), request_file, threading.Event())


def _format_source(filesystem: Any, url: str, root: str, path: str) -> str:
    """Return `url`, whose path is `root`, with `path` instead and without credentials."""
    elements = remove_credentials(url).split("::")
    first, *containers = dropwhile(lambda element: not get_protocol(element), elements)
    # The text before the path is kept, because it may name a host.
    prefix = first if first.endswith("/") else f"{first}/"
    if root.strip("/"):
        prefix = prefix.removesuffix(f"{root.strip('/')}/")
        if len(prefix) >= len(first):  # The file system has rewritten the path.
            return "::".join([filesystem.unstrip_protocol(path), *containers])
    return "::".join([prefix + path.lstrip("/"), *containers])


def _describe_file(
    filesystem: Any, url: str, root: str, path: str, info: dict[str, Any], directory: str | None
) -> RemoteFile:
    size_bytes = info.get("size") or 0
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    return RemoteFile(
        filesystem_url=url,
        path=path,
        source=_format_source(filesystem, url, root, path),
        directory=str(PurePosixPath(path).parent) if directory is None else directory,
        size_bytes=size_bytes,
        signature=f"{size_bytes}:{version}".replace('"', ""),
    )
