"""Images with other bit depths, other bands or several pages are read correctly or refused."""

import subprocess
from pathlib import Path
from typing import ClassVar

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from PIL import Image

from segrun import InputError, Segmenter
from segrun.backends import Session, TensorSpec
from segrun.sources import load_image, read_upright_size, tiff
from segrun.sources.images import open_pages
from tests.support import BIN, SCENE, parse_records, run_command

MULTIBAND_LAYOUT = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.fixture
def colour(edge_case_directory):
    return cv2.imread(str(edge_case_directory / "clean.png"))


@pytest.fixture
def grey(edge_case_directory):
    return np.dstack([tifffile.imread(edge_case_directory / "three-pages.tif", key=1)] * 3)


def assert_reads_as(result, expected):
    assert abs(result.image.astype(int) - expected).max() <= 1
    assert len(result) >= 9


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("12-bit-declared.tif", {}),
        ("12-bit-declared.pgm", {}),
        ("12-bit-declared.pgm", {"sample_range": "0:4095"}),
        ("white-is-zero-16.tif", {}),
        ("12-bit-undeclared.png", {"sample_range": (0, 4095)}),
        ("float.tif", {"sample_range": "0:1"}),
    ],
)
def test_grey_images_with_more_than_8_bits(model, edge_case_directory, grey, name, options):
    assert_reads_as(model(edge_case_directory / name, **options), grey)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((n, {}) for n in ("gdal-3-bands-16.tif", "picture.jp2", "picture.ppm", "large-xmp.png")),
        ("gdal-5-bands.tif", {"bands": "3,2,1"}),
    ],
)
def test_other_colour_formats(model, edge_case_directory, colour, name, options):
    assert_reads_as(model(edge_case_directory / name, **options), colour)
    assert_reads_as(model((edge_case_directory / name).read_bytes(), **options), colour)
    assert read_upright_size(edge_case_directory / name) == (240, 320)


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("12-bit-undeclared.png", "192 to 3694.*--range"),
        ("12-bit-hot-pixel.png", "--range"),
        ("12-bit-nodata.tif", "--range"),
        ("float.tif", "--range"),
        ("gdal-5-bands.tif", "5 bands.*--bands"),
        ("three-pages.tif", r"3 images.*stream\(\)"),
        ("clean.mp4", r"a video.*stream\(\)"),
    ],
)
def test_an_ambiguous_file_is_refused_with_a_hint(model, edge_case_directory, name, hint):
    with pytest.raises(InputError, match=hint):
        model(edge_case_directory / name)


@pytest.mark.parametrize("variant", ["array", ".png", ".tif", ".jp2", ".ppm"])
def test_twelve_bits_of_colour_in_sixteen(model, colour, variant):
    def create_source(values):
        if variant == "array":
            return values
        cv2.imwrite(
            f"a{variant}",
            values,
            [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (variant == ".jp2"),
        )
        return f"a{variant}"

    assert_reads_as(model(create_source(colour * np.uint16(257))), colour)
    twelve_bit = colour.astype(np.uint16) * 16
    assert_reads_as(model(create_source(twelve_bit), sample_range=(0, 4080)), colour)
    twelve_bit[0, 0] = 65535  # A stuck pixel.
    with pytest.raises(InputError, match="--range"):
        model(create_source(twelve_bit))


def test_auto_takes_each_images_range_and_ignores_missing_data(model, grey):
    values = grey[..., 0] * np.float32(0.01) + 300
    expected = model(values, sample_range="auto")
    assert (expected.image.min(), expected.image.max()) == (0, 255)
    assert len(expected) >= 9
    values[:2] = -9999
    values[2] = np.nan
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, "-9999")])
    image = model("a.tif", sample_range="auto").image
    assert not image[:3].any()
    assert abs(image[3:].astype(int) - expected.image[3:]).max() <= 3


