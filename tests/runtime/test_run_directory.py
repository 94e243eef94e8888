"""Resuming a run whose files were edited, removed or damaged."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from segrun import Mask
from segrun.job.run_config import RunConfig
from segrun.outputs import WriterOptions
from tests.support import (
    parse_records,
    read_output_files,
    run_command,
    write_boxes_graph,
    write_video,
)

OUTPUT = Path("out")
RECORDS = OUTPUT / "results.jsonl"
COCO_ANNOTATIONS = OUTPUT / "coco/annotations/instances_default.json"
BOXES_WITH_IOU_OF_60_PERCENT = [[8, 8, 48, 48], [18, 8, 58, 48]]


def write_input(name, brightness):
    cv2.imwrite(f"in/{name}.png", np.full((64, 64), brightness, np.uint8))


def resume_run(*arguments, sources=("in",), status=0):
    options = ["--model", "model.onnx", "--device", "cpu", "-o", OUTPUT, "--resume"]
    options += ["--save", "overlay,json,csv,coco,yolo,labelme,label-studio"]
    return run_command("segrun", *sources, *options, *arguments, status=status).stderr


def remove_last_record():
    RECORDS.write_text("".join(RECORDS.read_text().splitlines(keepends=True)[:-1]))


@pytest.fixture(autouse=True)
def _write_inputs():
    write_boxes_graph("model.onnx", BOXES_WITH_IOU_OF_60_PERCENT, np.ones((16, 16)))
    Path("in").mkdir()
    write_input("a", 10)
    write_input("b", 20)
    write_video("in/clip.mp4", [np.zeros((64, 64, 3), np.uint8)] * 3)


@pytest.fixture
def expected():
    """The output files of a finished run."""
    resume_run()
    return read_output_files(OUTPUT)


@pytest.mark.parametrize(
    "name",
    [
        "coco/annotations/instances_default.json",
        "yolo/data.yaml",
        "yolo/classes.txt",
        "label-studio/tasks.json",
        "results.csv",
    ],
)
def test_an_edited_table_is_named_and_never_replaced(expected, name):
    edited = expected[name] + b"\n"
    (OUTPUT / name).write_bytes(edited)
    write_input("new", 30)
    assert name in resume_run(status=2)
    assert name in run_command("segrun", "--resume", "-o", OUTPUT, status=2).stderr
    assert read_output_files(OUTPUT) == expected | {name: edited}

    (OUTPUT / name).rename("moved")
    assert "1 image in" in resume_run()
    assert (OUTPUT / name).exists()


@pytest.mark.parametrize("content", ["0 0.1 0.1 0.9 0.1 0.5 0.9\n", ""])
def test_an_edited_label_is_kept_whether_or_not_its_input_must_run_again(expected, content):
    label = OUTPUT / "yolo/labels/clip.frames/000001.txt"
    later_ns = label.stat().st_mtime_ns + 10**9
    label.write_text(content)
    os.utime(label, ns=(later_ns, later_ns))
    assert "3 done before" in resume_run()
    remove_last_record()
    assert str(label) in resume_run(status=2)
    assert label.read_text() == content


def test_a_users_own_file_is_not_replaced_by_a_new_input(expected):
    own_file = OUTPUT / "labelme/new.json"
    own_file.write_text("{}")
    write_input("new", 30)
    for _ in range(2):
        assert str(own_file) in resume_run(status=1)
        assert own_file.read_text() == "{}"


def test_a_copied_run_is_not_mistaken_for_an_edited_one(expected):
    OUTPUT.rename("original")
    shutil.copytree("original", OUTPUT, copy_function=shutil.copyfile)
    assert "3 done before" in resume_run()
    assert read_output_files(OUTPUT) == expected


@pytest.mark.parametrize("remove_records", [RECORDS.unlink, remove_last_record])
def test_inputs_without_records_run_again(expected, remove_records):
    remove_records()
    # Without those inputs, the tables could only lose rows.
    assert "are missing" in run_command("segrun", "--resume", "-o", OUTPUT, status=2).stderr
    assert "are missing" in resume_run(sources=["in/a.png"], status=2)
    assert (OUTPUT / "results.csv").read_bytes() == expected["results.csv"]
    resume_run()
    assert read_output_files(OUTPUT) == expected


def test_records_saved_by_an_editor_are_kept(expected):
    text = RECORDS.read_text().rstrip().replace("\n", "\r\n\r\n")
    RECORDS.write_bytes(text.encode("utf-8-sig"))
    assert "3 done before" in resume_run()
    assert read_output_files(OUTPUT) == expected


def test_outputs_that_were_removed_or_never_reached_the_disk_are_written_again(expected):
    (OUTPUT / "coco/images/default/clip.frames/000002.jpg").unlink()
    for path in (OUTPUT / "overlay/b.jpg", OUTPUT / "results.csv"):
        # A power failure leaves an empty file with its original modification time.
        mtime_ns = path.stat().st_mtime_ns
        path.write_bytes(b"")
        os.utime(path, ns=(mtime_ns, mtime_ns))
    assert "1 done before" in resume_run()
    assert read_output_files(OUTPUT) == expected


@pytest.mark.parametrize("pattern", ["ledger.jsonl", "outputs/*.jsonl"])
def test_an_emptied_journal_gives_one_record_per_frame(expected, pattern):
    for path in (OUTPUT / ".segrun").glob(pattern):
        path.write_bytes(b"")
    assert "5 images in" in resume_run()
    assert read_output_files(OUTPUT) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (".segrun/recipe.json", b""),
        (".segrun/recipe.json", b"[]"),
        (".segrun/ledger.jsonl", b"\0\0\0\0\n"),
        (".segrun/ledger.jsonl", b"{}\n"),
        ("results.jsonl", b"[]\n"),
    ],
)
def test_damaged_state_is_named_in_one_line(expected, name, content):
    (OUTPUT / name).write_bytes(content)
    assert name in resume_run(status=1).splitlines()[-1]
    assert name in run_command("segrun", "--resume", "-o", OUTPUT, status=1).stderr
    assert (OUTPUT / "results.csv").read_bytes() == expected["results.csv"]


def test_a_run_resumes_with_its_recorded_thresholds():
    """The state is that of a run that began when the default was 0.7."""
    resume_run("--iou", 0.7, sources=["in/a.png"])
    assert "run with iou 0.7, not 0.45" in resume_run("--iou", 0.45, status=2)
    assert "recorded iou, 0.7" in resume_run()
    assert [len(record["instances"]) for record in parse_records(RECORDS.read_text())] == [2] * 5

    shutil.rmtree(OUTPUT)
    resume_run()
    assert [len(record["instances"]) for record in parse_records(RECORDS.read_text())] == [1] * 5


def test_an_option_that_a_run_predates_conflicts_only_if_it_is_given():
    stored = RunConfig("digest", "cpu", {}, ("json",), WriterOptions(), {})
    current = RunConfig("digest", "cpu", {"new_option": 2.0}, ("json",), WriterOptions(), {})
    assert current.find_conflict(stored, given_options=[]) is None
    assert "new_option None, not 2.0" in current.find_conflict(stored, ["new_option"])


def test_a_stored_empty_mask_is_not_an_annotation(expected):
    first, *others = parse_records(RECORDS.read_text())
    empty_mask = Mask.from_rle({"size": [64, 64], "counts": "PP4"})
    assert empty_mask.area == 0
    first["instances"][0] |= {"area": 0, "rle": empty_mask.rle()}
    RECORDS.write_text("".join(f"{json.dumps(record)}\n" for record in [first, *others]))
    run_command("segrun", "--resume", "-o", OUTPUT)
    dataset = json.loads(COCO_ANNOTATIONS.read_text())
    assert len(dataset["images"]) == 5
    assert [annotation["image_id"] for annotation in dataset["annotations"]] == [2, 3, 4, 5]
    tasks = json.loads((OUTPUT / "label-studio/tasks.json").read_text())
    assert tasks[0]["predictions"][0]["result"] == []
