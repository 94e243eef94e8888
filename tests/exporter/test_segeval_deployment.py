"""From a score to production: the NMS IoU, saved predictions, --min-ap and configurations."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from samples.make_scenes import write_dataset
from segrun import Segmenter
from segrun.options import read_config
from tests.exporter.evaluation_support import (
    BLANK_IMAGE,
    GRID_BOXES,
    create_box_model,
    evaluate_to_json,
    run_segeval,
    write_labels_from_model,
)
from tests.support import SAMPLE, parse_records, run_command, write_constant_graph

AP_KEYS = ("mask_ap", "mask_ap50", "box_ap", "box_ap50")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 4, seed=5)


@pytest.fixture
def overlapping_v8():
    """A YOLOv8-shaped model with two boxes at an IoU of 0.6, which only validation keeps."""
    rows = np.zeros((1, 6, 8))
    rows[0, :, 0] = 60, 60, 80, 80, 0.9, 1
    rows[0, :, 1] = 80, 60, 80, 80, 0.8, 1
    metadata = {
        "names": "['thing']",
        "stride": "32",
        "segexport": json.dumps({"version": 1, "layout": "yolov8"}),
    }
    outputs = [rows, np.ones((1, 1, 64, 64))]
    return Segmenter(write_constant_graph("v8.onnx", outputs, (1, 3, 256, 256), metadata))


def test_v8_is_validated_at_an_iou_of_07_and_deployed_with_it(overlapping_v8):
    assert len(overlapping_v8(BLANK_IMAGE)) == 1
    labels = write_labels_from_model(create_box_model([[20, 20, 100, 100]]))
    arguments = "--model", "v8.onnx", "--data", labels, "--write-config", "segrun.toml"
    report = run_segeval(*arguments)
    assert report["iou"] == 0.7
    assert report["as_run"]["precision"] == 0.5
    assert report["segrun_options"] == ["--iou", "0.7"]
    assert read_config("segrun.toml")["iou"] == 0.7


def test_labels_that_the_regions_exclude_are_not_missed():
    boxes = [[20, 20, 100, 100], [150, 150, 230, 230], [120, 20, 128, 28]]
    labels = write_labels_from_model(create_box_model(boxes))
    arguments = "--model", "model.onnx", "--data", labels, "--write-config", "segrun.toml"
    report = run_segeval(*arguments, "--ignore", "0,0,110,110", "--min-area", 100)
    assert report["mask_ap"] == pytest.approx(1)
    flags = report["segrun_options"]
    output = run_command("segrun", "a.png", "--model", "model.onnx", "--json", *flags).stdout
    [record] = parse_records(output)
    assert [instance["box"] for instance in record["instances"]] == [boxes[1]]
    assert Segmenter.from_config("segrun.toml")(BLANK_IMAGE).xyxy.tolist() == [boxes[1]]


def test_a_comparison_without_labels_uses_the_prediction_iou(overlapping_v8):
    cv2.imwrite("a.png", BLANK_IMAGE)
    report = evaluate_to_json(overlapping_v8, reference=overlapping_v8, images=Path("a.png"))
    assert report["iou"] == report["against"]["iou"] == 0.5
    assert report["against"]["same"] == 1


def test_a_comparison_adopts_the_iou_of_a_built_in_nms(exported, model, scenes):
    with_nms = Segmenter(exported(SAMPLE, nms=True))
    against = evaluate_to_json(with_nms, scenes, reference=model)["against"]
    assert against["iou"] == with_nms.info.nms.iou
    assert against["same"] > 20
    assert against["missing"] == against["new"] == 0


@pytest.mark.parametrize(
    "flags", [("--mask-threshold", 0.4), pytest.param(("--tile", 400), marks=pytest.mark.slow)]
)
def test_saved_records_score_as_the_model_does(sample, scenes, flags):
    # With --conf, a tiled model is scored from one pass, which is all that records can hold.
    expected = run_segeval("--model", sample, "--data", scenes, "--conf", 0.001, *flags)
    # The records come from another copy of the images.
    shutil.copytree(scenes.parent / "images", "photos")
    validation_flags = "--conf", 0.001, "--iou", 0.6, "--max-det", 300, *flags
    process = run_command("segrun", "photos", "--model", sample, "--json", *validation_flags)
    Path("results.jsonl").write_text(process.stdout)
    actual = run_segeval("--predictions", "results.jsonl", "--data", scenes)
    assert expected["mask_ap"] > 0.3
    for key in (*AP_KEYS, "best_conf", "f1"):
        assert actual[key] == pytest.approx(expected[key], abs=1e-4), key
    assert actual["errors"] == expected["errors"]


def write_records(model, *sources):
    records = (model(BLANK_IMAGE).to_dict() | {"source": source} for source in sources)
    Path("results.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "--predictions", "results.jsonl", "--data", "labels.json"


@pytest.mark.parametrize("names", [["a", "b"], ["class0", "class1"]])
def test_a_class_without_any_record_counts_as_missed(names):
    write_labels_from_model(create_box_model(GRID_BOXES[:2], ["a", "b"]))
    model = create_box_model(GRID_BOXES[:1], names, "other.onnx")
    report = run_segeval(*write_records(model, "C:\\photos\\a.png", "b.png"))
    assert report["mask_ap"] == pytest.approx(0.5)
    assert "outside the dataset, which are skipped: 1" in " ".join(report["warnings"])


@pytest.mark.parametrize(
    ("sources", "cause"),
    [(["b.png"], "no record of"), (["a.png"] * 2, "2 records that fit"), ([None], "must be text")],
)
def test_missing_and_ambiguous_records_are_refused(sources, cause):
    model = create_box_model(GRID_BOXES[:1])
    write_labels_from_model(model)
    assert cause in run_command("segeval", *write_records(model, *sources), status=1).stderr


@pytest.mark.parametrize("line", ['{"source": "a.png", "wid', "[]", "{}", "7"])
def test_an_invalid_record_is_reported_with_its_line(line):
    model = create_box_model(GRID_BOXES[:1])
    write_labels_from_model(model)
    arguments = write_records(model, "a.png")
    with Path("results.jsonl").open("a") as file:
        file.write(line)
    assert "line 2 is not a record" in run_command("segeval", *arguments, status=1).stderr


def test_min_ap_sets_the_exit_status_and_a_failure_writes_no_configuration():
    labels = write_labels_from_model(create_box_model(GRID_BOXES[:2], ["a", "b"]))
    create_box_model(GRID_BOXES[:1], ["a", "b"], "half.onnx")
    run_segeval("--model", "model.onnx", "--data", labels, "--min-ap", 100)
    arguments = "--model", "half.onnx", "--data", labels, "--write-config", "segrun.toml"
    assert run_segeval(*arguments, "--min-ap", 50.1, status=1)["mask_ap"] == pytest.approx(0.5)
    assert not Path("segrun.toml").exists()
    run_segeval(*arguments, "--min-ap", 50)
    assert Path("segrun.toml").exists()


def test_the_written_configuration_reproduces_the_evaluated_instances(sample, scenes):
    flags = "--imgsz", 256, "--mask-threshold", 0.6, "--classes", "nut,bolt", "--device", "cpu"
    config = Path("deploy/segrun.toml")
    report = run_segeval("--model", sample, "--data", scenes, *flags, "--write-config", config)
    assert report["unscored_classes"] == ["washer"]
    configured = run_segeval("--config", config, "--data", scenes)
    assert configured["as_run"] == {key: report[key] for key in ("precision", "recall", "f1")}

    images = scenes.parent / "images"
    recommended = "--conf", report["best_conf_option"], *report["segrun_options"]
    expected = run_command("segrun", images, "--model", sample, "--json", *recommended).stdout
    actual = run_command("segrun", images, "--config", config, "--json").stdout
    assert actual == expected
    instance_count = sum(len(record["instances"]) for record in parse_records(actual))
    assert instance_count == sum(report["errors"].values()) - report["errors"]["missed"]


@pytest.mark.slow
@pytest.mark.parametrize("conf_flags", [(), ("--conf", 0.002)])
def test_the_tiled_metrics_are_those_of_the_recommended_options(sample, scenes, conf_flags):
    arguments = "--model", sample, "--data", scenes
    report = run_segeval(*arguments, "--tile", 256, *conf_flags, "--write-config", "segrun.toml")
    assert report["per_class"]["conf_option"] != report["best_conf_option"]
    for conf_option, expected in (
        (report["best_conf_option"], report),
        (report["per_class"]["conf_option"], report["per_class"]),
    ):
        deployed = run_segeval(*arguments, *report["segrun_options"], "--conf", conf_option)
        assert deployed["as_run"] == {key: expected[key] for key in ("precision", "recall", "f1")}
        assert "are estimates" in " ".join(deployed["warnings"])

    output = run_command("segrun", scenes.parent / "images", "--config", "segrun.toml", "--json")
    instance_count = sum(len(record["instances"]) for record in parse_records(output.stdout))
    assert instance_count == sum(report["errors"].values()) - report["errors"]["missed"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--data labels.json", "Give --model"),
        ("--predictions r.jsonl", "needs labels"),
        ("--predictions r.jsonl --data labels.json --tile 64", "--tile cannot change"),
        ("--predictions r.jsonl --data labels.json --model model.onnx", "runs no model"),
        ("--model model.onnx --against model.onnx --images a.png --min-ap 5", "needs labels"),
        ("--model model.onnx --data labels.json --min-ap nan", "from 0 to 100"),
        ("--model model.onnx --data labels.json --write-config labels.json", ".toml file"),
        ("--model model.pt --data labels.json --write-config a.toml", "is a checkpoint"),
    ],
)
def test_conflicting_options_are_refused(arguments, cause):
    write_labels_from_model(create_box_model(GRID_BOXES[:1]))
    assert cause in run_command("segeval", *arguments.split(), status=2).stderr