@pytest.mark.parametrize(
    "layout",
    [
        {"photometric": "rgb", "extrasamples": ["unspecified"]},
        MULTIBAND_LAYOUT | {"compression": "lzw"},
        MULTIBAND_LAYOUT | {"planarconfig": "separate"},
    ],
)
def test_a_fourth_band_can_be_chosen(model, colour, layout):
    values = np.dstack([colour[..., 0] // 2, colour])
    is_planar = layout.get("planarconfig") == "separate"
    tifffile.imwrite("a.tif", values.transpose(2, 0, 1) if is_planar else values, **layout)
    for source in ("a.tif", values):
        assert_reads_as(model(source, bands=(4, 3, 2)), colour)
        with pytest.raises(InputError, match="band 5, but it has 4"):
            model(source, bands=5)
    if layout["photometric"] != "rgb":
        with pytest.raises(InputError, match="--bands"):
            model("a.tif")


def test_each_page_is_a_frame(sample, edge_case_directory):
    sources = [edge_case_directory / "three-pages.tif", edge_case_directory / "clip.gif"]
    process = run_command("segrun", *sources, "--model", sample, "--json", "-o", "out", "--resume")
    frames = [(r["frame"], len(r["instances"]) >= 9) for r in parse_records(process.stdout)]
    assert frames == [(0, False), (1, True), (2, True), *((i, True) for i in range(4))]
    assert len(list(Path("out/overlay/three-pages.frames").iterdir())) == 3
    assert (
        "2 done before"
        in run_command("segrun", *sources, "--model", sample, "-o", "out", "--resume").stderr
    )


@pytest.mark.parametrize("suffix", ["png", "webp"])
def test_animations_are_frames_but_a_jpegs_preview_is_not(model, scene, suffix):
    first = Image.fromarray(scene)
    second = Image.fromarray(scene[::-1])
    for name in (f"a.{suffix}", "a.mpo"):
        first.save(name, save_all=True, append_images=[second])
    assert [result.frame for result in model.stream([f"a.{suffix}", "a.mpo"])] == [0, 1, None]


@pytest.mark.parametrize("variant", ["thumbnail first", "inside its thumbnail", "slide"])
def test_thumbnails_and_pyramid_levels_are_not_pages(model, colour, variant):
    full_size = colour[..., ::-1]
    thumbnail = full_size[::4, ::4]
    pages = {
        "thumbnail first": [(thumbnail, {"subfiletype": 1}), (full_size, {})],
        "inside its thumbnail": [(thumbnail, {"subfiletype": 1, "subifds": 1}), (full_size, {})],
        "slide": [
            (full_size, {"tile": (64, 64)}),
            (thumbnail, {}),
            (full_size[::2, ::2], {"tile": (64, 64)}),
        ],
    }
    with tifffile.TiffWriter("a.tif") as file:
        for pixels, options in pages[variant]:
            file.write(pixels, metadata=None, **options)
    assert_reads_as(model("a.tif"), colour)


def test_the_command_takes_a_range_and_its_dataset_holds_what_the_model_saw(sample, scene):
    cv2.imwrite("dim.png", scene // 3)
    run_command(
        "segrun", "dim.png", "--model", sample, "--range", "0:85", "--save", "yolo", "-o", "out"
    )
    assert abs(cv2.imread("out/yolo/images/dim.jpg").astype(int) - scene).mean() < 4


@pytest.mark.parametrize("layout", ["array", "bands", "pages"])
def test_a_model_with_seven_channels_gets_all_the_bands_in_order(layout):
    class RecordingSession(Session):
        device = "cpu"
        input = TensorSpec("images", np.float32, (1, 7, 64, 64))
        metadata: ClassVar = {"stride": "32", "segexport": '{"version": 1, "layout": "yolov5"}'}

        def execute(self, inputs):
            self.received = inputs["images"][0] * 255
            return {"output0": np.zeros((1, 1, 7)), "output1": np.zeros((1, 1, 16, 16))}

    model = Segmenter(session := RecordingSession())
    values = np.random.default_rng(0).integers(0, 256, (64, 64, 7), np.uint8)
    if layout == "pages":  # As ultralytics saves them.
        cv2.imwritemulti("a.tif", list(values.transpose(2, 0, 1)))
    else:
        tifffile.imwrite("a.tif", values, **MULTIBAND_LAYOUT)
    source = values if layout == "array" else "a.tif"
    assert model(source).plot().shape == (64, 64, 3)
    np.testing.assert_allclose(session.received, values.transpose(2, 0, 1), atol=1e-3)
    model(source, bands=range(7, 0, -1))
    np.testing.assert_allclose(session.received[::-1], values.transpose(2, 0, 1), atol=1e-3)
    with pytest.raises(InputError, match="takes 7 bands, and it has 3"):
        model(SCENE)


def test_an_image_from_a_pipe(sample, model):
    command = [BIN / "segrun", "/dev/stdin", "--model", sample, "--json"]
    [record] = parse_records(subprocess.check_output(command, input=SCENE.read_bytes()).decode())
    assert record["instances"] == model(SCENE).to_dict()["instances"]


def test_a_dark_16_bit_image_with_a_bright_object_is_read():
    values = np.full((400, 400), 3000, np.uint16)
    values[:20, :20] = 60_000
    assert np.array_equal(load_image(values)[..., 0], values >> 8)


@pytest.mark.parametrize("name", ["sparse.tif", "sparse-deflate.tif"])
def test_a_sparse_tiff_equals_its_complete_version(model, edge_case_directory, capfd, name):
    result = model(edge_case_directory / name)
    assert np.array_equal(result.image, load_image(edge_case_directory / "sparse-reference.tif"))
    assert len(result) == len(model(edge_case_directory / "sparse-reference.tif"))
    assert not capfd.readouterr().err


def test_a_webp_tiff_equals_gdals_pixels(edge_case_directory, capfd):
    with rasterio.open(edge_case_directory / "webp-cog.tif") as dataset:
        expected = dataset.read([3, 2, 1]).transpose(1, 2, 0)
    assert np.array_equal(load_image(edge_case_directory / "webp-cog.tif"), expected)
    assert not capfd.readouterr().err


def test_an_imagej_stack_with_one_header_has_all_its_frames(model, edge_case_directory):
    expected = tifffile.imread(edge_case_directory / "imagej-stack.tif")
    frames = [
        result.image[..., 0] for result in model.stream(edge_case_directory / "imagej-stack.tif")
    ]
    assert len(frames) == 3
    assert np.array_equal(frames, expected)


@pytest.mark.parametrize("imagej", [False, True])
def test_a_big_endian_16_bit_stack_with_one_header(imagej):
    values = np.random.default_rng(0).integers(0, 65536, (5, 8, 9), np.uint16)
    tifffile.imwrite("a.tif", values, imagej=imagej, truncate=True, byteorder=">")
    with open_pages("a.tif") as pages:
        assert np.array_equal([page.read().pixels[..., 0] for page in pages], values >> 8)


@pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
@pytest.mark.parametrize("has_imagecodecs", [True, False])
def test_pixels_under_a_tiff_mask_are_black(monkeypatch, has_imagecodecs):
    monkeypatch.setattr(tiff, "_has_imagecodecs", lambda: has_imagecodecs)
    is_visible = np.broadcast_to(np.arange(32) >= 16, (32, 32))
    with rasterio.open("a.tif", "w", "GTiff", 32, 32, 3, dtype="uint8", compress="lzw") as dataset:
        dataset.write(np.full((3, 32, 32), 200, np.uint8))
        dataset.write_mask(is_visible)
    assert np.array_equal(load_image("a.tif")[..., 0], is_visible * 200)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *((mode, "tiff_lzw") for mode in ("RGB", "RGBA", "L", "P", "I;16")),
        *(("RGB", name) for name in ("raw", "tiff_adobe_deflate", "packbits", "jpeg")),
        ("YCbCr", "jpeg"),
        ("1", "group4"),
    ],
)
def test_an_ordinary_tiff_gives_the_same_pixels_without_imagecodecs(
    monkeypatch, scene, mode, compression
):
    if mode == "I;16":
        pil_image = Image.fromarray(scene[..., 0] * np.uint16(257))
    else:
        pil_image = Image.fromarray(scene).convert(mode)
    pil_image.save("a.tif", compression=compression, tiffinfo={274: 6})
    expected = load_image("a.tif")
    monkeypatch.setattr(tiff, "_has_imagecodecs", lambda: False)
    assert expected.shape[:2] == scene.shape[1::-1]
    assert np.array_equal(load_image("a.tif"), expected)
