"""A truncated or damaged image is refused, and a harmless deviation from its format is not."""

import io
import re
import struct
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile

from segrun import InputError
from segrun.sources import load_image
from segrun.sources.images import open_pages

BAD_PROFILE_SEGMENT = b"\xff\xe2\0\x14ICC_PROFILE\0\5\2junk"
JFIF_START = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
UNKNOWN_ADOBE_START = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\7"


def encode_image(pixels, image_format, page_count=1, **options):
    first, *others = (Image.fromarray(np.roll(pixels, 7 * index, 0)) for index in range(page_count))
    file = io.BytesIO()
    first.save(file, image_format, save_all=bool(others), append_images=others, **options)
    return file.getvalue()


def read_all_pages(data):
    with open_pages(data) as pages:
        return [page.read().pixels for page in pages]


def test_a_truncated_jpeg_with_an_end_marker_is_refused(edge_case_directory):
    with pytest.raises(InputError, match="truncated or damaged"):
        load_image(edge_case_directory / "truncated-with-end-marker.jpg")


@pytest.mark.parametrize("position", [0.3, 0.6, 0.95])
@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        ("jpeg", {}),
        ("jpeg", {"progressive": True}),
        ("png", {}),
        ("png", {"page_count": 2}),
        ("tiff", {"compression": "jpeg"}),
        ("tiff", {"compression": "tiff_adobe_deflate"}),
    ],
)
def test_a_zeroed_block_is_refused(scene, image_format, options, position):
    data = bytearray(encode_image(scene[:240, :320], image_format, **options))
    start = int(position * (len(data) - 2000))
    data[start : start + 1024] = bytes(1024)
    Path("damaged").write_bytes(data)
    for source in (data, "damaged"):
        with pytest.raises(InputError):
            read_all_pages(source)


def test_a_zeroed_block_is_refused_wherever_it_is_in_a_jpeg(scene):
    data = encode_image(scene, "jpeg")
    for start in range(1000, len(data) - 1000, 200):
        with pytest.raises(InputError, match="damaged"):
            load_image(data[:start] + bytes(512) + data[start + 512 :])


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}])
def test_a_jpeg_whose_flat_areas_are_coded_as_zeros_is_read(scene, options):
    pixels = np.zeros((1024, 1024, 3), np.uint8)
    pixels[-16:, :64] = scene[:16, :64]
    data = encode_image(pixels, "jpeg", **options)
    assert bytes(512) in data
    assert np.array_equal(load_image(data), load_image(Image.open(io.BytesIO(data))))


