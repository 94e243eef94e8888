"""Renders captions, and positions them so that they do not overlap."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from segrun.boxes import compute_intersection_areas
from segrun.drawing.colors import Color

if TYPE_CHECKING:
    from PIL import Image, ImageFont

MIN_FONT_PIXELS = 12

_IMAGE_SIDE_PER_FONT_SIZE = 42
_BOX_SIDE_PER_FONT_SIZE = 7
# Each distinct size loads the font again, so sizes are quantized to powers of this ratio.
_FONT_SIZE_RATIO = 1.5
_MAX_CAPTIONED_FRACTION = 0.25
# A caption that covers less than this fraction of a box is not penalized.
_TOLERATED_OCCLUSION = 0.2
# With more boxes, it is faster to select those near a caption before testing its positions.
_MAX_UNFILTERED_BOX_COUNT = 200
_UNIFONT_PATH = Path(__file__).parent / "fonts" / "unifont.woff2"
_UNIFONT_GRID_PIXELS = 16
_BGR_LUMA_WEIGHTS = (0.114, 0.587, 0.299)
_LIGHT_BACKGROUND_LUMA = 140


def compute_font_sizes(image_size: tuple[int, ...], xyxy: np.ndarray) -> list[float]:
    """Return each box's font size in pixels: scaled to the image, and less for a small box."""
    max_size = sum(image_size) / 2 / _IMAGE_SIDE_PER_FONT_SIZE
    longer_sides = (xyxy[:, 2:] - xyxy[:, :2]).max(1)
    sizes = np.minimum(max_size, longer_sides / _BOX_SIDE_PER_FONT_SIZE).clip(MIN_FONT_PIXELS)
    exponents = np.round(np.log(max_size / sizes) / np.log(_FONT_SIZE_RATIO))
    return list(np.maximum(max_size / _FONT_SIZE_RATIO**exponents, MIN_FONT_PIXELS).tolist())


def draw_captions(
    canvas: np.ndarray,
    xyxy: np.ndarray,
    captions: Sequence[str],
    colors: Sequence[Color],
    font_sizes: Sequence[float],
) -> None:
    """Draw captions on `canvas` in place, in order. One that has no free position is omitted."""
    occupied = np.zeros((len(xyxy), 4), int)
    drawn_count = 0
    remaining_area = _MAX_CAPTIONED_FRACTION * canvas[..., 0].size
    boxes = xyxy.round().astype(int).tolist()
    for box, caption, color, font_size in zip(boxes, captions, colors, font_sizes, strict=True):
        if not caption:
            continue
        bitmap = _render_caption(caption, color, round(font_size))
        area = bitmap[..., 0].size
        # The first caption may take twice the area, so that a small image has at least one.
        if area > (remaining_area if drawn_count else 2 * remaining_area):
            continue
        rectangle = _find_caption_rectangle(box, bitmap, canvas, occupied[:drawn_count], xyxy)
        if rectangle is None:
            continue
        occupied[drawn_count] = rectangle
        drawn_count += 1
        remaining_area -= area
        left, top, right, bottom = rectangle
        region = canvas[top:bottom, left:right]
        region[:] = bitmap[: region.shape[0], : region.shape[1]]


def _find_caption_rectangle(
    box: list[int], bitmap: np.ndarray, canvas: np.ndarray, occupied: np.ndarray, xyxy: np.ndarray
) -> list[int] | None:
    """Return the rectangle at `box` that avoids `occupied` and occludes the least of `xyxy`."""
    x1, y1, x2, y2 = box
    height, width = bitmap.shape[:2]
    tops = (y1 - height, y1, y2, y2 - height, (y1 + y2 - height) // 2)
    corners = [(x, y) for y in tops for x in (x1, x2 - width)] + [(x2, y1), (x1 - width, y1)]
    clipped = np.minimum(corners, (canvas.shape[1] - width, canvas.shape[0] - height)).clip(0)
    candidates = np.hstack([clipped, np.add(clipped, (width, height))])
    if len(xyxy) > _MAX_UNFILTERED_BOX_COUNT:
        bounds = np.hstack([candidates[:, :2].min(0), candidates[:, 2:].max(0)])
        occupied = occupied[compute_intersection_areas(bounds, occupied) > 0]
        xyxy = xyxy[compute_intersection_areas(bounds, xyxy) > 0]
    candidates = candidates[~compute_intersection_areas(candidates[:, None], occupied).any(1)]
    if not len(candidates):
        return None
    box_areas = np.maximum(xyxy[:, 2:] - xyxy[:, :2], 1).prod(1)
    occlusions = compute_intersection_areas(candidates[:, None], xyxy) / box_areas
    penalties = np.maximum(occlusions - _TOLERATED_OCCLUSION, 0).sum(1)
    return list(candidates[penalties.argmin()].tolist())


@lru_cache(maxsize=16)
def _load_font(size: int, is_ascii: bool) -> "ImageFont.FreeTypeFont | ImageFont.ImageFont":
    from PIL import ImageFont  # Slow to import, and many runs draw nothing.

    if is_ascii:
        return ImageFont.load_default(size)
    # Unifont covers every script, but is blurred at sizes that are not multiples of its grid.
    scale = max(1, round(size / _UNIFONT_GRID_PIXELS))
    return ImageFont.truetype(_UNIFONT_PATH, scale * _UNIFONT_GRID_PIXELS)


@lru_cache(maxsize=256)
def _render_caption(caption: str, background: Color, font_size: int) -> np.ndarray:
    from PIL import Image

    # A caption rarely repeats, but its words do. Other scripts may reorder words, and stay whole.
    is_ascii = caption.isascii()
    words = caption.split() if is_ascii else [" ".join(caption.split())]
    rendered_words = [_render_word(word, font_size, is_ascii) for word in words]
    _, space_width = _render_word(" ", font_size, is_ascii)
    text_width = sum(width + space_width for _, width in rendered_words) - space_width
    padding = font_size // 4
    size = (round(max(text_width, 0)) + 2 * padding, font_size + 2 * padding)
    bitmap = Image.new("RGB", size, background)
    is_light = np.dot(background, _BGR_LUMA_WEIGHTS) > _LIGHT_BACKGROUND_LUMA
    foreground = (0, 0, 0) if is_light else (255, 255, 255)
    left = 0.0
    for coverage, width in rendered_words:
        bitmap.paste(foreground, (round(left), 0), coverage)
        left += width + space_width
    return np.asarray(bitmap)


@lru_cache(maxsize=1024)
def _render_word(word: str, font_size: int, is_ascii: bool) -> tuple["Image.Image", float]:
    """Return the glyphs' coverage, with a caption's padding, and their width in pixels."""
    from PIL import Image, ImageDraw

    font = _load_font(font_size, is_ascii)
    width = font.getlength(word)
    padding = font_size // 4
    coverage = Image.new("L", (round(width) + 2 * padding, font_size + 2 * padding))
    ImageDraw.Draw(coverage).text((padding, coverage.height / 2), word, 255, font, anchor="lm")
    return coverage, width
