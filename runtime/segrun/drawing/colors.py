"""Chooses the color of each instance."""

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np

from segrun.boxes import compute_intersection_areas
from segrun.errors import OptionError

type Color = tuple[int, int, int]
"""Blue, green and red, each from 0 to 255."""
type Colors = Color | Sequence[Color] | Mapping[str, Color] | Mapping[int, Color]
"""One color for all instances, one per instance, or colors by class name or class id."""

_FIRST_HUE = 0.58
# The golden ratio keeps the hues of nearby indices far apart.
_HUE_STEP = 0.618034
_SATURATIONS = (0.85, 0.70, 0.55)
# Hue offset, saturation factor and value, for adjacent instances of one class.
_SHADES = ((0, 1, 1), (0.05, 0.5, 1), (-0.05, 1.15, 0.7), (0.09, 1.1, 0.9), (-0.09, 0.7, 0.95))
_ADJACENCY_PIXELS = 2


def get_class_color(index: int, shade: int = 0) -> Color:
    """Return the default BGR color of a class id or a track id."""
    hue_offset, saturation_factor, value = _SHADES[shade % len(_SHADES)]
    hue = (_FIRST_HUE + index * _HUE_STEP + hue_offset) % 1
    saturation = min(_SATURATIONS[index % len(_SATURATIONS)] * saturation_factor, 1)
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, value)
    return round(255 * blue), round(255 * green), round(255 * red)


def assign_default_colors(
    xyxy: np.ndarray, class_id: np.ndarray, track_ids: Sequence[int]
) -> list[Color]:
    """Return the color of each instance's track or, where the track id is negative, of its class.

    An instance that touches an earlier one of its class gets another shade.
    """
    shades = np.zeros(len(xyxy), int)
    padded_boxes = xyxy + _ADJACENCY_PIXELS * np.array([-1, -1, 1, 1])
    colors = []
    for index, track_id in enumerate(track_ids):
        if track_id >= 0:
            colors.append(get_class_color(track_id))
            continue
        is_adjacent = compute_intersection_areas(padded_boxes[index], xyxy[:index]) > 0
        is_adjacent &= class_id[:index] == class_id[index]
        shades[index] = np.bincount(shades[:index][is_adjacent], minlength=len(_SHADES)).argmin()
        colors.append(get_class_color(int(class_id[index]), int(shades[index])))
    return colors


def override_colors(
    defaults: list[Color], colors: Colors, class_id: np.ndarray, labels: Sequence[str]
) -> list[Color]:
    """Return one color per instance. Classes that a mapping omits keep their `defaults`.

    Raises:
        OptionError: A color is invalid, or there are not as many colors as instances.
    """
    if isinstance(colors, Mapping):
        class_colors = {key: _parse_color(color) for key, color in colors.items()}
        return [
            class_colors.get(label, class_colors.get(index, default))
            for label, index, default in zip(labels, class_id.tolist(), defaults, strict=True)
        ]
    entries = np.asarray(colors, dtype=object)
    if entries.ndim != 2 and entries.size:
        return [_parse_color(colors)] * len(defaults)
    if len(entries) != len(defaults):
        raise OptionError(f"colors has {len(entries)} entries for {len(defaults)} instances.")
    return [_parse_color(color) for color in colors]


def _parse_color(color: object) -> Color:
    channels = np.asarray(color, dtype=object)
    if channels.shape != (3,) or not all(channel in range(256) for channel in channels):
        raise OptionError(f"A color must be 3 integers from 0 to 255 (BGR), not {color!r}.")
    blue, green, red = map(int, channels)
    return blue, green, red