def test_a_jpeg_that_ends_in_zeros_instead_of_data_is_refused(scene):
    data = encode_image(scene, "jpeg")
    with pytest.raises(InputError, match="damaged"):
        load_image(data[: len(data) // 2] + bytes(10 * len(data)) + data[-2:])


@pytest.mark.parametrize(
    ("image_format", "options"),
    [
        *((name, {}) for name in ("jpeg", "png", "webp", "tiff", "bmp", "gif", "avif", "ppm")),
        *((name, {"page_count": 3}) for name in ("png", "webp", "tiff", "gif", "avif")),
        ("jpeg", {"progressive": True}),
        ("jpeg2000", {}),
        ("tiff", {"compression": "jpeg", "page_count": 2}),
        ("tiff", {"compression": "tiff_lzw", "page_count": 2}),
    ],
)
def test_a_truncated_file_is_refused_or_complete(scene, monkeypatch, image_format, options):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)  # As training code often does.
    data = encode_image(scene[::20, ::20], image_format, **options)
    expected = read_all_pages(data)
    for length in range(10, len(data), len(data) // 60):
        try:
            pages = read_all_pages(data[:length])
        except InputError:
            continue
        assert np.array_equal(pages, expected), f"{length} of {len(data)} bytes"
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_a_truncated_heic_is_refused(data):
    content = (data / "image-formats/arrow.heic").read_bytes()
    with pytest.raises(InputError, match="truncated"):
        load_image(content[: len(content) // 2])


def test_a_truncated_imagej_stack_is_refused(edge_case_directory):
    data = (edge_case_directory / "imagej-stack.tif").read_bytes()
    with pytest.raises(InputError, match="truncated"):
        read_all_pages(data[: len(data) // 2])


def test_a_tiff_with_an_unreadable_private_tag_is_read(scene, caplog):
    file = io.BytesIO()
    tifffile.imwrite(file, scene[..., ::-1], extratags=[(65000, "s", 0, "a camera's notes")])
    data = bytearray(file.getvalue())
    struct.pack_into("<I", data, data.index(struct.pack("<HH", 65000, 2)) + 8, 2**31)
    assert np.array_equal(load_image(data), scene)
    assert not caplog.records


@pytest.mark.parametrize(
    ("old", "new"),
    [
        pytest.param(b"\xff\xdb", b"\0\0\0\xff\xdb", id="padding between segments"),
        pytest.param(b"\xff\xd9", bytes(300) + b"\xff\xd9", id="padding before the end marker"),
        pytest.param(b"\xff\xd9", b"\xff\xd9 a motion photo's video", id="trailing data"),
        pytest.param(b"\xff\xd9", b"a webcam's junk\xff\xd9", id="junk before the end marker"),
        pytest.param(b"\xff\xda", b"junk\xff\xda", id="junk before the scan"),
        pytest.param(b"\xff\xdb", BAD_PROFILE_SEGMENT + b"\xff\xdb", id="invalid colour profile"),
        pytest.param(JFIF_START, UNKNOWN_ADOBE_START, id="unknown Adobe transform"),
        pytest.param(b"\xff\xd9", b"", id="no end marker"),
        pytest.param(b"JFIF\0\1", b"JFIF\0\0", id="unknown JFIF version"),
        pytest.param(b"\x03\x11\x00\x3f\x00", b"\x03\x11\0\0\0", id="unset scan parameters"),
        pytest.param(b"\xff\xdb", b"\xff\xe1\0\x0cExif\0\0junk\xff\xdb", id="unreadable EXIF"),
    ],
)
def test_a_jpeg_as_cameras_save_it_equals_a_clean_one(scene, old, new):
    data = encode_image(scene, "jpeg")
    assert old in data
    altered = data.replace(old, new, 1)
    assert np.array_equal(load_image(altered), load_image(data))
    with pytest.raises(InputError, match="truncated"):
        load_image(altered[: len(data) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("junk", [b"\1\2", b"a webcam's junk", bytes(100)])
@pytest.mark.parametrize(
    ("is_gray", "options"),
    [
        (False, {"restart_marker_rows": 1, "subsampling": "4:2:2"}),
        (False, {"restart_marker_blocks": 7}),
        (True, {"restart_marker_blocks": 7}),
    ],
)
def test_junk_before_restart_markers_is_harmless_and_hides_no_damage(scene, junk, is_gray, options):
    pixels = scene[:235, :315]
    data = encode_image(pixels[..., 0] if is_gray else pixels, "jpeg", **options)
    altered = re.sub(rb"(?=\xff[\xd0-\xd7\xd9])", junk, data)
    assert np.array_equal(load_image(altered), load_image(data))
    middle = altered.index(b"\xff\xd3", len(altered) // 2)
    next_marker = altered.index(b"\xff\xd4", middle)
    for damaged in (
        altered[:middle] + altered[next_marker:],
        altered[: middle + 4] + altered[next_marker:],
        altered[:middle] + b"\xff\xd9",
    ):
        with pytest.raises(InputError, match="damaged"):
            load_image(damaged)


def test_junk_before_the_end_of_a_progressive_jpeg_is_harmless(scene):
    data = encode_image(scene, "jpeg", progressive=True)
    assert np.array_equal(load_image(data[:-2] + b"a webcam's junk" + data[-2:]), load_image(data))


def test_a_jpeg_with_a_repeated_block_is_refused(scene):
    data = encode_image(scene, "jpeg")
    with pytest.raises(InputError, match="extraneous"):
        load_image(data[:10_512] + data[10_000:])


def test_an_mjpeg_frame_without_huffman_tables_is_read(scene):
    data = encode_image(scene, "jpeg")
    frame = data[: data.index(b"\xff\xc4")] + data[data.index(b"\xff\xda") :]
    assert np.array_equal(load_image(frame), load_image(data))


@pytest.mark.parametrize("layout", [{"tile": (64, 96)}, {"rowsperstrip": 48}])
@pytest.mark.parametrize("colors", ["gray", "ycbcr", "rgb", "shared tables"])
def test_a_jpeg_tiff_equals_tifffiles_pixels(scene, layout, colors):
    pixels = scene[:235, :315]
    if colors == "shared tables":
        Path("a.tif").write_bytes(encode_image(pixels, "tiff", compression="jpeg"))
    elif colors == "gray":
        tifffile.imwrite("a.tif", pixels[..., 0], compression="jpeg", **layout)
    else:
        arguments = {"outcolorspace": colors}
        tifffile.imwrite("a.tif", pixels, compression="jpeg", compressionargs=arguments, **layout)
    expected = np.atleast_3d(tifffile.imread("a.tif"))[..., ::-1]
    assert np.array_equal(load_image("a.tif"), np.broadcast_to(expected, pixels.shape))


def test_a_jpeg_with_uncommon_sampling_factors_is_read():
    # All 15 blocks of a uniform RGB image are coded alike, so they can be regrouped as 3 x 5.
    data = bytearray(encode_image(np.full((8, 40, 3), 128, np.uint8), "jpeg", keep_rgb=True))
    frame_start = data.index(b"\xff\xc0")
    data[frame_start + 8] = 72  # The width.
    data[frame_start + 11] = 0x31  # The first component's sampling factors.
    assert np.array_equal(load_image(data), np.full((8, 72, 3), 128))


def test_a_png_with_an_invalid_colour_profile_is_read_without_warnings(scene, capfd):
    data = encode_image(scene, "png", icc_profile=b"not a profile")
    assert np.array_equal(load_image(data), cv2.cvtColor(scene, cv2.COLOR_RGB2BGR))
    Path("a.png").write_bytes(data)
    assert np.array_equal(load_image("a.png"), load_image(data))
    assert not capfd.readouterr().err


def test_real_jpegs_equal_pillows_pixels(data):
    paths = sorted((data / "coco-val").rglob("*.jpg"))
    assert len(paths) == 128
    for path in paths:
        with Image.open(path) as pil_image:
            assert np.array_equal(load_image(path), load_image(pil_image))
