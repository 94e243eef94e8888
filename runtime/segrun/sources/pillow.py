"""Converts PIL images, and reads the formats that have no module of their own.

Importing this module imports Pillow, so import it only when it is needed.
"""

import io
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import TracebackType
from typing import IO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from segrun.options import MAX_PIXELS
from segrun.sources.opencv import decode_samples, decode_with_opencv
from segrun.sources.orientation import ORIENTATION_TAG, apply_orientation, validate_orientation
from segrun.sources.page import Page, check_page_count
from segrun.sources.samples import (
    DecodeOptions,
    Samples,
    check_image_size,
)
from segrun.sources.tiff_tags import interpret_samples
from segrun.sources.transparency import DecodedImage
from segrun.system import import_optional

# The further images of a HEIC file are previews, depth maps and other views of the first.
_ANIMATED_FORMATS = ("PNG", "WEBP", "GIF", "AVIF")
# A HEIF box's size and type, and the 64-bit size that follows if the first is 1.
_BOX_HEADER = struct.Struct(">I4sQ")
# Images are converted in strips that fit the cache, which also avoids full-size copies.
_STRIP_PIXELS = 1 << 16
# The bytes per pixel and OpenCV's conversion to BGR, by the raw mode of uncompressed data.
_RAW_MODES = {
    "L": (1, cv2.COLOR_GRAY2BGR),
    "RGB": (3, cv2.COLOR_RGB2BGR),
    "BGR": (3, None),
    "BGRX": (4, cv2.COLOR_BGRA2BGR),
}


class _PillowSettings:
    """Overrides Pillow's global settings while at least one thread is inside the context.

    Its size limits are lower than ours, and other libraries make it accept truncated files.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._inactive_values: dict[tuple[object, str], object] = {
            (Image, "MAX_IMAGE_PIXELS"): MAX_PIXELS,
            (PngImagePlugin, "MAX_TEXT_CHUNK"): PngImagePlugin.MAX_TEXT_MEMORY,
            (ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
        }

    def _swap_values(self) -> None:
        for (module, name), value in self._inactive_values.items():
            self._inactive_values[module, name] = getattr(module, name)
            setattr(module, name, value)

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._swap_values()
            self._user_count += 1

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._swap_values()
        if isinstance(error, Image.DecompressionBombError):
            megapixels = MAX_PIXELS // 1_000_000
            raise ValueError(f"it is over the limit of {megapixels} megapixels") from error


apply_pillow_limits = _PillowSettings()


@contextmanager
def open_pil_image(file: IO[bytes], image_format: str) -> Iterator[ImageFile.ImageFile]:
    """Open `file` with one plugin only: some of Pillow's others start external programs."""
    file.seek(0)
    with apply_pillow_limits:
        try:
            if image_format == "HEIF":
                image = import_optional("pillow_heif", "heif").HeifImageFile(file)
            else:
                image = Image.open(file, formats=[image_format])
        except (UnidentifiedImageError, SyntaxError) as error:
            raise ValueError(f"its {image_format} header is damaged or not supported") from error
        yield image


def read_pil_pages(
    image: ImageFile.ImageFile, file: IO[bytes], options: DecodeOptions
) -> list[Page]:
    """Return the pages of `image`, which `open_pil_image` has opened from `file`."""
    size = image.height, image.width
    check_image_size(*size)
    if image.format == "PNG":  # Decoding an animation does not verify its checksums.
        Image.open(file, formats=["PNG"]).verify()
    elif image.format == "HEIF":
        _check_heif_length(file)
    orientation = _get_orientation(image)
    frame_count = getattr(image, "n_frames", 1) if image.format in _ANIMATED_FORMATS else 1
    check_page_count(frame_count)
    if frame_count == 1:
        return [Page(size, partial(_decode_still, image, file, options), orientation)]
    return [
        Page(size, partial(_decode_frame, image, index, options), orientation)
        for index in range(frame_count)
    ]


def _check_heif_length(file: IO[bytes]) -> None:
    """Raise `ValueError` for truncated image data: libheif leaves the missing tiles blank."""
    file_size = file.seek(0, io.SEEK_END)
    offset = 0
    while offset + _BOX_HEADER.size <= file_size:
        file.seek(offset)
        size, box_type, extended_size = _BOX_HEADER.unpack(file.read(_BOX_HEADER.size))
        if size == 1:
            size = extended_size
        if box_type == b"mdat" and offset + size > file_size:
            raise ValueError("it is truncated")
        offset += size or file_size  # A box of size 0 extends to the end of the file.


def convert_pil_image(image: Image.Image, options: DecodeOptions) -> DecodedImage:
    """Return the current frame of `image`, upright, as `Samples.to_image` does."""
    with apply_pillow_limits:
        check_image_size(image.height, image.width)
        image.load()  # Loading a TIFF applies its orientation and removes the tag.
        # ImageOps.exif_transpose rewrites the tags, and fails on any that has the wrong type.
        return apply_orientation(_convert_pixels(image, options), _get_orientation(image))


def _get_orientation(image: Image.Image) -> int:
    # The base method, because the PNG plugin's decodes the pixels to look for later chunks.
    return validate_orientation(Image.Image.getexif(image).get(ORIENTATION_TAG))


