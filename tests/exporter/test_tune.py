import shlex
import shutil
from pathlib import Path

import cv2
import pytest
import tifffile

from samples.make_scenes import write_dataset
from segexport.errors import ExportError, LabelError
from segexport.export import export_model
from segexport.labels import Dataset, Label, Sample, read_labels
from segexport.options import ExportOptions
from segexport.tune import tune_model
from segexport.tune.ap_loss import ApLoss
from segexport.tune.backend_configs import BackendConfig
from segexport.tune.search import Search, Verdict
from segexport.tune.split import split_dataset
from segrun import OptionError, Segmenter
from segrun.options import read_config
from tests.exporter.bands import write_multiband_checkpoint
from tests.exporter.evaluation_support import run_segeval
from tests.serve.server_process import build_environment, start_server_command
from tests.support import BIN, SAMPLE, SCENE, parse_records, run_command


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 32, seed=8)


def create_duplicated_dataset(distinct_count):
    """Return a dataset in which each file's content occurs twice."""
    paths = [Path(f"{index}.jpg") for index in range(2 * distinct_count)]
    for index, path in enumerate(paths):
        path.write_text(str(index % distinct_count))
    return Dataset(["a"], [Sample(path, 1, 1, [Label("a", [])]) for path in paths])


@pytest.mark.parametrize(
    ("distinct_count", "scored_count", "calibration_count"),
    [(16, 16, 0), (31, 31, 0), (32, 16, 16), (128, 96, 32)],
)
def test_scored_and_calibration_images_are_disjoint(
    distinct_count, scored_count, calibration_count
):
    scored, calibration_images = split_dataset(create_duplicated_dataset(distinct_count))
    assert len(scored.samples) == scored_count
    assert len(calibration_images) == calibration_count
    paths = [sample.path for sample in scored.samples] + calibration_images
    assert len({path.read_text() for path in paths}) == distinct_count


def test_too_few_images_are_refused():
    with pytest.raises(LabelError, match="16 different images"):
        split_dataset(create_duplicated_dataset(15))


@pytest.mark.parametrize(
    ("points", "standard_error", "expected"), [(0.9, 0.2, True), (1.1, 0, False), (0.2, 1, False)]
)
def test_the_standard_error_counts_against_a_candidate(points, standard_error, expected):
    assert ApLoss(50, points, standard_error).is_within_budget(1) == expected


@pytest.mark.parametrize(
    ("checkpoint", "options", "budget", "output", "cause"),
    [
        (SAMPLE, {"static": True, "precision": "fp16"}, 1, None, "--static, --precision"),
        (SAMPLE, {"nms": True}, 1, None, "cannot take --nms"),
        (SAMPLE, {}, float("nan"), None, "--budget"),
        (SAMPLE, {}, 1, Path("a.pt"), "must name an .onnx"),
        (Path("a.onnx"), {}, 1, None, "needs the checkpoint"),
    ],
)
def test_unsupported_options_are_refused(checkpoint, options, budget, output, cause):
    with pytest.raises(OptionError, match=cause):
        tune_model(checkpoint, ExportOptions(**options), Path("data.yaml"), budget, output)


def test_a_size_far_over_the_budget_is_dropped_early_and_ends_the_search(sample, scenes):
    backend = BackendConfig("fp32", "cpu", sample, Segmenter(sample, "cpu", imgsz=192))
    search = Search(backend, read_labels(scenes), budget=0.5)
    assert search.find_fastest([]) is search.baseline
    assert search.baseline.report.deployment_options == {"imgsz": (192, 192), "iou": 0.6}
    _, smaller = search.candidates
    assert smaller.imgsz == (160, 160)
    assert smaller.verdict is Verdict.OVER_BUDGET
    assert smaller.scored_image_count == 16


def test_a_budget_above_the_models_own_ap_is_refused(sample, model):
    dataset = read_labels(write_dataset(Path(), 2, seed=8))
    with pytest.raises(ExportError, match="finds nothing would pass"):
        Search(BackendConfig("fp32", "cpu", sample, model), dataset, budget=99)


