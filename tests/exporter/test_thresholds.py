"""Precision, recall and error types, against independent counts with pycocotools."""

import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from pycocotools import mask as coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from samples.make_scenes import write_dataset
from segexport.evaluate.curve import SCORE_THRESHOLDS, ThresholdCurve
from segexport.evaluate.error_types import classify_errors
from segexport.evaluate.instances import Instances
from segexport.evaluate.matching import COCO_MAX_PER_CLASS, MatchAccumulator
from segexport.evaluate.thresholds import ScoreFloor, select_thresholds
from segexport.labels import read_labels
from segexport.tune.ap_loss import measure_ap_loss
from segrun.options import parse_options
from tests.exporter.evaluation_support import run_segeval
from tests.support import parse_records, run_command


def count_matches(records, dataset):
    """Return the labels, predictions and correct predictions per class in segrun's records."""
    samples = {sample.path.name: sample for sample in dataset.samples}
    counts = {name: Counter() for name in dataset.names}
    for record in records:
        sample = samples[Path(record["source"]).name]
        for name in dataset.names:
            unmatched = []
            crowds = []
            for label in sample.labels:
                if label.name == name:
                    rle = label.to_rle(sample.height, sample.width)
                    (crowds if label.is_crowd else unmatched).append(rle)
            counts[name]["labels"] += len(unmatched)
            for rle in (item["rle"] for item in record["instances"] if item["name"] == name):
                ious = [coco.iou([rle], [label], [0])[0, 0] for label in unmatched]
                if max(ious, default=0) >= 0.5:
                    del unmatched[np.argmax(ious)]
                    counts[name].update(["predictions", "correct"])
                elif not any(coco.iou([rle], [crowd], [1])[0, 0] >= 0.5 for crowd in crowds):
                    counts[name]["predictions"] += 1
    return counts


def assert_metrics_equal_counts(metrics, counts):
    assert metrics["precision"] == counts["correct"] / max(counts["predictions"], 1)
    assert metrics["recall"] == counts["correct"] / counts["labels"]


def assert_segrun_reproduces(model, labels, image_directory, *flags):
    """Run segrun with each recommended line, and count its matches. Returns those lines."""
    arguments = "--model", model, "--data", labels, *flags
    report = run_segeval(*arguments)
    output = run_command("segeval", *arguments).stdout
    lines = [line for line in output.splitlines() if line.startswith("Best")]
    dataset = read_labels(labels)
    for line, metrics in zip(lines, (report, report["per_class"]), strict=True):
        recommended = shlex.split(line.partition("): ")[2])
        process = run_command("segrun", image_directory, "--model", model, "--json", *recommended)
        class_counts = count_matches(parse_records(process.stdout), dataset)
        totals = sum(class_counts.values(), Counter())
        assert_metrics_equal_counts(metrics, totals)
        assert 0 < totals["correct"] < min(totals["predictions"], totals["labels"])
        if metrics is report:
            errors = Counter(report["errors"])
            assert errors["correct"] == totals["correct"]
            assert errors.total() - errors["missed"] == totals["predictions"]
            assert errors.total() - errors["false"] - errors["duplicate"] == totals["labels"]
    for name, metrics in report["classes"].items():
        assert_metrics_equal_counts(metrics, class_counts[name])
    return lines


@pytest.mark.parametrize(
    "flags", [("--imgsz", 192), ("--imgsz", 192, "--mask-threshold", 0.6, "--mask-margin", 2)]
)
def test_segrun_with_the_printed_options_gives_the_printed_metrics(sample, flags):
    labels = write_dataset(Path(), 8, seed=3)
    lines = assert_segrun_reproduces(sample, labels, "images", *flags)
    assert lines[0].endswith("--iou 0.6")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "iou"), [("yolov5n-seg", 0.6), ("yolov8n-seg", 0.7)])
def test_segrun_reproduces_the_metrics_on_real_labels(data, real, name, iou):
    labels = data / "coco-val/instances.json"
    lines = assert_segrun_reproduces(real(name), labels, data / "coco-val/images", "--imgsz", 320)
    recommended = lines[0].split()
    assert recommended[recommended.index("--iou") + 1] == str(iou)


class Box(NamedTuple):
    name: str
    xyxy: tuple
    score: float = 0.9
    is_crowd: bool = False


def create_instances(boxes):
    """Return instances on a 64x64 image, whose masks are their filled boxes."""
    xyxy = np.array([box.xyxy for box in boxes], float).reshape(-1, 4)
    xywh = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])
    return Instances(
        names=np.array([box.name for box in boxes], object),
        scores=np.float32([box.score for box in boxes]),
        xyxy=xyxy,
        rles=np.array([coco.frPyObjects(row[None], 64, 64)[0] for row in xywh], object),
        is_crowd=np.array([box.is_crowd for box in boxes], bool),
    )


