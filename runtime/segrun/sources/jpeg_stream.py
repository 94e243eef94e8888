"""Parses a JPEG stream, and tells the harmless deviations of real cameras from damage."""

import io
import math
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import numpy as np
import simplejpeg
from numpy.typing import NDArray

type _Segment = tuple[int, bytes]
"""A marker and its payload."""

FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAME_MARKERS = (0xC0, 0xC1)
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_HUFFMAN_TABLES = 0xC4
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_APP0 = 0xE0
_APP2 = 0xE2
_APP14 = 0xEE
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_RESTART_MARKER_COUNT = 8
_BLOCK_SIDE_PIXELS = 8
# The end of a sequential scan's header: coefficients 0 to 63, without successive approximation.
_SEQUENTIAL_SCAN_PARAMETERS = bytes([0, 63, 0])
_ADOBE_TRANSFORM_OFFSET = 11
_FIRST_AC_TABLE_ID = 0x10
_HUFFMAN_HEADER_BYTES = 17
_END_OF_BLOCK_SYMBOL = 0
_MAX_HEADER_STEPS = 100_000

_UNUSED_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
# Damage can also end the blocks early, but it usually leaves more bytes unused than a camera does.
_MAX_UNUSED_BYTES = 32
_ZEROED_BLOCK = bytes(64)
# Zeros that are followed by coded data, unlike the padding before a marker.
_ZEROS_INSIDE_DATA = re.compile(re.escape(_ZEROED_BLOCK) + rb"(?:[^\0\xff]|\xff\0)")


