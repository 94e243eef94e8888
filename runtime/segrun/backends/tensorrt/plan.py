"""TensorRT engine files: a bare plan with its metadata beside it, or ultralytics' prefixed form."""

import json
from pathlib import Path

from segrun.errors import ModelError

PLAN_SUFFIXES = (".engine", ".plan", ".trt")
# The prefixed form starts with the length of its JSON metadata, in little-endian order.
_LENGTH_BYTES = 4


def get_metadata_path(engine_path: Path) -> Path:
    return engine_path.with_name(f"{engine_path.name}.json")


def _has_metadata_prefix(header: bytes) -> bool:
    return header.startswith(b'{"', _LENGTH_BYTES)


def is_plan(path: Path) -> bool:
    """Return whether the file is a TensorRT engine. Raises `OSError`."""
    with path.open("rb") as file:
        header = file.read(8)
    has_magic = header[1:4] == b"trt"
    return has_magic or _has_metadata_prefix(header) or path.suffix.lower() in PLAN_SUFFIXES


def needs_metadata_file(path: Path) -> bool:
    """Return whether the file is an engine that does not contain its metadata. Raises `OSError`."""
    with path.open("rb") as file:
        return not _has_metadata_prefix(file.read(8)) and is_plan(path)


def read_plan(path: Path) -> tuple[bytes, dict[str, str]]:
    """Return the plan, and its metadata in ONNX's form (empty if none). Raises `ModelError`."""
    plan = path.read_bytes()
    metadata_json = b"{}"
    if _has_metadata_prefix(plan):
        end = _LENGTH_BYTES + int.from_bytes(plan[:_LENGTH_BYTES], "little")
        metadata_json = plan[_LENGTH_BYTES:end]
        plan = plan[end:]
    elif get_metadata_path(path).exists():
        metadata_json = get_metadata_path(path).read_bytes()
    try:
        return plan, {key: str(value) for key, value in json.loads(metadata_json).items()}
    except (AttributeError, ValueError) as error:
        raise ModelError(f"its metadata is damaged ({error}). Build it again") from error
