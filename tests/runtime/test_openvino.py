import os
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import psutil
import pytest

from segexport.input_tensors import to_input_tensor
from segrun import ModelError, Segmenter, disk_cache
from segrun.backends import open_session
from segrun.model import Letterbox
from segrun.sources import load_image
from tests.support import ROOT, SAMPLE, assert_same_instances, run_command


@pytest.mark.parametrize(
    "options", [{}, {"nms": True, "conf": 0.4}, {"batch": (2, 4), "imgsz": "256x320"}]
)
def test_fp32_equals_onnxruntime_from_many_threads(exported, scene, options):
    path = exported(SAMPLE, **options)
    model, reference = Segmenter(path, "openvino:fp32"), Segmenter(path, "cpu")
    assert (model.device, model.names, model.imgsz) == (
        "openvino (f32)",
        reference.names,
        reference.imgsz,
    )
    images = [scene, scene[:300], np.rot90(scene), np.zeros_like(scene)] * 2
    with ThreadPoolExecutor(4) as pool:
        for result, image in zip(pool.map(model, images), images, strict=True):
            assert_same_instances(result, reference(image))
    assert list(Path(".cache/segexport/openvino").iterdir())


def test_a_later_family_prunes_and_agrees(data, real):
    path, image = real("yolo11n-seg"), data / "coco-val/images/000000000139.jpg"
    session = open_session(path, "openvino:fp32", 2)
    assert (
        session.run({"images": np.zeros((1, 3, 320, 320), np.float32), "conf": 0.25})[
            "output0"
        ].shape[2]
        < 20
    )
    assert_same_instances(Segmenter(session)(image), Segmenter(path, "cpu")(image))


@pytest.mark.parametrize("name", ["yolov5n-seg", "yolov8n-seg", "yolo26n-seg"])
def test_every_branch_of_the_head_agrees_with_onnxruntime(data, real, name):
    model, reference = (
        Segmenter(real(name), device, 1, imgsz=320) for device in ("openvino:fp32", "cpu")
    )
    populated = load_image(data / "coco-val/images/000000000139.jpg")
    first = model(populated, conf=0.1)
    # Nothing found, the dense head, a second shape, and the first shape again.
    for image, conf in (
        (populated * 0, 0.5),
        (populated, 0),
        (populated[:, :300], 0.1),
        (populated, 0.1),
    ):
        options = {"conf": conf, "max_det": 5}
        assert_same_instances(model(image, **options), reference(image, **options))
    assert len(first) > 2
    assert_same_instances(first, reference(populated, conf=0.1))


def test_outputs_outlive_later_runs_and_floats_equal_pixels(sample, scene):
    session = open_session(sample, "openvino:fp32", 1)
    image_session = Segmenter(session)._predictor.image_session
    pixels = np.stack([scene[:64, :96], scene[-64:, -96:]])
    letterboxes = [Letterbox.fit((64, 96), (64, 96), 32)] * 2
    images = pixels[..., ::-1].transpose(0, 3, 1, 2) / 255
    expected = open_session(sample, "cpu", 1).run({"images": images})
    with image_session.infer_images(pixels, letterboxes, {}) as from_pixels:
        from_floats = session.run({"images": images})
        session.run({"images": images[::-1]})
        for outputs, name in product((from_pixels, from_floats), expected):
            np.testing.assert_allclose(outputs[name], expected[name], atol=2e-3)


def test_a_damaged_cache_entry_is_rebuilt(sample, scene):
    expected = Segmenter(sample, "openvino:fp32", 1)(scene).to_dict()
    assert len(expected["instances"]) > 5
    entry = max(Path(".cache/segexport/openvino").iterdir(), key=lambda path: path.stat().st_size)
    inode = entry.stat().st_ino
    assert Segmenter(sample, "openvino:fp32", 1)(scene).to_dict() == expected
    assert entry.stat().st_ino == inode

    with entry.open("r+b") as file:
        file.seek(entry.stat().st_size // 2)
        file.write(bytes(65536))
    assert Segmenter(sample, "openvino:fp32", 1)(scene).to_dict() == expected
    assert disk_cache.read_entry("openvino", entry.name)


def test_the_cache_evicts_the_least_recently_used_entries(monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_NAMESPACE_BYTES", 2500)
    for seconds, key in enumerate("ab"):
        disk_cache.write_entry("test", key, bytes(1000))
        os.utime(f".cache/segexport/test/{key}", (seconds, seconds))
    assert disk_cache.read_entry("test", "a") == bytes(1000)
    disk_cache.write_entry("test", "c", bytes(1000))
    assert sorted(path.name for path in Path(".cache/segexport/test").iterdir()) == ["a", "c"]


def test_a_result_does_not_depend_on_the_images_before_it(scene):
    path = ROOT / "tests/stored/parts-int8-0.1.0.onnx"
    images = [scene[:480], scene[:200], scene[:360]]
    forwards, backwards = (
        [model(image).to_dict() for image in images[::step]][::step]
        for step in (1, -1)
        for model in [Segmenter(path, "openvino", 1)]
    )
    assert forwards == backwards
    assert all(record["instances"] for record in forwards)


def test_no_prototypes_are_computed_when_nothing_is_found(sample, scene):
    session = open_session(sample, "openvino:fp32", 1)
    images = to_input_tensor(scene, Letterbox.fit(scene.shape[:2], (320, 320), 32), 3)[None]
    _, populated = session.run({"images": images, "conf": 0.25}).values()
    _, empty = session.run({"images": images * 0, "conf": 0.9}).values()
    assert populated.any(1).all() and not empty.any()
    assert empty.shape == populated.shape


@pytest.mark.slow
def test_memory_stops_growing_with_the_number_of_shapes(data, real):
    model, rng = Segmenter(real("yolov8n-seg"), "openvino", 1), np.random.default_rng(0)
    image, sizes = load_image(data / "coco-val/images/000000000139.jpg"), []
    for height, width in rng.integers(100, (426, 640), (900, 2)):
        model(image[-height:, :width], conf=0.1)
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    assert sizes[-1] - sizes[300] < 40


def test_a_file_that_is_not_onnx():
    Path("a.onnx").write_text("hello")
    with pytest.raises(ModelError, match="not an ONNX file"):
        Segmenter("a.onnx", "openvino")


def test_nothing_connects_to_the_network(sample, tmp_path):
    # OpenVINO would send its telemetry from a child process, so starting one counts too.
    program = f"""
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "os.fork", "subprocess.Popen"):
        open("reached", "a").write(event)
        raise OSError(event)
sys.addaudithook(refuse)
import segrun
segrun.Segmenter({str(sample)!r}, "openvino")
"""
    # OpenVINO also keeps quiet when it sees CI, which would hide a fault here.
    clean = {
        name: value
        for name, value in os.environ.items()
        if "TELEMETRY" not in name and name != "CI"
    }
    run_command("python", "-c", program, env=clean | {"HOME": str(tmp_path)})
    assert not Path("reached").exists()
