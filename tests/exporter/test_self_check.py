"""The self-check fails every corrupted file, and passes models that are only unusual.

The graphs of a real export are corrupted by nodes that are inserted before their outputs.
"""

import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from samples.make_scenes import write_dataset
from segexport import export_onnx, finish_onnx
from segexport.calibration import read_calibration_set
from segexport.checkpoint import load_checkpoint, save_checkpoint
from segexport.errors import ExportError
from segexport.export import export_model
from segexport.export_engine import check_engine, open_static_model
from segexport.graph.build import build_graphs
from segexport.graph.nms import build_nms_graph
from segexport.options import ExportOptions
from segexport.rewrites.convs import fold_batch_norm
from segexport.torch_session import TorchSession
from segexport.train.architecture import replace_classes
from segexport.verify.agreement import check_agreement
from segexport.verify.outputs import check_outputs
from segrun.backends import detect_precision, import_onnxruntime, open_session, read_model
from segrun.model import read_model_info
from tests.exporter.corruption import corrupt_output, create_operation, list_corruptions
from tests.support import REAL_MODELS, SAMPLE, run_command

onnxruntime = import_onnxruntime()
slow = pytest.mark.slow
PRECISIONS = ["fp32", pytest.param("fp16", marks=slow), pytest.param("int8", marks=slow)]
VARIANTS = {"default": {}, "static": {"static": True}, "nms": {"nms": True}}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 10, 9).parent


def create_options(precision, calib, **other_options):
    calib = str(calib) if precision == "int8" else None
    return ExportOptions(precision=precision, calib=calib, **other_options)


@pytest.fixture
def export_modified(monkeypatch):
    """Returns a function that exports with a modified final graph. Each model is traced once."""
    cached_graphs = {}

    def run_export(source, options, modify_graph=copy.deepcopy):
        def build_modified_graphs(*arguments):
            if (source, options) not in cached_graphs:
                cached_graphs[source, options] = build_graphs(*arguments)
            graphs = cached_graphs[source, options]
            if graphs.int8_model is None:
                return replace(graphs, float_model=modify_graph(graphs.float_model))
            return replace(graphs, int8_model=modify_graph(graphs.int8_model))

        monkeypatch.setattr(export_onnx, "build_graphs", build_modified_graphs)
        return export_model(source, options, Path("a.onnx"))

    return run_export


def assert_each_fails(corruptions, run_check):
    undetected = []
    for name, corruption in corruptions.items():
        try:
            run_check(corruption)
        except ExportError as error:
            assert "failed its check" in str(error) or "lost rows" in str(error), name
        else:
            undetected.append(name)
    assert not undetected


def assert_only_intact_export_passes(export_modified, source, options, corruptions):
    assert_each_fails(
        corruptions,
        lambda corruption: export_modified(
            source, options, lambda model: corrupt_output(model, *corruption)
        ),
    )
    assert not Path("a.onnx").exists()
    _, report = export_modified(source, options)
    assert report.warnings == []


@pytest.mark.parametrize("precision", ["fp32", "fp16", pytest.param("int8", marks=slow)])
@pytest.mark.parametrize(
    "variant", ["static", *(pytest.param(variant, marks=slow) for variant in ("default", "nms"))]
)
def test_a_corrupted_export_fails(export_modified, scenes, variant, precision):
    options = create_options(precision, scenes, **VARIANTS[variant])
    assert_only_intact_export_passes(export_modified, SAMPLE, options, list_corruptions())


@slow
@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("branch", ["then_branch", "else_branch"])
def test_corruption_of_only_one_head_fails(export_modified, scenes, branch, precision):
    corruptions = {name: (*corruption, branch) for name, corruption in list_corruptions().items()}
    assert_only_intact_export_passes(
        export_modified, SAMPLE, create_options(precision, scenes), corruptions
    )


