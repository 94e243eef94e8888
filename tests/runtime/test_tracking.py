from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from benchmarks.belt import compute_idf1, count_unique_ids, generate_belt_video
from segrun import Mask, Masks, Result
from segrun.masks import runs
from segrun.result import LowScoreDetections
from segrun.tracking.class_thresholds import ClassThresholdTracker
from segrun.tracking.kalman import KalmanFilter
from segrun.tracking.mask_pairs import measure_mask_pairs
from segrun.tracking.parameters import KalmanParameters
from segrun.tracking.tracker import Tracker
from segrun.tracking.updates import TrackRegistry
from tests.support import parse_records, read_csv_rows, run_command, write_video

IMAGE_SIZE = (400, 900)
ROD = ((50, 50), (90, 90))
OTHER_ROD = ((500, 300), (540, 340))


def create_result(*rods, score=0.9, class_id=0, low_score_boxes=()):
    """Return a result whose instances are thick lines, each given by its two end points."""
    masks = []
    for start, end in rods:
        pixels = cv2.line(np.zeros(IMAGE_SIZE, np.uint8), start, end, 1, 9)
        x, y, width, height = cv2.boundingRect(pixels)
        masks.append(Mask(runs.from_pixels(pixels), (x, y, x + width, y + height), IMAGE_SIZE))
    low_score_count = len(low_score_boxes)
    return Result(
        xyxy=np.reshape([mask.rect for mask in masks], (-1, 4)),
        confidence=np.full(len(masks), score),
        class_id=np.full(len(masks), class_id),
        masks=Masks(masks, IMAGE_SIZE),
        names={0: "rod", 1: "bolt"},
        image=None,
        low_score_detections=LowScoreDetections(
            np.reshape(low_score_boxes, (-1, 4)),
            np.full(low_score_count, 0.15),
            np.zeros(low_score_count, int),
        ),
    )


def track_results(results, tracker=None):
    """Return the ids of each result."""
    tracker = tracker or Tracker()
    return [tracker.update(result).track_id.tolist() for result in results]


def renumber_ids(ids):
    """Number the ids in order of first appearance, so that two groupings can be compared."""
    numbers = {-1: -1}
    return [numbers.setdefault(track_id, len(numbers)) for track_id in ids]


def test_the_kalman_filter_equals_the_matrix_equations():
    parameters = KalmanParameters(maneuver_gain=0)
    kalman_filter = KalmanFilter(parameters)
    frame_count = 3
    transition = np.array([[1, frame_count], [0, 1]])
    process_noise = parameters.acceleration_std**2 * np.array(
        [[frame_count**3 / 3, frame_count**2 / 2], [frame_count**2 / 2, frame_count]]
    )
    predicted = transition @ np.array([[0.02, 0.003], [0.003, 0.001]]) @ transition.T
    predicted += process_noise
    gain = predicted[:, 0] / (predicted[0, 0] + parameters.measurement_std**2)
    corrected = predicted - np.outer(gain, predicted[0])

    position, covariance = kalman_filter.predict_state(
        np.array([[10, 20]]), np.array([[1, -2]]), np.array([[0.02, 0.003, 0.001]]), frame_count
    )
    error = np.array([[2.0, -1.0]])
    correction = kalman_filter.compute_correction(covariance, error, np.array([50]), np.array([1]))
    assert position.tolist() == [[13, 14]]
    np.testing.assert_allclose(correction.position_change, gain[0] * error)
    np.testing.assert_allclose(correction.velocity_change, gain[1] * error)
    np.testing.assert_allclose(correction.covariance[0], corrected[np.triu_indices(2)])


def test_low_score_detections_continue_a_track_around_a_corner_and_are_not_reported():
    moving_right = [create_result(((50 + 4 * step, 50), (90 + 4 * step, 90))) for step in range(10)]
    moving_down = [
        create_result(low_score_boxes=[(82, 46 + step, 131, 95 + step)]) for step in range(1, 60)
    ]
    ids = track_results([*moving_right, *moving_down, create_result(((86, 110), (126, 150)))])
    assert ids == [[1]] * 10 + [[]] * 59 + [[1]]


