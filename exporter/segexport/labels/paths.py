"""Resolves paths that were written on another machine."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

# The cost of resolving every suffix is quadratic in the depth, and no dataset is deeper.
_MAX_PATH_DEPTH = 32


def normalize_name(name: str) -> str:
    """Remove the differences that Windows and macOS ignore: case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()


def list_path_suffixes(path: PureWindowsPath) -> list[str]:
    """Return `path` and each shorter suffix of it in POSIX form: "/a/b", "a/b", "b".

    Paths are parsed by Windows' rules on every system, because those also accept POSIX paths.
    """
    parts = path.parts[1:] if path.anchor else path.parts
    parts = parts[-_MAX_PATH_DEPTH:]
    suffixes = ("/".join(parts[start:]) for start in range(len(parts)))
    return list(dict.fromkeys([path.as_posix(), *suffixes]))


class PathResolver:
    """Finds files regardless of case and Unicode form. It lists each directory only once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def list_variants(self, directory: Path, name: str) -> list[Path]:
        """Return the entries of `directory` that equal `name` after normalization."""
        if directory not in self._listings:
            listing = defaultdict(list)
            if os.access(directory, os.R_OK):
                for entry in sorted(directory.iterdir()):
                    listing[normalize_name(entry.name)].append(entry)
            self._listings[directory] = listing
        return self._listings[directory].get(normalize_name(name), [])

    def resolve_path(self, path: Path) -> Path | None:
        """Return `path` if it exists, else its only existing variant, else None."""
        missing_names = []
        while not os.path.lexists(path) and path.name:
            missing_names.append(path.name)
            path = path.parent
        for name in reversed(missing_names):
            variants = self.list_variants(path, name) if os.path.isdir(path) else []
            exact_matches = [variant for variant in variants if variant.name == name]
            matches = exact_matches or variants
            if len(matches) != 1:
                return None
            path = matches[0]
        return path if os.path.lexists(path) else None

    def resolve_first(self, candidates: Iterable[Path]) -> Path | None:
        """Return the first of `candidates` that resolves, or None."""
        return next(filter(None, map(self.resolve_path, candidates)), None)
