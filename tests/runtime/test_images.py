"""Every kind of image input gives the same upright pixels."""

import io
import pickle
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, PngImagePlugin

from segrun import InputError, Segmenter
from segrun.sources import DecodeOptions, decode_image, load_image, read_upright_size
from segrun.sources.images import open_pages
from tests.support import SCENE, run_command, write_boxes_graph

# Each makes the stored pixels of an upright image, for an EXIF orientation.
INVERSE_ORIENTATIONS = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).transpose(1, 0, 2),
    8: lambda a: np.rot90(a, -1),
}


def load_every_way(path):
    """Load `path` as each type of input, check that all agree, and return the pixels."""
    pixels = load_image(path)
    open_with_pillow = pillow_heif.HeifImageFile if path.suffix == ".heic" else Image.open
    with path.open("rb") as file, open_with_pillow(io.BytesIO(path.read_bytes())) as pil_image:
        for source in (str(path), path.read_bytes(), file, pil_image):
            assert np.array_equal(load_image(source), pixels)
    assert read_upright_size(path) == pixels.shape[:2]
    return pixels


def compute_mean_error(actual, expected):
    return abs(actual.astype(int) - expected).mean()


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "png", "tiff"])
@pytest.mark.parametrize("orientation", INVERSE_ORIENTATIONS)
def test_exif_orientations(tmp_path, scene, suffix, orientation):
    upright = cv2.resize(scene, (96, 64), interpolation=cv2.INTER_AREA)
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / f"rotated.{suffix}"
    quality = {} if suffix == "tiff" else {"quality": 95}
    Image.fromarray(INVERSE_ORIENTATIONS[orientation](upright)[..., ::-1]).save(
        path, exif=exif, **quality
    )
    assert compute_mean_error(load_every_way(path), upright) < 3


def test_real_files_of_every_format(data):
    tested_elsewhere = ("multipage.tiff", "16bit.cropped.tif", "pil_sample_cmyk.jpg")
    paths = [p for p in (data / "image-formats").iterdir() if p.name not in tested_elsewhere]
    images = {path.name: load_every_way(path) for path in paths}
    for rotated in ("Portrait_3.jpg", "Portrait_6.jpg", "Portrait_8.jpg"):
        assert compute_mean_error(images[rotated], images["Portrait_1.jpg"]) < 6
    for name in ("avif", "bmp", "gif", "jpg", "tif", "webp"):
        assert compute_mean_error(images[f"hopper.{name}"], images["hopper.png"]) < 10
    assert compute_mean_error(images["hopper_orientation_6.webp"], images["hopper.png"]) < 12
    assert images["arrow.heic"].shape == (4032, 3024, 3)
    for name in ("L_16__29x100.png", "RGB_16__29x100.png", "transparent.png"):
        raw = cv2.imread(str(data / "image-formats" / name), cv2.IMREAD_UNCHANGED)
        assert np.array_equal(images[name], load_image(raw))


def test_a_cmyk_jpeg_equals_pillows_up_to_rounding(data):
    path = data / "image-formats/pil_sample_cmyk.jpg"
    with Image.open(path) as pil_image:
        assert abs(load_image(path).astype(int) - load_image(pil_image)).max() <= 2


@pytest.mark.parametrize("metadata", ["JPEG XMP", "PNG XMP", "PNG text", "PNG compressed text"])
def test_an_orientation_outside_the_exif_block(tmp_path, scene, metadata):
    xmp = '<rdf:Description tiff:Orientation="6"/>'
    exif = Image.Exif()
    exif[0x0112] = 6
    info = PngImagePlugin.PngInfo()
    if metadata == "PNG XMP":
        info.add_itxt("XML:com.adobe.xmp", xmp)
    else:
        text = f"\nexif\n{len(exif.tobytes())}\n{exif.tobytes().hex()}\n"
        info.add_text("Raw profile type exif", text, zip="compressed" in metadata)
    path = tmp_path / ("a.jpg" if metadata == "JPEG XMP" else "a.png")
    Image.fromarray(np.rot90(scene)[..., ::-1]).save(path, xmp=xmp.encode(), pnginfo=info)
    assert compute_mean_error(load_every_way(path), scene) < 3


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("1", "L", "LA", "P", "RGBA")),
        *((mode, "tif") for mode in ("1", "L", "LA", "P", "RGBA", "CMYK")),
        *((mode, "bmp") for mode in ("1", "P", "RGBA")),
    ],
)
def test_colour_modes(tmp_path, scene, mode, suffix):
    image = Image.fromarray(scene[..., ::-1]).convert(mode)
    image.save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(load_every_way(path), np.asarray(image.convert("RGB"))[..., ::-1])


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "ppm"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("size", [(1, 1), (333, 777), (16000, 9)])
def test_a_file_gives_pillows_pixels_in_a_new_array(tmp_path, scene, suffix, mode, size):
    Image.fromarray(cv2.resize(scene, size)).convert(mode).save(path := tmp_path / f"a.{suffix}")
    pixels = load_image(path)
    assert np.array_equal(pixels, load_every_way(path))
    assert pixels.flags.owndata
    assert pixels.flags.writeable
    assert pixels.flags.c_contiguous


