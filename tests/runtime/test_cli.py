"""The segrun command: its outputs, its messages and its handling of errors."""

import json
import shutil
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools.coco import COCO

from segexport.labels import read_labels
from segrun.outputs import WRITERS
from segrun.outputs.base import Writer
from tests.support import (
    ALL_OUTPUT_FORMATS,
    SCENE,
    parse_records,
    read_csv_rows,
    read_output_files,
    run_command,
    write_boxes_graph,
    write_video,
)

EXIF_ORIENTATION_TAG = 0x0112


def read_records(directory):
    return parse_records(Path(directory, "results.jsonl").read_text())


def test_defaults_write_an_overlay_and_records_into_a_new_directory(sample, model):
    for number in (1, 2):
        completed = run_command("segrun", SCENE, "--engine", sample)
        assert completed.stdout == ""
        assert f"runs/segrun-{number}/overlay/belt-1.jpg" in completed.stderr
    assert read_records("runs/segrun-2") == [model(SCENE).to_dict()]


def test_json_prints_records_and_writes_nothing(sample):
    [record] = parse_records(run_command("segrun", SCENE, "--model", sample, "--json").stdout)
    assert list(record) == ["source", "frame", "width", "height", "instances"]
    assert list(record["instances"][0]) == ["class_id", "name", "confidence", "box", "area", "rle"]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--conf 7", 2, "conf must be"),
        ("--save overlay,pdf", 2, "no format 'pdf'"),
        ("--resume", 2, "needs -o"),
        ("--json --save csv", 2, "-o names"),
        ("-o result.jpg", 2, "-o names the directory"),
        ("-o results.CSV", 2, "-o names the directory"),
        ("--device tpu", 2, "device must be"),
        ("--model absent.onnx", 1, "No such file"),
        ("--show", 1, "opencv-python"),
        ("--track", 2, "need a video"),
        ("--save tracks", 2, "needs --track"),
        ("--draw boxes --save json", 2, "needs an overlay"),
        ("--draw lines", 2, "no part 'lines'"),
        ("--pixel-size nan --save csv", 2, "above 0"),
        ("--pixel-size 2", 2, "for measurements"),
        ("--workers-per-gpu 2", 2, "needs --ray and --device cuda"),
    ],
)
def test_a_usage_error_gets_one_message_and_writes_nothing(
    sample, monkeypatch, options, status, message
):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    completed = run_command("segrun", SCENE, "--model", sample, *options.split(), status=status)
    assert message in completed.stderr
    assert not list(Path().iterdir())


