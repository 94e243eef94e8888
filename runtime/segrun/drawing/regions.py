"""Draws regions, with their running counts."""

import math
from collections.abc import Mapping

import cv2
import numpy as np

from segrun.drawing.captions import MIN_FONT_PIXELS, compute_font_sizes, draw_captions
from segrun.drawing.colors import Color
from segrun.events import CounterKey, ZoneOccupancy
from segrun.options import Line, Polygon, Regions

_ROI_COLOR = (255, 255, 255)
_IGNORE_COLOR = (90, 90, 90)
_ZONE_COLOR = (255, 230, 0)
_LINE_COLOR = (0, 230, 255)
_ARROW_TIP_FRACTION = 0.4


def draw_regions(
    canvas: np.ndarray,
    regions: Regions,
    zones: Mapping[str, ZoneOccupancy],
    event_counts: Mapping[CounterKey, int] | None,
) -> None:
    """Draw on a uint8 BGR `canvas` in place. `event_counts` is None without tracking."""
    height, width = canvas.shape[:2]
    [font_size] = compute_font_sizes((height, width), np.array([[0, 0, width, height]]))
    line_width = round(font_size / MIN_FONT_PIXELS) + 1
    # The points of each shape, its caption and its color.
    shapes: list[tuple[Polygon | Line, str, Color]] = []
    for name, line in regions.lines:
        forward = (event_counts or {}).get((name, "forward"), 0)
        backward = (event_counts or {}).get((name, "backward"), 0)
        shapes.append((line, f"{name}: {forward} forward, {backward} backward", _LINE_COLOR))
        _draw_forward_arrow(canvas, line, 2 * font_size, line_width)
    for name, polygon in regions.zones:
        caption = f"{name}: {zones[name]['count']} inside, {zones[name]['coverage']:.0%} covered"
        if event_counts is not None:
            caption += f", {event_counts.get((name, 'zone_enter'), 0)} entered"
        shapes.append((polygon, caption, _ZONE_COLOR))
    shapes += [(polygon, "ignore", _IGNORE_COLOR) for polygon in regions.ignore]
    if regions.roi:
        shapes.append((regions.roi, "roi", _ROI_COLOR))

    anchors = []
    for points, _, color in shapes:
        vertices = np.round(points).astype(np.int32)
        cv2.polylines(canvas, [vertices], True, color, line_width)
        visible_vertices = vertices.clip(0, (width, height))
        anchors.append((*visible_vertices.min(axis=0), *visible_vertices.max(axis=0)))
    captions = [caption for _, caption, _ in shapes]
    colors = [color for _, _, color in shapes]
    draw_captions(canvas, np.reshape(anchors, (-1, 4)), captions, colors, [font_size] * len(shapes))


def _draw_forward_arrow(canvas: np.ndarray, line: Line, length: float, line_width: int) -> None:
    (x1, y1), (x2, y2) = line
    scale = length / math.dist(*line)
    tail = (round((x1 + x2) / 2), round((y1 + y2) / 2))
    head = (tail[0] - round(scale * (y2 - y1)), tail[1] + round(scale * (x2 - x1)))
    cv2.arrowedLine(canvas, tail, head, _LINE_COLOR, line_width, tipLength=_ARROW_TIP_FRACTION)
