"""Reads and applies the EXIF orientation, a number from 1 (upright) to 8."""

import re
import struct
from typing import Any

import cv2
from numpy.typing import NDArray

from segrun.sources.transparency import DecodedImage

UPRIGHT = 1
ORIENTATION_TAG = 0x0112
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)

_HORIZONTALLY_FLIPPED = (2, 3, 6, 7)
_VERTICALLY_FLIPPED = (3, 4, 7, 8)
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


def parse_orientation(exif: bytes, xmp: bytes) -> int:
    """Return the orientation in a file's EXIF block or else its XMP packet. Both may be empty."""
    if exif:
        from PIL import Image  # Imported late: many files have no EXIF block.

        tags = Image.Exif()
        try:
            tags.load(exif)
        except (SyntaxError, struct.error):
            return UPRIGHT  # Viewers also show a file with an unreadable EXIF block as stored.
        if ORIENTATION_TAG in tags:
            return validate_orientation(tags[ORIENTATION_TAG])
    match = _XMP_ORIENTATION.search(xmp)
    return int(match[1]) if match else UPRIGHT


def validate_orientation(tag_value: object) -> int:
    """Return an orientation tag's value, or `UPRIGHT` if it is absent or out of range."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else UPRIGHT


def apply_orientation(image: DecodedImage, orientation: int) -> DecodedImage:
    """Return the upright version of `image`, whose pixels may be overwritten."""
    pixels = orient_array(image.pixels, orientation)
    if image.is_transparent is None:
        return DecodedImage(pixels)
    return DecodedImage(pixels, orient_array(image.is_transparent, orientation))


def orient_array(image: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return the upright version of a (height, width, ...) array, which may be overwritten."""
    if orientation == UPRIGHT:
        return image
    is_transposed = orientation in TRANSPOSED_ORIENTATIONS
    flip_x = orientation in _HORIZONTALLY_FLIPPED
    flip_y = orientation in _VERTICALLY_FLIPPED
    if image.shape[2:] != (3,):  # OpenCV is faster, but does not support every band count.
        view = image.swapaxes(0, 1) if is_transposed else image
        return view[:: -1 if flip_y else 1, :: -1 if flip_x else 1].copy()
    if is_transposed:
        image = cv2.transpose(image)
    if flip_x or flip_y:
        flip_code = -1 if flip_x and flip_y else int(flip_x)
        cv2.flip(image, flip_code, dst=image)
    return image