@slow
def test_int8_may_neither_lose_nor_add_a_few_instances(export_modified, scenes):
    options = create_options("int8", scenes, static=True)
    columns = np.arange(24)
    with pytest.raises(ExportError, match=r"Of the 20 .* loses 9, and it adds 0"):
        remove_bolts = create_operation("Mul", columns != 7)
        export_modified(
            SAMPLE, options, lambda model: corrupt_output(model, "output0", remove_bolts)
        )
    # Five confident cells just below the padding, with coefficients that fill their boxes.
    false_positives = np.full((6300, 24), -1e9)
    false_positives[200:240:8, 4:6] = 0.99
    false_positives[200:240:8, 8:] = 10
    with pytest.raises(ExportError, match=r"loses 0, and it adds [1-9]"):
        export_modified(
            SAMPLE,
            options,
            lambda model: corrupt_output(
                model, "output0", create_operation("Max", false_positives)
            ),
        )


def test_int8_may_not_lose_a_rare_class(sample, scenes):
    onnx.save(
        corrupt_output(onnx.load(sample), "output0", create_operation("Mul", np.arange(24) != 6)),
        "a.onnx",
    )
    images = 3 * read_calibration_set(str(scenes), (320, 320), 32).held_out_images
    with pytest.raises(ExportError, match=r"loses 6, .*limit 6 each.*every instance of nut\."):
        check_agreement(Path("a.onnx"), sample, images)


def test_a_corrupted_nms_fails(export_modified, monkeypatch):
    wrong_settings = {"conf": 0.1, "iou": 0.55, "max_det": 5}

    def build_corrupted_nms(network, info, settings):
        if corrupted_name in wrong_settings:
            settings = replace(settings, **{corrupted_name: wrong_settings[corrupted_name]})
            return build_nms_graph(network, info, settings)
        return corrupt_output(
            build_nms_graph(network, info, settings),
            corrupted_name,
            create_operation("Mul", 0.9),
        )

    monkeypatch.setattr(finish_onnx, "build_nms_graph", build_corrupted_nms)
    for corrupted_name in (*wrong_settings, "boxes", "scores", "masks"):
        with pytest.raises(ExportError, match=r"NMS .* does not match"):
            export_modified(SAMPLE, ExportOptions(nms=True, static=True, imgsz=96))
            pytest.fail(corrupted_name)


def assert_only_intact_engine_passes(path, precision, corruptions):
    """onnxruntime substitutes for TensorRT, which needs a GPU."""
    graph, batch = open_static_model(path, None)
    model = onnx.load(path)

    def run_check(corruption):
        onnx.save(corrupt_output(model, *corruption), "engine.onnx")
        check_engine(open_session(Path("engine.onnx"), "cpu", 1), graph, batch, precision)

    assert_each_fails(corruptions, run_check)
    session_options = onnxruntime.SessionOptions()
    session_options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    unfused_session = open_session(path, "cpu", 1)
    unfused_session.session = onnxruntime.InferenceSession(path, session_options)
    result = check_engine(unfused_session, graph, batch, precision)
    assert f"{precision.upper()} limits" in result.details


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_corrupted_engine_fails(scenes, tmp_path, precision):
    options = create_options(precision, scenes, format="engine", batch=(1, 2))
    path, _ = export_onnx.export_onnx(SAMPLE, options, tmp_path)
    assert_only_intact_engine_passes(path, precision, list_corruptions())
    # Another exporter's file has no precision in its metadata.
    model = onnx.load(path)
    del model.metadata_props[:]
    onnx.save(model, "foreign.onnx")
    assert detect_precision(read_model(Path("foreign.onnx"))) == precision


def write_low_scoring_checkpoint(source, logit_decrease):
    checkpoint = load_checkpoint(source)
    head = checkpoint.network.head
    if checkpoint.family.name == "yolov5":
        for conv in head.output_convs:
            conv.bias.data[4 :: head.column_count] -= logit_decrease
    else:
        for branch in head.class_branches:
            branch[-1].bias.data -= logit_decrease
    path = Path("low.pt")
    save_checkpoint(checkpoint, path)
    return path


