"""Ids under camera motion, cuts and irregular times, and the sparse association behind them."""

from dataclasses import replace

import lap
import numpy as np
import pytest

from benchmarks.belt import generate_steady_frames
from segrun import InputError, Mask, Masks, OptionError, Result, Segmenter
from segrun.boxes import compute_iou, create_boxes
from segrun.masks import runs
from segrun.tracking.global_motion import GlobalMotion
from segrun.tracking.pairs import Pairs, find_overlapping_pairs, solve_assignment
from segrun.tracking.parameters import TrackerParameters
from segrun.tracking.tracker import Tracker
from tests.runtime.test_tracking import IMAGE_SIZE, ROD, create_result, track_results
from tests.support import write_video


@pytest.fixture(scope="module")
def belt():
    return generate_steady_frames(100, 1)[0].image


def track_images(model, images, **options):
    tracker = model.create_tracker(**options)
    return [tracker.update(image, time=index / 30) for index, image in enumerate(images)]


@pytest.mark.parametrize("seed", range(4))
def test_sparse_association_equals_the_dense_solver(seed):
    rng = np.random.default_rng(seed)
    first, second = (
        create_boxes(rng.uniform(low, 900, (count, 2)), rng.lognormal(3.4, 0.6, (count, 2)))
        for low, count in [(-200, 400), (0, 300)]
    )
    ious = compute_iou(first[:, None], second)
    rows, columns = find_overlapping_pairs(first, second)
    np.testing.assert_array_equal([rows, columns], ious.nonzero())

    matches = solve_assignment(Pairs(rows, columns, ious[rows, columns]), 0.02)
    _, expected, _ = lap.lapjv(2 - ious, extend_cost=True, cost_limit=2 - 0.02)
    expected_matches = [pair for pair in enumerate(expected) if pair[1] >= 0]
    assert sorted(zip(*matches, strict=True)) == expected_matches


def test_tracking_creates_no_dense_mask(monkeypatch):
    result = create_result(ROD)
    monkeypatch.setattr(Mask, "__array__", lambda *_, **__: pytest.fail("A mask became dense."))
    assert track_results([result] * 2) == [[1], [1]]


@pytest.mark.parametrize(
    "offsets", [[0, 0, 0, 80, 80], [0, 0, 0, 45, 90, 135, 135]], ids=["jump", "indexing"]
)
def test_ids_survive_a_sudden_shift(model, scene, offsets):
    results = track_images(model, [scene[:, x : x + 480] for x in offsets], conf=0.6)
    first, last = results[0], results[-1]
    ious = compute_iou(first.xyxy[:, None], last.xyxy + np.array([1, 0, 1, 0]) * offsets[-1])
    rows, columns = (ious > 0.8).nonzero()
    assert len(rows) >= 4
    assert first.track_id[rows].tolist() == last.track_id[columns].tolist()


def create_box_result(xyxy):
    rects = [tuple(rect) for rect in np.round(xyxy).astype(int).tolist()]
    masks = [
        Mask(
            runs.from_pixels(np.ones((rect[3] - rect[1], rect[2] - rect[0]), bool), *rect[:2]),
            rect,
            IMAGE_SIZE,
        )
        for rect in rects
    ]
    count = len(rects)
    return Result(
        xyxy=np.reshape(xyxy, (-1, 4)),
        confidence=np.full(count, 0.9),
        class_id=np.zeros(count, int),
        masks=Masks(masks, IMAGE_SIZE),
        names={0: "box"},
        image=None,
    )


@pytest.mark.parametrize(("start", "speed"), [(170, 6), (100, 6), (400, -6)])
def test_an_object_keeps_its_id_behind_a_post_with_or_against_the_others(start, speed):
    """The post spans x = 200 to 300. At start 170, it hides a part of the object from frame 0."""
    results = []
    for step in range(50):
        others = [(20 + 6 * step, y, 60 + 6 * step, y + 40) for y in (150, 220, 290)]
        left = start + speed * step
        left, right = (left, min(left + 60, 200)) if left < 200 else (max(left, 300), left + 60)
        visible = [(left, 20, right, 80)] if right - left > 10 else []
        results.append(create_box_result([*others, *visible]))
    assert track_results(results)[-1] == [1, 2, 3, 4]


def test_a_receding_object_does_not_count_as_occluded():
    tracker = Tracker()
    for step in range(60):
        scale = 0.98**step
        box = create_boxes(
            np.array([[100 + 500 * scale, 250 * scale]]), np.array([[200, 150]]) * scale
        )
        assignment = tracker.assign_tracks(create_box_result(box))
        assert assignment.ids.tolist() == [1]
        assert not assignment.hidden_offsets.any()


