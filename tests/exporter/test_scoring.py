"""What segeval scores and compares, on graphs whose instances are known."""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from segexport.errors import LabelError
from segexport.evaluate.classes import match_classes
from segexport.evaluate.json_report import serialize_report
from segexport.evaluate.run import evaluate_model
from segexport.labels import Dataset, Label, Sample
from segrun import InputError, Segmenter
from tests.exporter.evaluation_support import (
    BLANK_IMAGE,
    GRID_BOXES,
    create_box_model,
    evaluate_to_json,
    write_labels_from_model,
)
from tests.support import SCENE, run_command


def test_max_det_scores_every_instance_of_a_crowded_image():
    model = create_box_model(GRID_BOXES)
    report = evaluate_to_json(model, write_labels_from_model(model), max_det=1000)
    assert (report["instances"], report["labels_over_limit"]) == (198, 0)
    assert (report["mask_ap"], report["box_ap"]) == pytest.approx((1, 1))
    assert evaluate_to_json(model, Path("labels.json"), max_det=150)["labels_over_limit"] == 48


def test_by_default_a_crowded_image_scores_as_in_pycocotools_and_the_warning_names_the_option():
    labels = write_labels_from_model(create_box_model(GRID_BOXES))
    process = run_command("segeval", "--engine", "model.onnx", "--data", labels, "--json")
    reference = COCOeval(COCO(labels), COCO(labels), "segm")
    for step in (reference.evaluate, reference.accumulate, reference.summarize):
        step()
    assert json.loads(process.stdout)["mask_ap"] == pytest.approx(reference.stats[0])
    assert "98 labels count as missed" in process.stderr
    assert "--max-det 300" in process.stderr


def test_a_comparison_counts_the_images_that_were_truncated():
    model = create_box_model(GRID_BOXES)
    cv2.imwrite("a.png", BLANK_IMAGE)
    for max_det, expected in ((150, (150, 1)), (None, (198, 0))):
        against = evaluate_to_json(model, reference=model, images=Path("a.png"), max_det=max_det)[
            "against"
        ]
        assert (against["same"], against["images_cut_off"]) == expected


def test_a_change_of_class_is_one_change():
    reference = create_box_model(GRID_BOXES[:3], ["a", "b"])
    model = create_box_model(GRID_BOXES[:2], ["a"], "other.onnx")
    cv2.imwrite("a.png", BLANK_IMAGE)
    Path("notes.txt").touch()
    evaluation = evaluate_model(model, reference, None, Path(), {})
    report = serialize_report(evaluation)
    counts = [report["against"][key] for key in ("same", "reclassed", "missing", "new")]
    assert counts == [1, 1, 1, 0]
    assert report["unread_files"] == 3
    assert evaluation.comparison.review.confusion == {("a", "a"): 1, ("b", "a"): 1, ("a", None): 1}


def test_predictions_of_a_listed_class_without_labels_are_false():
    labels = write_labels_from_model(create_box_model(GRID_BOXES[:1], ["a", "b"]))
    report = evaluate_to_json(
        create_box_model(GRID_BOXES[:3], ["b", "c", "a"], "other.onnx"), labels, conf=0.1
    )
    assert report["errors"]["wrong_class"] == report["unscored_instances"] == 1
    assert report["errors"]["false"] == 1
    assert list(report["classes"]) == ["a"]


def test_the_results_are_printed_even_if_the_page_cannot_be_written():
    labels = write_labels_from_model(create_box_model(GRID_BOXES[:2]))
    options = "--model", "model.onnx", "--data", labels, "--json", "--page"
    process = run_command("segeval", *options, "a.png/page.html", status=1)
    assert json.loads(process.stdout)["f1"] == 1
    assert "a.png" in process.stderr
    assert "must name an .html" in run_command("segeval", *options, labels, status=2).stderr


def test_imgsz_leaves_the_reference_at_its_own_size(sample):
    options = "--engine", sample, "--against", sample, "--images", SCENE, "--imgsz", 128
    model_line, reference_line, verdicts, _ = run_command("segeval", *options).stdout.splitlines()
    assert "size 128x128" in model_line
    assert "size 320x320" in reference_line
    assert " 0 drifted" not in verdicts
    assert "at size 320x320" in Path("segeval.html").read_text()


@pytest.mark.parametrize(
    ("names", "matched_by", "classes", "message"),
    [
        (["item"], "single class", ["item"], "every label counts as it: bolt, nut"),
        (["class0", "class1"], "number", ["bolt", "nut"], "by number: 0 = nut, 1 = bolt"),
    ],
)
def test_a_model_without_the_labels_names_is_scored_saying_how(names, matched_by, classes, message):
    labels = write_labels_from_model(create_box_model(GRID_BOXES[:6], ["nut", "bolt"]))
    create_box_model(GRID_BOXES[:6], names)
    process = run_command("segeval", "--engine", "model.onnx", "--data", labels, "--json")
    report = json.loads(process.stdout)
    assert (report["mask_ap"], report["instances"]) == pytest.approx((1, 6))
    assert (report["classes_matched_by"], list(report["classes"])) == (matched_by, classes)
    assert message in process.stderr