def test_each_type_of_error():
    labels = [Box("a", (x, 0, x + 10, 10)) for x in (0, 12, 24, 36)]
    labels.append(Box("a", (0, 40, 64, 64), is_crowd=True))
    predictions = [
        Box("a", (0, 0, 10, 10)),
        Box("b", (0, 0, 10, 9)),
        Box("b", (12, 0, 22, 10)),
        Box("a", (24, 0, 27, 10)),
        Box("a", (0, 20, 9, 29)),
        Box("a", (0, 50, 9, 59)),
    ]
    errors = classify_errors(create_instances(predictions), create_instances(labels))
    assert {(error.verdict, error.reference, error.candidate) for error in errors} == {
        ("correct", 0, 0),
        ("duplicate", None, 1),
        ("wrong class", 1, 2),
        ("poor mask", 2, 3),
        ("false", None, 4),
        ("missed", 3, None),
    }


def generate_image(rng, jitter_pixels=2):
    """Return random predictions, and the labels from which they deviate."""
    labels = []
    for corner in rng.integers(3, 30, (rng.integers(5), 2)):
        xyxy = np.concatenate([corner, corner + rng.integers(8, 30, 2)])
        labels.append(Box(rng.choice(["a", "b"]), xyxy, is_crowd=rng.random() < 0.15))
    scores = np.sort(rng.random(2 * len(labels)))[::-1]
    predictions = [
        Box(label.name, label.xyxy + rng.integers(-jitter_pixels, jitter_pixels + 1, 4), score)
        for label, score in zip(labels * 2, scores, strict=True)
    ]
    predictions = [prediction for prediction in predictions if rng.random() < 0.7]
    return create_instances(predictions), create_instances(labels)


def accumulate_matches(images):
    matches = MatchAccumulator()
    for predictions, labels in images:
        matches.add_image(predictions, labels)
    return matches


def convert_to_coco(instances_per_image):
    annotations = []
    for image_id, instances in enumerate(instances_per_image):
        for index, rle in enumerate(instances.rles):
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": "ab".index(instances.names[index]),
                    "segmentation": rle,
                    "area": 1,
                    "bbox": coco.toBbox(rle).tolist(),
                    "score": instances.scores[index],
                    "iscrowd": int(instances.is_crowd[index]),
                }
            )
    image_ids = range(len(instances_per_image))
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image_id, "height": 64, "width": 64} for image_id in image_ids],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": annotations,
    }
    dataset.createIndex()
    return dataset


@pytest.mark.parametrize("seed", range(5))
def test_ap_equals_pycocotools_and_a_weight_repeats_an_image(seed):
    rng = np.random.default_rng(seed)
    images = [generate_image(rng) for _ in range(20)]
    weights = rng.integers(3, size=20)
    repeated = [images[index] for index in np.repeat(range(20), weights)]
    predictions, labels = map(convert_to_coco, zip(*repeated, strict=True))
    matches = accumulate_matches(images)
    for iou_type, coco_iou_type in (("mask", "segm"), ("box", "bbox")):
        reference = COCOeval(labels, predictions, coco_iou_type)
        reference.evaluate()
        reference.accumulate()
        expected = reference.eval["precision"][..., 0, -1].mean(axis=1)
        actual = np.vstack([matches.compute_ap(name, iou_type, weights[None]) for name in "ab"]).T
        assert actual.max() > 0.3
        assert actual == pytest.approx(expected)


def test_the_standard_error_equals_the_deviation_between_datasets():
    losses = []
    for seed in range(24):
        baseline, candidate = (
            accumulate_matches(
                generate_image(np.random.default_rng([seed, index]), jitter) for index in range(30)
            )
            for jitter in (1, 2)
        )
        losses.append(measure_ap_loss(baseline, candidate, COCO_MAX_PER_CLASS))
    deviation = np.std([loss.points for loss in losses], ddof=1)
    assert np.mean([loss.standard_error for loss in losses]) == pytest.approx(deviation, rel=0.3)


def create_curve(correct_scores, false_scores, label_count):
    correct_counts = (np.c_[correct_scores] > SCORE_THRESHOLDS).sum(axis=0)
    false_counts = (np.c_[false_scores] > SCORE_THRESHOLDS).sum(axis=0)
    return ThresholdCurve(correct_counts + false_counts, correct_counts, label_count)


@pytest.mark.parametrize(
    ("class_floors", "overall_option", "per_class_option"),
    [({}, "0.3", "0.3,1=0.6"), ({2: 0.45}, "0.3,c=0.45", "0.3,1=0.6,c=0.45")],
)
def test_thresholds_are_formatted_for_conf(class_floors, overall_option, per_class_option):
    curves = {
        "a": create_curve([0.4] * 30, [0.2] * 30, 30),
        "1,5 mm": create_curve([0.7] * 10, [0.5] * 5, 10),
        "c": create_curve([0.9], [0.8], 1),
    }
    names = dict(enumerate(curves))
    thresholds = select_thresholds(curves, names, names, ScoreFloor(0.001, class_floors))
    assert thresholds.overall_option == overall_option
    assert thresholds.per_class_option == per_class_option
    assert parse_options(conf=per_class_option)["conf"]["1"] == 0.6
