"""Option definitions, the configuration file, and what all commands share."""

import logging
import os
import shutil
import signal
import sys
from dataclasses import fields
from pathlib import Path
from typing import Annotated, TypedDict

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import segrun
from segrun import OptionError
from segrun.commands import add_prediction_flags, create_command, get_flag, print_status
from segrun.job.stored_settings import serialize_settings
from segrun.options import (
    DecodeSettings,
    ImageOptions,
    Option,
    Regions,
    Settings,
    StageSettings,
    StreamOptions,
    get_definitions,
    parse_options,
    read_config,
    write_config,
)
from segrun.pipeline.settings import resolve_pipeline_settings
from tests.support import ROOT, SCENE, parse_records, run_command

SCORES = st.floats(0, 1)
CLASS_NAMES = st.sampled_from(
    ["nut", "wing nut", "nut, brass", "écrou", 'a"b', "a=b", "3", "1,x", " a"]
)
VALID_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "conf": SCORES | st.dictionaries(st.none() | CLASS_NAMES, SCORES, min_size=1),
        "classes": CLASS_NAMES | st.lists(CLASS_NAMES | st.integers(0, 9)),
        "imgsz": st.sampled_from([320, "256x192", (64, 96)]),
        "tile": st.lists(st.integers(32, 4096), min_size=1, max_size=8),
        "sample_range": st.sampled_from(["auto", "-1:0.5", (0, 4095)]),
        "max_det": st.integers(1, 5000),
        "track": st.booleans(),
        "roi": st.sampled_from(["0,0,9.5,9", [(0, 0), (9, 0), (4, 7)]]),
        "ignore": st.just(["0,0,9,9", (1, 1, 5, 5)]),
        "zones": st.dictionaries(CLASS_NAMES, st.just("0,0,9,9")),
        "lines": st.dictionaries(CLASS_NAMES, st.just([(0, 5), (9, 5)])),
    },
)


def test_each_option_has_a_settings_field_and_a_stored_key(model):
    settings_types = (Settings, DecodeSettings, StageSettings, Regions)
    field_names = [field.name for group in settings_types for field in fields(group)]
    stored = serialize_settings(resolve_pipeline_settings(model.info, {}))
    for name in get_definitions(StreamOptions):
        assert field_names.count(name) == 1
        assert name in stored


@pytest.mark.parametrize(
    ("command", "options_type"),
    [("segrun", StreamOptions), ("segserve", ImageOptions), ("segeval", ImageOptions)],
)
def test_help_lists_each_flag_in_groups_with_examples(command, options_type):
    text = run_command(command, "--help").stdout
    for name, option in get_definitions(options_type).items():
        group_text = text.partition(f"\n{option.group}:\n")[2].partition("\n\n")[0]
        assert f"  {get_flag(name, option)} " in group_text
    assert f"\nExamples:\n  {command} " in text


def test_a_definition_is_enough_for_a_repeatable_flag():
    def parse_zones(entries):
        return dict(entry.split("=") for entry in entries)

    zone_option = Option(parse_zones, "A zone.", "Regions", flags=("--zone",), is_repeatable=True)

    class ZoneOptions(TypedDict, total=False):
        zones: Annotated[dict, zone_option]

    @create_command
    @add_prediction_flags(ZoneOptions)
    def print_options(model, device, threads, options):
        print(options)

    assert CliRunner().invoke(print_options).stdout == "{}\n"
    result = CliRunner().invoke(print_options, ["--zone", "a=1,2", "--zone", "b=3,4"])
    assert result.stdout == "{'zones': {'a': '1,2', 'b': '3,4'}}\n"


@pytest.mark.parametrize(
    "conf", ["nut=0.9,1=0.3", "nut=0.9,nut=0.3", {"nut": 0.9, 1: 0.3}, {"1": 0.9, 1: 0.9}]
)
def test_two_thresholds_for_one_class_are_rejected(model, conf):
    assert model.names[1] == "nut"
    with pytest.raises(OptionError, match=r"two thresholds for class 1|one threshold per class"):
        model(SCENE, conf=conf)


