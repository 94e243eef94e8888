"""Composes an overlay from masks, outlines, boxes and captions."""

from collections.abc import Collection, Sequence

import cv2
import numpy as np

from segrun.drawing.captions import MIN_FONT_PIXELS, compute_font_sizes, draw_captions
from segrun.drawing.colors import Color, Colors, assign_default_colors, override_colors
from segrun.drawing.parts import OVERLAY_PARTS
from segrun.errors import OptionError
from segrun.masks import Mask

_MASK_OPACITY = 0.45
_MAX_LINE_PIXELS = 1000


def draw_instances(
    image: np.ndarray,
    xyxy: np.ndarray,
    masks: Sequence[Mask],
    class_id: np.ndarray,
    labels: Sequence[str],
    confidence: np.ndarray,
    track_id: np.ndarray | None,
    *,
    parts: Collection[str] = OVERLAY_PARTS,
    colors: Colors | None = None,
    line_width: int | None = None,
) -> np.ndarray:
    """As `draw_overlay`, with captions and default colors from the arrays [n] of a result.

    A negative `track_id` marks an instance that is on no track.

    Raises:
        OptionError: `colors` or `line_width` is invalid.
    """
    track_ids = [-1] * len(xyxy) if track_id is None else track_id.tolist()
    instance_colors = assign_default_colors(xyxy, class_id, track_ids)
    if colors is not None:
        instance_colors = override_colors(instance_colors, colors, class_id, labels)
    captions = [
        _format_caption(label, score, track, parts)
        for label, score, track in zip(labels, confidence.tolist(), track_ids, strict=True)
    ]
    return draw_overlay(image, xyxy, masks, instance_colors, captions, parts, line_width)


def draw_overlay(
    image: np.ndarray,
    xyxy: np.ndarray,
    masks: Sequence[Mask],
    colors: Sequence[Color],
    captions: Sequence[str],
    parts: Collection[str] = OVERLAY_PARTS,
    line_width: int | None = None,
) -> np.ndarray:
    """Return a copy of `image` (uint8 BGR [height, width, 3]) with the first instances on top.

    `xyxy` [n, 4] and `line_width` are in pixels. By default, lines scale with each instance.

    Raises:
        OptionError: `line_width` is not a positive integer.
    """
    if line_width is not None and line_width not in range(1, _MAX_LINE_PIXELS + 1):
        raise OptionError(
            f"line_width must be an integer from 1 to {_MAX_LINE_PIXELS}, not {line_width!r}."
        )
    canvas = image.copy()
    font_sizes = compute_font_sizes(image.shape[:2], xyxy)
    boxes = xyxy.round().astype(int).tolist()
    instances = list(zip(boxes, masks, colors, font_sizes, strict=True))
    for (x1, y1, x2, y2), mask, color, font_size in reversed(instances):
        outline_width = int(line_width or round(font_size / MIN_FONT_PIXELS))
        if mask.area and ("masks" in parts or "outlines" in parts):
            _draw_mask(canvas, mask, color, outline_width, parts)
        if "boxes" in parts:
            box_width = outline_width if line_width else (outline_width + 1) // 2
            cv2.rectangle(canvas, (x1, y1), (x2 - 1, y2 - 1), color, box_width)
    draw_captions(canvas, xyxy, captions, colors, font_sizes)
    return canvas


def _format_caption(label: str, score: float, track_id: int, parts: Collection[str]) -> str:
    words = []
    if "labels" in parts:
        words.append(f"#{track_id} {label}" if track_id >= 0 else label)
    if "scores" in parts:
        words.append(f"{score:.2f}")
    return " ".join(words)


def _draw_mask(
    canvas: np.ndarray, mask: Mask, color: Color, outline_width: int, parts: Collection[str]
) -> None:
    left, top, right, bottom = mask.rect
    region = canvas[top:bottom, left:right]
    pixels = mask.pixels.view(np.uint8)
    if "masks" in parts:
        image_weights = np.eye(3) * (1 - _MASK_OPACITY)
        blend_matrix = np.column_stack([image_weights, np.multiply(color, _MASK_OPACITY)])
        cv2.copyTo(cv2.transform(region, blend_matrix), pixels, region)
    if "outlines" in parts:
        contours, _ = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        cv2.polylines(region, contours, True, color, outline_width)