def read_header_segments(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield (marker, payload) up to the first scan's header, skipping padding between them."""
    file.seek(len(_START_OF_IMAGE))
    for _ in range(_MAX_HEADER_STEPS):
        prefix = file.read(4)
        if len(prefix) < 4:
            break
        first_byte, marker, length = struct.unpack(">BBH", prefix)
        if first_byte != 0xFF or marker in (0x00, 0xFF) or length < 2:
            file.seek(-3, io.SEEK_CUR)
            continue
        yield marker, file.read(length - 2)
        if marker == _START_OF_SCAN:
            return
    raise ValueError("it is truncated or damaged")


def has_zeroed_block(data: bytes) -> bool:
    """Return whether a sequential scan has a run of zeros that its encoder cannot have written.

    Zeros are valid codes, so libjpeg notices them only if they change the number of blocks.
    """
    if _ZEROED_BLOCK not in data:
        return False
    file = io.BytesIO(data)
    segments = list(read_header_segments(file))
    start = data.find(_ZEROED_BLOCK, file.tell())
    if start < 0 or not _is_sequential(segments) or _can_code_flat_areas_as_zeros(segments):
        return False
    end = data.find(_END_OF_IMAGE, file.tell())
    return _ZEROS_INSIDE_DATA.search(data, start, len(data) if end < 0 else end) is not None


def _can_code_flat_areas_as_zeros(segments: list[_Segment]) -> bool:
    """Return whether the luminance's all-zero code ends a block, as in some optimized tables."""
    if segments[-1][1][0] < _find_frame_header(segments)[5]:
        return True  # Each component has its own scan, and may have its own tables.
    tables = b"".join(payload for marker, payload in segments if marker == _HUFFMAN_TABLES)
    while len(tables) > _HUFFMAN_HEADER_BYTES:
        if tables[0] == _FIRST_AC_TABLE_ID:
            return tables[_HUFFMAN_HEADER_BYTES] == _END_OF_BLOCK_SYMBOL
        symbol_count = sum(tables[1:_HUFFMAN_HEADER_BYTES])
        tables = tables[_HUFFMAN_HEADER_BYTES + symbol_count :]
    return False  # The standard tables apply.


def _is_sequential(segments: list[_Segment]) -> bool:
    return any(marker in _SEQUENTIAL_FRAME_MARKERS for marker, _ in segments)


def decode_irregular_stream(data: bytes, colorspace: str) -> NDArray[np.uint8]:
    """Decode a stream that strict decoding rejects. Raises `ValueError` if it is damaged.

    It may have padding between segments, a few unused bytes or any number of zeros before the
    end marker or a restart marker, invalid metadata or scan parameters, and no end marker.
    """
    file = io.BytesIO(data)
    segments = _normalize_header(list(read_header_segments(file)))
    scan = file.read()
    # Only a sequential image is known to be complete once its last block is decoded.
    is_sequential = _is_sequential(segments)
    if is_sequential:
        segments[-1] = _START_OF_SCAN, segments[-1][1][:-3] + _SEQUENTIAL_SCAN_PARAMETERS
        scan = _strip_zeros(scan.partition(_END_OF_IMAGE)[0]) + _END_OF_IMAGE
    header = _serialize_header(segments)
    with suppress(ValueError):
        return np.asarray(simplejpeg.decode_jpeg(header + scan, colorspace))
    if is_sequential and _RESTART_MARKER.search(scan):
        _check_restart_intervals(segments, scan.removesuffix(_END_OF_IMAGE))
    else:
        _check_blocks(header, scan)
    return np.asarray(simplejpeg.decode_jpeg(header + scan, colorspace, strict=False))


def _normalize_header(segments: list[_Segment]) -> list[_Segment]:
    """Replace the metadata about which libjpeg warns with what it would assume."""
    component_count = _find_frame_header(segments)[5]
    normalized = []
    for marker, payload in segments:
        if marker == _APP0 and payload.startswith(b"JFIF\0"):
            payload = b"JFIF\0\1\1" + payload[7:]
        elif marker == _APP14 and any(payload[_ADOBE_TRANSFORM_OFFSET:]):
            transform = b"\1" if component_count == 3 else b"\2"  # YCbCr or YCCK.
            payload = payload[:_ADOBE_TRANSFORM_OFFSET] + transform
        if marker != _APP2:  # The colour profile is not applied.
            normalized.append((marker, payload))
    return normalized


def _find_frame_header(segments: list[_Segment]) -> bytes:
    for marker, payload in segments:
        if marker in FRAME_MARKERS and len(payload) > 8:
            return payload
    raise ValueError("it has no frame header")


def _serialize_header(segments: list[_Segment]) -> bytes:
    return _START_OF_IMAGE + b"".join(
        struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload
        for marker, payload in segments
    )


def _strip_zeros(coded_data: bytes) -> bytes:
    return coded_data[: len(coded_data.rstrip(b"\0")) + 2]  # The last block may end in zeros.


def _check_blocks(header: bytes, scan: bytes) -> None:
    """Raise `ValueError` unless all blocks are well formed, and few bytes follow the last."""
    try:
        simplejpeg.decode_jpeg(header + scan, "GRAY", min_height=1, min_width=1)
    except ValueError as error:
        # libjpeg reports its first warning, so nothing before the end marker caused one.
        match = _UNUSED_BYTES_WARNING.search(str(error))
        if not match or int(match[1]) > _MAX_UNUSED_BYTES or _ZEROED_BLOCK in scan:
            raise


def _check_restart_intervals(segments: list[_Segment], scan: bytes) -> None:
    """Apply `_check_blocks` to each restart interval, as an image of one row of coded units."""
    frame_header = _find_frame_header(segments)
    height, width, component_count = struct.unpack_from(">xHHB", frame_header)
    sampling_factors = frame_header[7::3] if component_count > 1 else b"\x11"
    unit_width = _BLOCK_SIDE_PIXELS * max(factors >> 4 for factors in sampling_factors)
    unit_height = _BLOCK_SIDE_PIXELS * max(factors & 0xF for factors in sampling_factors)
    unit_count = math.ceil(width / unit_width) * math.ceil(height / unit_height)
    interval_units = int.from_bytes(dict(segments).get(_RESTART_INTERVAL, b"")) or unit_count
    parts = _RESTART_MARKER.split(scan)
    intervals = parts[::2]
    restart_numbers = [marker[0] % _RESTART_MARKER_COUNT for marker in parts[1::2]]
    is_in_order = all(
        number == index % _RESTART_MARKER_COUNT for index, number in enumerate(restart_numbers)
    )
    first_units = range(0, unit_count, interval_units)
    surplus_bytes = sum(map(len, intervals[len(first_units) :]))
    if not is_in_order or len(intervals) < len(first_units) or surplus_bytes > _MAX_UNUSED_BYTES:
        raise ValueError("some of its restart markers are missing or repeated")
    tables = [segment for segment in segments if segment[0] < _APP0]
    for first_unit, interval in zip(first_units, intervals, strict=False):
        row_width = min(interval_units, unit_count - first_unit) * unit_width
        row_header = frame_header[:1] + struct.pack(">HH", 1, row_width) + frame_header[5:]
        row_segments = [
            (marker, row_header if marker in FRAME_MARKERS else payload)
            for marker, payload in tables
        ]
        _check_blocks(_serialize_header(row_segments), _strip_zeros(interval) + _END_OF_IMAGE)
