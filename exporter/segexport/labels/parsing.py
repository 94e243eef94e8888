"""Parses the YAML, JSON and text files of a dataset or an architecture."""

import json
import math
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from segexport.errors import LabelError
from segrun.options import MAX_PIXELS
from segrun.system import import_optional

if TYPE_CHECKING:
    from yaml import Node

type Document = dict[str, Any]
"""A parsed JSON object or YAML map, whose values are not validated yet."""

_MAX_YAML_DEPTH = 32
# The limit on a YAML file's size after its aliases are expanded, in values and characters.
_MAX_EXPANDED_SIZE_BASE = 100_000
_MAX_EXPANDED_SIZE_PER_BYTE = 10


def read_yaml(path: Path, as_text: bool) -> Document:
    """Parse a YAML map. With `as_text`, scalars stay strings, so a class may be named no or 007.

    Raises LabelError if the file is not a YAML map, or exceeds the limits on depth and expansion.
    """
    yaml = import_optional("yaml", "eval")
    content = path.read_bytes()
    loader_class = yaml.BaseLoader if as_text else yaml.SafeLoader
    max_size = _MAX_EXPANDED_SIZE_BASE + _MAX_EXPANDED_SIZE_PER_BYTE * len(content)
    try:
        loader = loader_class(content)
        root = loader.get_single_node()
        if root is None or root.id != "mapping":
            raise LabelError(f"{path} does not hold a YAML map of settings.")
        _check_expanded_size(root, max_size, path)
        return dict(loader.construct_document(root))
    except RecursionError as error:
        raise LabelError(f"{path} is nested too deeply.") from error
    # PyYAML propagates built-in exceptions, as for the date 2024-13-45 or `!!bool maybe`.
    except (
        yaml.YAMLError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        raise LabelError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error


def _check_expanded_size(root: "Node", max_size: int, path: Path) -> None:
    """Count the values before constructing them: nested aliases expand exponentially."""
    nodes: list[Any] = [root]
    expanded_size = 0
    for _ in range(_MAX_YAML_DEPTH):
        expanded_size += sum(len(node.value) for node in nodes)
        if expanded_size > max_size:
            raise LabelError(f"{path} repeats too much through YAML aliases. Write the values out.")
        items = [item for node in nodes if node.id == "sequence" for item in node.value]
        pairs = [pair for node in nodes if node.id == "mapping" for pair in node.value]
        nodes = items + [node for pair in pairs for node in pair]
    if nodes:
        raise LabelError(f"{path} is nested too deeply.")


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return (line number, stripped text) for each line that is not blank.

    Raises LabelError if the file is not UTF-8.
    """
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise LabelError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_json(path: Path) -> object:
    """Parse a JSON file. Raises LabelError if it is not valid."""
    try:
        return json.loads(path.read_bytes())
    except RecursionError as error:
        raise LabelError(f"{path} is nested too deeply.") from error
    except ValueError as error:
        raise LabelError(f"{path} is not valid JSON: {error}.") from error


def parse_numbers(values: object, field_name: str) -> list[float]:
    """Convert a JSON list to finite floats. Raises a ValueError that names `field_name`."""
    if isinstance(values, list):
        with suppress(OverflowError, TypeError, ValueError):
            numbers = list(map(float, values))
            if math.isfinite(sum(numbers)):
                return numbers
    raise ValueError(f"its {field_name} must be numbers, not {reprlib.repr(values)}")


def parse_image_size(stated_height: object, stated_width: object) -> tuple[int, int]:
    """Return (height, width) in pixels. Raises ValueError unless an image can have that size."""
    height, width = parse_numbers([stated_height, stated_width], "height and width")
    is_integral = height.is_integer() and width.is_integer()
    if not is_integral or min(height, width) < 1 or height * width > MAX_PIXELS:
        raise ValueError(f"{width:g}x{height:g} is not the size of an image that can be read")
    return int(height), int(width)
