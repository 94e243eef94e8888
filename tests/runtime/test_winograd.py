"""The rewrite that the CPU backends apply at load changes no result beyond rounding."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from segrun.backends import open_session
from segrun.graph.schema import parse_model
from segrun.graph.winograd import apply_winograd, load_with_winograd
from segrun.ort import create_ort_session

MIN_CHANNELS = 96


def build_network(layers, input_channels=MIN_CHANNELS, opset=17):
    """Return a chain of 3x3 convolutions with SiLU, from (channels, attributes, has_bias)."""
    rng = np.random.default_rng(0)
    nodes = []
    initializers = {}
    value = "images"
    channels = input_channels
    for index, (output_channels, attributes, has_bias) in enumerate(layers):
        depth = channels // attributes.get("group", 1)
        weights = {f"w{index}": rng.normal(0, (4 * depth) ** -0.5, (output_channels, depth, 3, 3))}
        if has_bias:
            weights[f"b{index}"] = rng.normal(size=output_channels)
        attributes = {"pads": [1] * 4} | attributes
        nodes += [
            helper.make_node("Conv", [value, *weights], [f"c{index}"], **attributes),
            helper.make_node("Sigmoid", [f"c{index}"], [f"s{index}"]),
            helper.make_node("Mul", [f"c{index}", f"s{index}"], [f"y{index}"]),
        ]
        value = f"y{index}"
        channels = output_channels
        initializers |= weights
    input_shape = ["n", input_channels, "h", "w"]
    graph = helper.make_graph(
        nodes,
        "chain",
        [helper.make_tensor_value_info("images", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info(value, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(v.astype(np.float32), name) for name, v in initializers.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert abs(actual - expected).max() < 2e-5 * abs(expected).max()


@pytest.fixture(scope="module", params=[11, 18])
def sessions(request):
    # These layers are not rewritten, and must not share tile indices with their neighbours.
    unsupported_attributes = [
        {"strides": [2, 2]},
        {"pads": [2] * 4},
        {"dilations": [2, 2], "pads": [2] * 4},
        {"group": MIN_CHANNELS},
    ]
    layers = [(MIN_CHANNELS, {}, True), (MIN_CHANNELS + 7, {}, False)]
    for attributes in unsupported_attributes:
        layers += [(MIN_CHANNELS, attributes, True), (MIN_CHANNELS, {}, True)]
    original = build_network(layers, opset=request.param).SerializeToString()
    model = parse_model(original)
    assert apply_winograd(model) == 6
    return [create_ort_session(content, 1) for content in (model.SerializeToString(), original)]


@settings(max_examples=40)
@given(st.integers(1, 3), st.integers(1, 14), st.integers(1, 14))
def test_any_size_and_batch(sessions, batch_size, height, width):
    shape = batch_size, MIN_CHANNELS, height, width
    images = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    assert_close(*(session.run(None, {"images": images})[0] for session in sessions))


def test_an_empty_batch():
    """A Mask R-CNN's mask head receives one when the image has no instances."""
    model = parse_model(build_network([(MIN_CHANNELS, {}, True)] * 2).SerializeToString())
    assert apply_winograd(model) == 2
    images = np.zeros((0, MIN_CHANNELS, 14, 14), np.float32)
    [output] = create_ort_session(model.SerializeToString(), 1).run(None, {"images": images})
    assert output.shape == images.shape


def test_narrow_layers_coarse_layers_and_external_weights_are_not_rewritten():
    downsampling = [(MIN_CHANNELS, {"strides": [2, 2]}, True)] * 5
    for layers in ([(MIN_CHANNELS - 1, {}, True)], [*downsampling, (MIN_CHANNELS, {}, True)]):
        original = build_network(layers).SerializeToString()
        model = parse_model(original)
        assert not apply_winograd(model)
        assert onnx.load_from_string(model.SerializeToString()) == onnx.load_from_string(original)
    onnx.save(build_network([(MIN_CHANNELS, {}, True)]), "split.onnx", save_as_external_data=True)
    assert not apply_winograd(parse_model(Path("split.onnx").read_bytes()))


def test_a_file_in_onnxruntimes_own_format_is_not_rewritten():
    Path("a.ort").write_bytes(b"\x14\0\0\0ORTM" + bytes(30_000_000))
    assert load_with_winograd(Path("a.ort")) is None


def test_the_session_uses_it_only_for_a_large_input():
    layers = [(channels, {"strides": [2, 2]}, True) for channels in (8, 8, 8, 800)]
    onnx.save(build_network([*layers, (800, {}, True)], 3), "wide.onnx")
    session = open_session(Path("wide.onnx"), "cpu", 1)
    reference = create_ort_session(Path("wide.onnx"), 1)
    for side, is_rewritten in ((416, True), (64, False)):
        images = np.random.default_rng(0).random((1, 3, side, side), np.float32)
        [actual] = session.run({"images": images}).values()
        [expected] = reference.run(None, {"images": images})
        assert_close(actual, expected)
        assert (actual != expected).any() == is_rewritten
