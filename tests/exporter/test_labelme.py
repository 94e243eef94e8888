import base64
import json
from pathlib import Path

import cv2
import numpy as np
import pytest

from segexport.errors import LabelError
from segexport.labels import read_labels
from segexport.labels.rasterize import rasterize_label
from segrun import Segmenter
from tests.exporter.evaluation_support import evaluate_to_json
from tests.support import write_boxes_graph

SQUARE = {"label": "nut", "points": [[2, 2], [11, 2], [11, 11], [2, 11]], "shape_type": "polygon"}


def write_labelme_file(name, *shapes, has_image=True, **fields):
    path = Path("set", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if has_image:
        cv2.imwrite(str(path), np.zeros((64, 64), np.uint8))
    document = {"shapes": shapes, "imagePath": path.name, "imageHeight": 64, "imageWidth": 64}
    path.with_suffix(".json").write_text(json.dumps(document | fields))


def test_polygons_groups_circles_and_masks():
    mask = np.tri(4, 5, dtype=np.uint8)
    encoded = base64.b64encode(cv2.imencode(".png", mask)[1]).decode()
    moved = SQUARE | {"points": np.add(SQUARE["points"], 20).tolist()}
    write_labelme_file(
        "a.png",
        SQUARE,
        SQUARE | {"group_id": 0},
        moved | {"group_id": 0},
        {"label": "ring", "shape_type": "circle", "points": [[30, 30], [36, 38]], "group_id": 0},
        {"label": "bit", "shape_type": "mask", "points": [[7.0, 9.0], [11, 12]], "mask": encoded},
    )
    dataset = read_labels(Path("set"))
    single, grouped, circle, pasted = (
        rasterize_label(label, 64, 64) > 0 for label in dataset.samples[0].labels
    )
    assert dataset.names == ["bit", "nut", "ring"]
    assert (single.sum(), grouped.sum()) == (100, 200)
    assert circle.sum() == pytest.approx(np.pi * 10.5**2, rel=0.02)
    assert circle[30, 20]
    assert pasted.sum() == mask.sum()
    assert (pasted[9:13, 7:12] == mask).all()


def test_files_are_paired_with_their_images_and_the_rest_is_counted():
    write_labelme_file("a.png", SQUARE, imagePath="b.png")
    write_labelme_file("day/c.png", imagePath="C:\\Users\\me\\c.png", imageHeight=None)
    write_labelme_file("gone.png", SQUARE, has_image=False)
    write_labelme_file("notes/x.png", SQUARE, SQUARE, has_image=False, imagePath="..\\d.png")
    write_labelme_file("out/e.png", SQUARE)
    for name in ("b.png", "d.png"):
        cv2.imwrite(f"set/{name}", np.zeros((64, 64), np.uint8))
    for name in ("other.json", "a.xcf", "out/.segrun-output"):
        Path("set", name).write_text("[]")
    dataset = read_labels(Path("set"))
    counts = {sample.path.name: len(sample.labels) for sample in dataset.samples}
    assert counts == {"a.png": 1, "b.png": 0, "c.png": 0, "d.png": 2}
    assert [path.name for path in dataset.unlabelled_images] == ["b.png"]
    assert [path.name for path in dataset.orphaned_label_files] == ["gone.json"]
    assert dataset.unsupported_files == {".json": 1, ".xcf": 1}


def test_segeval_scores_a_directory_whose_images_are_elsewhere():
    write_labelme_file("a.png", SQUARE, has_image=False)
    model = Segmenter(write_boxes_graph("a.onnx", [2, 2, 12, 12], np.ones((16, 16)), ["nut"]))
    with pytest.raises(LabelError, match="--images"):
        evaluate_to_json(model, Path("set"))
    Path("photos").mkdir()
    cv2.imwrite("photos/a.png", np.zeros((64, 64), np.uint8))
    report = evaluate_to_json(model, Path("set"), images=Path("photos"))
    assert report["mask_ap"] == report["box_ap"] == report["f1"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape_type": "spiral"}, "not a polygon"),
        ({"shape_type": "mask", "mask": "AAAA"}, "not a PNG"),
        ({"shape_type": "mask"}, "not a PNG"),
        ({"points": [[1, 2], [3, 4]]}, "needs 3 points"),
        ({"points": [[1, "x"]] * 3}, "must be numbers"),
        ({"points": [[1e30, 1]] * 3}, "not in pixels"),
        ({"label": None}, "no label"),
    ],
)
def test_a_bad_shape_is_reported_with_its_index(change, cause):
    write_labelme_file("a.png", SQUARE, SQUARE | change)
    with pytest.raises(LabelError, match=rf"a\.json: shapes\[1\].*{cause}"):
        read_labels(Path("set"))


@pytest.mark.parametrize(
    "change", [{"shape_type": "rectangle"}, {"shape_type": "point"}, {"points": [[99, 99]] * 3}]
)
def test_a_shape_without_a_mask_is_counted_and_skipped(change):
    write_labelme_file("a.png", SQUARE, SQUARE | change)
    dataset = read_labels(Path("set"))
    assert len(dataset.samples[0].labels) == 1
    assert dataset.labels_without_mask == [f"{Path('set/a.json')}, shapes[1]"]


def test_a_single_file_and_two_files_for_one_image_are_refused():
    write_labelme_file("a.png", SQUARE)
    with pytest.raises(LabelError, match="Give its directory"):
        read_labels(Path("set/a.json"))
    write_labelme_file("b.png", SQUARE, has_image=False, imagePath="a.png")
    with pytest.raises(LabelError, match="both label"):
        read_labels(Path("set"))
