"""Expands the command line's sources, which may be lists of sources, into inputs."""

import os
import sys
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from segrun.errors import InputError
from segrun.sources import Input, find_inputs
from segrun.sources.discovery import is_storage_url
from segrun.system.storage import LocalCopy, download_url
from segrun.system.storage_requests import StorageError
from segrun.system.storage_urls import get_protocol, remove_credentials

_LISTING_THREAD_COUNT = 16
_SOURCES_PER_BATCH = 256


def expand_source_lists(arguments: Iterable[str]) -> tuple[str, ...]:
    """Replace "@FILE" and "-" with the lines of that file and of standard input.

    An existing path that starts with "@" is not a list. Raises `InputError` if a list is
    unreadable or empty.
    """
    sources = []
    for argument in arguments:
        if argument == "-":
            sources += _parse_list(sys.stdin.buffer.read(), "standard input")
        elif argument.startswith("@") and not os.path.lexists(argument):
            location = argument.removeprefix("@")
            sources += _parse_list(_read_list(location), remove_credentials(location))
        else:
            sources.append(argument)
    return tuple(sources)


def find_all_inputs(sources: Iterable[str], unsupported_counts: Counter[str]) -> Iterator[Input]:
    """Yield `find_inputs` of each source, in order. Remote sources are listed concurrently."""

    def list_source(source: str) -> tuple[list[Input], Counter[str]]:
        counts: Counter[str] = Counter()
        return list(find_inputs(source, counts)), counts

    pool = ThreadPoolExecutor(_LISTING_THREAD_COUNT, thread_name_prefix="segrun-list")
    try:
        for batch in batched(sources, _SOURCES_PER_BATCH):
            map_sources = pool.map if sum(map(is_storage_url, batch)) > 1 else map
            for inputs, counts in map_sources(list_source, batch):
                unsupported_counts.update(counts)
                yield from inputs
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read_list(location: str) -> bytes:
    name = remove_credentials(location)
    try:
        if not get_protocol(location):
            # A shell does not expand ~ after @.
            return Path(os.path.expanduser(location)).read_bytes()  # noqa: PTH111
        local_copy = LocalCopy(name, "")
        download_url(location, local_copy)
        return Path(local_copy).read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the list {name}: {error.strerror}.") from error
    except StorageError as error:
        raise InputError(f"Cannot read the list {name}: {error}.") from error


def _parse_list(content: bytes, name: str) -> list[str]:
    # Decoded as file names are, so that the output of `find` names the same files.
    text = content.removeprefix(BOM_UTF8).decode(sys.getfilesystemencoding(), "surrogateescape")
    if "\0" in text:
        raise InputError(f"Cannot read {name}: a list must be UTF-8 text, one source per line.")
    sources = []
    for line in text.replace("\r", "\n").split("\n"):
        # Windows' "Copy as path" adds quotes.
        source = line.strip().removeprefix('"').removesuffix('"')
        if source != line and os.path.lexists(line):
            source = line
        if source:
            sources.append(source)
    if not sources:
        raise InputError(f"There are no sources in {name}.")
    return sources
