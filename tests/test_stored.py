"""Files that earlier releases wrote with the sample model. They are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from segexport.compare import compare_results
from segrun import Segmenter
from tests.support import ROOT, parse_records, read_csv_rows, read_output_files, run_command

STORED = ROOT / "tests/stored"
STORED_MODEL = STORED / "parts-int8-0.1.0.onnx"
RESUME_ARGUMENTS = [
    *("in", "--model", STORED_MODEL, "--classes", "nut", "--device", "cpu"),
    *("--save", "overlay,json,csv,coco", "-o", "out", "--resume"),
]


def restore_run(name):
    """Copy a stored run into the working directory, and return its output files."""
    shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    return read_output_files(Path("out"))


def read_records():
    return parse_records(Path("out/results.jsonl").read_text())


@pytest.mark.parametrize("device", ["cpu", "openvino"])
def test_a_stored_export_still_runs(model, scene, device):
    stored_model = Segmenter(STORED_MODEL, device)
    assert stored_model.names == model.names
    assert stored_model.imgsz == model.imgsz
    changes = compare_results(model(scene, conf=0.6), stored_model(scene))
    assert min(change.iou for change in changes if change.verdict != "new") > 0.8


def test_a_version_1_run_directory_resumes():
    """Two images and a video are done, and in/c.jpg failed."""
    files_before = restore_run("run-1")
    successful_records = [record for record in read_records() if "error" not in record]
    shutil.copy("in/a.jpg", "in/c.jpg")
    assert "3 done before" in run_command("segrun", *RESUME_ARGUMENTS).stderr
    assert "4 done before" in run_command("segrun", *RESUME_ARGUMENTS).stderr

    *old_records, new_record = read_records()
    assert old_records == successful_records
    assert new_record["source"] == "in/c.jpg"
    assert new_record["instances"]
    files_after = read_output_files(Path("out"))
    assert files_after["overlay/clip.mp4"] == files_before["overlay/clip.mp4"]
    assert "overlay/c.jpg" in files_after


def test_a_version_2_run_directory_resumes():
    """Two images are done. It was interrupted after 1 of a video's 12 frames, before in/d.jpg."""
    files_before = restore_run("run-2")
    records_before = read_records()
    assert "2 done before" in run_command("segrun", *RESUME_ARGUMENTS).stderr
    assert "4 done before" in run_command("segrun", *RESUME_ARGUMENTS).stderr

    records = read_records()
    assert records[:2] == records_before[:2]
    assert [(record["source"], record["frame"]) for record in records[2:]] == [
        *(("in/clip.mp4", index) for index in range(12)),
        ("in/d.jpg", None),
    ]
    instance_count = sum(len(record["instances"]) for record in records)
    assert len(read_csv_rows("out/results.csv")) == instance_count
    assert Path("out/overlay/a.jpg").read_bytes() == files_before["overlay/a.jpg"]


def test_files_that_may_have_been_edited_before_version_3_are_backed_up():
    restore_run("run-2")
    name = "coco/annotations/instances_default.json"
    Path("out", name).write_text("corrected")
    assert f"out/.segrun/backup/{name}" in run_command("segrun", *RESUME_ARGUMENTS).stderr
    assert Path("out/.segrun/backup", name).read_text() == "corrected"


def test_a_version_2_run_without_records_runs_again():
    restore_run("run-2")
    Path("out/results.jsonl").unlink()
    run_command("segrun", *RESUME_ARGUMENTS)
    assert len(read_records()) == 15


@pytest.mark.parametrize(
    ("display_name", "status"), [("cpu (int8)", 0), ("cuda:1 (TensorRT 10.7)", 2)]
)
def test_only_the_type_of_a_stored_device_is_compared(display_name, status):
    restore_run("run-2")
    config_path = Path("out/.segrun/recipe.json")
    config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(config | {"device": display_name}))
    completed = run_command("segrun", *RESUME_ARGUMENTS, status=status)
    assert ("run with device cuda, not cpu" in completed.stderr) == bool(status)
