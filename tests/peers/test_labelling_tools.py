"""Our outputs for labelling tools, read by those tools' own code."""

import json
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import cv2
import numpy as np
import pytest

from benchmarks.peers import PEERS_BIN
from segrun import Result
from tests.support import SCENE, parse_records, run_command, write_boxes_graph

pytestmark = pytest.mark.peers

# Without their dependencies, which would bring a second OpenCV: these are the missing ones.
TOOLS = """
labelme==6.3.1 cmap==0.8.0 imgviz==2.1.0 loguru==0.8.0 tifffile==2026.3.3
pyqt5==5.15.13 pyqt5-qt5==5.15.19 pyqt5-sip==12.20.2
label-studio-sdk==2.1.6 appdirs==1.4.4 attrs==26.2.0 ijson==3.6.0
jsonschema==4.26.0 jsonschema-specifications==2025.9.1 lxml==6.2.1 pyjwt==2.16.0
referencing==0.37.0 rpds-py==2026.9.1 ujson==6.1.0 xmljson==0.2.1
"""
NAMES = ('nut & "bolt" <M6>', "Schraube groß", "螺母")


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tools")
    options = ["--no-deps", "--python", PEERS_BIN / "python", "--target", directory]
    run_command("uv", "pip", "install", *options, *TOOLS.split())
    return [directory]


@pytest.fixture(params=["sample", "edge cases"])
def results(request, sample):
    """The results, by image name, of a run that writes every labelling format to `out`."""
    Path("in").mkdir()
    shutil.copy(SCENE, "in/belt #1.jpg")
    cv2.imwrite("in/blank.png", np.zeros((480, 640, 3), np.uint8))
    if request.param == "edge cases":
        # Two parts, one of them with a hole, and a tiny one, with names that need escaping.
        logits = np.full((16, 16), -5.0)
        logits[2:9, 2:9] = 5
        logits[4:7, 4:7] = -5
        logits[9:12, 11:15] = 5
        logits[3, 13] = 0.7
        sample = write_boxes_graph(
            "a.onnx", [(0, 0, 64, 64), (0, 0, 40, 64), (40, 0, 64, 64)], logits, NAMES
        )
    output_formats = "json,labelme,label-studio,yolo"
    run_command("segrun", "in", "--model", sample, "-o", "out", "--save", output_formats)
    records = parse_records(Path("out/results.jsonl").read_text())
    by_name = {Path(record["source"]).stem: Result.from_dict(record) for record in records}
    assert any(ring.is_hole for mask in by_name["belt #1"].masks for ring in mask.polygons())
    return by_name


def assert_shapes_match(shapes, result, min_iou):
    """`shapes` are (instance index, class name, bool mask), one for each part."""
    assert {shape[:2] for shape in shapes} == set(enumerate(result.labels))
    for index, mask in enumerate(result.masks.dense()):
        drawn = np.any([pixels for instance, _, pixels in shapes if instance == index], 0)
        assert (drawn & mask).sum() / (drawn | mask).sum() > min_iou


LABELME_PROGRAM = """
import json, sys, numpy as np
from labelme import LabelFile, utils
file = LabelFile(sys.argv[1])
size = utils.img_data_to_arr(file.image_data).shape
np.save("parts", [utils.shape_to_mask(size, s["points"], s["shape_type"]) for s in file.shapes])
print(json.dumps([[s["group_id"], s["label"]] for s in file.shapes]))
"""


def test_labelme_draws_our_masks(peer, tools, results):
    for name, result in results.items():
        shape_labels = json.loads(peer(LABELME_PROGRAM, f"out/labelme/{name}.json", path=tools))
        parts = zip(shape_labels, np.load("parts.npy"), strict=True)
        assert_shapes_match([(*label, pixels) for label, pixels in parts], result, 0.97)


LABEL_STUDIO_PROGRAM = """
import json
from pathlib import Path
from label_studio_sdk.label_interface import LabelInterface
interface = LabelInterface(Path("out/label-studio/config.xml").read_text("utf-8"))
interface.validate()
tasks = json.loads(Path("out/label-studio/tasks.json").read_text())
predictions = [each for task in tasks for each in task["predictions"]]
errors = [interface.validate_prediction(each, return_errors=True) for each in predictions]
predictions[0]["result"][0]["value"]["polygonlabels"] = ["no such class"]
print(json.dumps([errors, interface.validate_prediction(predictions[0])]))
"""


def test_label_studio_accepts_our_predictions(peer, tools, results):
    errors, accepts_unknown_class = json.loads(peer(LABEL_STUDIO_PROGRAM, path=tools))
    assert errors == [[], []]
    assert not accepts_unknown_class

    for task in json.loads(Path("out/label-studio/tasks.json").read_text()):
        [path] = parse_qs(urlsplit(task["data"]["image"]).query)["d"]
        size = cv2.imread(f"out/label-studio/{path}").shape[:2]
        result = results[Path(path).stem]
        shapes = []
        for region in task["predictions"][0]["result"]:
            index = int(region["id"].split("-")[0])
            value = region["value"]
            assert region["score"] == result.confidence[index]
            ring = (np.multiply(value["points"], size[::-1]) / 100).astype(np.int32)
            pixels = cv2.fillPoly(np.zeros(size, np.uint8), [ring], 1)
            shapes.append((index, *value["polygonlabels"], pixels))
        assert_shapes_match(shapes, result, 0.97)


YOLO_IMPORTER_PROGRAM = """
from label_studio_sdk.converter.imports.yolo import convert_yolo_to_ls
convert_yolo_to_ls("out/yolo", "tasks.json")
"""


def test_label_studios_yolo_importer_reads_our_classes_but_no_outlines(peer, tools, results):
    peer(YOLO_IMPORTER_PROGRAM, path=tools)
    tasks = json.loads(Path("tasks.json").read_text())
    assert len(tasks) == len(results)
    for task in tasks:
        regions = task["annotations"][0]["result"]
        result = results["blank" if "blank" in task["data"]["image"] else "belt #1"]
        # It parses a polygon's first two points as a box, as docs/segrun.md warns.
        assert [each["value"]["rectanglelabels"][0] for each in regions] == result.labels


def test_segeval_scores_our_labelme_directory_near_100(sample):
    run_command("segrun", SCENE.parent, "--model", sample, "-o", "out", "--save", "labelme")
    scores = json.loads(
        run_command("segeval", "--model", sample, "--data", "out/labelme", "--json").stdout
    )
    assert scores["mask_ap"] > 0.98
