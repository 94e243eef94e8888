import threading
from contextlib import closing
from dataclasses import replace
from itertools import combinations, islice

import av
import cv2
import numpy as np
import pytest

from segrun import InputError, Segmenter, stages
from segrun.pipeline.parallel import map_ordered
from segrun.pipeline.pipeline import FrameResult
from segrun.pipeline.predict import Predictor
from segrun.sources.frames import EndOfSource, Frame, InputFailure, LazyImage, LiveInfo
from tests.support import SCENE, assert_same_instances, write_video

FRAMES_PER_SECOND = 10
# A blank frame, a still scene, and the same scene at rest again after it has moved.
SCENE_OFFSETS = [None, *[0] * 7, 6, 12, 18, *[24] * 5]
VIDEO_OPTIONS = {
    "every": 2,
    "start": 0.3,
    "end": 1.3,
    "skip_still": True,
    "track": True,
    "track_buffer": 0.5,
    "propagate": 3,
    "tile": 160,
    "conf": "0.25,bolt=0.05",
    "classes": "nut,bolt",
    "max_det": 2,
}
FRAME_SELECTION_OPTIONS = ("every", "start", "end")
STAGE_OPTIONS = ("skip_still", "track", "track_buffer", "propagate")
OPTION_PAIRS = [
    pair
    for pair in combinations(VIDEO_OPTIONS, 2)
    if pair[0] in FRAME_SELECTION_OPTIONS + STAGE_OPTIONS
]


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    """The path of a small video, and its decoded frames."""
    crop = cv2.imread(str(SCENE))[100:292, 150:406]
    frames = [
        np.zeros_like(crop) if offset is None else np.roll(crop, offset, axis=1)
        for offset in SCENE_OFFSETS
    ]
    path = tmp_path_factory.mktemp("video") / "clip.mkv"
    # Lossless, so that still frames are identical.
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", FRAMES_PER_SECOND)
        stream.codec_context.height, stream.codec_context.width = crop.shape[:2]
        stream.codec_context.pix_fmt = "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())
    return path, frames


@pytest.fixture(scope="module")
def small_model(sample):
    return Segmenter(sample, "cpu", threads=2, imgsz=128)


@pytest.fixture(scope="module")
def predict_frame(small_model, video):
    """Return the result of a plain call on one frame, computed once per image and options."""
    _, frames = video
    cache = {}

    def predict(index, options):
        key = SCENE_OFFSETS[index], *options.items()
        if key not in cache:
            cache[key] = small_model(frames[index], **options)
        return cache[key]

    return predict


@pytest.mark.parametrize("names", OPTION_PAIRS, ids="+".join)
def test_each_pair_of_options_agrees_with_the_plain_run(small_model, video, predict_frame, names):
    options = {name: VIDEO_OPTIONS[name] for name in names}
    image_options = {
        name: value
        for name, value in options.items()
        if name not in FRAME_SELECTION_OPTIONS + STAGE_OPTIONS
    }
    expected_indices = [
        index
        for index in range(0, len(SCENE_OFFSETS), options.get("every", 1))
        if options.get("start", 0) <= index / FRAMES_PER_SECOND < options.get("end", np.inf)
    ]
    results = list(small_model.stream(video[0], **options))

    assert [result.frame for result in results] == expected_indices
    previous_index = None
    has_tracking = "track" in options or "track_buffer" in options
    assert any(result.propagated for result in results) == ("propagate" in options)
    for position, result in enumerate(results):
        assert result.time == pytest.approx(result.frame / FRAMES_PER_SECOND)
        expected = predict_frame(result.frame, image_options)
        if result.propagated:
            assert position % options["propagate"]
            assert max(expected.masks[0].iou(mask) for mask in result.masks) > 0.7
        else:
            assert_same_instances(result, expected)
        is_still = (
            previous_index is not None
            and SCENE_OFFSETS[previous_index] == SCENE_OFFSETS[result.frame]
        )
        if "propagate" in options:  # Only the result of a scheduled keyframe is reused.
            assert result.reused <= (is_still and "skip_still" in options)
        else:
            assert result.reused == (is_still and "skip_still" in options)
        assert (result.track_id is not None) == has_tracking
        previous_index = result.frame

    if has_tracking:
        # The best instance has a high score, so it is confirmed while the scene is still.
        last_still = [result for result in results if SCENE_OFFSETS[result.frame] == 0][-1]
        assert last_still.track_id[0] > 0
        assert last_still.track_id[0] in results[-1].track_id


@pytest.mark.parametrize("thread_count", [1, 2])
def test_every_input_ends_after_its_results_and_failures(sample, scene, thread_count):
    write_video("clip.mp4", [scene[:64, :64]] * 2)
    pipeline = Segmenter(sample, "cpu", thread_count).create_pipeline(imgsz=64)
    events = list(pipeline.process_source([SCENE, "missing.jpg", scene, "clip.mp4"]))
    assert [type(event) for event in events] == [
        *(FrameResult, EndOfSource),
        *(InputFailure, EndOfSource),
        FrameResult,
        *(FrameResult, FrameResult, EndOfSource),
    ]
    assert events[2].error.source == "missing.jpg"