@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("xmp", [b"", b"<a/>" * 300], ids=["bare", "tagged"])
def test_a_damaged_webp_is_refused_whenever_pillow_refuses_it(scene, capfd, lossless, xmp):
    file = io.BytesIO()
    refused_count = 0
    Image.fromarray(scene[::8, ::8]).save(file, "webp", quality=100, lossless=lossless, xmp=xmp)
    for offset in range(40, 3000, 20):
        data = bytearray(file.getvalue())
        data[offset : offset + 40] = b"\xff" * 40
        try:
            Image.open(io.BytesIO(data)).load()
        except OSError:
            refused_count += 1
            with pytest.raises(InputError):
                load_image(data)
    assert refused_count > 5
    assert not capfd.readouterr().err


def test_the_shortest_webp():
    Image.new("RGB", (1, 1), "white").save("a.webp", lossless=True, method=6, quality=100)
    assert load_image("a.webp").tolist() == [[[255] * 3]]


def test_sixteen_bits_keep_their_high_byte(tmp_path):
    cv2.imwrite("deep.png", np.full((4, 4), 0x80FF, np.uint16))
    assert (load_every_way(tmp_path / "deep.png") == 0x80).all()


def test_arrays_in_any_layout(scene):
    grey = scene[..., 0]
    read_only = scene.copy()
    read_only.flags.writeable = False
    for array in (
        read_only,
        np.asfortranarray(scene),
        np.dstack([scene, grey | 1]),
        np.dstack([scene, np.zeros_like(grey)]),  # Padding, as in BGRX.
        scene * np.uint16(257),
    ):
        assert np.array_equal(load_image(array), scene)
    assert np.array_equal(load_image(scene[..., ::-1], DecodeOptions("rgb")), scene)
    for array in (grey, grey[..., None]):
        assert np.array_equal(load_image(array), np.dstack([grey] * 3))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), "float32.*--range"),
        (np.zeros((3, 64, 64), np.uint8), "channels last"),
        (np.zeros((0, 0, 3), np.uint8), "0x0"),
        (b"", "empty"),
        (io.StringIO("text"), "text mode"),
        (torch.zeros(3, 64, 64, dtype=torch.uint8), "channels last"),
        (torch.zeros(8, 8, 3, device="meta"), "Cannot read the Tensor"),
        ("absent.jpg", "absent.jpg: No such file"),
        (None, "not NoneType"),
        ([["a.jpg"]], r"not list.*stream\(\)"),
        (".", r"a directory.*stream\(\)"),
    ],
)
def test_an_invalid_image_is_refused_with_its_cause(model, source, message):
    with pytest.raises(InputError, match=message):
        model(source)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".ppm"])
def test_a_truncated_file_is_refused_without_decoder_output(scene, capfd, suffix):
    with pytest.raises(InputError, match="truncated"):
        load_image(cv2.imencode(suffix, scene)[1].tobytes()[:9000])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("shape", [(1, 1), (1, 10000), (10000, 1)])
def test_extreme_shapes_work(model, shape):
    assert model(np.zeros(shape, np.uint8), conf=0.001).plot().shape == (*shape, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("image_format", ["png", "bmp"])
@pytest.mark.parametrize(
    ("side", "message"), [(15000, "truncated"), (23000, "500 mega"), (60000, "500 mega")]
)
def test_the_pixel_limit_is_ours_and_pillows_is_restored(image_format, side, message):
    limit = Image.MAX_IMAGE_PIXELS
    file = io.BytesIO()
    Image.new("1", (8, 8)).save(file, image_format)
    data = bytearray(file.getvalue())
    if image_format == "png":
        data[16:24] = struct.pack(">II", side, side)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    else:
        data[18:26] = struct.pack("<II", side, side)
    with pytest.raises(InputError, match=message):
        load_image(data)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_an_animation_that_declares_a_billion_frames_is_refused():
    file = io.BytesIO()
    frame = Image.new("L", (8, 8))
    frame.save(file, "png", save_all=True, append_images=[Image.new("L", (8, 8), 9)])
    png = bytearray(file.getvalue())
    offset = png.index(b"acTL")
    png[offset + 4 : offset + 8] = struct.pack(">I", 10**9)
    png[offset + 12 : offset + 16] = struct.pack(">I", zlib.crc32(png[offset : offset + 12]))
    with pytest.raises(InputError, match="limit is 100,000"):
        load_image(png)


def test_a_mistyped_exif_tag_does_not_stop_a_rotated_photo(scene):
    entries = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(scene)[..., ::-1]).save("a.jpg", exif=exif, quality=95)
    assert compute_mean_error(load_image("a.jpg"), scene) < 3


