"""`roi`, `ignore`, `min_area`, zone occupancy, and the regions file."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import assume, given
from hypothesis import strategies as st

from segrun import InputError, OptionError, Segmenter
from segrun.masks import runs
from segrun.masks.intervals import PixelSet, RunGroups, rasterize_polygon
from segrun.options import parse_options, read_config, write_config
from segrun.options.regions import parse_polygon
from tests.support import SCENE, parse_records, run_command, write_video

COORDINATES = st.integers(-5, 25)
POINTS = st.lists(st.tuples(COORDINATES, COORDINATES), min_size=3, max_size=7, unique=True)


def write_regions_file(path, *shapes, size=(480, 640)):
    keys = ("label", "shape_type", "points")
    document = {"shapes": [dict(zip(keys, shape, strict=True)) for shape in shapes]}
    document |= {"imageHeight": size[0], "imageWidth": size[1]}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(document))
    return path


@given(points=POINTS)
def test_polygons_agree_with_shapely(points):
    reference = shapely.Polygon(points)
    if not reference.is_valid:
        return
    assume(reference.area >= 1)
    pixels = runs.to_pixels(
        rasterize_polygon(parse_polygon(points), (0, 0, 20, 18)), (0, 0, 20, 18)
    )
    y, x = np.mgrid[:18, :20] + 0.5
    is_unambiguous = shapely.distance(reference.exterior, shapely.points(x, y)) > 1e-9
    assert (pixels == shapely.contains_xy(reference, x, y))[is_unambiguous].all()


@given(seed=st.integers(0, 1000), count=st.integers(0, 4))
def test_intervals_agree_with_dense_masks(seed, count):
    rng = np.random.default_rng(seed)
    masks = rng.random((count, 6, 7)) < rng.random((count, 1, 1))
    zones = np.array([rng.random((6, 7)) < 0.5, np.zeros((6, 7), bool), np.ones((6, 7), bool)])
    union = PixelSet(RunGroups([runs.from_pixels(mask) for mask in masks], 6).intervals)
    fractions = RunGroups([runs.from_pixels(zone) for zone in zones], 6).compute_fractions_in(union)
    expected = (zones & masks.any(axis=0)).sum(axis=(1, 2)) / zones.sum(axis=(1, 2)).clip(1)
    np.testing.assert_allclose(fractions, expected)


@pytest.mark.parametrize("options", [{}, {"tile": 256}])
def test_a_roi_gives_the_result_of_the_crop_in_source_pixels(model, scene, options):
    expected = model(scene[60:400, 100:540], **options)
    result = model(scene, roi=[(540, 400), (100, 60)], **options)
    assert len(result) == len(expected) > 2
    np.testing.assert_allclose(result.xyxy, expected.xyxy + np.array([100, 60, 100, 60]), atol=1e-3)
    np.testing.assert_array_equal(result.masks.dense()[:, 60:400, 100:540], expected.masks.dense())
    np.testing.assert_array_equal(result.area, expected.area)
    np.testing.assert_array_equal(
        result.masks[0].probabilities(), expected.masks[0].probabilities()
    )
    np.testing.assert_array_equal(result.image, scene)


def test_the_model_sees_nothing_outside_a_polygon(model, scene):
    triangle = [(0, 0), (640, 0), (0, 480)]
    altered = cv2.fillPoly(scene.copy(), [np.array([(640, 3), (640, 480), (3, 480)])], (0, 0, 255))
    result = model(scene, roi=triangle)
    assert 0 < len(result) < len(model(scene))
    assert result.to_dict() == model(altered, roi=triangle).to_dict()


def test_ignore_and_min_area_drop_instances(model, scene):
    full = model(scene)
    is_mostly_ignored = full.masks.dense()[:, :, :320].sum(axis=(1, 2)) > full.area / 2
    assert 0 < is_mostly_ignored.sum() < len(full)
    result = model(scene, ignore=["0,0,200,480", [(150, 0), (320, 480)]])
    assert result.to_dict() == full[~is_mostly_ignored].to_dict()
    median_area = np.sort(full.area)[len(full) // 2]
    result = model(scene, min_area=median_area)
    assert result.to_dict() == full[full.area >= median_area].to_dict()


def test_zones_have_the_count_and_the_coverage_of_the_masks(model, scene):
    result = model(scene, zones={"left": "-50,0,320,480"})
    count = sum(mask.centroid[0] < 320 for mask in result.masks)
    coverage = result.masks.dense().any(axis=0)[:, :320].mean()
    assert result.zones == {"left": {"count": count, "coverage": round(coverage, 4)}}
    np.testing.assert_array_equal(result.plot(regions=False), model(scene).plot())
    assert (result.plot()[240, 320] == (255, 230, 0)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"zones": {"dock": "0,0,9,9,9,0,0,9"}}, r"zone 'dock' crosses itself.*\(0, 0\)"),
        ({"ignore": ["0,0,9,9", "0,0,9,9,9,0,0,9"]}, "ignore region 2 crosses itself"),
        ({"roi": "0,0,5,5,9,9"}, "roi has an area of less"),
        ({"roi": "0,0,9"}, "roi must be two or more points"),
        ({"roi": "0,0,9,nan"}, "roi must be two or more points"),
        ({"roi": np.zeros((1001, 2))}, "The limit is 1000"),
        ({"zones": ["0,0,9,9"]}, "needs a name"),
        ({"zones": ["a=0,0,9,9", "a=0,0,5,5"]}, "Two zones are named 'a'"),
        ({"lines": {"gate": "5,5,5,5"}}, "line 'gate' must have two different points"),
        ({"regions": "absent.json"}, "Cannot read absent.json"),
        ({"regions": SCENE}, "not a LabelMe file"),
    ],
)
def test_invalid_regions_are_refused_by_name(options, message):
    with pytest.raises(OptionError, match=message):
        parse_options(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roi": "640,0,700,50"}, "roi lies outside the 640x480 image"),
        ({"ignore": ["0,-9,9,0"]}, "ignore region 1 lies outside"),
        ({"zones": {"dock": "0,0,9,9"}, "roi": "9,9,99,99"}, "zone 'dock' lies outside the roi"),
        ({"lines": {"gate": "0,500,640,500"}}, "line 'gate' lies outside"),
    ],
)
def test_a_region_outside_the_image_is_refused_by_name(model, scene, options, message):
    with pytest.raises(InputError, match=message):
        list(model.stream(SCENE, **options))
    with pytest.raises(OptionError, match=message):
        list(model.stream(write_video("clip.mp4", [scene] * 2), **options))


def test_a_regions_file_equals_the_options(model, sample, scene):
    path = write_regions_file(
        "site/regions.json",
        ("ROI", "rectangle", [[600, 450], [20, 10]]),
        ("ignore", "polygon", [[0, 0], [300, 0], [300, 0], [0, 300], [0, 0]]),
        ("dock", "rectangle", [[300, 0], [640, 480]]),
        ("gate", "line", [[0, 200], [640, 200]]),
    )
    options = {"roi": "20,10,600,450", "ignore": ["0,0,300,0,0,300"], "zones": "dock=300,0,640,480"}
    write_config("site/segrun.toml", {"model": sample, "regions": path})
    Path("site").rename("moved")
    assert read_config("moved/segrun.toml")["regions"].lines == (("gate", ((0, 200), (640, 200))),)
    with Segmenter.from_config("moved/segrun.toml") as configured:
        assert configured(scene).to_dict() == model(scene, **options).to_dict()
        last = list(configured.stream([scene] * 2))[-1]
        assert {event.type for event in last.events} == {"zone_exit", "track_end"}
        with pytest.raises(InputError, match="drawn on an image of 640x480"):
            configured(scene[:470])
    with pytest.raises(OptionError, match="lines is for the frames of a video"):
        model(scene, regions="moved/regions.json")
    stderr = run_command("segeval", "--regions", "moved/regions.json", status=2).stderr
    assert "has a line" in stderr


def test_a_circle_is_a_zone_and_a_point_is_refused():
    path = write_regions_file("circle.json", ("dial", "circle", [[50, 50], [50, 90]]))
    [(_, polygon)] = parse_options(regions=path)["regions"].zones
    assert shapely.Polygon(polygon).area == pytest.approx(np.pi * 40**2, rel=0.01)
    with pytest.raises(OptionError, match=r"point\.json: the shape 'tip' cannot be of type point"):
        parse_options(regions=write_regions_file("point.json", ("tip", "point", [[5, 5]])))


def test_the_flags_equal_the_keywords(model, sample):
    flags = ["--roi", "0,0,600,450", "--ignore", "0,0,99,99", "--ignore", "99,99,200,200"]
    flags += ["--min-area", "500", "--zone", "a=0,0,300,300"]
    [record] = parse_records(
        run_command("segrun", SCENE, "--model", sample, "--json", *flags).stdout
    )
    ignore = [(0, 0, 99, 99), (99, 99, 200, 200)]
    zones = {"a": (0, 0, 300, 300)}
    expected = model(SCENE, roi=(0, 0, 600, 450), ignore=ignore, min_area=500, zones=zones)
    assert record == expected.to_dict()
