"""Reads regions from a LabelMe file."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segrun.errors import OptionError
from segrun.options.parsers import parse_text
from segrun.options.regions import Regions, parse_ignore, parse_lines, parse_polygon, parse_zones

_CIRCLE_POINT_COUNT = 64
_AREA_SHAPE_TYPES = ("polygon", "rectangle", "oriented_rectangle", "circle")
_LINE_SHAPE_TYPES = ("line", "linestrip")


def read_regions(value: object) -> Regions:
    """Return the regions in the LabelMe file at a path. Raises `OptionError`."""
    if isinstance(value, Regions):
        return value
    path = parse_text(value)
    try:
        document = json.loads(Path(path).read_bytes())
        return replace(_parse_document(document), path=path)
    except OSError as error:
        raise OptionError(f"Cannot read {path}: {error.strerror}.") from error
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from error
    except KeyError as error:
        raise OptionError(f"{path} is not a LabelMe file: the key {error} is missing.") from error
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise OptionError(f"{path} is not a LabelMe file: {error}.") from error


def _parse_document(document: dict[str, Any]) -> Regions:
    roi = None
    ignore = []
    zones = []
    lines = []
    if not document["shapes"]:
        raise OptionError("it has no shapes.")
    for shape in document["shapes"]:
        label = shape["label"].strip()
        role = label.lower()
        shape_type = shape.get("shape_type") or "polygon"
        points = shape["points"]
        if shape_type == "circle":
            points = _approximate_circle(points)
        if shape_type in _LINE_SHAPE_TYPES and role not in ("roi", "ignore"):
            lines.append((label, points))
        elif shape_type not in _AREA_SHAPE_TYPES:
            raise OptionError(
                f"the shape {label!r} cannot be of type {shape_type}. Draw a polygon, a rectangle "
                "or a circle for an area, and a line for crossings."
            )
        elif role == "roi":
            if roi:
                raise OptionError("two shapes are labelled roi. Keep one.")
            roi = parse_polygon(points)
        elif role == "ignore":
            ignore.append(points)
        else:
            zones.append((label, points))
    height = document.get("imageHeight")
    width = document.get("imageWidth")
    regions = Regions(image_size=(int(height), int(width)) if height and width else None)
    return regions.merge_options(roi, parse_ignore(ignore), parse_zones(zones), parse_lines(lines))


def _approximate_circle(points: list[list[float]]) -> np.ndarray:
    """Return a polygon [n, 2] for LabelMe's circle: its center, and a point on it."""
    center, edge_point = np.array(points, np.float64)
    angles = np.linspace(0, 2 * np.pi, _CIRCLE_POINT_COUNT, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    polygon: np.ndarray = np.round(center + np.linalg.norm(edge_point - center) * directions, 2)
    return polygon
