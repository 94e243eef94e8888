"""Runs that read no image convert only the sampled rows of a video frame, with equal results."""

from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from segrun.outputs import WRITERS
from segrun.sources.video_pixels import FrameConverter
from tests.support import run_command, write_video

LOW_CONF = 0.02


def list_results(pipeline, source):
    return [event.result for event in pipeline.process_source(source) if hasattr(event, "result")]


def write_tagged_video(path, image, pixel_format, **attributes):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 10, options={"preset": "ultrafast"})
        stream.codec_context.height, stream.codec_context.width = image.shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        for shift in (0, 5):
            frame = av.VideoFrame.from_ndarray(np.roll(image, shift, axis=1), "bgr24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("size", "pixel_format", "attributes", "options", "expected_row_count"),
    [
        ((960, 720), "yuv420p", {}, {}, 240),
        ((960, 720), "yuvj420p", {"colorspace": 1}, {}, 240),
        ((1280, 720), "yuv420p", {"colorspace": 1}, {}, 360),
        ((540, 960), "yuv420p", {}, {"zones": {"all": [(0, 0), (500, 0), (500, 900)]}}, 320),
        ((958, 720), "yuv420p", {}, {}, None),
        ((960, 720), "yuv422p", {}, {}, None),
        ((960, 720), "yuv420p", {"color_trc": 18}, {}, None),
        ((960, 720), "yuv420p", {"sample_aspect_ratio": 2}, {}, None),
        ((960, 720), "yuv420p", {}, {"roi": [(30, 30), (900, 700)]}, None),
        ((960, 720), "yuv420p", {}, {"tile": 720}, None),
    ],
)
def test_results_without_images_equal_those_of_the_whole_conversion(
    model, scene, monkeypatch, size, pixel_format, attributes, options, expected_row_count
):
    row_counts = set()
    convert_rows = FrameConverter._convert_rows

    def record_rows(self, frame, rows):
        row_counts.add(len(rows))
        return convert_rows(self, frame, rows)

    monkeypatch.setattr(FrameConverter, "_convert_rows", record_rows)
    path = write_tagged_video("a.mp4", cv2.resize(scene, size), pixel_format, **attributes)
    pipeline = model.create_pipeline(imgsz=320, conf=LOW_CONF, **options)
    expected = list_results(pipeline, path)
    assert len(expected[0])
    assert not row_counts
    results = list_results(replace(pipeline, keeps_images=False), path)
    assert [each.to_dict() for each in results] == [each.to_dict() for each in expected]
    assert results[1].image.shape == expected[1].image.shape
    assert row_counts == ({expected_row_count} if expected_row_count else set())


def test_formats_that_read_no_image_are_the_same_beside_one_that_does(sample, scene):
    write_video("a.mp4", [cv2.resize(scene, (960, 720))] * 4)
    formats = ",".join(name for name, writer in WRITERS.items() if not writer.reads_images)
    arguments = ["segrun", "a.mp4", "--model", sample, "--imgsz", 320, "--propagate", 2]
    run_command(*arguments, "--save", formats, "-o", "without")
    run_command(*arguments, "--save", f"{formats},crops", "-o", "with")
    for name in ("results.jsonl", "results.csv", "tracks.csv", "events.csv"):
        assert Path("without", name).read_text() == Path("with", name).read_text()
    crop_paths = list(Path("with/crops").rglob("*.png"))
    assert crop_paths
    assert all(cv2.imread(str(path))[..., :3].any() for path in crop_paths)
