"""Checks an uploaded file from its headers, because a small file can decode to a huge image."""

import io
import math
from contextlib import suppress

import numpy as np
from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from segrun.errors import InputError
from segrun.serve.limits import Limits
from segrun.sources import DecodeOptions
from segrun.sources.images import open_pages, translate_decode_errors
from segrun.sources.pillow import apply_pillow_limits

_MAX_TIFF_PAGE_COUNT = 16
_TIFF_HEADER_BYTES = 8
_BIGTIFF_HEADER_BYTES = 16
_ANIMATION_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")
_MULTIPLE_IMAGES_MESSAGE = "The file contains several images. Send one per request."


def read_image_size(file: bytes, decode_options: DecodeOptions, limits: Limits) -> tuple[int, int]:
    """Return the (height, width) of the only image in `file`, without decoding it.

    Raises `InputError` if the headers are damaged or declare several images, and
    `PayloadTooLargeError` if a TIFF's samples exceed the limit.
    """
    with translate_decode_errors("the image"), apply_pillow_limits:
        if file[:4] in TiffImagePlugin.PREFIXES:
            _check_tiff_pages(file, limits)
        else:
            _reject_animation(file)
    with open_pages(file, decode_options) as pages:
        if len(pages) > 1:
            raise InputError(_MULTIPLE_IMAGES_MESSAGE)
        return pages[0].size


def _check_tiff_pages(file: bytes, limits: Limits) -> None:
    """A TIFF may declare any number of pages and bands, and tiles larger than the image."""
    if file.startswith(b"MM\0+"):  # Pillow would misread its tags.
        raise ValueError("it is a big-endian BigTIFF. Save it as a plain TIFF")
    header_length = _BIGTIFF_HEADER_BYTES if file.startswith(b"II+") else _TIFF_HEADER_BYTES
    tags = TiffImagePlugin.ImageFileDirectory_v2(file[:header_length])
    stream = io.BytesIO(file)
    for _ in range(_MAX_TIFF_PAGE_COUNT):
        stream.seek(tags.next)
        tags.load(stream)
        if Tag.ImageWidth not in tags:
            raise ValueError("it is truncated or damaged")
        if Tag.SubIFDs in tags:
            raise InputError(_MULTIPLE_IMAGES_MESSAGE)
        limits.check_sample_size(_count_sample_bytes(tags))
        if not tags.next:
            return
    raise InputError(_MULTIPLE_IMAGES_MESSAGE)


def _count_sample_bytes(tags: TiffImagePlugin.ImageFileDirectory_v2) -> int:
    def get_maximum(*tag_ids: int) -> int:
        return max(int(np.max(tags.get(tag_id, 1))) for tag_id in tag_ids)

    width = get_maximum(Tag.ImageWidth, Tag.TileWidth)
    height = get_maximum(Tag.ImageLength, Tag.TileLength)
    bytes_per_sample = math.ceil(get_maximum(Tag.BitsPerSample) / 8)
    return width * height * get_maximum(Tag.SamplesPerPixel) * bytes_per_sample


def _reject_animation(file: bytes) -> None:
    """`open_pages` would create a page for each frame that the header declares."""
    with suppress(UnidentifiedImageError):
        image = Image.open(io.BytesIO(file), formats=_ANIMATION_FORMATS)
        if getattr(image, "is_animated", False):
            raise InputError(_MULTIPLE_IMAGES_MESSAGE)
