"""Crossings, entries, exits and dwell times, on paths with known truth."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segrun import Mask, Masks, Result
from segrun.job.event_log import EventLog
from segrun.job.region_totals import RegionTotals
from segrun.masks import runs
from segrun.sources.frames import Frame, LazyImage, LiveInfo
from tests.support import read_csv_rows

HEIGHT = 200
WIDTH = 400
IMAGE = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
SIDE = 40
GATE = {"gate": "200,200,200,0"}  # Drawn upward, so forward is rightward.
DOCK = {"dock": "100,0,300,200"}


def create_result(centers, index, score):
    masks = []
    for x, y in centers:
        pixels = np.ones((SIDE, SIDE), bool)
        square = runs.from_pixels(pixels, x - SIDE // 2, y - SIDE // 2)
        visible = runs.clip_to_rect(square, (0, 0, WIDTH, HEIGHT))
        masks.append(Mask.from_rle(Mask(visible, (0, 0, 0, 0), (HEIGHT, WIDTH)).rle()))
    return Result(
        xyxy=np.array([mask.rect for mask in masks], np.float32).reshape(-1, 4),
        confidence=np.full(len(masks), score, np.float32),
        class_id=np.zeros(len(masks), np.int64),
        masks=Masks(masks, (HEIGHT, WIDTH)),
        names={0: "box"},
        image=IMAGE,
        frame=index,
        time=index / 10,
    )


@pytest.fixture(scope="module")
def follow_path(model):
    """A function that returns the results for one square at each x, which None hides."""

    def run_stages(x_positions, y=100, score=0.9, gap_index=None, live=None, **options):
        stages = model.create_pipeline(track=True, **options).create_stages()
        results = []
        for index, x in enumerate(x_positions):
            frame = Frame(LazyImage.from_array(IMAGE), index=index, time=index / 10, live=live)
            is_last = not live and index == len(x_positions) - 1
            context = stages.begin_frame(replace(frame, is_last=is_last))
            context.outcome = create_result([] if x is None else [(x, y)], index, score)
            if index == gap_index:
                context.outcome = replace(context.outcome, gap=60.0)
            results.append(stages.finish_frame(context))
        return results

    return run_stages


def list_events(results, event_type):
    return [event for result in results for event in result.events if event.type == event_type]


def list_crossings(results):
    return [(event.direction, event.frame) for event in list_events(results, "line_cross")]


def test_a_pass_gives_each_event_with_its_keys(follow_path):
    results = follow_path(range(55, 360, 10), lines=GATE, zones=DOCK)
    common = {"track_id": 1, "name": "box"}
    assert [event for result in results for event in result.to_dict()["events"]] == [
        common | {"type": "zone_enter", "frame": 5, "time": 0.5, "zone": "dock"},
        common
        | {"type": "line_cross", "frame": 15, "time": 1.5, "line": "gate", "direction": "forward"},
        common
        | {"type": "zone_exit", "frame": 25, "time": 2.5, "zone": "dock", "dwell_seconds": 2.0},
        common | {"type": "track_end", "frame": 30, "time": 3.0},
    ]
    assert results[10].zones == {"dock": {"count": 1, "coverage": 0.04}}
    for result in results:
        assert Result.from_dict(result.to_dict()).to_dict() == result.to_dict()


def test_a_line_drawn_downward_has_forward_to_the_left(follow_path):
    results = follow_path(range(255, 150, -10), lines={"gate": ((200, 0), (200, 200))})
    assert list_crossings(results) == [("forward", 6)]


def test_a_crossing_before_confirmation_is_reported_late_with_its_own_frame(follow_path):
    results = follow_path([None, *range(195, 350, 10)], score=0.6, lines=GATE)
    assert results[2].track_id.tolist() == [-1]
    assert list_crossings(results) == [("forward", 2)]


@settings(max_examples=12)
@given(jitter=st.lists(st.integers(-6, 6), min_size=5, max_size=25))
def test_jitter_on_a_boundary_counts_once(follow_path, jitter):
    path = [*range(160, 200, 5), *np.add(200, jitter).tolist(), *range(205, 240, 5)]
    results = follow_path(path, lines=GATE, zones={"right": "200,0,400,200"})
    assert [direction for direction, _ in list_crossings(results)] == ["forward"]
    assert len(list_events(results, "zone_enter")) == 1


def test_an_object_that_stands_on_a_line_never_crosses(follow_path):
    assert not list_crossings(follow_path([197, 203] * 10, lines=GATE))


def test_a_return_counts_in_both_directions(follow_path):
    path = [*range(172, 230, 5), *range(227, 170, -5)]
    assert list_crossings(follow_path(path, lines=GATE)) == [("forward", 6), ("backward", 18)]


def test_a_path_past_the_end_of_a_line_does_not_cross(follow_path):
    assert not list_crossings(follow_path(range(150, 260, 10), lines={"gate": "200,0,200,90"}))


def test_events_behind_an_occluder_are_interpolated(follow_path):
    path = [None if 170 < x < 240 else x for x in range(55, 360, 10)]
    results = follow_path(path, lines=GATE, zones={"hidden": "180,0,220,200"})
    assert list_crossings(results) == [("forward", 15)]
    assert [event.dwell_seconds for event in list_events(results, "zone_exit")] == [0.4]


def test_a_clipped_object_is_where_its_whole_mask_would_be(follow_path):
    lines = {"entry": "5,200,5,0", "exit": "390,200,390,0"}
    # The visible centroid is beyond the entry line at the start, and before the exit at the end.
    results = follow_path(range(-2, 395, 6), lines=lines)
    assert [event.line for event in list_events(results, "line_cross")] == ["entry", "exit"]


def test_lines_at_the_edges_count_objects_that_are_detected_only_inside(follow_path):
    lines = {"entry": "3,200,3,0", "exit": "397,200,397,0"}
    results = follow_path([None, *range(10, 400, 10), *[None] * 5], lines=lines)
    assert list_crossings(results) == [("forward", 1), ("forward", 39)]


def test_an_object_at_the_edge_needs_to_have_come_from_it(follow_path):
    along_top_edge = follow_path([None, *range(50, 300, 10)], y=15, lines={"top": "0,3,400,3"})
    assert not list_crossings(along_top_edge)
    present_at_start = follow_path(range(15, 200, 10), lines={"entry": "3,200,3,0"})
    assert not list_crossings(present_at_start)


def test_the_last_frame_ends_the_open_tracks(follow_path):
    last = follow_path(range(152, 205, 10), lines=GATE, zones=DOCK)[-1]
    assert [event.type for event in last.events] == ["line_cross", "zone_exit", "track_end"]
    assert last.events[1].dwell_seconds == 0.5


def test_a_stopped_camera_has_the_events_and_totals_of_a_file(model, follow_path):
    options = {"lines": GATE, "zones": DOCK | {"before": "0,0,200,200"}}
    outputs = []
    for name, live in (("file.csv", None), ("camera.csv", LiveInfo())):
        results = follow_path(range(152, 205, 10), live=live, **options)
        records = [result.to_dict() for result in results]
        EventLog(Path(name)).complete_rows(records)
        totals = RegionTotals(model.resolve_settings(**options).inference.regions)
        for record in records:
            totals.add_record(record)
        rows = sorted(list((row | {"timestamp": ""}).values()) for row in read_csv_rows(name))
        outputs.append((rows, totals.format_lines()[0]))
    assert outputs[0] == outputs[1]
    assert outputs[1][1] == "line gate: 1 forward, 0 backward"


def test_no_path_spans_a_disconnection(follow_path):
    results = follow_path([185] * 5 + [215] * 5, gap_index=5, lines=GATE)
    assert not list_crossings(results)
    assert [event.frame for event in list_events(results, "track_end")] == [4, 9]


def test_a_live_frame_has_its_arrival_time(model):
    stages = model.create_pipeline().create_stages()
    frame = Frame(LazyImage.from_array(IMAGE), live=LiveInfo(arrival_time=86400.25))
    context = stages.begin_frame(frame.merge_dropped(replace(frame, live=LiveInfo())))
    context.outcome = create_result([], 0, 1)
    assert stages.finish_frame(context).to_dict()["timestamp"] == "1970-01-02T00:00:00.250+00:00"
