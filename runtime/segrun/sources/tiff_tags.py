"""Interprets the tags of TIFF pages, as either tifffile or a PIL image provides them."""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from segrun.sources.samples import SampleArray, Samples

type Tags = Mapping[int, Any]
"""One page's tag values, by tag number."""


class Tag(IntEnum):
    NEW_SUBFILE_TYPE = 254
    SUBFILE_TYPE = 255
    IMAGE_WIDTH = 256
    IMAGE_LENGTH = 257
    BITS_PER_SAMPLE = 258
    PHOTOMETRIC = 262
    ORIENTATION = 274
    SAMPLES_PER_PIXEL = 277
    MAX_SAMPLE_VALUE = 281
    TILE_WIDTH = 322
    SUB_IFDS = 330
    EXTRA_SAMPLES = 338
    MODEL_TIEPOINT = 33922
    MODEL_TRANSFORMATION = 34264
    GDAL_NODATA = 42113


class Photometric(IntEnum):
    WHITE_IS_ZERO = 0
    BLACK_IS_ZERO = 1
    RGB = 2
    PALETTE = 3
    MASK = 4
    YCBCR = 6


# Bits of NEW_SUBFILE_TYPE.
_REDUCED_RESOLUTION_FLAG = 0b001
_MASK_FLAG = 0b100
_REDUCED_RESOLUTION_SUBFILE_TYPE = 2
# Values of EXTRA_SAMPLES: associated and unassociated alpha.
_ALPHA_SAMPLE_TYPES = (1, 2)


def get_integer(tags: Tags, tag: Tag, default: int) -> int:
    """Return a tag's value, or its first value if it has one for each band."""
    value = tags.get(tag, default)
    return int(value if isinstance(value, int) else value[0])


def get_size(tags: Tags) -> tuple[int, int]:
    """Return the stored (height, width)."""
    return get_integer(tags, Tag.IMAGE_LENGTH, 0), get_integer(tags, Tag.IMAGE_WIDTH, 0)


def select_image_pages(page_tags: Sequence[Tags]) -> list[int]:
    """Return the indices of the pages that are not thumbnails, pyramid levels or masks."""
    indices: list[int] = []
    for index, tags in enumerate(page_tags):
        flags = get_integer(tags, Tag.NEW_SUBFILE_TYPE, 0)
        if flags & (_REDUCED_RESOLUTION_FLAG | _MASK_FLAG):
            continue
        if tags.get(Tag.SUBFILE_TYPE) == _REDUCED_RESOLUTION_SUBFILE_TYPE:
            continue
        if not indices or not _is_pyramid_level(tags, page_tags[indices[-1]]):
            indices.append(index)
    if indices or not page_tags or any(Tag.SUB_IFDS in tags for tags in page_tags):
        return indices
    return [max(range(len(page_tags)), key=lambda index: get_size(page_tags[index])[1])]


def _is_pyramid_level(tags: Tags, base_tags: Tags) -> bool:
    """Recognize a smaller copy of a tiled page by its aspect ratio: slide scanners set no flag."""
    height, width = get_size(tags)
    base_height, base_width = get_size(base_tags)
    if Tag.TILE_WIDTH not in base_tags or width >= base_width:
        return False
    return abs(base_height * width / base_width - height) < 2


def is_transparency_mask(tags: Tags, image_tags: Tags) -> bool:
    """Return whether the page with `tags` is a full-size mask of the page with `image_tags`."""
    has_mask_flag = bool(get_integer(tags, Tag.NEW_SUBFILE_TYPE, 0) & _MASK_FLAG)
    return has_mask_flag and get_size(tags) == get_size(image_tags)


def _get_white_level(tags: Tags) -> int | None:
    """Return the maximum sample value, if the file declares fewer bits than its dtype has."""
    bit_depth = get_integer(tags, Tag.BITS_PER_SAMPLE, 1)
    dtype_maximum = (1 << bit_depth) - 1
    if bit_depth not in (8, 16, 32, 64):
        return dtype_maximum
    # Some writers store the brightest pixel in this tag, so it counts only if it is 2**n - 1.
    maximum = get_integer(tags, Tag.MAX_SAMPLE_VALUE, 0)
    is_full_scale = maximum == (1 << maximum.bit_length()) - 1
    return maximum if is_full_scale and 255 <= maximum < dtype_maximum else None


def interpret_samples(values: SampleArray, tags: Tags) -> Samples:
    """Combine a grey, RGB or multi-band page's `values`, with the bands last, and its `tags`."""
    photometric = get_integer(tags, Tag.PHOTOMETRIC, Photometric.BLACK_IS_ZERO)
    is_color = photometric in (Photometric.RGB, Photometric.YCBCR)
    band_count = get_integer(tags, Tag.SAMPLES_PER_PIXEL, 1)
    extra_types = np.ravel(tags.get(Tag.EXTRA_SAMPLES, [])).tolist()
    if is_color and band_count == 4 and not extra_types:  # As OpenCV writes RGBA.
        extra_types = [_ALPHA_SAMPLE_TYPES[1]]
    alpha_bands = [
        band
        for band, sample_type in enumerate(extra_types, band_count - len(extra_types))
        if sample_type in _ALPHA_SAMPLE_TYPES
    ]
    white_level = _get_white_level(tags)
    if values.dtype == bool:
        values = values * np.uint8(255)
        white_level = None
    return Samples(
        values,
        color_band_count=3 if is_color else band_count - len(alpha_bands),
        white_level=white_level,
        is_inverted=photometric == Photometric.WHITE_IS_ZERO,
        nodata_value=float(tags[Tag.GDAL_NODATA]) if Tag.GDAL_NODATA in tags else None,
        alpha=values[..., alpha_bands[0]] if alpha_bands else None,
    )
