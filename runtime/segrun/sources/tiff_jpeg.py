"""Decodes JPEG-compressed TIFF pages strictly: the TIFF codecs conceal damage."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from tifffile import COMPRESSION, PLANARCONFIG, TiffPage

from segrun.sources.jpeg import decode_jpeg
from segrun.sources.tiff_tags import Photometric

# A start marker, and an Adobe segment that declares RGB unless the stream says otherwise.
_RGB_STREAM_START = b"\xff\xd8\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"
_PLAIN_LAYOUTS = (
    (Photometric.WHITE_IS_ZERO, 1),
    (Photometric.BLACK_IS_ZERO, 1),
    (Photometric.RGB, 3),
    (Photometric.YCBCR, 3),
)


def is_plain_jpeg(page: TiffPage) -> bool:
    """Return whether each strip or tile is an ordinary 8-bit grey or colour JPEG image."""
    return (
        page.compression == COMPRESSION.JPEG
        and page.dtype == np.uint8
        and page.bitspersample == 8
        and (page.photometric, page.samplesperpixel) in _PLAIN_LAYOUTS
        and (page.samplesperpixel == 1 or page.planarconfig == PLANARCONFIG.CONTIG)
        and page.jpegheader is None
    )


def read_jpeg_values(page: TiffPage) -> NDArray[np.uint8]:
    """Decode a page for which `is_plain_jpeg` is true. Raises `ValueError` if it is damaged."""
    values = np.empty((page.imagelength, page.imagewidth, page.samplesperpixel), np.uint8)
    segment_height, segment_width = page.chunks[:2]
    corners = product(
        range(0, page.imagelength, segment_height), range(0, page.imagewidth, segment_width)
    )
    for (top, left), data in zip(corners, _read_streams(page), strict=False):
        destination = values[top : top + segment_height, left : left + segment_width]
        if not data:
            destination[:] = page.nodata
            continue
        if page.photometric == Photometric.RGB:
            data = _RGB_STREAM_START + data[2:]
        pixels = decode_jpeg(data, "GRAY" if page.samplesperpixel == 1 else "RGB")
        height, width = destination.shape[:2]
        if pixels.shape[0] < height or pixels.shape[1] < width:
            raise ValueError("it is damaged: a strip or tile is smaller than it declares")
        destination[:] = pixels[:height, :width]
    return values if page.samplesperpixel > 1 else values[..., 0]


def check_jpeg_segments(page: TiffPage) -> None:
    """Raise `ValueError` for damaged JPEG data in a page that another codec will decode."""
    if page.compression != COMPRESSION.JPEG or page.bitspersample != 8:
        return
    for data in filter(None, _read_streams(page)):
        try:
            simplejpeg.decode_jpeg(data, "BGR", min_height=1, min_width=1)
        except ValueError as error:
            # Its other errors concern layouts that are valid only inside a TIFF.
            if str(error).startswith(("Corrupt JPEG", "Premature end")):
                raise ValueError(f"it is truncated or damaged ({error})") from error


def _read_streams(page: TiffPage) -> Iterator[bytes]:
    """Yield each strip or tile as a complete JPEG stream, or empty if a sparse file omits it."""
    file = page.parent.filehandle
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False):
        file.seek(offset)
        data = file.read(byte_count) if offset else b""
        if data and page.jpegtables:
            # Join them without the tables' end marker and the data's start marker.
            data = page.jpegtables[:-2] + data[2:]
        yield data