def test_an_export_stripped_of_its_names_scores_and_compares_as_the_original(sample, model):
    stripped = onnx.load(sample)
    del stripped.metadata_props[:]
    onnx.save(stripped, "stripped.onnx")
    run_command("segrun", SCENE, "--engine", sample, "-o", "out", "--save", "yolo")
    other = Segmenter("stripped.onnx", imgsz=model.imgsz)
    report = evaluate_to_json(other, Path("out/yolo"), reference=model)
    against = report["against"]
    assert report["mask_ap"] == against["mask_ap"] > 0.8
    assert against["same"] > 5
    assert against["missing"] == against["new"] == 0


def create_dataset(names, labelled=None, **fields):
    labels = [Label(name, []) for name in labelled or names]
    return Dataset(names, [Sample(Path(), 1, 1, labels)], **fields)


@pytest.mark.parametrize(
    ("dataset", "names", "expected"),
    [
        (create_dataset(["Caf\xe9", "b"]), ["x", "cafe\u0301 "], {1: "Caf\xe9"}),
        (create_dataset(["A", "a", "B"]), ["a", "A", "b"], {0: "a", 1: "A", 2: "B"}),
        (create_dataset(["hex\xa0nut", "b"]), ["b", "hex nut"], {0: "b", 1: "hex\xa0nut"}),
        (create_dataset(["1", "0"]), ["0", "1"], {0: "0", 1: "1"}),
        (create_dataset(["1", "2"], ["1"]), ["0", "1"], {0: "1", 1: "2"}),
        (create_dataset(["item", "box"]), ["item"], {0: "item"}),
        (create_dataset(["crack"]), ["defect"], {0: "defect"}),
        (create_dataset(["a", "b"], ["b"]), ["0", "1"], {0: "a", 1: "b"}),
        (create_dataset(["a", "b"]), [], {0: "a", 1: "b"}),
        (create_dataset(["class0", "class1"]), ["a", "b"], {0: "class0", 1: "class1"}),
        (
            create_dataset(["all", "a", "b"], ["a"], supercategories={"all"}),
            ["0", "1"],
            {0: "a", 1: "b"},
        ),
    ],
)
def test_class_ids_map_to_label_names(dataset, names, expected):
    assert match_classes(dataset, dict(enumerate(names))).by_class_id == expected


def test_ids_with_gaps_map_to_the_labels_in_order():
    names = {1: "bolt", 4: "nut"}
    assert match_classes(create_dataset(["0", "1"]), names).by_class_id == {1: "0", 4: "1"}
    assert match_classes(create_dataset(["nut", "bolt"]), names).by_class_id == names


def test_classes_are_not_matched_by_number_when_the_counts_differ():
    with pytest.raises(LabelError, match="the model has 2 and the labels have 3"):
        match_classes(create_dataset(["a", "b", "c"]), {0: "class0", 1: "class1"})


def test_a_directory_without_labels_is_not_ignored_beside_images():
    model = create_box_model(GRID_BOXES[:1])
    with pytest.raises(LabelError, match="neither"):
        evaluate_to_json(model, Path(), reference=model, images=SCENE)


def write_yolo_labels(*names):
    """A YOLO dataset with one label on each of these images, which the caller writes."""
    Path("data.yaml").write_text("val: .\nnames: [thing]")
    for name in names:
        Path(name).with_suffix(".txt").write_text("0 0 0 0.03125 0 0.03125 0.03125 0 0.03125")
    return Path("data.yaml")


@pytest.mark.parametrize("name", ["first.tif", "last.tif"])
def test_a_labelled_image_of_several_pages_is_refused(name):
    cv2.imwritemulti(name, [BLANK_IMAGE] * 2)
    cv2.imwrite("k.png", BLANK_IMAGE)
    with pytest.raises(LabelError, match=f"{name} has several pages"):
        evaluate_to_json(create_box_model(GRID_BOXES[:1]), write_yolo_labels(name, "k.png"))


def test_the_range_of_samples_reaches_the_model():
    cv2.imwrite("a.tif", np.full((256, 256), 7.5, np.float32))
    model = create_box_model(GRID_BOXES[:1])
    labels = write_yolo_labels("a.tif")
    with pytest.raises(InputError, match="range"):
        evaluate_to_json(model, labels)
    assert evaluate_to_json(model, labels, sample_range="0:10")["mask_ap"] == pytest.approx(1)


MANY_CLASSES_PROGRAM = """
from pathlib import Path
from segexport.evaluate.classes import match_classes
from segexport.evaluate.scoring import Scorer
from segexport.evaluate.thresholds import ScoreFloor
from segexport.labels import Dataset, Label, Sample
from segrun import Result

names = [f"class {n}" for n in range(1200)]
labels = [[Label(names[n % 1200], [[0, 0, 8, 0, 8, 8]])] for n in range(5000)]
dataset = Dataset(names, [Sample(Path(), 9, 9, image_labels) for image_labels in labels])
scorer = Scorer(dataset, match_classes(dataset, dict(enumerate(names))))
record = {"source": None, "frame": None, "width": 9, "height": 9, "instances": []}
for _ in labels:
    scorer.add_result(Result.from_dict(record))
scores = scorer.compute_scores(dict(enumerate(names)), ScoreFloor(0.001))
print(len(scores.ap_by_class), Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.slow
def test_memory_scales_with_instances_and_not_with_images_times_classes():
    output = run_command("python", "-c", MANY_CLASSES_PROGRAM).stdout
    class_count, peak_kilobytes = map(int, output.split())
    assert class_count == 1200
    assert peak_kilobytes < 400_000
