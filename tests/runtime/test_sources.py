"""Directories, glob patterns, iterables and videos, through `Segmenter.stream`."""

import queue
import shutil
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun import InputError
from segrun.sources import find_inputs
from tests.support import SCENE, parse_records, run_command, write_video


def copy_scene_to(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(SCENE, name)


def list_locations(source):
    return [Path(item.location).as_posix() for item in find_inputs(source)]


def test_directories_are_searched_recursively_without_hidden_files():
    copy_scene_to(
        "in/IMG_1.JPG", "in/b/[x] 사진 😀.jpg", "in/._a.jpg", "in/.DS_Store", "in/notes.txt"
    )
    copy_scene_to("in/__MACOSX/a.jpg", "in/.git/a.jpg")
    Path("in/b/loop").symlink_to("..")
    assert (
        list_locations("in") == list_locations("in/**") == ["in/IMG_1.JPG", "in/b/[x] 사진 😀.jpg"]
    )
    assert (
        list_locations("in/b/[x] 사진 😀.jpg")
        == list_locations("in/**/*.jpg")
        == ["in/b/[x] 사진 😀.jpg"]
    )


def test_an_unreadable_input_raises_in_order_or_goes_to_the_handler(model):
    copy_scene_to("in/a.jpg", "in/c.jpg")
    Path("in/b.jpg").write_text("not an image")
    stream = model.stream("in")
    assert next(stream).source == "in/a.jpg"
    with pytest.raises(InputError, match=r"b\.jpg"):
        next(stream)
    errors = []
    results = model.stream(["in", "nothing*.png", 99], on_error=errors.append)
    assert [result.source for result in results] == ["in/a.jpg", "in/c.jpg"]
    assert [error.source for error in errors] == ["in/b.jpg", "nothing*.png", "99"]


def test_an_iterable_may_reuse_its_buffer_and_is_not_read_far_ahead(model, scene):
    yielded = []

    def generate_frames():
        buffer = scene.copy()
        for value in range(30):
            buffer[0, 0] = value
            yielded.append(value)
            yield buffer

    for index, result in enumerate(model.stream(generate_frames())):
        assert result.image[0, 0, 0] == index
        assert len(yielded) <= index + 6
    assert index == 29


def test_each_result_comes_before_the_next_request(model, scene):
    requests = queue.Queue()
    requests.put(scene)
    # A read ahead would find the queue empty, and raise.
    for count, result in enumerate(model.stream(requests.get_nowait() for _ in range(5)), 1):
        assert len(result) > 5
        requests.put(SCENE if count % 2 else scene)
    assert count == 5


def test_a_pattern_terminates_despite_symlink_cycles():
    copy_scene_to("loop/a/1.jpg", "loop/b/2.jpg")
    for link in ("loop/a/up", "loop/b/up"):
        Path(link).symlink_to("..")
    assert (
        list_locations("loop/**/*.jpg")
        == list_locations("loop")
        == ["loop/a/1.jpg", "loop/b/2.jpg"]
    )


def test_unsupported_files_are_counted(sample, model, caplog):
    copy_scene_to("in/a.jpg", "in/b.dng", "in/c.DNG", "in/d.txt", "in/.DS_Store")
    expected_message = "3 other files not read (2 .dng, 1 .txt)"
    assert expected_message in run_command("segrun", "in", "--model", sample, "--json").stderr
    assert len(list(model.stream("in/*"))) == 1
    assert expected_message in caplog.text


@pytest.mark.parametrize("name", ["clean.mp4", "latin-1-title.avi", "clip.asf"])
def test_common_video_containers(model, edge_case_directory, name):
    results = list(model.stream(edge_case_directory / name))
    assert [result.frame for result in results] == list(range(12))
    assert len(results[0]) >= 9


def test_a_video_gives_every_frame_in_order(model, data):
    results = model.stream(data / "video/car-detection.mp4", imgsz=64)
    frames, times = zip(*((result.frame, result.time) for result in results), strict=True)
    assert frames == tuple(range(377))
    assert np.allclose(np.diff(times), 0.08)


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_phone_video_is_upright_and_keeps_its_timestamps(sample, scene, rotation):
    times = [0, 0.1, 0.15, 0.5, 0.6]
    stored = np.rot90(scene, -rotation // 90)
    write_video("phone.mp4", [stored] * 5, times, rotation)
    # OpenCV's own reader is the reference for the orientation.
    assert abs(cv2.VideoCapture("phone.mp4").read()[1].astype(int) - scene).mean() < 4
    process = run_command(
        "segrun", "phone.mp4", "--model", sample, "--json", "-o", "out", "--classes", "nut"
    )
    records = parse_records(process.stdout)
    assert [record["frame"] for record in records] == list(range(5))
    assert {record["width"] for record in records} == {640}
    with av.open("out/overlay/phone.mp4") as video:
        frames = list(video.decode(video=0))
        assert video.streams.video[0].codec_context.name == "h264"
        assert frames[0].format.name == "yuv420p"
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-3)
    assert np.median(abs(frames[0].to_ndarray(format="bgr24").astype(int) - scene)) < 5


def test_a_broken_video_is_reported(model):
    Path("broken.mp4").write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"broken\.mp4: Invalid data"):
        list(model.stream("broken.mp4"))


def test_a_damaged_frame_does_not_stop_the_others(model, scene):
    with av.open("clip.avi", "w") as container:
        stream = container.add_stream("mjpeg", 10)
        codec = stream.codec_context
        codec.width, codec.height = 64, 48
        codec.pix_fmt = "yuvj420p"
        for index in range(20):
            [packet] = stream.encode(av.VideoFrame.from_ndarray(scene[:48, :64].copy(), "bgr24"))
            if index == 5:
                packet.update(bytes(packet.size))
            container.mux(packet)
    errors = []
    assert len(list(model.stream("clip.avi", on_error=errors.append))) == 19
    assert [str(error) for error in errors] == [
        "clip.avi is damaged: 1 of its frames could not be decoded."
    ]


def test_a_truncated_video_is_reported(model, scene):
    path = Path(write_video("clip.mkv", [np.roll(scene, i * i, 0)[:96, :96] for i in range(60)]))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="cut off"):
        list(model.stream(path))
