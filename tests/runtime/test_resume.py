"""An interrupted or repeated run loses no result and duplicates none."""

import os
import shutil
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import cv2
import numpy as np
import pytest

from segrun.job.journal import Journal
from tests.support import (
    ALL_OUTPUT_FORMATS,
    BIN,
    SCENE,
    parse_records,
    read_output_files,
    run_command,
    write_boxes_graph,
    write_video,
)

IMAGE_COUNT = 8
FRAME_COUNT = 60
TIMEOUT_SECONDS = 120
RECORDS = Path("out/results.jsonl")


@pytest.fixture(scope="module")
def reference_run(sample, tmp_path_factory):
    """The arguments of a run over images and a video, and the files that it writes if unbroken."""
    directory = tmp_path_factory.mktemp("reference")
    (directory / "in").mkdir()
    image = cv2.resize(cv2.imread(str(SCENE)), (320, 240))
    for index in range(IMAGE_COUNT):
        cv2.imwrite(str(directory / f"in/{index:02}.jpg"), np.roll(image, 9 * index, 1))
    frames = [np.roll(image, 5 * index, 0) for index in range(FRAME_COUNT)]
    write_video(directory / "in/video.mp4", frames)
    arguments = [str(directory / "in"), "--model", str(sample), "--device", "cpu"]
    arguments += ["--save", ALL_OUTPUT_FORMATS, "--classes", "nut"]
    run_command("segrun", *arguments, "-o", directory / "out")
    return [*arguments, "-o", "out"], read_output_files(directory / "out")


def wait_for_records(record_count, process):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not RECORDS.exists() or RECORDS.read_bytes().count(b"\n") < record_count:
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize(
    ("signal_name", "record_count"),
    [("SIGKILL", 3), ("SIGINT", 3), ("SIGKILL", IMAGE_COUNT + 3), ("SIGTERM", IMAGE_COUNT + 3)],
)
def test_resume_completes_an_interrupted_run(reference_run, signal_name, record_count):
    arguments, expected = reference_run
    with subprocess.Popen(
        [BIN / "segrun", *arguments],
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background jobs inherit SIG_IGN for SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        wait_for_records(record_count, process)
        process.send_signal(getattr(signal, signal_name))
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    text = RECORDS.read_text()
    complete_lines = text.rpartition("\n")[0] if signal_name == "SIGKILL" else text
    assert record_count <= len(parse_records(complete_lines)) < IMAGE_COUNT + FRAME_COUNT

    with RECORDS.open("a") as file:
        file.write('{"source": "in/torn')
    assert "not done" in run_command("segrun", "--resume", "-o", "out", status=1).stderr
    run_command("segrun", *arguments, "--resume")
    assert read_output_files(Path("out")) == expected


def test_an_interrupt_at_any_line_keeps_a_record_that_was_visible(tmp_path):
    journal = Journal(tmp_path / "records.jsonl")

    def interrupt_append(line_index):
        """Return the file's content at the interrupt, or None if `append` ran fewer lines."""
        line_indices = count()
        snapshots = []

        def trace_line(frame, event, _):
            is_append_line = frame.f_code is Journal.append.__code__ and event == "line"
            if is_append_line and next(line_indices) == line_index:
                snapshots.append(journal.path.read_bytes())
                raise KeyboardInterrupt
            return trace_line

        journal.rewrite([1])
        previous_trace = sys.gettrace()
        sys.settrace(trace_line)
        try:
            journal.append(2)
        except KeyboardInterrupt:
            return snapshots[0]
        finally:
            sys.settrace(previous_trace)

    contents = []
    while visible_content := interrupt_append(len(contents)):
        assert journal.path.read_bytes() == visible_content
        contents.append(visible_content)
    assert set(contents) == {b"1\n", b"1\n2\n"}


def test_a_full_disk_leaves_complete_records(reference_run):
    resource = pytest.importorskip("resource")
    arguments, expected = reference_run
    max_bytes = len(expected["overlay/video.mp4"]) // 2
    completed = run_command(
        "segrun",
        *arguments,
        status=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes)),
    )
    assert "too large" in completed.stderr
    written = read_output_files(Path("out"))
    assert expected["results.jsonl"].startswith(written.pop("results.jsonl"))
    assert written == {name: expected[name] for name in written}
    run_command("segrun", *arguments, "--resume")
    assert read_output_files(Path("out")) == expected


