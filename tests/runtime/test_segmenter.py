import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest

from segrun import ModelError, OptionError, Segmenter
from segrun.system import count_usable_cpus
from tests.support import SCENE, assert_same_instances, run_command, write_boxes_graph


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("device", "has_run"), [("cpu", True), ("openvino:fp32", False), ("openvino:fp32", True)]
)
def test_a_forked_child_works_or_is_refused_and_exits(sample, model, device, has_run):
    program = f"""
import os, segrun
model = segrun.Segmenter({str(sample)!r}, {device!r}, threads=2)
list(model.stream([{str(SCENE)!r}] * {6 if has_run else 0}))
if os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
import signal; signal.alarm(20)
try:
    print(*{{len(result) for result in model.stream([{str(SCENE)!r}] * 6)}})
except segrun.DeviceError as error:
    print(error)
"""
    stdout = run_command("python", "-W", "ignore", "-c", program).stdout
    if has_run and device != "cpu":
        assert "do not survive a fork" in stdout
    else:
        assert int(stdout) == len(model(SCENE))


def test_two_callers_share_four_cores(sample, scene):
    model = Segmenter(sample, "cpu", threads=4)
    list(model.stream([scene] * 20))
    # The thread pool has two threads, and each of the two callers also computes.
    variants = model._predictor.session.variants
    [session] = (session for key, session in variants.items() if key.is_concurrent)
    assert session.get_session_options().intra_op_num_threads == 3


@pytest.mark.parametrize("is_file_replaced", [False, True])
def test_concurrent_callers_use_the_model_that_was_loaded(sample, model, scene, is_file_replaced):
    loaded = Segmenter(shutil.copy(sample, "a.onnx"), "cpu", threads=2)
    if is_file_replaced:
        write_boxes_graph("a.onnx", [], np.ones((16, 16)))
    expected = model(scene)
    for result in list(loaded.stream([scene] * 20)):
        assert_same_instances(result, expected)
    variants = loaded._predictor.session.variants
    assert len(variants) == 2
    assert len(set(variants.values())) == (1 if is_file_replaced else 2)


def test_a_closed_segmenter_refuses_calls_and_its_results_stay_valid(sample, model, scene):
    with Segmenter(sample, "cpu") as closed_model:
        result = closed_model(scene)
    closed_model.close()
    assert result.to_dict() == model(scene).to_dict()
    with pytest.raises(ModelError, match="closed"):
        closed_model(scene)
    with pytest.raises(ModelError, match="closed"):
        closed_model.stream(scene)


def test_constructor_options_are_defaults_that_a_call_overrides(sample, model, scene):
    configured = Segmenter(sample, "cpu", conf=0.8, classes="nut", track=True)
    result = configured(scene)
    assert result.track_id is None
    assert_same_instances(result, model(scene, conf=0.8, classes="nut"))
    assert_same_instances(configured(scene, conf=0.1), model(scene, conf=0.1, classes="nut"))
    assert next(configured.stream([scene])).track_id.tolist() == list(range(1, len(result) + 1))
    assert next(configured.stream([scene], track=False)).track_id is None
    with pytest.raises(OptionError, match="nutt"):
        Segmenter(sample, "cpu", classes="nutt")


def test_from_config_reads_the_model_relative_to_the_file(sample, model, scene):
    Path("deployment").mkdir()
    shutil.copy(sample, "deployment/parts.onnx")
    config_path = Path("deployment/segrun.toml")
    config_path.write_text('model = "parts.onnx"\ndevice = "cpu"\nconf = 0.8\nmax_det = 1\n')
    configured = Segmenter.from_config(config_path, max_det=100)
    assert_same_instances(configured(scene), model(scene, conf=0.8))
    config_path.write_text("conf = 0.8\n")
    with pytest.raises(OptionError, match='no "model" key'):
        Segmenter.from_config(config_path)


@pytest.mark.parametrize("conf", ["0.02, nut=0.9", "nut=.9,0.02", {"nut": 0.9, 0: 0.02, 2: 0.02}])
def test_each_class_can_have_its_own_threshold(model, scene, conf):
    unfiltered = model(scene, conf=0.02)
    expected = unfiltered[(unfiltered.labels != "nut") | (unfiltered.confidence > 0.9)]
    assert len(expected) < len(unfiltered)
    assert expected.confidence.min() < 0.25
    assert_same_instances(model(scene, conf=conf), expected)


