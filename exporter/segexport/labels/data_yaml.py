"""Reads a YOLO data.yaml: the class names, and the location of each split's images."""

import logging
import re
from pathlib import Path, PureWindowsPath

from segexport.errors import LabelError
from segexport.labels.parsing import Document, read_yaml
from segexport.labels.paths import PathResolver, list_path_suffixes

log = logging.getLogger(__name__)

# The keys that can provide each split, in order of preference.
_KEYS_BY_SPLIT = {"train": ("train",), "val": ("val", "valid", "validation", "test", "train")}
_CLASS_ID_PATTERN = re.compile(r"\d{1,5}")


class DataYaml:
    """A parsed data.yaml. The constructor and the methods raise LabelError if it is invalid."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._settings: Document = {
            key.lower(): value
            for key, value in read_yaml(path, as_text=True).items()
            if value not in ("", "null", "~", [])
        }
        if "kpt_shape" in self._settings:
            raise LabelError(f"{path} has kpt_shape, so its labels are keypoints, not polygons.")

    def parse_class_names(self) -> dict[int, str]:
        """Return the class names by id, in ascending order of id."""
        names = self._settings.get("names")
        class_count = self._settings.get("nc")
        is_count_valid = isinstance(class_count, str) and _CLASS_ID_PATTERN.fullmatch(class_count)
        if names is None and is_count_valid:
            names = [f"class{class_id}" for class_id in range(int(self._settings["nc"]))]
        if isinstance(names, list):
            names = {str(class_id): name for class_id, name in enumerate(names)}
        if not isinstance(names, dict) or not all(
            _CLASS_ID_PATTERN.fullmatch(key) and isinstance(name, str)
            for key, name in names.items()
        ):
            raise LabelError(
                f"{self.path} needs names: a list of class names, or a map from class ids."
            )
        if isinstance(class_count, str) and class_count != str(len(names)):
            # A missing comma shifts the name of every later class.
            log.warning("%s has nc: %s, but %d names.", self.path, class_count, len(names))
        return {int(key): names[key].strip() for key in sorted(names, key=int)}

    def resolve_split(self, split: str) -> list[Path]:
        """Return the image directories and image lists of `split`, "train" or "val"."""
        key = next((key for key in _KEYS_BY_SPLIT[split] if key in self._settings), None)
        if key is None:
            raise LabelError(f"{self.path} has no {split} entry.")
        if key in ("test", "train") and key != split:
            log.warning("%s has no val entry, so its %s images are used.", self.path, key)
        return [self._resolve_entry(entry, key, split) for entry in self._list_entries(key)]

    def _list_entries(self, key: str) -> list[str]:
        value = self._settings.get(key, [])
        entries = value if isinstance(value, list) else [value]
        root = self._settings.get("path", "")
        if not all(isinstance(path, str) for path in (root, *entries)):
            raise LabelError(f"{self.path}: path must be a path, and {key} one or a list of them.")
        return entries

    def _list_suffixes(self, entry: str) -> list[str]:
        return list_path_suffixes(PureWindowsPath(self._settings.get("path", ""), entry))

    def _resolve_entry(self, entry: str, key: str, split: str) -> Path:
        full_path, *suffixes = self._list_suffixes(entry)
        resolver = PathResolver()
        directory = self.path.parent
        if resolved := resolver.resolve_path(directory / full_path):
            return resolved
        ambiguous_suffixes = self._list_other_suffixes(key, full_path)
        ambiguous_suffixes.discard(PureWindowsPath(entry).as_posix())
        candidates = (directory / suffix for suffix in suffixes if suffix not in ambiguous_suffixes)
        if resolved := resolver.resolve_first(candidates):
            message = "%s, %s: %s does not exist, so %s is used."
            log.warning(message, self.path, key, full_path, resolved)
            return resolved
        hint = "Correct it" if split == "train" else "Correct it, or give --images"
        raise LabelError(
            f"{self.path}, {key}: {full_path} does not exist, and is not beside that file. {hint}."
        )

    def _list_other_suffixes(self, key: str, full_path: str) -> set[str]:
        """Return the other splits' suffixes: /me/valid/images must not resolve to train's."""
        other_keys = [other_key for other_key in _KEYS_BY_SPLIT["val"] if other_key != key]
        other_suffixes = set()
        for other_key in other_keys:
            for entry in self._list_entries(other_key):
                suffixes = self._list_suffixes(entry)
                if suffixes[0] != full_path:
                    other_suffixes.update(suffixes)
        return other_suffixes
