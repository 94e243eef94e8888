"""Reads JPEG files with simplejpeg, which raises on truncated or corrupt data."""

import io
import struct
from contextlib import suppress
from functools import partial
from typing import IO, Literal

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from segrun.sources.jpeg_stream import (
    FRAME_MARKERS,
    decode_irregular_stream,
    has_zeroed_block,
    read_header_segments,
)
from segrun.sources.orientation import UPRIGHT, parse_orientation
from segrun.sources.page import Page
from segrun.sources.samples import DecodeOptions, Samples
from segrun.sources.transparency import DecodedImage

_APP1 = 0xE1


def read_jpeg_page(file: IO[bytes], options: DecodeOptions) -> Page:
    """Read the header. Further images in the file are previews or depth maps, and are ignored."""
    frame_header = exif = xmp = b""
    for marker, payload in read_header_segments(file):
        if marker in FRAME_MARKERS:
            frame_header = frame_header or payload
        elif marker == _APP1 and payload.startswith(b"Exif\0"):
            exif = exif or payload
        elif marker == _APP1:
            xmp = xmp or payload
    if len(frame_header) < 6:
        raise ValueError("its JPEG header is damaged")
    height, width, component_count = struct.unpack_from(">xHHB", frame_header)
    orientation = parse_orientation(exif, xmp)
    is_copyable = (
        options.has_default_conversion and orientation == UPRIGHT and component_count in (1, 3)
    )
    decode = partial(_decode_page, file, component_count, options)
    return Page((height, width), decode, orientation, ".jpg" if is_copyable else None)


def _decode_page(file: IO[bytes], component_count: int, options: DecodeOptions) -> DecodedImage:
    file.seek(0)
    data = file.read()
    if options.has_default_conversion:
        return DecodedImage(decode_jpeg(data, "BGR"))
    return Samples(decode_jpeg(data, "GRAY" if component_count == 1 else "RGB")).to_image(options)


def decode_jpeg(data: bytes, colorspace: Literal["BGR", "RGB", "GRAY"]) -> NDArray[np.uint8]:
    """Return the (height, width, bands) pixels. Raises `ValueError` for damaged data."""
    if has_zeroed_block(data):
        raise ValueError("it is truncated or damaged (a part of its data is zeroed)")
    with suppress(ValueError):
        return np.asarray(simplejpeg.decode_jpeg(data, colorspace))
    try:
        return decode_irregular_stream(data, colorspace)
    except ValueError as error:
        if "subsampling level" not in str(error):
            raise ValueError(f"it is truncated or damaged ({error})") from error
    # simplejpeg supports only the common sampling factors.
    from segrun.sources.pillow import open_pil_image

    with open_pil_image(io.BytesIO(data), "JPEG") as image:
        values = np.atleast_3d(np.asarray(image.convert("L" if colorspace == "GRAY" else "RGB")))
    return np.array(values[..., ::-1] if colorspace == "BGR" else values, order="C")
