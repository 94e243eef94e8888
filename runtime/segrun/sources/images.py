"""Loads images from paths, bytes, open files, arrays and PIL images."""

import io
import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from segrun.errors import InputError, MissingExtraError, is_out_of_memory
from segrun.sources.discovery import VIDEO_SUFFIXES
from segrun.sources.jpeg import read_jpeg_page
from segrun.sources.page import Page
from segrun.sources.png import read_png_page
from segrun.sources.samples import DecodeOptions, check_image_size, convert_array
from segrun.sources.transparency import DecodedImage
from segrun.sources.urls import is_url, redact_url

if TYPE_CHECKING:
    from PIL import Image


class SupportsArray(Protocol):
    """A NumPy array, or an object that converts to one, such as a torch tensor."""

    def __array__(self) -> NDArray[Any]: ...


class SupportsDLPack(Protocol):
    """An array that can be shared through DLPack."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


type EncodedImage = str | os.PathLike[str] | bytes | bytearray | memoryview
type ImageLike = EncodedImage | IO[bytes] | Image.Image | SupportsArray | SupportsDLPack

SIGNATURE_BYTES = 64
"""How many of a file's first bytes `detect_image_format` needs."""

# By Pillow's name for each format. An AVIF file may also list HEIF's brands, so it comes first.
_SIGNATURES = {
    image_format: re.compile(pattern, re.DOTALL)
    for image_format, pattern in {
        "JPEG": rb"\xff\xd8\xff",
        "PNG": rb"\x89PNG\r\n\x1a\n",
        "WEBP": rb"RIFF....WEBP",
        "TIFF": rb"II[*+]\0|MM\0[*+]",
        "BMP": rb"BM",
        "GIF": rb"GIF8[79]a",
        "AVIF": rb"....ftyp(....){0,10}avi[fs]",
        "HEIF": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
        "JPEG2000": rb"\0\0\0\x0cjP  \r\n\x87\n|\xff\x4f\xff\x51",
        "PPM": rb"P[1-6f]\s",
    }.items()
}
_DEFAULT_OPTIONS = DecodeOptions()
_UNNAMED = "the image"


def load_image(image: ImageLike, options: DecodeOptions = _DEFAULT_OPTIONS) -> NDArray[np.uint8]:
    """Decode or convert one image to a new, upright, uint8 (height, width, 3) BGR array.

    Fully transparent pixels are black. For a multispectral model, the last axis has
    `options.channels` bands instead. Raises `InputError` if the image is unreadable, truncated,
    damaged or too large, or if the file has several pages.
    """
    return decode_image(image, options).pixels


def decode_image(image: ImageLike, options: DecodeOptions = _DEFAULT_OPTIONS) -> DecodedImage:
    """Like `load_image`, but also return which pixels are fully transparent."""
    source = coerce_image(image)
    if isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        with open_pages(source, options) as pages:
            if len(pages) > 1:
                raise ValueError(
                    f"it contains {len(pages)} images. stream() gives a result for each"
                )
            return pages[0].read()
    if isinstance(source, np.ndarray):
        return convert_array(source, options)
    # A caller that has a PIL image has imported Pillow.
    if "PIL.Image" in sys.modules:
        from PIL import Image

        from segrun.sources import pillow

        if isinstance(source, Image.Image):
            with translate_decode_errors(_UNNAMED):
                return pillow.convert_pil_image(source, options)
    raise InputError(
        "Expected a path, bytes, an open binary file, a PIL image or an array, not "
        f"{type(source).__name__}. For a camera, a batch or several images, use stream()."
    )


def coerce_image[Source](source: Source) -> "Source | bytes | NDArray[Any]":
    """Return an open file's bytes, a foreign array as a NumPy array, or else `source` itself.

    Arrays of text and batches (4 dimensions) are also returned as they are, to be iterated.
    Raises `InputError` for a text file, or an array that is not in host memory.
    """
    if isinstance(source, np.ndarray | str | bytes | os.PathLike):
        return source
    if hasattr(source, "read"):
        with translate_decode_errors(str(getattr(source, "name", _UNNAMED))):
            return _read_open_file(source)
    if getattr(source, "ndim", None) == 4:
        return source
    with translate_decode_errors(f"the {type(source).__name__}"):
        if hasattr(source, "__array__"):
            array = np.asarray(source)
        elif hasattr(source, "__dlpack__"):
            array = np.from_dlpack(source)
        else:
            return source
    return array if array.dtype.kind in "buif" else source


