"""The polygons that LabelMe and Label Studio get."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from segrun import Result
from segrun.outputs.label_polygons import extract_label_polygons
from tests.support import SCENE, run_command


def trace_polygons(pixels, tolerance):
    height, width = pixels.shape
    rle = coco_mask.encode(np.asfortranarray(pixels))
    instance = {"class_id": 0, "name": "a", "confidence": 1, "box": [0, 0, width, height]}
    record = {"source": "a", "frame": None, "width": width, "height": height}
    instance["rle"] = rle | {"counts": rle["counts"].decode()}
    result = Result.from_dict(record | {"instances": [instance]})
    return [polygon.points for polygon in extract_label_polygons(result, tolerance)]


def compute_iou(polygons, pixels):
    filled = np.zeros_like(pixels)
    for points in polygons:
        cv2.fillPoly(filled, [points.astype(np.int32)], 1)
    return (filled & pixels).sum() / (filled | pixels).sum()


@given(seed=st.integers(0, 2**32), sigma=st.floats(0.5, 12), density=st.floats(0.02, 0.98))
def test_any_mask_keeps_its_iou(seed, sigma, density):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).random((60, 80)), (0, 0), sigma)
    pixels = (noise > np.quantile(noise, 1 - density)).astype(np.uint8)
    assert compute_iou(trace_polygons(pixels, None), pixels) >= 0.97
    # The cut that joins a hole to its outline can cross unset pixels.
    assert compute_iou(trace_polygons(pixels, 0), pixels) >= 0.99


def test_specks_are_dropped_and_real_parts_and_holes_stay():
    pixels = cv2.circle(np.zeros((300, 400), np.uint8), (150, 150), 100, 1, -1)
    pixels[130:170, 130:170] = 0
    pixels[100:140, 300:340] = 1
    pixels[100, 150] = 0
    pixels[5:7, 5:7] = pixels[280, 380] = 1
    exact = trace_polygons(pixels, 0)
    assert len(exact) == 4
    disc, square = trace_polygons(pixels, None)
    assert len(disc) < 30 < 300 < len(exact[0])
    assert sorted(square.tolist()) == [[300, 100], [300, 139], [339, 100], [339, 139]]
    assert cv2.pointPolygonTest(disc.astype(np.int32), (150, 150), measureDist=False) < 0
    assert len(trace_polygons(pixels, 20)[0]) < len(disc)


def test_simplify_reaches_both_tools_and_is_part_of_the_run(sample):
    command = ["segrun", SCENE, "--model", sample, "--save", "labelme,label-studio"]
    point_counts = []
    for name, flags in {"exact": ["--simplify", 0], "default": []}.items():
        run_command(*command, "-o", name, *flags)
        shapes = json.loads(Path(name, "labelme/belt-1.json").read_text())["shapes"]
        [task] = json.loads(Path(name, "label-studio/tasks.json").read_text())
        counts = [len(shape["points"]) for shape in shapes]
        assert counts == [len(each["value"]["points"]) for each in task["predictions"][0]["result"]]
        point_counts.append(sum(counts))
    assert point_counts[1] < point_counts[0] / 3
    run_command(*command, "-o", "exact", "--resume", "--simplify", 0)
    assert "simplify exact" in run_command(*command, "-o", "exact", "--resume", status=2).stderr


@pytest.mark.parametrize("flags", [[1], [-1, "--save", "labelme"], ["nan", "--save", "labelme"]])
def test_an_unusable_tolerance_is_refused(sample, flags):
    completed = run_command("segrun", SCENE, "--model", sample, "--simplify", *flags, status=2)
    assert "--simplify" in completed.stderr
