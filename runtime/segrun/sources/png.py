"""Reads still PNG files with OpenCV's libpng, which verifies the pixel data's checksums."""

import io
import struct
import zlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

import cv2
import numpy as np

from segrun.sources.opencv import decode_samples, decode_with_opencv, swap_red_and_blue
from segrun.sources.orientation import UPRIGHT, parse_orientation
from segrun.sources.page import Page
from segrun.sources.samples import DecodeOptions
from segrun.sources.transparency import DecodedImage

_SIGNATURE = b"\x89PNG\r\n\x1a\n"

_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"
_CHUNK_PREFIX = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4
_MAX_EXIF_TEXT_BYTES = 1 << 22
# libpng warns on stderr about common contents of other chunks, such as old colour profiles.
_WARNING_FREE_CHUNK_TYPES = frozenset(
    b"IHDR PLTE tRNS IDAT IEND cHRM cICP gAMA pHYs sRGB tEXt tIME".split()
)
# Colour types.
_GRAY = 0
_RGB = 2
_GRAY_ALPHA = 4
_RGBA = 6


@dataclass
class _ChunkIndex:
    """The parts of a PNG file that affect its decoded pixels."""

    header_chunks: dict[bytes, bytes] = field(default_factory=dict)
    """The complete IHDR, PLTE and tRNS chunks, by type."""
    data_start: int = 0
    """The file offset of the first IDAT chunk."""
    data_end: int = 0
    exif: bytes = b""
    xmp: bytes = b""
    is_animated: bool = False
    has_only_warning_free_chunks: bool = True

    def get_payload(self, chunk_type: bytes) -> bytes:
        return self.header_chunks.get(chunk_type, b"")[_CHUNK_PREFIX.size : -_CHECKSUM_BYTES]


def read_png_page(file: IO[bytes], options: DecodeOptions) -> Page | None:
    """Read the header, or return None for an animation. Raises `ValueError` if it is truncated."""
    chunks = _index_chunks(file)
    if chunks.is_animated:
        return None
    width, height, bit_depth, color_type = struct.unpack_from(">IIBB", chunks.get_payload(b"IHDR"))
    orientation = parse_orientation(chunks.exif, chunks.xmp)
    has_alpha = color_type in (_GRAY_ALPHA, _RGBA) or b"tRNS" in chunks.header_chunks
    if has_alpha or bit_depth > 8 or not options.has_default_conversion:
        decode = partial(_decode_with_options, file, chunks, bit_depth, color_type, options)
        return Page((height, width), decode, orientation)
    is_copyable = color_type in (_GRAY, _RGB) and orientation == UPRIGHT
    decode = partial(_decode_opaque, file, chunks)
    return Page((height, width), decode, orientation, ".png" if is_copyable else None)


def _index_chunks(file: IO[bytes]) -> _ChunkIndex:
    chunks = _ChunkIndex()
    file_size = file.seek(0, io.SEEK_END)
    start = len(_SIGNATURE)
    while start + _CHUNK_PREFIX.size <= file_size:
        file.seek(start)
        prefix = file.read(_CHUNK_PREFIX.size)
        length, chunk_type = _CHUNK_PREFIX.unpack(prefix)
        end = start + _CHUNK_PREFIX.size + length + _CHECKSUM_BYTES
        if end > file_size or not chunk_type.isalpha():
            break
        chunks.has_only_warning_free_chunks &= chunk_type in _WARNING_FREE_CHUNK_TYPES
        match chunk_type:
            case b"IHDR" | b"PLTE" | b"tRNS" if chunk_type not in chunks.header_chunks:
                chunks.header_chunks[chunk_type] = prefix + file.read(length + _CHECKSUM_BYTES)
            case b"IDAT":
                chunks.data_start = chunks.data_start or start
                chunks.data_end = end
            case b"acTL":
                chunks.is_animated = True
            case b"eXIf":
                chunks.exif = file.read(length)
            case b"tEXt" | b"zTXt" | b"iTXt":
                _parse_text_chunk(chunk_type, file.read(length), chunks)
            case b"IEND" if chunks.data_start and b"IHDR" in chunks.header_chunks:
                return chunks
        start = end
    raise ValueError("it is truncated or damaged")


def _parse_text_chunk(chunk_type: bytes, payload: bytes, chunks: _ChunkIndex) -> None:
    """Store the XMP packet, or ImageMagick's hexadecimal EXIF block, in `chunks`."""
    keyword, _, text = payload.partition(b"\0")
    if keyword == b"XML:com.adobe.xmp":
        chunks.xmp = text
    elif keyword == b"Raw profile type exif" and chunk_type != b"iTXt" and not chunks.exif:
        if chunk_type == b"zTXt":
            text = zlib.decompressobj().decompress(text[1:], _MAX_EXIF_TEXT_BYTES)
        _name, _length, digits = text.split(maxsplit=2)
        chunks.exif = bytes.fromhex(digits.decode())


def _get_decoder_input(file: IO[bytes], chunks: _ChunkIndex) -> memoryview | str:
    """Return the file's path if OpenCV can read it as it is, and otherwise its bytes."""
    path = getattr(file, "name", None)
    # OpenCV does not encode other paths as the operating system expects.
    if chunks.has_only_warning_free_chunks and isinstance(path, str) and path.isascii():
        return path
    return _read_without_metadata(file, chunks)


def _read_without_metadata(file: IO[bytes], chunks: _ChunkIndex) -> memoryview:
    """Return the file without its metadata chunks, about which libpng warns on stderr."""
    header = b"".join([_SIGNATURE, *chunks.header_chunks.values()])
    data_end = len(header) + chunks.data_end - chunks.data_start
    stream = np.empty(data_end + len(_END_CHUNK), np.uint8).data
    stream[: len(header)] = header
    file.seek(chunks.data_start)
    file.readinto(stream[len(header) : data_end])  # type: ignore[attr-defined]
    stream[data_end:] = _END_CHUNK
    return stream


def _decode_opaque(file: IO[bytes], chunks: _ChunkIndex) -> DecodedImage:
    # OpenCV swaps the channels faster than libpng does.
    image = decode_with_opencv(_get_decoder_input(file, chunks), cv2.IMREAD_COLOR_RGB)
    swap_red_and_blue(image)
    return DecodedImage(image)


def _decode_with_options(
    file: IO[bytes], chunks: _ChunkIndex, bit_depth: int, color_type: int, options: DecodeOptions
) -> DecodedImage:
    samples = decode_samples(_get_decoder_input(file, chunks), options)
    if color_type == _GRAY_ALPHA:  # OpenCV repeats the grey band three times.
        samples = replace(samples, values=samples.values[..., ::3], color_band_count=1)
    elif color_type == _GRAY and b"tRNS" in chunks.header_chunks:  # OpenCV ignores it.
        transparent_value = int.from_bytes(chunks.get_payload(b"tRNS"))
        if bit_depth < 8:
            transparent_value *= 255 // (2**bit_depth - 1)
        samples = replace(samples, alpha=samples.values != transparent_value)
    return samples.to_image(options)
