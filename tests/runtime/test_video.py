"""Video files: their displayed pixels, frame selection, timing and damage."""

import gc
import threading
from contextlib import closing
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun import InputError, OptionError
from segrun.sources import DecodeOptions, Input, video_decoder
from segrun.sources.prefetch import prefetch_items
from segrun.sources.tone_mapping import HDR_TRANSFERS, tone_map_image
from segrun.sources.video import read_container_frames, read_video_frames
from segrun.sources.video_demuxer import Demuxer
from tests.support import write_video

KEYFRAME_INTERVAL = 8


@pytest.fixture(params=[1, 4], ids=["slice threads", "frame threads"])
def _cpu_count(request, monkeypatch):
    monkeypatch.setattr(video_decoder, "count_usable_cpus", lambda: request.param)
    monkeypatch.setattr(video_decoder, "_MIN_FRAME_THREAD_PIXELS", 0)


def write_indexed_video(path, codec="libx264", frame_count=60, times=None, **options):
    """Write a 10 fps video in which each frame has as many white rows as its index."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, options=options)
        stream.codec_context.width = stream.codec_context.height = 64
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index in range(frame_count):
            pixels = np.zeros((64, 64, 3), np.uint8)
            pixels[:index] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "bgr24")
            frame.pts = round(1000 * times[index]) if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_noisy_video(path, codec="libx264"):
    """Write 24 frames with B-frames, each large enough to span several MPEG-TS packets."""
    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 220, (24, 32, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    parameters = f"keyint={KEYFRAME_INTERVAL}:scenecut=0:b-adapt=0:bframes=2:b-pyramid=0:qp=20"
    options = {f"{codec[3:]}-params": parameters + ":log-level=none" * (codec == "libx265")}
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, options=options)
        stream.codec_context.height, stream.codec_context.width = blocks.shape[:2]
        for index in range(24):
            pixels = np.roll(blocks, index, 1) + rng.integers(0, 30, blocks.shape, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode())
    return Path(path)


def read_frames(path, **options):
    """Return the frames of a file, and the message of the error that follows them, or None."""
    frames = []
    try:
        frames.extend(read_video_frames(Input(str(path), "video"), DecodeOptions(**options)))
    except InputError as error:
        return frames, str(error)
    return frames, None


def read_indexed_frames(path, **options):
    """Like `read_frames`, with each frame as (index, time, the index that its pixels show)."""
    frames, error = read_frames(path, **options)
    rows = [
        (frame.index, frame.time, int((frame.image.load()[:, 0, 0] > 127).sum()))
        for frame in frames
    ]
    return rows, error


def list_packet_ranges(path):
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux() if packet.size]


def compute_mean_difference(first, second):
    return abs(first.astype(int) - second).mean()


@pytest.mark.parametrize("name", ["mirrored.mp4", "wide-pixels.mp4", "b-frames.avi"])
def test_frames_match_what_a_player_displays(model, edge_case_directory, name):
    results = list(model.stream(edge_case_directory / name))
    assert [result.time for result in results] == pytest.approx(np.arange(12) * 0.04)
    for result, expected in zip(
        results, model.stream(edge_case_directory / "clean.mp4"), strict=True
    ):
        assert compute_mean_difference(result.image, expected.image) < 4


def test_bt709_colors_are_converted_with_their_own_matrix():
    # BT.709's limited-range Y, Cb and Cr for pure green, to which BT.601's matrix adds red.
    planes = np.broadcast_to(np.array([173, 42, 26], np.uint8)[:, None, None], (3, 64, 64))
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=64, pix_fmt="yuv444p")
        frame = av.VideoFrame.from_ndarray(planes.copy(), "yuv444p")
        stream.codec_context.colorspace = frame.colorspace = 1
        container.mux([*stream.encode(frame), *stream.encode()])
    [decoded], _ = read_frames("a.mkv")
    assert decoded.image.load()[0, 0].tolist() == pytest.approx([0, 255, 0], abs=2)


@pytest.mark.parametrize("name", ["hdr-hlg.mp4", "hdr-pq.mp4"])
def test_hdr_is_tone_mapped(edge_case_directory, name):
    frames, _ = read_frames(edge_case_directory / name)
    references, _ = read_frames(edge_case_directory / "hdr-reference-sdr.mp4")
    assert len(frames) == 5
    for frame, reference in zip(frames, references, strict=True):
        assert compute_mean_difference(frame.image.load(), reference.image.load()) < 3


@pytest.mark.parametrize("transfer", HDR_TRANSFERS)
def test_tone_mapping_keeps_gray_neutral_and_compresses_highlights(transfer):
    ramp = np.arange(256, dtype=np.uint8).repeat(3).reshape(256, 1, 3)
    mapped = tone_map_image(ramp, transfer, primaries=9)[:, 0].astype(int)
    assert np.ptp(mapped, axis=1).max() <= 1
    assert (np.diff(mapped[:, 1]) >= 0).all()
    assert mapped[0, 1] == 0
    assert mapped[192, 1] < mapped[255, 1]


def test_reserved_color_tags_are_treated_as_unspecified(edge_case_directory):
    frames, error = read_frames(edge_case_directory / "reserved-colour-tags.mp4")
    assert error is None
    assert len(frames) == 2
    clean, _ = read_frames(edge_case_directory / "clean.mp4")
    assert compute_mean_difference(frames[0].image.load(), clean[0].image.load()) < 6


def test_an_unsupported_video_fails_once_and_does_not_affect_others(model, edge_case_directory):
    with av.open("wide.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10)
        stream.codec_context.width, stream.codec_context.height = 16400, 16
        container.mux(stream.encode(av.VideoFrame(16400, 16)) + stream.encode())
    errors = []
    sources = [edge_case_directory / "ycgco.mp4", "wide.mkv", edge_case_directory / "clean.mp4"]
    assert len(list(model.stream(sources, on_error=errors.append, imgsz=64))) == 12
    color_error, size_error = map(str, errors)
    assert "cannot convert its color space" in color_error
    assert "16400x16, and the limits" in size_error


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.avi", "mpeg4"), ("a.wmv", "wmv2"), ("a.flv", "flv"), ("a.ts", "libx264")],
)
def test_a_truncated_file_is_an_error(scene, name, codec):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, 10)
        stream.codec_context.height, stream.codec_context.width = 240, 320
        for index in range(40):
            pixels = np.roll(scene, index**2, 0)[:240, :320].copy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "bgr24")))
        container.mux(stream.encode())
    assert read_frames(name)[1] is None
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2 | 1])
    assert "cut off" in read_frames(name)[1]


def test_a_timecode_track_does_not_hide_truncation(edge_case_directory):
    frames, error = read_frames(edge_case_directory / "truncated-with-timecode.mp4")
    assert len(frames) == 20
    assert "cut off after 2.0 of its 4.0 seconds" in error


def test_an_mp4_without_its_last_packet_is_truncated():
    with (
        av.open(write_indexed_video("a.mp4", frame_count=20)) as source,
        av.open("b.mp4", "w", container_options={"movflags": "+faststart"}) as copy,
    ):
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                copy.mux(packet)
    last_position, _ = list_packet_ranges("b.mp4")[-1]
    Path("b.mp4").write_bytes(Path("b.mp4").read_bytes()[:last_position])
    assert "cut off" in read_frames("b.mp4")[1]


@pytest.mark.usefixtures("_cpu_count")
@pytest.mark.parametrize("damaged_index", [5, 18, 19])
@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mjpeg"), ("a.mp4", "libx264")])
def test_frames_after_a_lost_frame_keep_their_indices(name, codec, damaged_index):
    options = {"tune": "zerolatency", "g": "1", "qp": "4"} if codec == "libx264" else {}
    write_indexed_video(name, codec, 20, **options)
    position, size = list_packet_ranges(name)[damaged_index]
    with Path(name).open("r+b") as file:
        file.seek(position)
        file.write(b"\x7f" * size)
    rows, error = read_indexed_frames(name)
    assert rows == [(n, pytest.approx(n / 10), n) for n in range(20) if n != damaged_index]
    assert "1 of its frames" in error


@pytest.mark.usefixtures("_cpu_count")
def test_frames_predicted_from_a_damaged_frame_are_skipped(edge_case_directory):
    frames, error = read_frames(edge_case_directory / "lost-packets.ts")
    assert [frame.index for frame in frames] == list(range(10, 40))
    assert "10 of its frames could not be decoded" in error


def test_frame_threads_report_the_same_damage_as_one_thread(monkeypatch):
    monkeypatch.setattr(video_decoder, "_MIN_FRAME_THREAD_PIXELS", 0)
    monkeypatch.setattr(video_decoder, "_EXTRA_THREAD_PIXEL_BUDGET", 0)
    path = write_noisy_video("a.mp4")
    data = path.read_bytes()
    error_count = 0
    for position, size in list_packet_ranges(path):
        damaged = bytearray(data)
        damaged[position + size // 2 : position + size] = bytes(size - size // 2)
        path.write_bytes(damaged)
        outcomes = []
        for cpu_count in (1, 2, 7):
            monkeypatch.setattr(video_decoder, "count_usable_cpus", partial(int, cpu_count))
            frames, error = read_frames(path)
            outcomes.append(([frame.index for frame in frames], error))
        assert outcomes[1:] == [outcomes[0]] * 2
        error_count += error is not None
    assert error_count >= 12


@pytest.mark.usefixtures("_cpu_count")
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_lost_transport_packets_are_reported_and_concatenation_is_not(codec):
    path = write_noisy_video("a.ts", codec)
    data = path.read_bytes()
    position, _ = list_packet_ranges(path)[KEYFRAME_INTERVAL + 3]
    path.write_bytes(data[: position + 188] + data[position + 2 * 188 :])
    frames, error = read_frames(path)
    assert "is damaged" in error
    assert [frame.index for frame in frames[-KEYFRAME_INTERVAL:]] == list(range(16, 24))
    path.write_bytes(data * 2)
    frames, error = read_frames(path)
    assert error is None
    assert len(frames) == 48


@pytest.mark.usefixtures("_cpu_count")
@pytest.mark.parametrize(
    "name",
    [
        *("constant.mp4", "variable.mp4", "open-gop.mp4", "open-gop.mkv"),
        *("a.mkv", "a.ts", "a.avi", "mpeg4.avi", "a.h264"),
    ],
)
def test_every_start_and_end_keep_source_indices_and_times(name):
    times = None
    if "variable" in name:
        times = [n / 10 + 0.03 * (n % 3) + 0.5 * (n > 9) for n in range(60)]
    if "mpeg4" in name:
        write_indexed_video(name, "mpeg4", g="8", bf="2")
    else:
        parameters = {"x264-params": f"open-gop={int('open-gop' in name)}:scenecut=0"}
        write_indexed_video(name, times=times, g="8", qp="4", **parameters)
    all_rows, _ = read_indexed_frames(name)
    assert [(index, shown) for index, _, shown in all_rows] == [(n, n) for n in range(60)]
    for start, end, every in (
        (2.35, 4.15, 1),
        (2.45, None, 3),
        (None, 1.05, 4),
        (0.05, 99, 1),
        (1.41, 2, 1),
        (3.11, 4, 2),
    ):
        expected = [
            (index, time, shown)
            for index, time, shown in all_rows
            if (start or 0) <= time < (end or 99) and index % every == 0
        ]
        assert read_indexed_frames(name, start=start, end=end, every=every) == (expected, None)
    assert "before --start" in read_frames(name, start=60)[1]


@pytest.mark.parametrize("frame_count", [5, 30])
def test_time_continues_across_concatenated_recordings(frame_count):
    recording = Path(write_indexed_video("a.ts", frame_count=frame_count)).read_bytes()
    Path("joined.ts").write_bytes(recording * 2)
    rows, _ = read_indexed_frames("joined.ts")
    assert [time for _, time, _ in rows] == pytest.approx(np.arange(2 * frame_count) / 10)
    start = frame_count / 10 + 0.15
    assert read_indexed_frames("joined.ts", start=start) == (rows[frame_count + 2 :], None)


@pytest.mark.usefixtures("_cpu_count")
def test_concatenated_recordings_may_have_different_stream_ids(edge_case_directory):
    frames, error = read_frames(edge_case_directory / "joined-stream-ids.ts")
    assert error is None
    assert [frame.index for frame in frames] == list(range(80))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(80) / 10)
    assert np.array_equal(frames[39].image.load(), frames[79].image.load())


@pytest.mark.parametrize(("thread_count", "has_codec_threads"), [(1, False), (4, True)])
@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux's thread list")
def test_decoder_threads_follow_thread_count(thread_count, has_codec_threads):
    write_video("a.mp4", [np.zeros((720, 1280, 3), np.uint8)] * 10)
    threads_before = set(Path("/proc/self/task").iterdir())
    options = DecodeOptions(thread_count=thread_count)
    with av.open("a.mp4") as container:
        frames = read_container_frames(container, Input("a.mp4", "video"), options)
        next(frames)
        new_threads = set(Path("/proc/self/task").iterdir()) - threads_before
    assert len(new_threads) >= thread_count if has_codec_threads else not new_threads


def test_prefetching_is_bounded_and_closes_its_source():
    produced = []
    is_queue_full = threading.Event()
    is_closed = threading.Event()

    def generate_items():
        try:
            for index in range(100):
                produced.append(index)
                if index == 3:
                    is_queue_full.set()
                yield index
        finally:
            is_closed.set()

    with closing(prefetch_items(generate_items(), capacity=3)) as items:
        assert next(items) == 0
        assert is_queue_full.wait(30)
    assert is_closed.wait(30)
    assert produced == [0, 1, 2, 3]


def test_skip_still_detects_a_change_in_twelve_bit_video(model, scene):
    with av.open("a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10)
        codec = stream.codec_context
        codec.height, codec.width = scene.shape[:2]
        codec.pix_fmt = "gray16le"
        for shift in (0, 0, 25):
            pixels = np.roll(scene[..., 1], shift, 1).astype(np.uint16) * 16
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray16le")))
    results = model.stream("a.mkv", skip_still=True, sample_range=(0, 4095))
    assert [result.reused for result in results] == [False, True, False]


def test_skip_still_restarts_for_each_file(model, scene):
    cv2.imwritemulti("a.tif", [scene] * 2)
    results = model.stream(["a.tif"] * 2, skip_still=True)
    assert [result.reused for result in results] == [False, True] * 2


def test_video_options_are_rejected_for_images(model, scene):
    with pytest.raises(OptionError, match="stream"):
        model(scene, track=True)
    with pytest.raises(OptionError, match="not of arrays"):
        list(model.stream([scene], every=2))
    cv2.imwrite("a.png", scene)
    for source, options in (("a.png", {"track": True}), (Path("a.png").read_bytes(), {"every": 2})):
        with pytest.raises(OptionError, match="no effect"):
            list(model.stream(source, **options))
    with pytest.raises(OptionError, match="start"):
        model.stream("a.mp4", start=3, end=2)
    cv2.imwritemulti("a.tif", [scene] * 2)
    with pytest.raises(InputError, match="no times"):
        list(model.stream("a.tif", start=1))


def apply_change(change_type, image, step):
    if change_type == "small object":
        return cv2.circle(image.copy(), (40 + 3 * step, 50), 4, (230, 230, 230), -1)
    if change_type == "drift":
        translation = np.float32([[1, 0, step / 8], [0, 1, 0]])
        return cv2.warpAffine(image, translation, image.shape[1::-1])
    if change_type == "color":
        color = (0, 0, 200) if step > 9 else (200, 60, 0)
        return cv2.circle(image.copy(), (40, 50), 20, color, -1)
    if change_type == "light":
        return cv2.add(image, (step, step, step))
    return image


@pytest.mark.parametrize(
    ("change_type", "expected_inference_counts"),
    [
        ("noise", [1]),
        ("small object", [24]),
        ("color", [2]),
        ("drift", range(3, 16)),
        ("light", range(6, 13)),
    ],
)
def test_skip_still_detects_changes_and_ignores_noise(
    model, scene, change_type, expected_inference_counts
):
    rng = np.random.default_rng(0)
    frames = [
        apply_change(change_type, scene, step) + rng.normal(0, 5, scene.shape) for step in range(24)
    ]
    write_video("a.mp4", [frame.clip(0, 255).astype(np.uint8) for frame in frames])
    results = list(model.stream("a.mp4", skip_still=True))
    assert [result.frame for result in results] == list(range(24))
    assert sum(not result.reused for result in results) in expected_inference_counts
    for previous, result in pairwise(results):
        if result.reused:
            record = result.to_dict()
            assert record["reused"]
            assert record["instances"] == previous.to_dict()["instances"]


def test_a_video_that_ends_early_is_freed_without_the_garbage_collector():
    write_indexed_video("a.mp4")
    gc.collect()
    gc.disable()
    try:
        assert len(read_frames("a.mp4", end=1)[0]) == 10
        assert not any(type(each) is Demuxer for each in gc.get_objects())
    finally:
        gc.enable()


def test_frames_are_freed_without_the_garbage_collector(scene):
    def count_video_frames():
        return sum(type(each) is av.VideoFrame for each in gc.get_objects())

    write_video("a.mp4", [cv2.resize(scene, (64, 48))] * 20)
    gc.collect()
    gc.disable()
    try:
        initial_count = count_video_frames()
        frames = read_video_frames(Input("a.mp4", "video"), DecodeOptions())
        assert len([frame.image.load().shape for frame in frames]) == 20
        assert count_video_frames() <= initial_count
    finally:
        gc.enable()


@pytest.mark.parametrize(("bands", "channel_order"), [(None, [0, 1, 2]), ((1,), [2, 2, 2])])
def test_camera_channel_order(model, scene, monkeypatch, bands, channel_order):
    # A one-frame capture replaces the device.
    cv2.imwrite("still.png", scene)
    open_capture = partial(cv2.VideoCapture, "still.png")
    expected = open_capture().read()[1]
    monkeypatch.setattr(cv2, "VideoCapture", lambda _: open_capture())
    with closing(model.stream(0, bands=bands)) as stream:
        assert np.array_equal(next(stream).image, expected[..., channel_order])