def test_resume_retries_failures_and_refuses_other_options(sample):
    shutil.copy(SCENE, "a.jpg")
    arguments = ["a.jpg", "b.jpg", "--model", sample, "-o", "out", "--resume"]
    run_command("segrun", *arguments, status=1)
    shutil.copy(SCENE, "b.jpg")
    other_model = write_boxes_graph("other.onnx", [], np.ones((16, 16)))
    for key, value in (("conf", 0.5), ("model", other_model), ("save", "csv")):
        completed = run_command("segrun", *arguments, f"--{key}", value, status=2)
        assert f"run with {key}" in completed.stderr
    assert "1 done before" in run_command("segrun", Path("a.jpg").resolve(), *arguments[1:]).stderr
    records = parse_records(RECORDS.read_text())
    assert [record["source"] for record in records] == ["a.jpg", "b.jpg"]
    assert not any("error" in record for record in records)


def test_resume_accepts_a_moved_project_but_not_another_file_of_the_same_name(sample):
    arguments = ["a.jpg", "--model", sample, "-o", Path("out").resolve(), "--resume"]
    for directory in ("first", "other"):
        Path(directory).mkdir()
        shutil.copy(SCENE, f"{directory}/a.jpg")
    run_command("segrun", *arguments, cwd="first")
    assert "its a.jpg was" in run_command("segrun", *arguments, cwd="other", status=2).stderr
    Path("first").rename("moved")
    assert "1 done before" in run_command("segrun", *arguments, cwd="moved").stderr
    assert len(parse_records(RECORDS.read_text())) == 1


def test_a_second_run_in_one_directory_is_refused(reference_run):
    arguments, expected = reference_run
    with subprocess.Popen([BIN / "segrun", *arguments, "--resume"]) as first_run:
        wait_for_records(1, first_run)
        first_run.send_signal(signal.SIGSTOP)
        try:
            assert "Another run" in run_command("segrun", *arguments, "--resume", status=1).stderr
        finally:
            first_run.send_signal(signal.SIGCONT)
    assert read_output_files(Path("out")) == expected


def test_resume_identifies_an_input_by_its_content(sample, scene):
    Path("in").mkdir()
    cv2.imwrite("in/a.bmp", scene)
    arguments = ["--model", sample, "-o", "out", "--resume"]
    run_command("segrun", "in", *arguments)
    expected = read_output_files(Path("out"))

    os.utime("in/a.bmp", (0, 0))
    Path("link").symlink_to("in")
    assert "1 done before" in run_command("segrun", "link", "in", *arguments).stderr
    Path("in").rename("renamed")
    assert "was named in/a.bmp" in run_command("segrun", "renamed", *arguments, status=2).stderr
    Path("renamed").rename("in")
    cv2.imwrite("in/a.bmp", scene[::-1])
    assert "not the file that" in run_command("segrun", "in", *arguments, status=2).stderr
    assert read_output_files(Path("out")) == expected

    # A directory that is emptied and refilled only adds new inputs.
    Path("in/a.bmp").rename("in/b.bmp")
    run_command("segrun", "in", *arguments)
    assert len(parse_records(RECORDS.read_text())) == 2


def test_resume_accepts_a_corrected_path(sample):
    arguments = ["--model", sample, "-o", "out", "--resume"]
    run_command("segrun", "typo/belt-1.jpg", *arguments, status=1)
    assert "1 image in" in run_command("segrun", SCENE, *arguments).stderr


def test_a_truncated_video_that_was_replaced_leaves_no_stale_files(sample, scene):
    frames = [np.roll(scene, index**2, 0)[:96, :96] for index in range(60)]
    path = Path(write_video("clip.mkv", frames))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    arguments = [path, "--model", sample, "--save", ALL_OUTPUT_FORMATS, "--imgsz", 64, "--resume"]
    run_command("segrun", *arguments, "-o", "out", status=1)
    write_video(path, frames[:2])
    for directory in ("out", "clean"):
        run_command("segrun", *arguments, "-o", directory)
    assert read_output_files(Path("out")) == read_output_files(Path("clean"))