def _decode_frame(image: Image.Image, index: int, options: DecodeOptions) -> DecodedImage:
    image.seek(index)
    return _convert_pixels(image, options)


def _decode_still(
    image: ImageFile.ImageFile, file: IO[bytes], options: DecodeOptions
) -> DecodedImage:
    # Pillow would reduce these to 8 bits without knowing their real depth.
    white_level = _get_ppm_white_level(image)
    if (white_level or 0) > 255 or (image.format == "JPEG2000" and "RGB" in image.mode):
        file.seek(0)
        return decode_samples(file.read(), options, white_level).to_image(options)
    if options.has_default_conversion:
        if image.format == "WEBP" and _is_simple_webp(file):
            file.seek(0)
            # Faster than Pillow, which makes more copies.
            return DecodedImage(decode_with_opencv(file.read(), cv2.IMREAD_COLOR))
        if image.format in ("BMP", "PPM") and image.mode in ("L", "RGB"):
            pixels = _read_uncompressed(image, file)
            if pixels is not None:
                return DecodedImage(pixels)
    return _convert_pixels(image, options)


def _get_ppm_white_level(image: ImageFile.ImageFile) -> int | None:
    if image.format != "PPM" or image.mode == "1":
        return None
    tile = image.tile[0]
    return int(tile.args[1]) if tile.codec_name != "raw" and isinstance(tile.args, tuple) else None


def _is_simple_webp(file: IO[bytes]) -> bool:
    """Return whether the file is a lossy WebP without alpha or metadata.

    OpenCV cannot be used for the others: it accepts damaged pixel data that is followed by
    metadata, and rejects the shortest lossless files.
    """
    file.seek(8)
    return file.read(8) == b"WEBPVP8 "


def _read_uncompressed(image: ImageFile.ImageFile, file: IO[bytes]) -> NDArray[np.uint8] | None:
    """Read raw rows into a BGR array without Pillow's copy, or return None for other layouts."""
    tile = image.tile[0]
    if tile.codec_name != "raw":
        return None
    raw_mode, row_bytes, direction = (
        tile.args if isinstance(tile.args, tuple) else (tile.args, 0, 1)
    )
    if raw_mode not in _RAW_MODES:
        return None
    pixel_bytes, conversion = _RAW_MODES[raw_mode]
    width, height = image.size
    row_bytes = row_bytes or width * pixel_bytes
    if row_bytes < width * pixel_bytes:
        return None
    pixels = np.empty((height, width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXELS // width)
    file.seek(tile.offset)
    for top in range(0, height, strip_height):
        destination = pixels[::direction][top : top + strip_height]
        data = file.read(len(destination) * row_bytes)
        if len(data) < len(destination) * row_bytes:
            return None  # Pillow decides: only the last row's padding may be missing.
        rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)[:, : width * pixel_bytes]
        strip = rows.reshape(-1, width, pixel_bytes)
        destination[:] = strip if conversion is None else cv2.cvtColor(strip, conversion)
    return pixels


def _convert_pixels(image: Image.Image, options: DecodeOptions) -> DecodedImage:
    """Convert the current frame without applying its orientation."""
    image.load()
    if image.mode == "F" or image.mode.startswith("I"):
        return _get_deep_gray_samples(image).to_image(options)
    has_alpha = image.has_transparency_data
    if not options.has_default_conversion:
        is_gray = image.mode in ("L", "LA")
        mode = "L" if is_gray else "RGB"
        values = np.asarray(image.convert(f"{mode}A" if has_alpha else mode))
        alpha = values[..., -1] if has_alpha else None
        return Samples(values, color_band_count=1 if is_gray else 3, alpha=alpha).to_image(options)
    width, height = image.size
    pixels = np.empty((height, width, 3), np.uint8)
    strip_height = max(1, _STRIP_PIXELS // width)
    # A BMP whose alpha is 0 everywhere uses that byte as padding.
    if image.format == "BMP" and image.mode == "RGBA" and image.getbbox() is None:
        has_alpha = False
    alpha = np.empty((height, width), np.uint8) if has_alpha else None
    for top in range(0, height, strip_height):
        strip = image.crop((0, top, width, min(top + strip_height, height)))
        if strip.mode == "RGB" and not has_alpha:
            data = strip.tobytes("raw", "RGBX")
        else:
            data = strip.convert("RGBA").tobytes()
        rgba = np.frombuffer(data, np.uint8).reshape(-1, width, 4)
        rows = slice(top, top + strip_height)
        cv2.cvtColor(rgba, cv2.COLOR_RGBA2BGR, dst=pixels[rows])
        if alpha is not None:
            cv2.extractChannel(rgba, 3, dst=alpha[rows])
    return DecodedImage(pixels).apply_alpha(alpha)


def _get_deep_gray_samples(image: Image.Image) -> Samples:
    """Return the samples of an integer or float image, which `convert` would clip to white."""
    values = np.asarray(image)
    if image.mode == "I" and 0 <= values.min() <= values.max() <= np.iinfo(np.uint16).max:
        values = values.astype(np.uint16)
    if tags := getattr(image, "tag_v2", None):
        return interpret_samples(values, tags)
    transparent_value = image.info.get("transparency")
    return Samples(values, alpha=None if transparent_value is None else values != transparent_value)
