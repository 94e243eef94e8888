"""Reads TIFF files with tifffile. Importing this module imports it, so import it late."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from typing import IO

import numpy as np
from tifffile import COMPRESSION, PREDICTOR, TiffFile, TiffPage

from segrun.sources.orientation import orient_array, validate_orientation
from segrun.sources.page import Page, check_page_count
from segrun.sources.samples import DecodeOptions, SampleArray, Samples
from segrun.sources.tiff_jpeg import check_jpeg_segments, is_plain_jpeg, read_jpeg_values
from segrun.sources.tiff_tags import (
    Photometric,
    Tag,
    Tags,
    get_size,
    interpret_samples,
    is_transparency_mask,
    select_image_pages,
)
from segrun.sources.transparency import DecodedImage
from segrun.system import import_optional

_MAX_PAGE_GIGABYTES = 8
_RAW_PHOTOMETRICS = (
    Photometric.WHITE_IS_ZERO,
    Photometric.BLACK_IS_ZERO,
    Photometric.RGB,
    Photometric.PALETTE,
)
# What tifffile decodes without imagecodecs.
_BUILTIN_COMPRESSIONS = (COMPRESSION.NONE, COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)
_BUILTIN_PREDICTORS = (PREDICTOR.NONE, PREDICTOR.HORIZONTAL)
_BUILTIN_BIT_DEPTHS = (1, 8, 16, 32, 64)
_PILLOW_COMPRESSIONS = (
    *_BUILTIN_COMPRESSIONS,
    COMPRESSION.CCITTRLE,
    COMPRESSION.CCITTFAX3,
    COMPRESSION.CCITTFAX4,
    COMPRESSION.JPEG,
    COMPRESSION.LZMA,
    COMPRESSION.LZW,
    COMPRESSION.OJPEG,
    COMPRESSION.PACKBITS,
    COMPRESSION.ZSTD,
)

_log_records: ContextVar[list[logging.LogRecord] | None] = ContextVar("records", default=None)


def _capture_log_record(record: logging.LogRecord) -> bool:
    records = _log_records.get()
    if records is not None:
        records.append(record)
    return records is None


logging.getLogger("tifffile").addFilter(_capture_log_record)


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise `ValueError` if tifffile logs an error, which is how it reports incomplete data."""
    records: list[logging.LogRecord] = []
    token = _log_records.set(records)
    try:
        yield
    finally:
        _log_records.reset(token)
    for record in records:
        if record.levelno >= logging.ERROR:
            raise ValueError(f"it is truncated or damaged ({record.getMessage()})")


def has_geotiff_tags(file: IO[bytes]) -> bool:
    """Return whether the first page has a GeoTIFF transform or control points."""
    file.seek(0)
    with _raise_logged_errors(), TiffFile(file) as tiff:
        tags = tiff.pages.first.tags
        return Tag.MODEL_TIEPOINT in tags or Tag.MODEL_TRANSFORMATION in tags


def read_tiff_pages(file: IO[bytes], options: DecodeOptions) -> list[Page]:
    """Read the page headers. Raises `ValueError` if some of them are missing or damaged."""
    file.seek(0)
    with _raise_logged_errors():
        tiff = TiffFile(file)  # Needs no close(): the caller owns `file`.
        check_page_count(len(tiff.pages))
        top_pages = [page.aspage() for page in tiff.pages]
        pages = [page.aspage() for top in top_pages for page in (top, *(top.pages or ()))]
        page_tags: list[Tags] = [_get_known_tags(page) for page in pages]
        stack_length = _count_stacked_images(tiff)
    indices = select_image_pages(page_tags)
    if not indices:
        raise ValueError("it contains no full-size image")

    readers: list[Callable[[], SampleArray]]
    if stack_length > len(indices):
        readers = [partial(_read_stacked_image, pages[0], index) for index in range(stack_length)]
        indices = [0] * stack_length
    else:
        readers = [partial(_read_values, pages[index]) for index in indices]
    has_single_bands = all(pages[index].samplesperpixel == 1 for index in indices)
    if options.is_multispectral and len(indices) > 1 and has_single_bands:
        # ultralytics saves the bands of a multispectral image as pages.
        readers = [partial(_stack_bands, list(readers))]
        indices = indices[:1]

    image_pages = []
    for index, read_values in zip(indices, readers, strict=True):
        page = pages[index]
        tags = page_tags[index]
        has_mask = index + 1 < len(pages) and is_transparency_mask(page_tags[index + 1], tags)
        mask_page = pages[index + 1] if has_mask else None
        orientation = validate_orientation(tags.get(Tag.ORIENTATION))
        image_page = Page(
            get_size(tags),
            partial(_decode_page, page, read_values, mask_page, options),
            orientation,
        )
        if _needs_pillow(page, options):
            decode_upright = partial(_decode_with_pillow, file, page, mask_page, options)
            image_page = replace(image_page, decode=decode_upright, is_decoded_upright=True)
        image_pages.append(image_page)
    return image_pages


def _get_known_tags(page: TiffPage) -> Tags:
    return {tag.code: tag.value for tag in page.tags if tag.code in Tag}


def _count_stacked_images(tiff: TiffFile) -> int:
    """Return the image count of a stack that has a header for its first image only, or else 1.

    ImageJ saves stacks over 4 GB in this way, and MetaMorph all of them.
    """
    if len(tiff.pages) != 1:
        return 1
    page = tiff.pages.first
    if page.is_imagej:
        count = int((tiff.imagej_metadata or {}).get("images", 1))
    elif (page.is_stk or page.is_shaped) and tiff.series[0].is_truncated:
        count = tiff.series[0].size // page.size
    else:
        return 1
    # An ImageJ description may also count the planes of one page.
    if page.is_imagej and count == page.samplesperpixel and page.axes[0] == "S":
        return 1
    check_page_count(count)
    if count > 1 and not page.is_final:
        raise ValueError(f"it declares {count} images, but contains one")
    return count