def _read_open_file(file: Any) -> bytes:
    """Read all of any object with a `read` method, from its start if it can seek."""
    if isinstance(file, io.TextIOBase):
        raise ValueError('it is open in text mode. Open it with "rb"')
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return bytes(file.read())


def read_upright_size(image: EncodedImage) -> tuple[int, int]:
    """Return the (height, width) of `load_image(image)` from the header. Raises `InputError`."""
    with open_pages(image) as pages:
        return pages[0].size


def detect_image_format(prefix: bytes) -> str | None:
    """Return the supported format, such as "JPEG", of a file that starts with `prefix`."""
    for image_format, signature in _SIGNATURES.items():
        if signature.match(prefix):
            return image_format
    return None


@contextmanager
def translate_decode_errors(name: str) -> Iterator[None]:
    """Convert any exception in the block to an `InputError` that names the input `name`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # A damaged file can make a decoder raise nearly any type.
        cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
        if is_out_of_memory(error):
            cause = "there is not enough memory for it"
        # Otherwise an error that the caller keeps would keep the decoder's buffers.
        traceback.clear_frames(error.__traceback__)
        # A MissingExtraError ends in a command, which must stay copyable.
        period = "" if isinstance(error, MissingExtraError) else "."
        raise InputError(f"Cannot read {name}: {cause}{period}") from error


@contextmanager
def open_pages(
    image: EncodedImage, options: DecodeOptions = _DEFAULT_OPTIONS
) -> Iterator[list[Page]]:
    """Open a path or encoded bytes, and yield its pages (at least one) without decoding them.

    Raises `InputError` for an unreadable file, and for any exception in the block.
    """
    name = os.fspath(image) if isinstance(image, str | os.PathLike) else _UNNAMED
    with translate_decode_errors(redact_url(name)), ExitStack() as resources:
        file = resources.enter_context(_open_seekable_file(image))
        image_format = detect_image_format(file.read(SIGNATURE_BYTES))
        if image_format is None:
            if Path(name).suffix.lower() in VIDEO_SUFFIXES:
                raise ValueError("it is a video. stream() gives a result for each frame")
            raise ValueError(f"it is empty, damaged, or none of {', '.join(_SIGNATURES)}")
        pages = _read_pages(file, image_format, options, resources)
        for page in pages:
            check_image_size(*page.size)
        yield pages


def _open_seekable_file(image: EncodedImage) -> IO[bytes]:
    if isinstance(image, bytes | bytearray | memoryview):
        return io.BytesIO(image)
    location = os.fspath(image)
    if is_url(location):
        raise ValueError("a URL is a source for stream()")
    path = Path(location)
    if path.is_file():
        return path.open("rb")
    if os.path.isdir(location) or ("*" in location and not os.path.lexists(location)):
        raise ValueError("a directory or a pattern is a source for stream()")
    return io.BytesIO(path.read_bytes())  # A pipe cannot seek.


def _read_pages(
    file: IO[bytes], image_format: str, options: DecodeOptions, resources: ExitStack
) -> list[Page]:
    """Dispatch on the format. tifffile and Pillow are imported only for files that need them."""
    if image_format == "JPEG":
        return [read_jpeg_page(file, options)]
    if image_format == "PNG" and (page := read_png_page(file, options)):
        return [page]
    if image_format == "TIFF":
        from segrun.sources.tiff import read_tiff_pages

        return read_tiff_pages(file, options)

    from segrun.sources.pillow import open_pil_image, read_pil_pages

    image = resources.enter_context(open_pil_image(file, image_format))
    resources.callback(image.close)  # Frees its pixels even if the caller keeps the pages.
    return read_pil_pages(image, file, options)