def test_a_url_is_refused_without_its_password():
    with pytest.raises(InputError, match=r"http://me:\*\*\*@camera/a.jpg: a URL"):
        load_image("http://me:secret@camera/a.jpg")


def test_a_buffer_is_read_from_its_start(scene):
    file = io.BytesIO()
    Image.fromarray(scene[..., ::-1]).save(file, "png")
    assert np.array_equal(load_image(file), scene)
    assert not file.closed


def test_tensors_and_dlpack_arrays_are_copied(scene):
    class DLPackOnly:
        def __dlpack__(self, **options):
            return scene.__dlpack__(**options)

        def __dlpack_device__(self):
            return scene.__dlpack_device__()

    for source in (torch.from_numpy(scene), DLPackOnly()):
        pixels = load_image(source)
        assert np.array_equal(pixels, scene)
        assert not np.shares_memory(pixels, scene)


def test_heic_names_its_extra_when_it_is_missing(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match='"heif" extra'):
        load_image(data / "image-formats/arrow.heic")


def test_a_jpeg_or_png_is_loaded_without_importing_other_decoders(scene):
    cv2.imwrite("a.png", scene)
    program = (
        "import sys; from segrun.sources import load_image;"
        f"load_image({str(SCENE)!r}); load_image('a.png');"
        "print(*{'PIL', 'pillow_heif', 'tifffile'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []


def test_erased_text_is_black_in_every_saved_image(sample, edge_case_directory):
    flags = ["--model", sample, "--save", "redacted,coco,yolo", "-o", "out"]
    run_command("segrun", edge_case_directory / "erased-by-alpha.png", *flags)
    paths = [path for path in Path("out").rglob("*") if path.suffix in (".jpg", ".png")]
    assert len(paths) == 3
    for path in paths:
        # From row 272, which a redaction's margin and JPEG's ringing do not reach.
        assert cv2.imread(str(path))[272:].max() <= 2, path


def test_erased_text_is_black_and_has_no_instance(model, edge_case_directory):
    result = model(edge_case_directory / "erased-by-alpha.png")
    assert not result.image[240:].any()
    assert len(result) >= 9
    assert not result.masks.dense()[:, 240:].any()


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_the_silhouette_of_an_erased_object_is_not_an_instance(orientation):
    rgba = np.full((64, 64, 4), 255, np.uint8)
    rgba[:20, :40, 3] = 0
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(INVERSE_ORIENTATIONS[orientation](rgba)).save("a.png", exif=exif)
    graph = write_boxes_graph("a.onnx", [[0, 0, 40, 21], [30, 10, 50, 30]], np.ones((16, 16)))
    result = Segmenter(graph, device="cpu")("a.png")
    assert result.xyxy.tolist() == [[30, 10, 50, 30]]
    assert result.masks[0].area == 20 * 20 - 10 * 10
    [streamed] = Segmenter(graph, device="cpu").stream(["a.png"])
    assert streamed.to_dict() == result.to_dict()
    copy = pickle.loads(pickle.dumps(decode_image("a.png")))
    assert np.array_equal(copy.is_transparent, rgba[..., 3] == 0)


@pytest.mark.parametrize(
    ("mode", "suffix", "save_options"),
    [
        ("RGBA", "png", {}),
        ("LA", "png", {}),
        ("RGBA", "tif", {}),
        ("LA", "tif", {"compression": "tiff_lzw"}),
        ("RGBA", "webp", {"lossless": True, "exact": True}),
        ("RGBA", "avif", {"quality": 100}),
        ("RGBA", "jp2", {}),
        ("RGB", "png", {"transparency": (200, 200, 200)}),
        ("L", "png", {"transparency": 200}),
        ("P", "png", {"transparency": 200}),
        ("P", "gif", {"transparency": 200}),
    ],
)
def test_fully_transparent_pixels_are_black(tmp_path, mode, suffix, save_options):
    is_hidden = np.broadcast_to(np.arange(32) < 16, (32, 32))
    pil_image = Image.fromarray(np.where(is_hidden, 200, 100).astype(np.uint8)).convert(mode)
    if "A" in mode:
        pil_image.putalpha(Image.fromarray(np.where(is_hidden, 0, 128).astype(np.uint8)))
    path = tmp_path / f"a.{suffix}"
    pil_image.save(path, **save_options)
    for pixels in (load_every_way(path), load_image(path, DecodeOptions(sample_range=(0, 255)))):
        assert not pixels[is_hidden].any()
        assert abs(pixels[~is_hidden].astype(int) - 100).max() <= 1
    with open_pages(path) as [page]:
        assert page.copy_suffix is None  # A copy in a dataset would keep the hidden pixels.