def _read_stacked_image(first_page: TiffPage, index: int) -> SampleArray:
    tiff = first_page.parent
    offset = first_page.dataoffsets[0] + index * first_page.nbytes
    if offset + first_page.nbytes > tiff.filehandle.size:
        raise ValueError("it is truncated")
    dtype = np.dtype(first_page.dtype).newbyteorder(tiff.byteorder)
    tiff.filehandle.seek(offset)
    values = tiff.filehandle.read_array(dtype, first_page.size).reshape(first_page.shape)
    return _move_bands_last(values, first_page)


def _stack_bands(readers: list[Callable[[], SampleArray]]) -> SampleArray:
    return np.dstack([read_values() for read_values in readers])


def _move_bands_last(values: SampleArray, page: TiffPage) -> SampleArray:
    return np.moveaxis(values, 0, -1) if page.axes[0] == "S" else values


def _read_values(page: TiffPage) -> SampleArray:
    """Decode a page. Tiles that a sparse file omits get the no-data value, or 0."""
    _check_page_data(page)
    if is_plain_jpeg(page):
        return read_jpeg_values(page)
    if not _has_codecs(page):
        import_optional("imagecodecs", "tiff")
    with _raise_logged_errors():
        return _move_bands_last(page.asarray(), page)


def _check_page_data(page: TiffPage) -> None:
    """Raise `ValueError` for a page that is too large, or whose data is known to be incomplete."""
    if page.imagedepth > 1:
        raise ValueError("it is a volume. Save each slice as a page")
    if page.nbytes > _MAX_PAGE_GIGABYTES * 1e9:
        raise ValueError(f"its samples are over the limit of {_MAX_PAGE_GIGABYTES} GB")
    file = page.parent.filehandle
    segments = list(zip(page.dataoffsets, page.databytecounts, strict=False))
    if page.is_contiguous:  # Some writers overstate the last strip's byte count.
        segments = [(page.dataoffsets[0], page.size * page.bitspersample // 8)]
    elif len(segments) < math.prod(page.chunked):
        raise ValueError("it is damaged: some of its strips or tiles are not listed")
    if any(offset + byte_count > file.size for offset, byte_count in segments):
        raise ValueError("it is truncated")
    if not is_plain_jpeg(page):
        check_jpeg_segments(page)


def _decode_page(
    page: TiffPage,
    read_values: Callable[[], SampleArray],
    mask_page: TiffPage | None,
    options: DecodeOptions,
) -> DecodedImage:
    if not _has_supported_colors(page):
        name = getattr(page.photometric, "name", page.photometric)
        raise ValueError(f"its colour space is {name}. Save it as grey or RGB")
    values = read_values()
    samples = interpret_samples(values, _get_known_tags(page))
    if page.photometric == Photometric.PALETTE and page.colormap is not None:
        palette = (page.colormap.T >> 8).astype(np.uint8)
        color_indices = np.atleast_3d(values)[..., 0]
        samples = Samples(palette.take(color_indices, axis=0), alpha=samples.alpha)
    image = samples.to_image(options)
    if mask_page is not None and not options.is_multispectral:
        return image.apply_alpha(_read_values(mask_page))
    return image


def _has_supported_colors(page: TiffPage) -> bool:
    if page.photometric == Photometric.YCBCR:
        return page.compression == COMPRESSION.JPEG  # The codec converts it to RGB.
    return page.photometric in _RAW_PHOTOMETRICS


@cache
def _has_imagecodecs() -> bool:
    return find_spec("imagecodecs") is not None


def _has_codecs(page: TiffPage) -> bool:
    is_builtin = (
        page.compression in _BUILTIN_COMPRESSIONS
        and page.predictor in _BUILTIN_PREDICTORS
        and page.bitspersample in _BUILTIN_BIT_DEPTHS
    )
    return is_builtin or is_plain_jpeg(page) or _has_imagecodecs()


def _needs_pillow(page: TiffPage, options: DecodeOptions) -> bool:
    """Return whether tifffile cannot decode the page's pixels, and Pillow can without loss.

    These are CMYK, Lab and raw YCbCr pages and, because imagecodecs is too large for the base
    install, ordinary grey and RGB pages with LZW or fax compression when it is absent.
    """
    if _has_codecs(page) and _has_supported_colors(page):
        return False
    is_gray = page.photometric in (Photometric.WHITE_IS_ZERO, Photometric.BLACK_IS_ZERO)
    if page.samplesperpixel == 1:
        is_lossless = (page.bitspersample, page.sampleformat) != (8, 2)  # Not signed bytes.
    else:
        has_only_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != 0
        has_all_bands = has_only_alpha or not (is_gray or (page.extrasamples and options.bands))
        is_lossless = page.bitspersample == 8 and has_all_bands
    return (
        is_lossless
        and page.compression in _PILLOW_COMPRESSIONS
        and all(page.databytecounts)
        and not page.is_subifd
        and not options.is_multispectral
    )


def _decode_with_pillow(
    file: IO[bytes], page: TiffPage, mask_page: TiffPage | None, options: DecodeOptions
) -> DecodedImage:
    """Return the upright image: Pillow applies a TIFF's orientation itself."""
    from segrun.sources import pillow

    _check_page_data(page)
    with pillow.open_pil_image(file, "TIFF") as pil_image:
        pil_image.seek(page.treeindex[0])
        image = pillow.convert_pil_image(pil_image, options)
    if mask_page is not None:
        orientation = validate_orientation(page.tags.valueof(Tag.ORIENTATION))
        return image.apply_alpha(orient_array(_read_values(mask_page), orientation))
    return image