def test_a_class_name_with_a_comma_takes_a_threshold():
    xyxy = [[5, 5, 30, 30], [35, 35, 60, 60]]
    model = Segmenter(write_boxes_graph("a.onnx", xyxy, np.ones((16, 16)), ("a, b", "c")))
    assert model(np.zeros((64, 64), np.uint8), conf="a, b=0.95").labels == ["c"]


def test_agnostic_nms_suppresses_across_classes():
    xyxy = [[5, 5, 30, 30]] * 2
    model = Segmenter(write_boxes_graph("a.onnx", xyxy, np.ones((16, 16)), ("a", "b")))
    image = np.zeros((64, 64), np.uint8)
    assert model(image).labels == ["a", "b"]
    assert model(image, agnostic=True).labels == ["a"]


INVALID_OPTION_VALUES = {
    "conf": [25, float("nan"), "high", "0,1"],
    "imgsz": [0, "640x", 100000],
    "iou": [-1],
    "max_det": [0],
    "mask_threshold": [1],
    "tile": [2],
    "classes": ["nutt"],
    "confidence": [0.5],
    "color": ["hsv"],
    "sample_range": ["9:1", "0-255", 5, "0:inf"],
    "bands": ["0,1,2", [1, 2], "red"],
    "track": [True],
}


@pytest.mark.parametrize(
    ("name", "value"),
    [(name, value) for name, values in INVALID_OPTION_VALUES.items() for value in values],
)
def test_the_error_names_an_invalid_option(model, scene, name, value):
    with pytest.raises(OptionError, match=name):
        model(scene, **{name: value})


def test_eight_threads_give_the_same_results_as_one(model, scene):
    def predict_variant(index):
        image = cv2.resize(scene, (200 + 37 * index, 500 - 11 * index))
        return model(image, conf=0.6 / (index + 1), imgsz=256 + 32 * (index % 4)).to_dict()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(predict_variant, range(24))) == list(map(predict_variant, range(24)))


@pytest.mark.parametrize("side", [12, 40, 120])
def test_cropped_prototypes_equal_full_ones_on_a_small_image(model, scene, side):
    image = scene[100 : 100 + side, 200 : 200 + side]
    # Any margin makes the graph compute the prototypes everywhere.
    expected = model(image, conf=0.02, mask_margin=1e-12)
    assert_same_instances(model(image, conf=0.02), expected, iou=1)


@pytest.mark.parametrize(
    "cgroup_files",
    [
        {"cpu.max": "50000 100000"},
        {"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_container_quota_limits_the_thread_count(tmp_path, cgroup_files):
    (tmp_path / "cpu").mkdir()
    for name, text in cgroup_files.items():
        (tmp_path / name).write_text(text)
    assert count_usable_cpus(tmp_path) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_runtime_on_one_cpu_imports_nothing_heavy_and_disables_telemetry(sample):
    program = f"""
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import segrun.cli
model = segrun.Segmenter({str(sample)!r})
assert model.threads == 1
assert len(next(model.stream({str(SCENE)!r})))
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
print(sorted({{"torch", "segexport", "onnx", "av", "ray", "openvino", "tqdm"}} & set(sys.modules)))
"""
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    assert run_command("python", "-c", program, env=environment).stdout == "[]\n"


def test_a_list_of_images_gives_a_list_of_results(model, scene):
    assert [result.source for result in model([SCENE, scene[::-1]])] == [str(SCENE), None]
    assert model([]) == []


def test_stream_takes_an_open_file_or_a_foreign_array_as_one_image(model, scene):
    class Tensor:
        def __array__(self, dtype=None, copy=None):
            return scene

        def __iter__(self):
            return iter(scene)

    with SCENE.open("rb") as file:
        results = [*model.stream(file), *model.stream(Tensor()), *model.stream([file, Tensor()])]
    assert [len(result) for result in results] == [len(model(scene))] * 4

    errors = []
    with SCENE.open() as text_file:
        assert list(model.stream(text_file, on_error=errors.append)) == []
    assert "text mode" in str(errors[0])
