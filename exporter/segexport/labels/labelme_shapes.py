"""Rasterizes LabelMe's shapes as LabelMe does: the pixels on an outline belong to the shape."""

import base64
import io
import math
import reprlib
from collections import defaultdict

import numpy as np
from PIL import Image, ImageDraw

from segexport.labels.dataset import MAX_COORDINATE_RATIO, MIN_POLYGON_VERTICES, Label
from segexport.labels.parsing import Document, parse_numbers
from segrun.system import import_optional

_MIN_POINTS_BY_TYPE = {"polygon": MIN_POLYGON_VERTICES, "circle": 2, "mask": 2}
_TYPES_WITHOUT_MASK = ("rectangle", "oriented_rectangle", "line", "linestrip", "point", "points")


def parse_shapes(shapes: object, height: int, width: int) -> tuple[list[Label], list[int]]:
    """Convert one image's shapes to labels. Equal `label` and `group_id` make one instance.

    Also returns the index of the first shape of each instance that has no mask.
    Raises a ValueError that names the first invalid shape.
    """
    if not isinstance(shapes, list):
        raise ValueError("its shapes must be a list")
    codec = import_optional("faster_coco_eval.core.mask", "eval")
    labels = []
    skipped_indices = []
    for name, indices in _group_shapes(shapes):
        canvas = Image.new("L", (width, height))
        for index in indices:
            try:
                _draw_shape(canvas, shapes[index])
            except ValueError as error:
                raise ValueError(f"shapes[{index}]: {error}") from error
        if canvas.getbbox():
            counts = codec.encode(np.asfortranarray(canvas))["counts"].decode()
            labels.append(Label(name, {"size": [height, width], "counts": counts}))
        else:
            skipped_indices.append(indices[0])
    return labels, skipped_indices


def _group_shapes(shapes: list[Document]) -> list[tuple[str, list[int]]]:
    """Return the class name and the shape indices of each instance."""
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        name = shape.get("label") if isinstance(shape, dict) else None
        if not (isinstance(name, str) and name.strip()):
            raise ValueError(f"shapes[{index}] has no label")
        group_id = shape.get("group_id")
        instance_key = index if group_id is None else str(group_id)
        groups[name.strip(), instance_key].append(index)
    return [(name, indices) for (name, _), indices in groups.items()]


def _draw_shape(canvas: Image.Image, shape: Document) -> None:
    shape_type = str(shape.get("shape_type") or "polygon")
    if shape_type in _TYPES_WITHOUT_MASK:
        return
    if shape_type not in _MIN_POINTS_BY_TYPE:
        raise ValueError(f"it is a {reprlib.repr(shape_type)}, not a polygon, a circle or a mask")
    points = []
    if isinstance(shape.get("points"), list):
        points = [tuple(parse_numbers(point, "points")) for point in shape["points"]]
    min_points = _MIN_POINTS_BY_TYPE[shape_type]
    if len(points) < min_points or any(len(point) != 2 for point in points):
        raise ValueError(f"a {shape_type} needs {min_points} points of x and y")
    if np.abs(points).max() > MAX_COORDINATE_RATIO * max(canvas.size):
        raise ValueError("its points are not in pixels of the image")

    x, y = points[0]
    if shape_type == "polygon":
        ImageDraw.Draw(canvas).polygon(points, fill=1, outline=1)
    elif shape_type == "circle":
        radius = math.dist(points[0], points[1])
        box = x - radius, y - radius, x + radius, y + radius
        ImageDraw.Draw(canvas).ellipse(box, fill=1, outline=1)
    else:
        canvas.paste(1, (int(x), int(y)), _decode_mask(shape.get("mask", "")))


def _decode_mask(base64_png: str) -> Image.Image:
    try:
        with Image.open(io.BytesIO(base64.b64decode(base64_png)), formats=["PNG"]) as image:
            return Image.fromarray(np.atleast_3d(np.asarray(image))[..., 0] > 0)
    except (OSError, SyntaxError, TypeError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError("its mask is not a PNG in base64") from error
