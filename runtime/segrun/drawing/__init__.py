"""Draws instances on an image. It depends on neither results nor writers, which both use it."""

from segrun.drawing.colors import Color, Colors, get_class_color
from segrun.drawing.overlay import draw_instances, draw_overlay
from segrun.drawing.parts import OVERLAY_PARTS, parse_overlay_parts, select_overlay_parts
from segrun.drawing.regions import draw_regions

__all__ = [
    "OVERLAY_PARTS",
    "Color",
    "Colors",
    "draw_instances",
    "draw_overlay",
    "draw_regions",
    "get_class_color",
    "parse_overlay_parts",
    "select_overlay_parts",
]
