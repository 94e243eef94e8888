"""Measurements against scikit-image, and GeoJSON against GDAL and shapely."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.features
import rasterio.warp
import shapely.geometry
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from skimage.measure import regionprops

from segrun import Mask, OptionError
from segrun.masks import runs
from segrun.outputs.geo import build_geometry
from segrun.sources.georeference import read_georeference
from tests.support import read_csv_rows, run_command, write_boxes_graph

NONEMPTY_BITMAPS = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)).filter(np.any)


def create_mask(pixels):
    return Mask(runs.from_pixels(pixels), (0, 0, *pixels.shape[::-1]), pixels.shape)


@given(NONEMPTY_BITMAPS)
def test_measurements_equal_scikit_images(pixels):
    actual = create_mask(pixels).measure()
    [reference] = regionprops(np.pad(pixels, 1).astype(int))
    expected = (
        reference.area,
        reference.perimeter_crofton,
        reference.axis_major_length,
        reference.axis_minor_length,
    )
    assert (actual.area, actual.perimeter, actual.major_axis, actual.minor_axis) == pytest.approx(
        expected, abs=1e-5
    )
    # scikit-image measures between the midpoints of pixel edges, not between their corners.
    assert actual.max_width == pytest.approx(reference.feret_diameter_max, abs=1)
    if actual.major_axis > actual.minor_axis + 0.01:
        assert np.sin(
            np.radians(actual.angle) + reference.orientation - np.pi / 2
        ) == pytest.approx(0, abs=1e-4)


def test_a_tilted_rectangle_and_pixels_that_are_not_square():
    corners = cv2.boxPoints(((300, 300), (400, 100), 30)).round().astype(np.int32)
    sizes = create_mask(cv2.fillPoly(np.zeros((600, 600), np.uint8), [corners], 1) > 0).measure(0.5)
    actual = sizes.area, sizes.perimeter, sizes.angle, sizes.max_width, sizes.min_width
    assert actual == pytest.approx((10_000, 500, 30, np.hypot(200, 50), 50), rel=0.03)
    oval = cv2.ellipse(np.zeros((600, 600), np.uint8), ((300, 300), (500, 250), 0), 1, -1) > 0
    disc = create_mask(oval).measure(np.diag([1, 2]))
    actual = disc.perimeter / np.pi, disc.minor_axis, disc.major_axis, disc.min_width
    assert actual == pytest.approx([500] * 4, rel=0.02)


@given(NONEMPTY_BITMAPS)
def test_polygons_are_valid_and_cover_just_the_masks_pixels(pixels):
    shape = shapely.geometry.shape(build_geometry(create_mask(pixels), None))
    assert shape.is_valid
    assert shape.area == pixels.sum()
    assert np.array_equal(rasterio.features.rasterize([shape], pixels.shape), pixels)
    for part in getattr(shape, "geoms", [shape]):
        assert part.exterior.is_ccw
        assert not any(hole.is_ccw for hole in part.interiors)


@pytest.mark.parametrize(
    ("crs", "transform", "area"),
    [
        ("EPSG:32633", (0.5, 0, 500_000, 0, -0.5, 6_650_000), 150),
        # At 60 degrees north, where Web Mercator doubles lengths and a degree east is halved.
        ("EPSG:3857", (0.5, 0, 0, 0, -0.5, 8_399_738), 37.6),
        ("EPSG:4326", (1e-5, 0, 15, 0, -1e-5, 60), 600 * 0.558 * 1.114),
    ],
)
def test_a_geotiff_gives_polygons_in_degrees_and_sizes_in_metres(crs, transform, area):
    transform = rasterio.Affine(*transform)
    with rasterio.open("a.tif", "w", "GTiff", 64, 64, 3, crs, transform, "uint8") as file:
        file.write(np.zeros((3, 64, 64), np.uint8))
    model = write_boxes_graph("a.onnx", [10, 20, 30, 50], np.ones((16, 16)))
    run_command("segrun", "a.tif", "--model", model, "--save", "geojson,csv", "-o", "out")
    [feature] = json.loads(Path("out/geojson/a.geojson").read_text())["features"]
    projected = rasterio.warp.transform_geom("EPSG:4326", crs, feature["geometry"])
    rasterized = rasterio.features.rasterize([projected], (64, 64), transform=transform)
    assert rasterized.sum() == rasterized[20:50, 10:30].sum() == 600
    [row] = read_csv_rows("out/results.csv")
    assert (row["unit"], row["area"], feature["properties"]["unit"]) == ("m", "600", "m")
    assert float(row["real_area"]) == feature["properties"]["area"] == pytest.approx(area, rel=3e-3)


def test_other_images_are_in_pixels_or_in_the_given_unit():
    cv2.imwrite("a.png", np.zeros((64, 64), np.uint8))
    model = write_boxes_graph("a.onnx", [10, 10, 50, 20], np.ones((16, 16)))
    # A GIS leaves this beside any image that it has opened.
    Path("a.png.aux.xml").write_text("<PAMDataset><Metadata/></PAMDataset>")
    flags = ["--save", "geojson,csv", "--pixel-size", 0.5, "-o", "out"]
    run_command("segrun", "a.png", "--model", model, *flags)
    [feature] = json.loads(Path("out/geojson/a.geojson").read_text())["features"]
    assert shapely.geometry.shape(feature["geometry"]).equals(shapely.box(10, 10, 50, 20))
    assert feature["properties"]["classification"]["name"] == "thing"
    [row] = read_csv_rows("out/results.csv")
    assert [row[key] for key in ("area", "real_area", "min_width", "angle")] == [
        "400",
        "100.0",
        "5.0",
        "0.0",
    ]


@pytest.mark.parametrize("pixel_size", [(0.2, 0.3), 0, -1, np.nan, "wide", None, np.ones((2, 2))])
def test_an_invalid_pixel_size_is_refused(pixel_size):
    with pytest.raises(OptionError, match="pixel_size must be"):
        create_mask(np.ones((2, 2), bool)).measure(pixel_size)


def read_shapes(path):
    features = json.loads(Path(path).read_text())["features"]
    return [shapely.geometry.shape(feature["geometry"]) for feature in features]


@pytest.mark.parametrize("name", ["world-file.tif", "georeferenced.jp2", "aux.jpg", "prj.PNG"])
def test_world_files_and_jpeg_2000_boxes_are_georeferences(sample, edge_case_directory, name):
    path = edge_case_directory / name
    if not path.exists():
        path = Path(name)
        cv2.imwrite(name, cv2.imread(str(edge_case_directory / "clean.png")))
        shutil.copy(edge_case_directory / "world-file.tfw", "aux.jgw")
        shutil.copy(edge_case_directory / "world-file.tif.aux.xml", "aux.jpg.aux.xml")
        shutil.copy(edge_case_directory / "world-file.tfw", "prj.PGW")
        Path("prj.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI"))
    run_command("segrun", path, "--model", sample, "--save", "geojson,csv", "-o", "out")
    shapes = read_shapes(f"out/geojson/{path.stem}.geojson")
    assert len(shapes) >= 9
    for shape in shapes:
        assert shape.centroid.coords[0] == pytest.approx((15.000, 52.350), abs=1e-3)
    assert {row["unit"] for row in read_csv_rows("out/results.csv")} == {"m"}


def test_a_world_file_without_a_coordinate_system_is_refused(sample, edge_case_directory):
    shutil.copy(edge_case_directory / "clean.png", "a.png")
    shutil.copy(edge_case_directory / "world-file.tfw", "a.pgw")
    process = run_command("segrun", "a.png", "--model", sample, "--save", "geojson", status=1)
    assert "no coordinate system" in process.stderr


def test_a_polygon_is_cut_at_the_antimeridian(edge_case_directory):
    georeference = read_georeference(str(edge_case_directory / "antimeridian.tif"))
    pixels = np.ones((240, 320), bool)
    pixels[50:100, 10:310] = False
    geometry = build_geometry(create_mask(pixels), georeference)
    shape = shapely.geometry.shape(geometry)
    assert shape.is_valid
    assert shape.bounds[::2] == (-180, 180)
    assert [part.bounds[2] - part.bounds[0] < 0.01 for part in shape.geoms] == [True, True]
    projected = rasterio.warp.transform_geom("EPSG:4326", georeference.crs, geometry)
    assert shapely.geometry.shape(projected).area == pytest.approx(4 * pixels.sum(), rel=1e-4)


def test_longitudes_over_180_are_wrapped(sample, edge_case_directory):
    path = edge_case_directory / "longitude-200.tif"
    run_command("segrun", path, "--model", sample, "--save", "geojson", "-o", "out")
    shapes = read_shapes("out/geojson/longitude-200.geojson")
    assert len(shapes) >= 9
    for shape in shapes:
        assert shape.centroid.coords[0] == pytest.approx((-160, 20), abs=0.01)


def test_an_image_off_the_earth_fails_alone(sample, edge_case_directory):
    sources = [edge_case_directory / "off-the-earth.tif", edge_case_directory / "world-file.tif"]
    flags = ["--model", sample, "--save", "geojson", "-o", "out"]
    assert "off the earth" in run_command("segrun", *sources, *flags, status=1).stderr
    assert [path.name for path in Path("out/geojson").glob("*.geojson")] == ["world-file.geojson"]
