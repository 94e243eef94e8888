"""Polygons and lines in source pixels: their types, and the parsers of their options."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from segrun.errors import OptionError
from segrun.options.limits import MAX_COORDINATE_PIXELS, MAX_POLYGON_POINTS, MAX_REGION_COUNT

type Point = tuple[float, float]
type Line = tuple[Point, Point]
type Points = str | Iterable[float] | Iterable[Iterable[float]]
"""As a user gives them: "X1,Y1,X2,Y2,...", those numbers, or (x, y) pairs."""


class Polygon(tuple[Point, ...]):
    """The vertices of a polygon that was validated: it has an area, and no edges that cross."""

    __slots__ = ()


@dataclass(frozen=True)
class Regions:
    """The geometry of a scene. As a path, it is the file that it was read from."""

    roi: Polygon | None = None
    ignore: tuple[Polygon, ...] = ()
    zones: tuple[tuple[str, Polygon], ...] = ()
    lines: tuple[tuple[str, Line], ...] = ()
    image_size: tuple[int, int] | None = None
    """The (height, width) of the image on which a file's shapes were drawn."""
    path: str = ""

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def merge_options(
        self,
        roi: Polygon | None,
        ignore: tuple[Polygon, ...] | None,
        zones: Mapping[str, Polygon] | None,
        lines: Mapping[str, Line] | None,
    ) -> Self:
        """Add parsed options. They replace the `roi`, and a zone or a line of the same name."""
        return replace(
            self,
            roi=roi or self.roi,
            ignore=self.ignore + (ignore or ()),
            zones=tuple({**dict(self.zones), **(zones or {})}.items()),
            lines=tuple({**dict(self.lines), **(lines or {})}.items()),
        )


def parse_polygon(value: object, label: str = "roi") -> Polygon:
    """Return the polygon of `Points`, of which two are a rectangle's opposite corners.

    Raises `OptionError`, whose message starts with `label`.
    """
    if isinstance(value, Polygon):
        return value
    points = _parse_points(value, label)
    if len(points) == 2:
        (x1, y1), (x2, y2) = points
        points = np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)])
    # Drawing tools repeat a vertex on a double click, and the first one to close the polygon.
    points = points[(points != np.roll(points, -1, axis=0)).any(axis=1)]
    edges = np.roll(points, -1, axis=0) - points
    if crossing_edges := _find_crossing_edges(points, edges):
        first, second = ("({:g}, {:g})".format(*points[index]) for index in crossing_edges)
        raise OptionError(
            f"{label} crosses itself, on the edges that start at {first} and {second}. "
            "List its points in order around the outline."
        )
    if abs(_compute_cross_product(points, edges).sum()) / 2 < 1:
        raise OptionError(f"{label} has an area of less than one pixel.")
    return Polygon((x, y) for x, y in points.tolist())


def parse_line(value: object, label: str) -> Line:
    """Return the start and the end of a line. Raises `OptionError`, starting with `label`."""
    points = _parse_points(value, label)
    if len(points) != 2 or (points[0] == points[1]).all():
        raise OptionError(f"{label} must have two different points, as in X1,Y1,X2,Y2.")
    (x1, y1), (x2, y2) = points.tolist()
    return (x1, y1), (x2, y2)


def parse_ignore(value: object) -> tuple[Polygon, ...]:
    """Return the polygons of a list of `Points`."""
    return tuple(
        parse_polygon(points, f"ignore region {number}")
        for number, points in enumerate(_list_entries(value, "ignore"), 1)
    )


def parse_zones(value: object) -> dict[str, Polygon]:
    """Return polygons by name, from a mapping or from strings "NAME=X1,Y1,..."."""
    return _parse_named_shapes(value, "zone", parse_polygon)


def parse_lines(value: object) -> dict[str, Line]:
    """Return lines by name, from a mapping or from strings "NAME=X1,Y1,X2,Y2"."""
    return _parse_named_shapes(value, "line", parse_line)


def _parse_named_shapes[Shape](
    value: object, noun: str, parse_shape: Callable[[object, str], Shape]
) -> dict[str, Shape]:
    shapes = {}
    for entry in _list_entries(value.items() if isinstance(value, Mapping) else value, f"{noun}s"):
        if isinstance(entry, str):
            text, _, coordinates = entry.rpartition("=")
            entry = (text.strip(), coordinates)
        match entry:
            case (str(name), points) if name:
                if name in shapes:
                    raise OptionError(f"Two {noun}s are named {name!r}. Rename one.")
                shapes[name] = parse_shape(points, f"{noun} {name!r}")
            case _:
                raise OptionError(f"Each {noun} needs a name, as in NAME=X1,Y1,X2,Y2.")
    return shapes


def _list_entries(value: object, option_name: str) -> list[object]:
    is_single = isinstance(value, str) or not isinstance(value, Iterable)
    entries = [value] if is_single else list(value)  # type: ignore[call-overload]
    if len(entries) > MAX_REGION_COUNT:
        raise OptionError(
            f"{option_name} has {len(entries)} entries, and the limit is {MAX_REGION_COUNT}."
        )
    return entries


def _parse_points(value: object, label: str) -> np.ndarray:
    """Return float64 [n, 2], with n of 2 or more."""
    items = value.split(",") if isinstance(value, str) else value
    try:
        numbers = np.array(list(items), np.float64)  # type: ignore[call-overload]
        if numbers.ndim > 1 and numbers.shape[-1] != 2:
            raise ValueError("A point has two coordinates.")
        points: np.ndarray = numbers.reshape(-1, 2)
    except (TypeError, ValueError, OverflowError):
        points = np.zeros((0, 2))
    if len(points) > MAX_POLYGON_POINTS:
        raise OptionError(f"{label} has {len(points)} points. The limit is {MAX_POLYGON_POINTS}.")
    if len(points) < 2 or not (abs(points) <= MAX_COORDINATE_PIXELS).all():
        raise OptionError(
            f"{label} must be two or more points in pixels, as in X1,Y1,X2,Y2, not {value!r}."
        )
    return points


def _compute_cross_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    product: np.ndarray = first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]
    return product


def _find_crossing_edges(points: np.ndarray, edges: np.ndarray) -> list[int]:
    """Return the indices of two edges that cross, or nothing. Edge i starts at point i."""
    # Rows are edges, and columns are points.
    sides = np.sign(_compute_cross_product(edges[:, None], points - points[:, None]))
    straddles = sides * np.roll(sides, -1, axis=1) < 0
    pairs = np.argwhere(straddles & straddles.T)
    return list(pairs[0].tolist()) if len(pairs) else []