def test_masks_distinguish_two_rods_with_the_same_box():
    rods = [((50, 50), (150, 150)), ((50, 150), (150, 50))]
    results = [create_result(*rods), create_result(*reversed(rods))] * 4
    assert track_results(results) == [[1, 2], [2, 1]] * 4


def test_a_neighbor_with_an_overlapping_box_gets_an_id_and_a_duplicate_does_not():
    neighbor = ((65, 45), (105, 85))
    ids = track_results([create_result(ROD), *[create_result(ROD, neighbor, ROD)] * 4])
    assert ids[-1] == [1, 2, -1]
    assert track_results([create_result(ROD, ROD)]) == [[1, -1]]


@pytest.mark.parametrize("seed", range(4))
def test_mask_pairs_have_the_areas_of_dense_masks(seed):
    rng = np.random.default_rng(seed)
    first, second = rng.random((2, 5, 9, 12)) < rng.choice([0, 0.5, 1], (2, 5, 1, 1))
    offsets = rng.integers(-8, 9, (5, 2))
    padding = ((0, 0), (8, 8), (8, 8))
    shifted = [
        np.roll(pixels, offset, (1, 0))
        for pixels, offset in zip(np.pad(first, padding), offsets, strict=True)
    ]
    masks = [
        [Mask(runs.from_pixels(pixels), (0, 0, 12, 9), (9, 12)) for pixels in group]
        for group in (first, second)
    ]
    expected = [
        group.sum(axis=(1, 2)) for group in (first, second, shifted & np.pad(second, padding))
    ]
    np.testing.assert_allclose(measure_mask_pairs(*masks, offsets), expected, atol=1e-6)


def test_a_single_frame_detection_gets_no_id_and_a_persistent_one_does():
    frames = [[], [ROD], [], [], [OTHER_ROD], [OTHER_ROD], [OTHER_ROD], [OTHER_ROD]]
    ids = track_results(create_result(*rods) for rods in frames)
    assert ids == [[], [-1], [], [], [-1], [-1], [1], [1]]


@pytest.mark.parametrize("tracker", [Tracker(), ClassThresholdTracker(0.25, {0: 0.2}, 0.1)])
def test_updates_link_the_frames_before_confirmation_to_the_id(tracker):
    frames = [[], [ROD], [], [], [OTHER_ROD], [OTHER_ROD], [OTHER_ROD], *[[]] * 60]
    registry = TrackRegistry()
    updates = [registry.update(tracker.assign_tracks(create_result(*rods))) for rods in frames]
    [discarded_key], [key] = updates[1].keys, updates[4].keys
    assert updates[5].keys == updates[6].keys == key != discarded_key
    assert [update.confirmed for update in updates if update.confirmed] == [{key: 1}]
    assert [key for update in updates for key in update.discarded_keys] == [discarded_key]
    assert [track_id for update in updates for track_id in update.ended_ids] == [1]


@pytest.mark.parametrize("is_reused", [False, True])
def test_no_id_survives_a_long_gap(is_reused):
    result = create_result(ROD)
    still = replace(result, reused=is_reused)
    assert track_results([result, replace(still, gap=60), still, still]) == [[1], [2], [2], [2]]


def test_an_occluded_track_does_not_age_while_the_image_is_still():
    still_frames = [replace(create_result(), reused=True)] * 100
    results = [create_result(ROD), create_result(), *still_frames, create_result(ROD)]
    assert track_results(results)[-1] == [1]


def test_a_frame_index_that_restarts_counts_as_one_frame():
    rods = [((50 + 8 * step, 50), (90 + 8 * step, 90)) for step in range(40)]
    results = [replace(create_result(rod), frame=step % 20) for step, rod in enumerate(rods)]
    assert track_results(results) == [[1]] * 40


def test_objects_that_appear_and_stay_still_get_ids_with_skip_still(model, edge_case_directory):
    path = edge_case_directory / "appear-then-still.mp4"
    expected = list(model.stream(path, track=True))
    results = list(model.stream(path, track=True, skip_still=True))
    assert results[-1].reused
    assert sorted(results[-1].track_id[results[-1].track_id > 0]) == list(range(1, 11))
    assert [(result.track_id > 0).sum() for result in results] == [
        (result.track_id > 0).sum() for result in expected
    ]