@pytest.mark.parametrize("address", ["local", "auto"])
def test_no_ray_head_is_started(sample, monkeypatch, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    monkeypatch.setitem(sys.modules, "ray", None)  # Even if the check fails, Ray cannot start.
    completed = run_command("segrun", SCENE, "--model", sample, f"--ray={address}", status=2)
    assert "address of a running cluster" in completed.stderr


def test_every_output_format(sample, model, scene):
    Path("in/사진 [1]").mkdir(parents=True)
    shutil.copy(SCENE, "in/사진 [1]/😀.JPG")
    cv2.imwrite("in/empty.png", np.full((50, 70), 60, np.uint8))
    exif = Image.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    Image.fromarray(np.rot90(scene)[..., ::-1]).save("in/rotated.jpg", exif=exif)
    Path("in/corrupt.jpg").write_text("?")
    shutil.copy(sample, "모델 [v2].onnx")
    output = Path("결과 [1]")
    arguments = ["in", "--model", "모델 [v2].onnx", "-o", output, "--save", ALL_OUTPUT_FORMATS]
    completed = run_command("segrun", *arguments, status=1)
    for text in ("corrupt.jpg", "3 images", "1 failed"):
        assert text in completed.stderr
    name = "사진 [1]/😀"
    expected = model(SCENE)

    rows = read_csv_rows(output / "results.csv")
    assert [(bool(row["error"]), row["area"]) for row in rows[:2]] == [(True, ""), (False, "")]
    for row, mask in zip(rows[-len(expected) :], expected.masks, strict=True):
        y, x = mask.dense().nonzero()
        assert int(row["area"]) == len(x)
        assert float(row["centroid_x"]) == pytest.approx(x.mean() + 0.5, abs=0.01)
        assert row["touches_border"] == str(bool({0, 639} & set(x) or {0, 479} & set(y)))

    coco = COCO(output / "coco/annotations/instances_default.json")
    for image in coco.imgs.values():
        with Image.open(output / "coco/images/default" / image["file_name"]) as saved_image:
            assert saved_image.size == (image["width"], image["height"])
    annotations = coco.imgToAnns[3]
    assert np.array_equal(list(map(coco.annToMask, annotations)), expected.masks.dense())
    assert [coco.cats[each["category_id"]]["name"] for each in annotations] == expected.labels

    assert yaml.safe_load((output / "yolo/data.yaml").read_text())["names"] == model.names
    assert (output / "yolo/labels/empty.txt").read_text() == ""
    lines = (output / f"yolo/labels/{name}.txt").read_text().splitlines()
    mask_paths = sorted((output / "masks" / name).iterdir())
    crop_paths = sorted((output / "crops" / name).iterdir())
    for mask, line, mask_path, crop_path in zip(
        expected.masks, lines, mask_paths, crop_paths, strict=True
    ):
        polygon = (np.array(line.split()[1:], float).reshape(-1, 2) * (640, 480)).astype(np.int32)
        filled = cv2.fillPoly(np.zeros((480, 640), np.uint8), [polygon], 1)
        assert (filled != mask.dense()).sum() < 0.02 * mask.area + 20
        assert np.array_equal(Image.open(mask_path), mask.dense())
        crop = np.asarray(Image.open(crop_path))
        assert np.array_equal(crop[..., 3], mask.pixels * 255)
        assert crop[mask.pixels, :3].any()
        assert not crop[~mask.pixels].any()
    assert (output / f"overlay/{name}.jpg").exists()


def test_class_names_stay_text_in_paths_and_tables():
    names = ["../../up", '=SUM("a")', "no: 'yes'\n"]
    boxes = [[1, 1, 3, 3], [10, 10, 20, 20], [30, 30, 60, 60]]
    cv2.imwrite("a.png", np.zeros((64, 64), np.uint8))
    write_boxes_graph("a.onnx", boxes, np.ones((16, 16)), names)
    run_command("segrun", "a.png", "--model", "a.onnx", "-o", "out", "--save", ALL_OUTPUT_FORMATS)
    assert {path.name for path in Path().iterdir()} == {"a.png", "a.onnx", "out"}
    csv_names = [row["name"] for row in read_csv_rows("out/results.csv")]
    assert csv_names == [names[0], f"'{names[1]}", names[2]]
    assert list(yaml.safe_load(Path("out/yolo/data.yaml").read_text())["names"].values()) == names
    for directory in ("out/masks/a", "out/crops/a"):
        assert len(list(Path(directory).iterdir())) == 3


def test_a_newline_in_a_file_name_is_escaped_in_messages(sample):
    Path("in").mkdir()
    Path("in/a\nsecond line.jpg").write_text("?")
    shutil.copy(SCENE, "in/b\nsecond line.jpg")
    messages = run_command("segrun", "in", "--model", sample, "-o", "out", status=1).stderr
    assert "in/a\\nsecond line.jpg" in messages
    assert "overlay/b\\nsecond line.jpg" in messages
    assert "\nsecond line" not in messages
    assert read_records("out")[1]["source"] == "in/b\nsecond line.jpg"


@pytest.mark.parametrize("stage", ["write_frame", "ordered_step", "close_input", "write_run_files"])
def test_an_exception_in_a_writer_does_not_end_the_run(sample, scene, monkeypatch, stage):
    def fail_at(current_stage, input_name="a"):
        if current_stage == stage and input_name == "a":
            raise ZeroDivisionError("a bug")

    class FaultyWriter(Writer):
        target_name = "faulty"

        def write_frame(self, item):
            fail_at("write_frame", item.input_name)
            return lambda: fail_at("ordered_step", item.input_name)

        def close_input(self, input_name, keep):
            fail_at("close_input", input_name)

        def write_run_files(self, items, class_names):
            fail_at("write_run_files")

    monkeypatch.setitem(WRITERS, "overlay", FaultyWriter)
    write_video("a.mp4", [scene])
    shutil.copy(SCENE, "b.jpg")
    arguments = ["a.mp4", "b.jpg", "--model", sample, "--save", "overlay,csv", "-o", "out"]
    assert "ZeroDivisionError: a bug" in run_command("segrun", *arguments, status=1).stderr
    rows = read_csv_rows("out/results.csv")
    failed_sources = [row["source"] for row in rows if row["error"]]
    assert failed_sources == ([] if stage == "write_run_files" else ["a.mp4"])
    assert rows[-1]["source"] == "b.jpg"


def test_no_output_replaces_another_or_becomes_an_input(sample, scene):
    for name in ("in/a/1.jpg", "in/a/1.png", "in/b/1.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(name, scene)
    for directory in ("in/out", "in"):
        run_command("segrun", "in", "in/a/1.jpg", "--model", sample, "-o", directory)
        names = read_output_files(Path(directory, "overlay"))
        overlays = {name for name in names if name.endswith("jpg")}
        assert overlays == {"a/1.jpg", "a/1_png.jpg", "b/1.jpg"}

    expected = read_output_files(Path("in"))
    arguments = ["--model", sample, "-o", "in"]
    assert "earlier run" in run_command("segrun", "in", *arguments, status=2).stderr
    run_command("segrun", "in/**/*.jpg", *Path("in/overlay").rglob("*.jpg"), *arguments, "--resume")
    assert read_output_files(Path("in")) == expected


def test_an_existing_target_is_refused(sample):
    Path("existing/masks").mkdir(parents=True)
    arguments = [SCENE, "--model", sample, "-o", "existing", "--save", "masks"]
    assert "existing/masks exists" in run_command("segrun", *arguments, status=2).stderr


def test_a_yolo_dataset_from_a_directory_named_images(sample, model):
    for directory in ("in/images", "in/images_"):
        Path(directory).mkdir(parents=True)
        shutil.copy(SCENE, directory)
    run_command("segrun", "in", "--model", sample, "-o", "out", "--save", "yolo")
    label_counts = [len(each.labels) for each in read_labels(Path("out/yolo")).samples]
    assert label_counts == [len(model(SCENE))] * 2


def test_info_describes_the_file_and_the_devices(sample):
    arguments = ["--info", "--model", sample]
    description = json.loads(run_command("segrun", *arguments, "--json").stdout)
    assert "washer" in str(description)
    assert "yolov5" in str(description)
    assert "cuda" in run_command("segrun", *arguments).stdout
    assert "takes only" in run_command("segrun", SCENE, *arguments, status=2).stderr


def test_the_summary_counts_images_that_had_too_many_instances(sample):
    completed = run_command("segrun", SCENE, "--model", sample, "--json", "--max-det", 2)
    assert "1 image had more instances than --max-det" in completed.stderr


def test_arguments_are_not_expanded_on_windows():
    program = """
import os, sys, types, click
from segrun.commands import create_command
from segrun.system import quote_path
click.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
@create_command
@click.argument("text")
def main(text):
    sys.platform = "win32"
    print(quote_path(text))
main()
"""
    assert run_command("python", "-c", program, "$HOME/my model").stdout == '"$HOME/my model"\n'


@pytest.mark.slow
def test_huge_images_are_not_read_ahead_and_one_that_exceeds_memory_fails_alone(sample):
    resource = pytest.importorskip("resource")
    Path("in").mkdir()
    cv2.imwrite("in/0.jpg", np.zeros((12500, 16000, 3), np.uint8))
    for index in range(2, 9):
        Path(f"in/{index}.jpg").symlink_to("0.jpg")
    Image.new("CMYK", (22000, 22000)).save("in/1.jpg")  # Converting it takes 7 bytes per pixel.
    max_bytes = 3 << 30
    completed = run_command(
        *("segrun", "in", "--model", sample, "--json", "--threads", 4),
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (max_bytes, max_bytes)),
    )
    records = parse_records(completed.stdout)
    assert len(records) == 9
    assert [record["source"] for record in records if "error" in record] == ["in/1.jpg"]
    assert "1.jpg: there is not enough memory" in completed.stderr