def test_a_blurred_frame_in_which_a_belt_stops_is_no_cut():
    motion = GlobalMotion(*np.random.default_rng(0).integers(0, 255, (2, 96, 128), np.uint8))
    assert motion.is_cut
    tracker = Tracker()
    for x in [*range(20, 300, 20), 280]:
        result = create_box_result([(x, y, x + 40, y + 40) for y in (50, 150, 250)])
        assignment = tracker.assign_tracks(result, motion if x == 280 else None)
    assert assignment.ids.tolist() == [1, 2, 3]


@pytest.mark.parametrize("conf", [0.25, "0.25,bolt=0.1"])
def test_no_id_passes_a_cut(model, scene, belt, conf):
    results = track_images(model, [scene, scene, belt, belt], conf=conf)
    old_ids, new_ids = (set(results[index].track_id) - {-1} for index in (1, 3))
    assert len(new_ids) > 3
    assert old_ids.isdisjoint(new_ids)
    assert {event.track_id for event in results[2].events} == old_ids


def test_a_black_frame_or_a_change_in_exposure_is_no_cut(model, scene):
    results = track_images(model, [scene, np.zeros_like(scene), scene, scene // 4 * 3], conf=0.6)
    assert set(results[0].track_id) == set(results[2].track_id) >= set(results[3].track_id) - {-1}


def test_the_step_follows_time_where_frame_numbers_hide_a_drop():
    steps = [*range(10), 22, 23]
    results = [
        replace(create_result(((20 + 12 * step, 50), (60 + 12 * step, 90))), frame=index)
        for index, step in enumerate(steps)
    ]
    assert track_results(results)[-1] != [1]
    timed = [replace(result, time=step / 30) for result, step in zip(results, steps, strict=True)]
    assert track_results(timed) == [[1]] * len(steps)


@pytest.mark.parametrize(("seconds", "expected_id"), [(0.5, 2), (9, 2), (11, 1)])
def test_a_hidden_object_keeps_its_id_for_the_track_buffer(seconds, expected_id):
    frames = [[ROD], *[[]] * 100, *[[ROD]] * 4]
    results = [replace(create_result(*rods), time=index / 10) for index, rods in enumerate(frames)]
    tracker = Tracker(parameters=TrackerParameters(max_age_seconds=seconds))
    assert track_results(results, tracker)[-1] == [expected_id]


def test_track_buffer_implies_tracking_and_needs_times(model, scene):
    assert model.resolve_settings(track_buffer=2).stages.track
    with pytest.raises(OptionError, match="track_buffer needs tracking"):
        model.resolve_settings(track_buffer=2, track=False)
    with pytest.raises(OptionError, match="have no times"):
        list(model.stream([scene], track_buffer=2))


@pytest.mark.parametrize("options", [{}, {"propagate": 3}, {"skip_still": True}])
def test_pushed_frames_give_the_records_of_a_stream(model, scene, options):
    write_video("a.mp4", [np.roll(scene, 8 * step, 1) for step in (0, 1, 2, 3, 3, 3, 4)])
    options = {"lines": {"gate": ((320, 0), (320, 480))}, **options}
    images = [result.image for result in model.stream("a.mp4", imgsz=32)]
    expected = list(model.stream("a.mp4", **options))
    tracker = model.create_tracker(**options)
    buffer = np.empty_like(scene)
    events = []
    for image, streamed in zip(images, expected, strict=True):
        buffer[:] = image
        result = tracker.update(buffer, time=streamed.time)
        assert (result.frame, result.time) == (streamed.frame, streamed.time)
        assert (result.propagated, result.reused) == (streamed.propagated, streamed.reused)
        assert result.track_id.tolist() == streamed.track_id.tolist()
        events += result.events
    events += tracker.finish()
    expected_events = [event for result in expected for event in result.events]
    assert sorted((event.type, event.track_id) for event in events) == sorted(
        (event.type, event.track_id) for event in expected_events
    )
    assert tracker.update(scene).frame == 0


def test_invalid_pushed_frames_are_refused_and_keep_the_tracks(sample, scene):
    model = Segmenter(sample, "cpu", every=2)
    with pytest.raises(OptionError, match=r"create_tracker\(\)"):
        model(scene, track=True)
    with pytest.raises(OptionError, match="every does not apply"):
        model.create_tracker(every=2)
    tracker = model.create_tracker()
    first = tracker.update(scene, time=5)
    for time, message in [
        (4, "before"),
        (None, "every frame"),
        (np.nan, "finite"),
        ("6", "finite"),
    ]:
        with pytest.raises(OptionError, match=message):
            tracker.update(scene, time=time)
    with pytest.raises(InputError):
        tracker.update(b"not an image", time=5.1)
    second = tracker.update(scene, time=5.2)
    assert (second.frame, second.track_id[0]) == (1, first.track_id[0])