def test_a_multiband_model_is_timed_on_all_bands():
    labels = write_dataset(Path("set"), 2, seed=8)
    for path in list(labels.parent.glob("images/*")):
        bands = cv2.imread(str(path))[..., [2, 1, 0, 0, 0]]
        tifffile.imwrite(
            path.with_suffix(".tif"), bands, photometric="minisblack", planarconfig="contig"
        )
        path.unlink()
    path, _ = export_model(write_multiband_checkpoint(5), ExportOptions())
    backend = BackendConfig("fp32", "cpu", path, Segmenter(path, "cpu"))
    search = Search(backend, read_labels(labels), budget=1)
    assert {image.shape[2] for image in search.timed_images} == {5}


@pytest.mark.slow
def test_the_tuned_model_keeps_its_ap_and_is_deployed_as_evaluated(sample, scenes):
    budget_points = 2
    shutil.copy(SAMPLE, "my parts.pt")
    shutil.copy(SCENE, "photo.jpg")
    Path("my parts-tuned.toml").write_text("# edited")
    process = run_command("segexport", "my parts.pt", "--tune", scenes, "--budget", budget_points)
    lines = process.stdout.splitlines()
    assert "16 are scored, and 16 others calibrate" in process.stderr
    assert any(line.startswith("INT8") for line in lines)
    assert "openvino" in process.stdout
    config_command, model_command = map(shlex.split, lines[-2:])
    run_command(*config_command)
    run_command(*model_command)

    # Timing decides which candidate is kept, but the files must be those of the marked row.
    [kept_row] = [line for line in lines if "KEPT" in line]
    info = Segmenter("my parts-tuned.onnx").info
    assert kept_row.startswith(info.precision.upper())
    assert " {}x{} ".format(*info.imgsz) in kept_row
    config = read_config("my parts-tuned.toml")
    assert config["device"] == model_command[-1]
    assert config["imgsz"] == info.imgsz
    assert config["iou"] == 0.6
    assert Path("my parts-tuned.old.toml").read_text() == "# edited"

    unseen = write_dataset(Path("unseen"), 32, seed=9)
    default_report = run_segeval("--model", sample, "--data", unseen)
    tuned_report = run_segeval(*model_command[2:], "--data", unseen)
    # Twice the budget is the documented bound on the loss.
    assert 100 * (default_report["mask_ap"] - tuned_report["mask_ap"]) <= 2 * budget_points
    configured_report = run_segeval(*config_command[2:], "--data", unseen)
    assert configured_report["as_run"]["f1"] > tuned_report["f1"] - 0.03

    # A low threshold lets segeval choose its own, for the images that it scores.
    flags = ["--config", "my parts-tuned.toml", "--conf", 0.01, "--data", unseen]
    best = run_segeval(*flags, "--write-config", "deploy/segrun.toml")
    assert_deployed_as_evaluated("deploy/segrun.toml", unseen, best)


def assert_deployed_as_evaluated(config_path, labels, best):
    """Check that segeval, segrun, the library and segserve find the instances that gave `best`."""
    evaluated = run_segeval("--config", config_path, "--data", labels)
    assert evaluated["as_run"] == {key: best[key] for key in ("precision", "recall", "f1")}

    run_command("segrun", labels.parent / "images", "--config", config_path, "--json", "-o", "out")
    rescored = run_segeval("--predictions", "out/results.jsonl", "--data", labels)
    assert rescored["as_run"] == evaluated["as_run"]
    # Records round confidences, and a resulting tie can change the ranking.
    assert rescored["mask_ap"] == pytest.approx(evaluated["mask_ap"], abs=1e-4)

    records = parse_records(Path("out/results.jsonl").read_text())[:8]
    assert all(record["instances"] for record in records)
    command = [BIN / "segserve", "--config", config_path, "--port", 0]
    with (
        Segmenter.from_config(config_path) as model,
        start_server_command(command, build_environment()) as server,
    ):
        for record in records:
            status, response = server.post_image(Path(record["source"]).read_bytes())
            assert status == 200
            assert response["instances"] == record["instances"]
            assert model(record["source"]).to_dict()["instances"] == record["instances"]