def test_a_low_scoring_sample_passes_and_is_still_checked(export_modified):
    corruptions = {name: list_corruptions()[name] for name in ("zeroed scores", "swapped classes")}
    assert_only_intact_export_passes(
        export_modified, write_low_scoring_checkpoint(SAMPLE, 9), ExportOptions(), corruptions
    )


def test_scores_too_low_to_compare_give_a_warning():
    process = run_command(
        "segexport", write_low_scoring_checkpoint(SAMPLE, 25), "--static", "--imgsz", 64
    )
    assert "too low to be compared" in process.stderr


@slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("variant", [*VARIANTS, "engine"])
def test_a_low_scoring_yolov8_passes_and_is_still_checked(
    data, export_modified, variant, precision
):
    source = write_low_scoring_checkpoint(data / "models/yolov8n-seg.pt", 6)
    corruptions = list_corruptions("yolov8", 80, 32)
    calib = data / "coco64/images/*[048].jpg"
    options = create_options(
        precision, calib, imgsz=320, **VARIANTS.get(variant, {"format": variant})
    )
    if variant == "engine":
        path, _ = export_onnx.export_onnx(source, options, Path())
        assert_only_intact_engine_passes(path, precision, corruptions)
    elif variant == "static":
        assert_only_intact_export_passes(export_modified, source, options, corruptions)
    else:
        export_model(source, options)


@slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_one_class_model_passes(scenes, variant, precision):
    model = load_checkpoint(SAMPLE)
    network = replace_classes(model.network, model.names, ["nut"])
    save_checkpoint(replace(model, network=network, names=["nut"]), Path("a.pt"))
    _, report = export_model(Path("a.pt"), create_options(precision, scenes, **VARIANTS[variant]))
    assert report.format_text().startswith("1 class,")
    assert report.warnings == []


@slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_fp16_limits_leave_room_for_a_gpu(data, name):
    """A CPU computes an FP16 file in FP32. A GPU rounds every map, as these hooks do."""
    model = load_checkpoint(data / f"models/{name}.pt")
    rounded = copy.deepcopy(model)
    fold_batch_norm(rounded.network)
    for layer in rounded.network.half().float().modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.SiLU):
            layer.register_forward_hook(lambda _, __, output: output.half().float())
    reference = TorchSession(model)
    shapes = [(1, 3, 640, 640), (2, 3, 320, 320)]
    check_outputs(TorchSession(rounded), read_model_info(reference), reference, shapes, "fp16")


class UnstableNetwork(nn.Module):
    """A network whose boxes move by `pixels` when the last bit of its input changes."""

    def __init__(self, network, pixels):
        super().__init__()
        self.network = network
        self.pixels = pixels

    def forward(self, images):
        detections, prototypes = self.network(images)
        detections[..., 0] += self.pixels * (images.view(torch.int32).flatten()[0] % 2)
        return detections, prototypes


def test_limits_are_relaxed_for_an_unstable_network_with_a_warning_and_a_cap():
    checkpoint = load_checkpoint(SAMPLE)

    def run_check(jitter, shift):
        reference = TorchSession(
            replace(checkpoint, network=UnstableNetwork(checkpoint.network, jitter))
        )
        network = UnstableNetwork(checkpoint.network, jitter)
        offset = torch.tensor([0, shift] + [0] * 22)
        network.register_forward_hook(lambda _, __, outputs: (outputs[0] + offset, outputs[1]))
        session = TorchSession(replace(checkpoint, network=network))
        return check_outputs(session, checkpoint.info, reference, [(2, 3, 64, 64)], "fp32")

    assert not run_check(jitter=50, shift=0.01).warnings
    assert "relaxed" in run_check(jitter=0.1, shift=0.5).warnings[0]
    with pytest.raises(ExportError, match=r"boxes off by 0\.5 \(limit 0\.05\)"):
        run_check(jitter=0, shift=0.5)
    with pytest.raises(ExportError, match=r"boxes off by 6 \(limit 5\).*amplifies rounding"):
        run_check(jitter=50, shift=6)