@pytest.mark.parametrize(
    "options",
    [
        {"conf": True},
        {"conf": "0,4"},
        {"iou": 10**400},
        {"max_det": 2.5},
        {"track": "no"},
        {"tile": "9" * 5000},
        {"imgsz": "1x2x3"},
        {"bands": "0,1,2"},
        {"sample_range": "5:5"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_invalid_values_are_rejected_by_name(options):
    [name] = options
    with pytest.raises(OptionError, match=f"^{name} .*must be"):
        parse_options(**options)


@given(options=VALID_OPTIONS)
def test_options_survive_a_round_trip_through_a_file(tmp_path_factory, options):
    path = tmp_path_factory.getbasetemp() / "round-trip.toml"
    write_config(path, options)
    parsed = parse_options(**options)
    assert read_config(path) == parsed
    assert parse_options(**parsed) == parsed


def test_paths_are_relative_to_the_file():
    write_config("deploy/segrun.toml", {"model": Path("deploy/models/a.onnx").resolve()})
    assert Path("deploy/segrun.toml").read_text() == 'model = "models/a.onnx"\n'
    Path("deploy").rename("moved")
    assert Path(read_config("moved/segrun.toml")["model"]) == Path("moved/models/a.onnx")


@pytest.mark.parametrize(
    ("content", "expected_text"),
    [
        (b"max-det = 3", "Unknown option 'max-det'. Did you mean 'max_det'?"),
        (b"iou = 2", "iou must be a number from 0 to 1"),
        (b"threads = 0", "threads must be"),
        (b"model = 3", "model must be a string"),
        (b"conf = 0,4", "not valid TOML"),
        ("conf = 0.4".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_invalid_file_is_a_usage_error(content, expected_text):
    Path("segrun.toml").write_bytes(content)
    message = run_command("segrun", SCENE, "--config", "segrun.toml", status=2).stderr
    assert "segrun.toml" in message
    assert expected_text in message


def test_flags_override_the_file(sample, model):
    Path("deploy").mkdir()
    shutil.copy(sample, "deploy/model.onnx")
    Path("deploy/segrun.toml").write_text(
        'model = "model.onnx"\r\ndevice = "cpu"\r\nmax_det = 2\r\ntrack = true\r\n'
        '[conf]\r\n"nut" = 0.99\r\n',
        encoding="utf-8-sig",
        newline="",
    )
    flags = ("--config", "deploy/segrun.toml", "--max-det", 12, "--no-track", "--json")
    records = parse_records(run_command("segrun", SCENE, *flags).stdout)
    assert records == [model(SCENE, conf={"nut": 0.99}, max_det=12).to_dict()]
    assert records != [model(SCENE, max_det=12).to_dict()]


def test_quiet_prints_only_errors(sample):
    assert (
        run_command("segrun", SCENE, "--model", sample, "--device", "cpu", "--quiet").stderr == ""
    )
    result = run_command("segrun", SCENE, "missing.jpg", "--model", sample, "-q", status=1)
    assert "missing.jpg" in result.stderr
    assert "Running" not in result.stderr
    assert "Running" in run_command("segrun", SCENE, "--model", sample).stderr


def test_control_characters_are_escaped(sample):
    name = "a\nError: forged\x1b[2J\u202e.jpg"
    Path(name).write_text("Not an image.")
    for arguments in ([name, "--model", sample], [SCENE, "--model", name]):
        message = run_command("segrun", *arguments, status=1).stderr
        assert r"a\nError: forged\x1b[2J\u202e.jpg" in message
        assert "\nError: forged" not in message


def test_a_command_restores_process_state():
    @create_command
    def print_message():
        print_status("Done.")

    def read_state():
        logger = logging.getLogger("segrun")
        return logger.handlers, logger.level, logger.propagate, signal.getsignal(signal.SIGTERM)

    initial_state = read_state()
    assert CliRunner().invoke(print_message).stderr == "Done.\n"
    assert read_state() == initial_state


def test_python_m_segrun_prints_the_version():
    result = run_command(sys.executable, "-m", "segrun", "--version")
    assert result.stdout.split()[-1] == segrun.__version__


@pytest.mark.slow
def test_mypy_rejects_misspelt_and_mistyped_options():
    valid_lines = [
        "from segrun import Segmenter",
        "model = Segmenter('model.onnx', conf={'nut': 0.4}, track=True)",
        "model('photo.jpg', conf='0.4,nut=0.6', tile=[320, 640], classes=['nut', 0])",
    ]
    invalid_lines = [
        "model('photo.jpg', confidence=0.4)",
        "model('photo.jpg', max_det='3')",
        "model('photo.jpg', track=True)",
        "model.stream('clip.mp4', evry=2)",
        "Segmenter('model.onnx', iou='high')",
    ]
    Path("program.py").write_text("\n".join(valid_lines + invalid_lines))
    environment = os.environ | {"MYPYPATH": str(ROOT / "runtime"), "PYTHONPATH": ""}
    flags = ("--follow-imports=silent", "--ignore-missing-imports")
    report = run_command("mypy", "program.py", *flags, env=environment, status=1).stdout
    error_lines = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    first_invalid_line = len(valid_lines) + 1
    assert error_lines == set(range(first_invalid_line, first_invalid_line + len(invalid_lines)))
