"""Resolves a model's path or URL to a local file."""

import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from segrun.backends import get_metadata_path
from segrun.backends.tensorrt.plan import needs_metadata_file
from segrun.errors import ModelError
from segrun.system.storage import (
    LocalCopy,
    download_url,
    is_known_protocol,
)
from segrun.system.storage_requests import MissingFileError, StorageError
from segrun.system.storage_urls import get_protocol, remove_credentials


def fetch_model(location: str | os.PathLike[str]) -> os.PathLike[str]:
    """Return a local path, or a copy of the file at a URL, which is deleted with the result.

    `str` of the result is the name to print. Raises `ModelError` or `MissingExtraError`.
    """
    if not isinstance(location, str):
        return location
    protocol = get_protocol(location)
    if protocol is None:
        return Path(location)
    source = remove_credentials(location)
    if not is_known_protocol(protocol):
        raise ModelError(f"Cannot read {source}: fsspec has no protocol {protocol!r}.")
    local_copy = LocalCopy(
        source, PurePosixPath(source.partition("://")[2].partition("::")[0]).suffix
    )
    try:
        download_url(location, local_copy)
        # An engine's metadata may be in a second file, which a signed URL does not cover.
        if needs_metadata_file(Path(local_copy)) and "?" not in location:
            _fetch_metadata(location, Path(local_copy))
    except StorageError as error:
        raise ModelError(f"Cannot read {source}: {error}.") from error
    return local_copy


def _fetch_metadata(engine_url: str, engine_path: Path) -> None:
    # In a chain, the first URL names the file, and those after it name its containers.
    wrappers, _, chain = engine_url.partition("://")
    path, separator, containers = chain.partition("::")
    metadata_url = f"{wrappers}://{path}.json{separator}{containers}"
    with suppress(MissingFileError):
        download_url(metadata_url, get_metadata_path(engine_path))
