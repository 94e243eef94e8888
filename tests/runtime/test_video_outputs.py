"""Overlay and redacted copies: their duration, their audio and what they cover."""

from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun import Segmenter
from segrun.outputs.redact import Redactor
from tests.support import parse_records, run_command, write_boxes_graph

AUDIO_RATE_HZ = 32_000
NOISE = np.random.default_rng(0).integers(0, 256, (320, 320, 3), np.uint8)


def write_video_with_tone(path, audio_offset=0, video_offset=0):
    """Write 6 seconds at 10 fps with a tone from 3 to 4. Offsets are timestamps, in seconds."""
    samples_per_frame = AUDIO_RATE_HZ // 10
    tone = (np.sin(np.arange(samples_per_frame) * 0.1) * 20_000).astype(np.int16)[None]
    # Without interleaving by timestamp, as a camera sends its packets.
    with av.open(path, "w", container_options={"max_interleave_delta": "1"}) as container:
        video = container.add_stream("libx264", 10, options={"tune": "zerolatency", "g": "10"})
        video.codec_context.width = video.codec_context.height = 64
        audio = container.add_stream("mp2", AUDIO_RATE_HZ, layout="mono")
        for index in range(60):
            frame = av.VideoFrame.from_ndarray(np.full((64, 64, 3), index, np.uint8), "bgr24")
            frame.pts = index + 10 * video_offset
            container.mux(video.encode(frame))
            samples = tone if 30 <= index < 40 else np.zeros_like(tone)
            audio_frame = av.AudioFrame.from_ndarray(samples, "s16", "mono")
            audio_frame.sample_rate = AUDIO_RATE_HZ
            audio_frame.pts = samples_per_frame * index + AUDIO_RATE_HZ * audio_offset
            container.mux(audio.encode(audio_frame))
        container.mux(video.encode())
    return Path(path)


def write_overlay_and_redacted_videos(source, *arguments):
    """Run segrun, and return the paths of the overlay and the redacted copy."""
    model = write_boxes_graph("a.onnx", [10, 10, 40, 40], np.ones((16, 16)))
    save = ["--save", "overlay,redacted,json"]
    run_command("segrun", source, "--model", model, *save, *arguments, "-o", "out")
    return [f"out/{name}/{Path(source).stem}.mp4" for name in ("overlay", "redacted")]


def decode_audio(path, track_index=0):
    with av.open(str(path)) as container:
        return list(container.decode(audio=track_index))


def list_tone_times(path):
    return [frame.time for frame in decode_audio(path) if abs(frame.to_ndarray()).max() > 0.05]


def list_stream_durations(path):
    with av.open(path) as container:
        return [float(stream.duration * stream.time_base) for stream in container.streams]


def test_audio_stays_synchronized_with_the_selected_frames():
    paths = write_overlay_and_redacted_videos(
        write_video_with_tone("a.mkv"), "--start", 2, "--end", 5, "--every", 4
    )
    first_record = parse_records(Path("out/results.jsonl").read_text())[0]
    assert first_record["time"] == pytest.approx(2, abs=0.05)
    for path in paths:
        times = list_tone_times(path)
        assert [times[0], times[-1]] == pytest.approx([1, 2], abs=0.06)
        assert list_stream_durations(path) == pytest.approx([3, 3], abs=0.06)


def test_a_long_last_frame_keeps_its_duration(edge_case_directory):
    for path in write_overlay_and_redacted_videos(edge_case_directory / "long-last-frame.mp4"):
        assert list_stream_durations(path) == pytest.approx([10, 10], abs=0.05)


def test_audio_follows_its_timestamps_when_its_clock_is_fast(edge_case_directory):
    overlay, _ = write_overlay_and_redacted_videos(edge_case_directory / "fast-audio-clock.mkv")
    assert list_tone_times(overlay)[0] == pytest.approx(55, abs=0.08)


