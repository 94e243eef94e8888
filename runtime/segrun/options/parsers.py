"""Parsers for option values.

A parser accepts a flag's text, a TOML value, a Python value or its own result, and returns the
normalized value. It raises `InvalidValueError`, to which the caller adds the option's name.
"""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal

from segrun.errors import OptionError
from segrun.options.limits import MAX_IMGSZ_PIXELS, MAX_TILE_SIZE_COUNT, MIN_TILE_PIXELS

type Size = int | str | tuple[int, int]
type SampleRange = tuple[float, float] | Literal["auto"]
type ClassThresholds = dict[str | int | None, float]
"""Score thresholds by class name or id. The key None holds the threshold of all other classes."""

OTHER_CLASSES_KEY = ""
"""Stands for the key None of `ClassThresholds` in TOML and JSON, whose keys are strings."""

_MAX_DIGIT_COUNT = 18


class InvalidValueError(ValueError):
    """A value is invalid. The message completes the sentence "NAME must be ..."."""


@dataclass(frozen=True)
class NumberRange:
    """A parser for a number from `minimum` to `maximum`, both inclusive."""

    number_type: type[int] | type[float]
    minimum: float
    maximum: float
    requirement: str

    def __call__(self, value: object) -> float:
        # Built-in types come first, because an abstract base class is slower to check.
        accepted_types = (int, Integral) if self.number_type is int else (float, int, Real)
        if isinstance(value, bool) or not isinstance(value, accepted_types):
            raise InvalidValueError(self.requirement)
        with suppress(OverflowError):
            number = self.number_type(value)  # type: ignore[arg-type]
            if self.minimum <= number <= self.maximum:
                return number
        raise InvalidValueError(self.requirement)


_parse_score = NumberRange(float, 0, 1, "a number from 0 to 1, or as 0.4,person=0.6")


def parse_boolean(value: object) -> bool:
    """Accept True, False, 0, 1 and NumPy's booleans. A string such as "no" is invalid."""
    if isinstance(value, Iterable) or value not in (True, False):
        raise InvalidValueError("true or false")
    return bool(value)


def parse_text(value: object) -> str:
    """Accept a string or a path."""
    if not isinstance(value, str | os.PathLike):
        raise InvalidValueError("a string")
    return os.fsdecode(value)


def parse_conf(value: object) -> float | ClassThresholds:
    """Return one score threshold, or thresholds by class from "0.4,person=0.6" or a mapping."""
    if isinstance(value, str):
        value = _split_thresholds(value)
    if not isinstance(value, Mapping):
        return _parse_score(value)
    value = {None if key == OTHER_CLASSES_KEY else key: score for key, score in value.items()}
    if list(value) == [None]:
        return _parse_score(value[None])
    return {class_key: _parse_score(score) for class_key, score in value.items()}


def parse_classes(value: object) -> str | tuple[object, ...]:
    """Return class names or ids. Only the model can split a string: a name may contain a comma."""
    if isinstance(value, str):
        return value
    return tuple(value) if isinstance(value, Iterable) else (value,)


def parse_imgsz(value: object) -> tuple[int, int]:
    """Return (height, width) in pixels from N, "N", "HxW" or a pair."""
    requirement = f"N or HxW, from 1 to {MAX_IMGSZ_PIXELS}"
    dimensions = _parse_positive_integers(value, "x", requirement)
    if len(dimensions) > 2 or max(dimensions) > MAX_IMGSZ_PIXELS:
        raise InvalidValueError(requirement)
    return dimensions[0], dimensions[-1]


def parse_size(size: Size) -> tuple[int, int]:
    """Return (height, width) in pixels from N, "N", "HxW" or a pair, or raise `OptionError`."""
    try:
        return parse_imgsz(size)
    except InvalidValueError as error:
        raise OptionError(f"imgsz must be {error}, not {size!r}.") from None


def parse_tile_sizes(value: object) -> tuple[int, ...]:
    """Return distinct tile sizes in pixels, in ascending order."""
    requirement = f"up to {MAX_TILE_SIZE_COUNT} whole numbers, {MIN_TILE_PIXELS} or more"
    sizes = _parse_positive_integers(value, ",", requirement)
    if len(sizes) > MAX_TILE_SIZE_COUNT or min(sizes) < MIN_TILE_PIXELS:
        raise InvalidValueError(requirement)
    return tuple(sorted(set(sizes)))


def parse_bands(value: object) -> tuple[int, ...]:
    """Return 1-based band indices."""
    return _parse_positive_integers(value, ",", "whole numbers, counted from 1")


def parse_sample_range(value: object) -> SampleRange:
    """Return (low, high) from "LOW:HIGH" or a pair, or "auto"."""
    bounds = _split_items(value, ":")
    if bounds == ["auto"]:
        return "auto"
    with suppress(ValueError):
        low, high = map(float, bounds)
        if 0 < high - low < math.inf:
            return low, high
    raise InvalidValueError("LOW:HIGH with LOW below HIGH, or auto")


def _split_items(value: object, separator: str) -> list[str]:
    if isinstance(value, str):
        value = value.lower().split(separator)
    items = value if isinstance(value, Iterable) else [value]
    return [str(item).strip() for item in items]


def _parse_positive_integers(value: object, separator: str, requirement: str) -> tuple[int, ...]:
    items = _split_items(value, separator)
    if not all(item.isdecimal() and len(item) <= _MAX_DIGIT_COUNT for item in items):
        raise InvalidValueError(requirement)
    numbers = tuple(map(int, items))
    if not numbers or 0 in numbers:
        raise InvalidValueError(requirement)
    return numbers


def _split_thresholds(text: str) -> ClassThresholds:
    thresholds: ClassThresholds = {}
    # A class name may contain commas, so only a comma that follows a number ends an entry.
    entry = ""
    for item in text.split(","):
        entry += item
        name, _, number = entry.rpartition("=")
        try:
            score = float(number)
        except ValueError:
            entry += ","
            continue
        class_key = name.strip() or None
        if class_key in thresholds:
            # Two thresholds without a class are probably one number with a decimal comma.
            requirement = "one threshold per class" if class_key else _parse_score.requirement
            raise InvalidValueError(requirement)
        thresholds[class_key] = score
        entry = ""
    if entry:
        raise InvalidValueError(_parse_score.requirement)
    return thresholds