def test_a_registered_stage_has_separate_state_for_each_source(small_model, scene, monkeypatch):
    class CountingStage(stages.Stage):
        frame_count = 0

        @staticmethod
        def is_enabled(settings):
            return True

        def before_inference(self, context):
            if context.frame.index == 1:
                raise InputError("rejected by the stage")

        def after_inference(self, context):
            self.frame_count += 1
            if not isinstance(context.outcome, InputError):
                context.outcome = replace(context.outcome, timings={"count": self.frame_count})

    monkeypatch.setattr(stages, "STAGE_TYPES", (*stages.STAGE_TYPES, CountingStage))
    write_video("clip.mp4", [scene[:64, :64]] * 3)
    errors = []
    results = small_model.stream(["clip.mp4", "clip.mp4"], on_error=errors.append)
    assert [result.timings["count"] for result in results] == [1, 3, 1, 3]
    assert [str(error) for error in errors] == ["rejected by the stage"] * 2


def test_pixels_are_converted_once_and_only_when_needed():
    conversions = []

    def convert():
        conversions.append(np.zeros((2, 2, 3), np.uint8))
        return conversions[-1]

    image = LazyImage(convert)
    assert not conversions
    assert image.load() is image.load()
    assert len(conversions) == 1


def test_a_live_frame_carries_the_audio_and_gap_of_dropped_frames():
    first = Frame(None, index=0, live=LiveInfo(gap_seconds=3.0), audio=("a",))
    second = Frame(None, index=1, live=LiveInfo(), audio=("b",))
    third = Frame(None, index=2, live=LiveInfo(), audio=("c",))
    merged = third.merge_dropped(second.merge_dropped(first))
    assert merged.index == 2
    assert merged.live == LiveInfo(dropped_frame_count=2, gap_seconds=3.0)
    assert merged.audio == ("a", "b", "c")


def test_map_ordered_keeps_order_and_bounds_read_ahead():
    read_items = []

    def generate_items():
        for item in range(40):
            read_items.append(item)
            yield item

    outputs = map_ordered(str, generate_items(), 2, needs_worker=lambda item: item % 2 == 0)
    for index, output in enumerate(outputs):
        assert output == str(index)
        # At most 3 even items are pending, each followed by an odd one.
        assert len(read_items) - index <= 6
    assert len(read_items) == 40


def test_map_ordered_refills_its_queue_before_each_output():
    items = iter(range(40))
    outputs = map_ordered(str, items, 2, needs_worker=lambda item: item % 5 == 4, queue_length=4)
    assert list(islice(outputs, 6)) == list("012345")
    assert next(items) == 25


def test_the_caller_computes_queued_items_instead_of_waiting():
    # The two items need two threads, and the pool has one.
    barrier = threading.Barrier(2, timeout=60)

    def compute_item(item):
        barrier.wait()
        return item, threading.current_thread()

    items, threads = zip(*map_ordered(compute_item, range(2), 2, queue_length=4), strict=True)
    assert items == (0, 1)
    assert threading.current_thread() in threads


@pytest.mark.parametrize(("camera_count", "expected_batch_sizes"), [(3, [3]), (6, [4, 2])])
def test_cameras_share_a_batch_that_waits_for_none_of_them(
    small_model, scene, monkeypatch, camera_count, expected_batch_sizes
):
    all_buffered = threading.Barrier(camera_count + 1, timeout=60)
    batch_sizes = []

    def read_one_frame(item, options, stop):
        yield Frame(LazyImage.from_array(scene), item, index=0, time=0, live=LiveInfo())
        all_buffered.wait()
        stop.wait()

    class WaitingStage(stages.TrackingStage):
        def before_inference(self, context):
            if not waited:
                waited.append(all_buffered.wait())

    def predict_batch(predictor, images, *arguments, predict=Predictor.__call__):
        batch_sizes.append(len(images))
        return predict(predictor, images, *arguments)

    waited = []
    monkeypatch.setattr("segrun.sources.read.read_live_frames", read_one_frame)
    monkeypatch.setattr(stages, "STAGE_TYPES", (WaitingStage,))
    monkeypatch.setattr(Predictor, "preferred_batch_size", 4)
    monkeypatch.setattr(Predictor, "__call__", predict_batch)
    with closing(small_model.stream(list(range(camera_count)), track=True)) as stream:
        sources = {result.source for result in islice(stream, camera_count)}
    assert len(sources) == camera_count
    assert batch_sizes == expected_batch_sizes


def test_results_do_not_change_when_a_large_buffer_is_reused(small_model, scene):
    original = cv2.resize(scene, (1280, 960))
    expected = small_model(original[..., ::-1], color="rgb")
    assert len(expected)
    buffer = original.copy()
    results = [small_model(buffer), *small_model.stream([buffer] * 2), *small_model.stream(buffer)]
    buffer[:] = 0
    for result in results:
        assert np.array_equal(result.image, original)
        assert result.to_dict() == expected.to_dict()
