import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from samples.make_scenes import write_dataset
from segexport.labels import read_labels
from segrun import Segmenter
from tests.exporter.evaluation_support import run_segeval
from tests.support import SAMPLE, SCENE, run_command, write_boxes_graph

AP_KEYS = ("mask_ap", "mask_ap50", "box_ap", "box_ap50")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 12, seed=77)


def test_the_sample_scores_on_unseen_scenes_without_torch(sample, scenes):
    program = (
        "import sys; sys.modules['torch'] = None; from segexport.evaluate.cli import main; main()"
    )
    table = run_command(
        "python", "-c", program, "--engine", sample, "--data", scenes
    ).stdout.splitlines()
    assert [line.split()[0] for line in table[1:5]] == ["bolt", "nut", "washer", "all"]
    assert float(table[4].split()[3]) >= 90
    assert "ms per image" in table[5]


def test_both_label_formats_give_equal_scores(sample, scenes):
    dataset = read_labels(scenes)
    samples = list(enumerate(dataset.samples))
    document = {
        "categories": [
            {"id": name, "name": name.title()} for name in [*reversed(dataset.names), "cat"]
        ],
        "images": [
            {"id": index, "file_name": scene.path.name, "width": 640, "height": 480}
            for index, scene in samples
        ],
        "annotations": [
            {"image_id": index, "category_id": label.name, "segmentation": label.segmentation}
            for index, scene in samples
            for label in scene.labels
        ],
    }
    Path("coco.json").write_text(json.dumps(document))
    as_coco = run_segeval(
        "--engine", sample, "--data", "coco.json", "--images", scenes.parent / "images"
    )
    as_yolo = run_segeval("--engine", sample, "--data", scenes)
    assert [as_coco[key] for key in AP_KEYS] == pytest.approx([as_yolo[key] for key in AP_KEYS])


@pytest.mark.slow
def test_ap_equals_pycocotools_on_real_labels(data, real):
    labels = data / "coco-val/instances.json"
    path = real("yolov5n-seg")
    report = run_segeval("--engine", path, "--data", labels, "--imgsz", 256)
    ground_truth = COCO(labels)
    model = Segmenter(path, imgsz=256)
    category_ids = {category["name"]: key for key, category in ground_truth.cats.items()}
    detections = []
    for key, image in ground_truth.imgs.items():
        result = model(
            data / "coco-val/images" / image["file_name"], conf=0.001, iou=0.6, max_det=300
        )
        for instance in result.to_dict()["instances"]:
            x1, y1, x2, y2 = instance["box"]
            shapes = {"segmentation": instance["rle"], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            detections.append(
                {
                    "image_id": key,
                    "category_id": category_ids[instance["name"]],
                    "score": instance["confidence"],
                }
                | shapes
            )
    for prefix, iou_type in (("mask", "segm"), ("box", "bbox")):
        reference = COCOeval(ground_truth, ground_truth.loadRes(detections), iou_type)
        for step in (reference.evaluate, reference.accumulate, reference.summarize):
            step()
        assert reference.stats[0] > 0.05
        assert [report[f"{prefix}_ap"], report[f"{prefix}_ap50"]] == pytest.approx(
            reference.stats[:2], abs=5e-4
        )


def test_an_export_is_the_same_as_its_checkpoint(sample, scenes):
    report = run_segeval("--engine", sample, "--against", SAMPLE, "--data", scenes)
    against = report["against"]
    assert against["same"] > 80
    assert against["drifted"] == against["missing"] == against["new"] == 0
    assert against["mask_ap"] == pytest.approx(report["mask_ap"], abs=1e-3)


def test_the_page_is_self_contained_and_keeps_names_as_text(sample, model):
    Path("in").mkdir()
    shutil.copy(SCENE, "in/<b>.jpg")
    other = write_boxes_graph("<i>.onnx", [5, 20, 30, 40], np.ones((16, 16)))
    against = run_segeval("--engine", other, "--against", sample, "--images", "in")["against"]
    assert (against["missing"], against["new"]) == (len(model(SCENE)), 1)
    page = Path(against["page"]).read_text()
    assert page.count('src="data:image/jpeg') == page.count("src=") == 2
    assert "&lt;b&gt;.jpg" in page
    assert "<i>" not in page


def test_a_model_that_finds_nothing_scores_zero_and_other_classes_are_refused(scenes):
    empty_model = write_boxes_graph("empty.onnx", [], np.ones((16, 16)), ["nut"])
    report = run_segeval("--engine", empty_model, "--data", scenes)
    assert (report["mask_ap"], report["unscored_classes"]) == (0, ["bolt", "washer"])
    other = write_boxes_graph("other.onnx", [], np.ones((16, 16)))
    assert (
        "matched by name"
        in run_command("segeval", "--engine", other, "--data", scenes, status=1).stderr
    )
