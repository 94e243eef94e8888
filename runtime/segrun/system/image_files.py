"""Writes image files. Not imported by the package itself, which must load without OpenCV."""

from pathlib import Path

import cv2
import numpy as np

from segrun.errors import InputError
from segrun.system.files import atomic_write

_MAX_JPEG_SIDE_PIXELS = 65_500


def write_image(path: Path, pixels: np.ndarray, *encoder_flags: int) -> None:
    """Write uint8 gray, BGR or BGRA `pixels` atomically, in the format that the suffix names.

    Raises:
        InputError: The format is unknown, or cannot hold an image of this size.
        OSError: The file cannot be written.
    """
    if not cv2.haveImageWriter(f"image{path.suffix}"):
        raise InputError(f"Cannot write {path}: name a .jpg, .png, .webp, .tif or .bmp file.")
    # Encoded in memory, because imwrite mangles non-ASCII paths on Windows and hides a full disk.
    is_encoded, encoded = cv2.imencode(path.suffix, pixels, encoder_flags)
    if not is_encoded:
        raise InputError(f"A {path.suffix} file cannot hold {pixels.shape[1]}x{pixels.shape[0]}.")
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(encoded.data)


def choose_image_suffix(pixels: np.ndarray) -> str:
    """Return ".jpg", or ".png" if a side of `pixels` is too long for JPEG."""
    return ".jpg" if max(pixels.shape) <= _MAX_JPEG_SIDE_PIXELS else ".png"
