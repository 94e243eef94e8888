"""Lines and zones through the command, and on videos with known counts."""

import re
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.analytics import (
    LINE_POSITIONS,
    count_with_model,
    count_with_true_masks,
    generate_counting_belt,
)
from segrun import Segmenter
from segrun.job.event_log import EventLog
from tests.support import (
    BIN,
    SCENE,
    parse_records,
    read_csv_rows,
    read_output_files,
    run_command,
    write_video,
)

EVENTS = Path("out/events.csv")


@pytest.fixture(scope="module")
def belt_run(sample, tmp_path_factory):
    """The arguments of a run on two videos, and its directory and summary if it is unbroken."""
    directory = tmp_path_factory.mktemp("belt")
    frames = generate_counting_belt(1, 48).render_frames()
    videos = [write_video(directory / f"{first}.mp4", frames[first::4]) for first in (0, 1)]
    arguments = [*videos, "--model", sample, "--device", "cpu", "--save", "json,events"]
    arguments += ["--line", "=gate=480,0,480,480", "--zone", "dock=380,0,560,480"]
    summary = run_command("segrun", *arguments, "-o", directory / "out").stderr
    return [*map(str, arguments), "-o", "out"], directory / "out", summary


def test_the_table_the_records_and_the_summary_agree(belt_run):
    _, directory, summary = belt_run
    records = parse_records((directory / "results.jsonl").read_text())
    events = [(record["source"], event) for record in records for event in record["events"]]
    rows = read_csv_rows(directory / "events.csv")
    assert [(row["source"], row["type"], int(row["frame"])) for row in rows] == [
        (source, event["type"], event["frame"]) for source, event in events
    ]
    counts = Counter(row["type"] for row in rows)
    assert counts["zone_enter"] == counts["zone_exit"] > 0
    assert {row["line"] for row in rows} == {"", "'=gate"}
    directions = Counter(row["direction"] for row in rows)
    assert directions["forward"] > 0
    assert directions["backward"] == 0
    assert f"line =gate: {directions['forward']} forward, 0 backward" in summary
    assert re.search(rf"zone dock: .* {counts['zone_enter']} entered, mean dwell", summary)
    assert f"{counts['track_end']} distinct objects" in summary


def test_events_after_a_kill_equal_those_of_an_unbroken_run(belt_run):
    arguments, directory, _ = belt_run
    with subprocess.Popen([BIN / "segrun", *arguments, "--threads", "1"]) as process:
        # Rows of the second video appear while it is still being processed.
        while not EVENTS.exists() or "1.mp4" not in EVENTS.read_text():
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
    assert len(read_csv_rows(EVENTS)) < len(read_csv_rows(directory / "events.csv"))
    run_command("segrun", *arguments, "--resume")
    assert read_output_files("out") == read_output_files(directory)

    EVENTS.write_bytes(EVENTS.read_bytes().replace(b"dock", b"edited"))
    assert "was changed" in run_command("segrun", *arguments, "--resume", status=2).stderr
    EVENTS.rename("edited.csv")
    run_command("segrun", "--resume", "-o", "out")
    assert read_output_files("out") == read_output_files(directory)
    stderr = run_command("segrun", *arguments, "--resume", "--zone", "b=0,0,9,9", status=2).stderr
    assert "it was run with zones" in stderr


def test_the_table_ends_the_open_tracks_of_a_live_source():
    entry = {
        "type": "zone_enter",
        "track_id": 1,
        "name": "nut",
        "frame": 0,
        "time": 0.0,
        "zone": "a",
    }
    common = {"source": "0", "instances": [{"track_id": 1, "name": "nut"}]}
    records = [
        common
        | {"frame": 1, "time": 0.5, "timestamp": "2027-01-01T00:00:01+00:00", "events": [entry]},
        common | {"frame": 2, "time": 2.0, "timestamp": "2027-01-01T00:00:02.500+00:00"},
    ]
    for _ in range(2):
        EventLog(Path("events.csv")).complete_rows(records)
    rows = read_csv_rows("events.csv")
    assert [(row["type"], row["timestamp"][17:], row["dwell_seconds"]) for row in rows] == [
        ("zone_enter", "00.500+00:00", ""),
        ("zone_exit", "02.500+00:00", "2.0"),
        ("track_end", "02.500+00:00", ""),
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--line", "a=0,9,9,9"], "need a video"),
        (["--save", "events"], "need a video"),
        (["--line", "a=0,9,9,9", "--no-track"], "need tracking"),
        (["--redact-style", "fill"], "need --save redacted"),
    ],
)
def test_options_without_an_effect_are_refused(sample, flags, message):
    assert message in run_command("segrun", SCENE, "--model", sample, *flags, status=2).stderr


@pytest.mark.slow
def test_true_masks_give_every_observable_crossing_and_every_dwell_time(model):
    belts = [generate_counting_belt(seed, 240) for seed in range(20, 24)]
    counts = [count_with_true_masks(model, belt) for belt in belts]
    for name, x in LINE_POSITIONS.items():
        true_count = sum(len(belt.find_crossing_parts(x)) for belt in belts)
        unobservable_count = sum(belt.count_unobservable_crossings(x) for belt in belts)
        crossing_count = sum(count.crossings[name] for count in counts)
        assert crossing_count == pytest.approx(true_count - unobservable_count, rel=0.02), name
    assert max(error for count in counts for error in count.dwell_errors) <= 2


@pytest.mark.slow
def test_counts_of_the_model_on_a_belt_with_an_occluder(model):
    """The sample model merges some parts that touch. On this belt it separates all of them."""
    belt = generate_counting_belt(14, 240)
    counts = count_with_model(model, belt)
    assert counts.crossings == {
        name: len(belt.find_crossing_parts(x)) for name, x in LINE_POSITIONS.items()
    }
    assert max(counts.dwell_errors) <= 2


@pytest.mark.slow
def test_four_cars_cross_every_line(data, real):
    lines = {str(y): ((0, y), (768, y)) for y in range(100, 281, 10)}
    results = Segmenter(real("yolo11n-seg"), "cpu").stream(data / "video", lines=lines)
    counts = Counter(event.line for result in results for event in result.events if event.line)
    assert counts == dict.fromkeys(lines, 4)