def test_every_audio_track_is_kept(edge_case_directory):
    def find_peak_frequency(path, track_index):
        frames = decode_audio(path, track_index)
        samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
        return abs(np.fft.rfft(samples)).argmax() * frames[0].sample_rate / len(samples)

    source = edge_case_directory / "two-audio-tracks.mp4"
    expected = [find_peak_frequency(source, index) for index in range(2)]
    for path in write_overlay_and_redacted_videos(source):
        frequencies = [find_peak_frequency(path, index) for index in range(2)]
        assert frequencies == pytest.approx(expected, abs=2)


@pytest.mark.parametrize(("audio_offset", "video_offset"), [(1000, 0), (0, 1000)])
def test_audio_on_another_clock_is_aligned_with_the_video(audio_offset, video_offset):
    overlay, _ = write_overlay_and_redacted_videos(
        write_video_with_tone("a.ts", audio_offset, video_offset)
    )
    assert list_tone_times(overlay)[0] == pytest.approx(3, abs=0.08)
    assert list_stream_durations(overlay) == pytest.approx([6, 6], abs=0.1)


def test_audio_continues_across_concatenated_recordings():
    path = write_video_with_tone("a.ts")
    path.write_bytes(path.read_bytes() * 3)
    overlay, _ = write_overlay_and_redacted_videos(path)
    times = np.array(list_tone_times(overlay))
    tone_starts = times[np.diff(times, prepend=0) > 1]
    assert tone_starts == pytest.approx([3, 9, 15], abs=0.08)


def segment_boxes(boxes, logits=None, **options):
    logits = np.ones((80, 80)) if logits is None else logits
    return Segmenter(write_boxes_graph("a.onnx", boxes, logits))(NOISE, **options)


def has_detail(pixels):
    return abs(np.diff(pixels.astype(int), axis=1)).max() > 1


def test_redaction_has_a_margin_and_persists_for_five_missed_frames():
    result = segment_boxes([100, 100, 200, 200])
    redactor = Redactor()
    for image in (redactor.redact_image(result), redactor.redact_image(result[:0])):
        assert not has_detail(image[90:210, 90:210])
        assert np.array_equal(image[:60], NOISE[:60])
    later_images = [redactor.redact_image(result[:0]) for _ in range(5)]
    assert not has_detail(later_images[3][90:210, 90:210])
    assert np.array_equal(later_images[4], NOISE)


def test_redaction_covers_instances_beyond_max_det():
    result = segment_boxes([[10, 10, 80, 80], [200, 200, 300, 300]], max_det=1)
    assert len(result) == 1
    assert not has_detail(Redactor().redact_image(result)[200:300, 200:300])


def test_redaction_covers_holes():
    ring = cv2.circle(np.ones((80, 80)), (40, 40), 22, -1, cv2.FILLED)
    result = segment_boxes([40, 40, 280, 280], ring)
    assert not result.masks[0].dense()[160, 160]
    assert not has_detail(Redactor().redact_image(result)[40:280, 40:280])


def test_redaction_follows_a_moving_instance():
    redactor = Redactor()
    for left in range(10, 250, 30):
        result = segment_boxes([left, 100, left + 40, 220])
        assert np.array_equal(redactor.redact_image(result), Redactor().redact_image(result))


def test_redaction_covers_a_lost_instance_beside_a_detected_one():
    result = segment_boxes([[100, 100, 140, 220], [170, 100, 210, 220]])
    redactor = Redactor()
    redactor.redact_image(result)
    assert not has_detail(redactor.redact_image(result[:1])[100:220, 170:210])


def test_redaction_covers_an_instance_that_is_only_partly_detected():
    redactor = Redactor()
    redactor.redact_image(segment_boxes([100, 40, 200, 280]))
    image = redactor.redact_image(segment_boxes([100, 220, 200, 280]))
    assert not has_detail(image[40:180, 100:200])


def test_a_redaction_filter_replaces_the_covered_pixels():
    result = segment_boxes([100, 100, 200, 200])
    redactor = Redactor(lambda crop, _cell_size: np.zeros_like(crop))
    assert not redactor.redact_image(result)[100:200, 100:200].any()
    assert not redactor.redact_image(replace(result, truncated=True)).any()