def test_a_lowered_threshold_confirms_only_its_own_class():
    result = create_result(ROD, OTHER_ROD, score=[0.3, 0.05], class_id=[0, 1])
    ids = track_results([result] * 20, ClassThresholdTracker(0.25, {1: 0.02}, 0.1))
    assert ids[-1] == [-1, 1]


def test_an_object_keeps_its_id_as_its_score_crosses_the_default_threshold():
    scores = [0.05] * 5 + [0.9] * 5 + [0.15] * 5 + [0.05] * 60 + [0.9] * 5
    results = [create_result(ROD, score=score, class_id=1) for score in scores]
    ids = track_results(results, ClassThresholdTracker(0.25, {1: 0.02}, 0.1))
    assert ids == [[1]] * len(scores)


@pytest.fixture(scope="module")
def belt_video():
    """The frames and the true boxes of every third frame of a belt."""
    frames, truth = zip(*list(generate_belt_video(100, 150))[::3], strict=True)
    return list(frames), truth


@pytest.fixture(scope="module")
def belt_results(model, belt_video):
    return list(model.stream(belt_video[0], track=True))


def test_parts_on_a_belt_keep_their_ids(belt_video, belt_results):
    _, truth = belt_video
    tracks = [
        [pair for pair in zip(result.track_id, result.xyxy, strict=True) if pair[0] > 0]
        for result in belt_results
    ]
    assert compute_idf1(truth, tracks) > 0.75
    assert count_unique_ids(tracks) == pytest.approx(count_unique_ids(truth), rel=0.15)


def test_a_lowered_threshold_leaves_the_tracks_of_other_classes_unchanged(
    model, belt_video, belt_results
):
    def list_other_ids(results):
        return renumber_ids(np.concatenate([r.track_id[r.labels != "bolt"] for r in results]))

    results = list(model.stream(belt_video[0], track=True, conf="0.25,bolt=0.02"))
    assert sum(map(len, results)) > sum(map(len, belt_results))
    assert list_other_ids(results) == list_other_ids(belt_results)
    for result in results:
        ids = result.track_id[result.track_id > 0]
        assert len(set(ids)) == len(ids)


@pytest.mark.parametrize(("track_id", "expected_count"), [(-1, 0), (7, 1)])
def test_supervision_does_not_join_unconfirmed_instances_into_a_track(track_id, expected_count):
    import supervision

    line = supervision.LineZone(supervision.Point(0, 200), supervision.Point(900, 200))
    # One instance is above the line, and in the following frames another one is below it.
    for rod in [ROD] * 3 + [OTHER_ROD] * 3:
        detections = replace(create_result(rod), track_id=np.array([track_id])).to_supervision()
        assert detections.tracker_id.tolist() == [track_id]
        line.trigger(detections)
    assert line.in_count + line.out_count == expected_count


def test_the_command_writes_ids_and_one_row_per_track(sample, scene):
    for name in ("a.mp4", "b.mp4"):
        write_video(name, [np.roll(scene, step, 1) for step in range(6)])
    flags = ["--track", "--save", "json,csv,tracks,overlay", "--conf", 0.6, "-o", "out"]
    process = run_command("segrun", "a.mp4", "b.mp4", "--model", sample, *flags)

    records = parse_records(Path("out/results.jsonl").read_text())
    instance_keys = [
        (record["source"], instance["track_id"])
        for record in records
        for instance in record["instances"]
    ]
    assert ("b.mp4", 1) in instance_keys
    csv_ids = [row["track_id"] for row in read_csv_rows("out/results.csv")]
    assert csv_ids == [str(track_id or "") for _, track_id in instance_keys]

    track_rows = read_csv_rows("out/tracks.csv")
    track_keys = [key for key in dict.fromkeys(instance_keys) if key[1] is not None]
    assert [(row["source"], int(row["track_id"])) for row in track_rows] == track_keys
    assert f"{len(track_rows)} distinct objects" in process.stderr

    first_instance = records[0]["instances"][0]
    assert track_rows[0]["name"] == first_instance["name"]
    assert track_rows[0]["first_time"] == "0.0"
    assert track_rows[0]["last_time"] == "0.5"
    assert float(track_rows[0]["area"]) == pytest.approx(first_instance["area"], rel=0.05)
