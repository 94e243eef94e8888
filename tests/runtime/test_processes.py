"""Worker processes, around a CPU session that reports itself as a GPU."""

import os
import shutil
import signal
import sys
from contextlib import closing
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun import ModelError, Segmenter
from segrun.backends.cpu import CpuSession
from segrun.job import processes
from segrun.job.events import RecordReady
from segrun.job.names import deduplicate_inputs
from segrun.job.processor import InputProcessor
from segrun.outputs import WriterOptions
from segrun.processes import count_worker_processes
from segrun.processes.worker import WorkerProcess
from segrun.sources import find_inputs
from tests.rtsp_cameras import start_rtsp_cameras
from tests.support import SCENE, read_output_files, run_command, write_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

IMAGE_COUNT = 12
MARKED_INDEX = 7


@pytest.fixture(autouse=True)
def _use_processes_for_small_runs(monkeypatch):
    monkeypatch.setattr(CpuSession, "device_type", "cuda")
    monkeypatch.setattr(processes, "_MIN_IMAGES_PER_PROCESS", 2)
    monkeypatch.setattr(processes, "_MIN_CAMERAS_PER_PROCESS", 1)
    monkeypatch.setattr(processes, "_IMAGES_PER_BATCH", 3)


@pytest.fixture(autouse=True)
def _write_images(_use_temporary_directory, scene):
    """One image has a shape of its own, by which `intercept_marked_image` recognizes it."""
    Path("in").mkdir()
    for index in range(IMAGE_COUNT):
        image = np.roll(scene, 20 * index, axis=1)
        cv2.imwrite(f"in/{index:02}.jpg", image[:100] if index == MARKED_INDEX else image)


def intercept_marked_image(monkeypatch, action):
    """Call `action(worker)` whenever a worker process asks for the marked image's inference."""
    serve_request = WorkerProcess._serve_request

    def intercept(worker, channel, message_type, arguments):
        if message_type.name == "INFER" and len(arguments[0][0]) < 32:
            action(worker)
        serve_request(worker, channel, message_type, arguments)

    monkeypatch.setattr(WorkerProcess, "_serve_request", intercept)


def run_segrun(sample, directory, *flags, threads=2, status=0):
    options = ["--model", sample, "--device", "cpu", "--imgsz", 128, "--save", "json,overlay"]
    arguments = ["in", *options, "--threads", threads, "-o", directory, *flags]
    return run_command("segrun", *arguments, status=status)


def list_worker_processes():
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    return [
        int(pid)
        for pid in " ".join(children).split()
        if b"segrun.processes" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


def test_only_a_large_job_on_a_gpu_gets_processes(sample, monkeypatch):
    model = Segmenter(sample, "cpu", threads=6)
    assert [count_worker_processes(model, count) for count in (0, 1, 5, 100)] == [0, 0, 5, 6]
    monkeypatch.setattr(CpuSession, "device_type", "cpu")
    assert count_worker_processes(Segmenter(sample, "cpu", threads=6), 100) == 0


def test_processes_write_the_same_files_as_one_thread(sample, scene, monkeypatch):
    Path("in/01.jpg").write_bytes(SCENE.read_bytes()[:9000])
    cv2.imwritemulti("in/10.tif", [scene, scene])
    write_video("in/clip.mp4", [scene[:64, :64]] * 2)
    shutil.copy(SCENE, "in/last.jpg")
    workers = []
    intercept_marked_image(monkeypatch, workers.append)
    run_segrun(sample, "expected", threads=1, status=1)
    assert not workers
    run_segrun(sample, "actual", status=1)
    assert len(workers) == 1
    assert read_output_files("actual") == read_output_files("expected")
    assert not list_worker_processes()


@pytest.mark.slow
def test_an_image_that_kills_its_worker_fails_alone_and_is_resumed(sample, monkeypatch):
    run_segrun(sample, "expected", threads=1)
    with monkeypatch.context() as patches:
        intercept_marked_image(patches, lambda worker: worker._process.kill())
        stderr = run_segrun(sample, "actual", status=1).stderr
    assert stderr.count("A worker process died") == 1
    assert "Cannot process in/07.jpg. A worker process died (signal 9)." in stderr
    run_segrun(sample, "actual", "--resume")
    actual, expected = read_output_files("actual"), read_output_files("expected")
    for files in (actual, expected):
        files["results.jsonl"] = sorted(files["results.jsonl"].splitlines())
    assert actual == expected


@pytest.mark.slow
def test_an_interrupted_run_leaves_no_process_and_resumes_exactly(sample, monkeypatch, request):
    # A shell starts its background jobs with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    run_segrun(sample, "expected", threads=1)
    with monkeypatch.context() as patches:
        intercept_marked_image(patches, lambda _: os.kill(os.getpid(), signal.SIGINT))
        assert "--resume" in run_segrun(sample, "actual", status=1).stderr
    assert not list_worker_processes()
    run_segrun(sample, "actual", "--resume")
    assert read_output_files("actual") == read_output_files("expected")


@pytest.mark.slow
def test_an_error_of_the_device_ends_the_run(sample, monkeypatch):
    def fail(session, inputs):
        raise RuntimeError("device lost")

    model = Segmenter(sample, "cpu", threads=2)
    monkeypatch.setattr(CpuSession, "execute", fail)
    processor = InputProcessor({}, Path(), (), WriterOptions())
    with pytest.raises(ModelError, match="device lost"):
        list(processes.process_locally(model, processor, list(find_inputs("in"))))
    assert not list_worker_processes()


@pytest.mark.slow
def test_a_camera_whose_worker_dies_fails_and_the_other_completes_its_recording(sample):
    model = Segmenter(sample, "cpu", threads=2)
    processor = InputProcessor({"imgsz": 64}, Path(), ("overlay",), WriterOptions())
    with start_rtsp_cameras(2) as cameras:
        inputs = deduplicate_inputs(item for url in cameras.urls for item in find_inputs(url))
        with closing(processes.process_locally(model, processor, inputs)) as events:
            records = (event.record for event in events if isinstance(event, RecordReady))
            sources = set()
            while len(sources) < 2:
                sources.add(next(records)["source"])
            os.kill(list_worker_processes()[0], signal.SIGKILL)
            failure = next(record for record in records if "error" in record)
            assert "A worker process died" in failure["error"]
            last_record = next(records)
    assert not list_worker_processes()
    [survivor] = [item for item in inputs if item.source != failure["source"]]
    assert last_record["source"] == survivor.source
    with av.open(f"overlay/{survivor.name}.mp4") as container:
        assert len(list(container.decode(video=0))) >= 2
