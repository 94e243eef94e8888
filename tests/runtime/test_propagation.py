import av
import cv2
import numpy as np
import pytest

from segrun import Mask, Masks, Result, Segmenter
from segrun.masks import runs as run_ops
from segrun.tracking.global_motion import create_thumbnail
from segrun.tracking.propagation import FLOW_SIDE_PIXELS, Keyframe
from tests.support import parse_records, run_command, write_video


def compute_mean_iou(results, expected_results):
    return np.mean(
        [
            max(mask.iou(other) for other in result.masks)
            for result, expected in zip(results, expected_results, strict=True)
            for mask in expected[expected.confidence > 0.6].masks
        ]
    )


def pan_scene(scene, frame_count):
    return [scene[:, 4 * step : 4 * step + 560] for step in range(frame_count)]


def create_texture(seed, height, width):
    noise = np.random.default_rng(seed).integers(0, 256, (height // 24, width // 24), np.uint8)
    return cv2.resize(noise, (width, height), interpolation=cv2.INTER_CUBIC)


def create_mask(pixels):
    runs = run_ops.from_pixels(pixels)
    return Mask(runs, run_ops.compute_rect(runs), pixels.shape)


def propagate_mask(pixels, images):
    """Return the results at `images[1:]` of an instance whose mask is `pixels` in `images[0]`."""
    mask = create_mask(pixels)
    masks = Masks([mask], pixels.shape)
    result = Result(np.array([mask.rect]), np.ones(1), np.zeros(1, int), masks, {0: "a"}, images[0])
    first, *others = (create_thumbnail([image], FLOW_SIDE_PIXELS) for image in images)
    keyframe = Keyframe(result, first)
    return [keyframe.propagate(thumbnail, np.zeros(2)) for thumbnail in others]


@pytest.mark.parametrize(("radius", "min_iou"), [(1, 1), (60, 1), (131, 0.995), (500, 0.995)])
def test_a_mask_of_any_size_keeps_its_shape_in_a_still_image(radius, min_iou):
    pixels = cv2.circle(np.zeros((1080, 1920), np.uint8), (901, 533), radius, 1, cv2.FILLED)
    [result] = propagate_mask(pixels, [create_texture(0, 1080, 1920)] * 2)
    assert result.masks[0].iou(create_mask(pixels)) >= min_iou


@pytest.mark.parametrize("corner", [(11, 500), (1861, 500), (900, 7), (5, 1027)])
def test_a_stationary_mask_near_the_border_does_not_grow(corner):
    pixels = np.zeros((1080, 1920), bool)
    x, y = corner
    pixels[y : y + 48, x : x + 48] = True
    [result] = propagate_mask(pixels, [create_texture(0, 1080, 1920)] * 2)
    np.testing.assert_array_equal(result.masks[0].dense(), pixels)


@pytest.mark.parametrize("gap", [0, 3])
def test_the_mask_of_an_entering_object_grows_from_the_border(gap):
    background, texture = create_texture(0, 480, 640) // 8, create_texture(1, 240, 160) | 128
    heights = range(60, 91, 10)
    images = [background.copy() for _ in heights]
    for image, height in zip(images, heights, strict=True):
        image[:height, 200:360] = texture[-height:]
    pixels = images[0] >= 128
    pixels[:gap] = False
    *_, result = propagate_mask(pixels, images)
    assert result.masks[0].iou(create_mask(images[-1] >= 128)) > 0.9


def test_an_object_in_front_of_a_large_mask_needs_inference():
    background = create_texture(0, 480, 640) // 2
    occluded = background.copy()
    occluded[200:290, 300:390] = 255
    results = propagate_mask(np.ones((480, 640), bool), [background, background, occluded])
    assert [result is None for result in results] == [False, True]


def test_results_do_not_depend_on_the_thread_count(sample, scene):
    frames = pan_scene(scene, 6)
    frames[4:] = [frame[::-1] for frame in frames[4:]]
    serial, concurrent = (
        [
            each.to_dict()
            for each in Segmenter(sample, "cpu", threads=count).stream(frames, propagate=3)
        ]
        for count in (1, 3)
    )
    assert [index for index, record in enumerate(serial) if "propagated" in record] == [1, 2, 5]
    assert concurrent == serial


def test_masks_follow_a_pan_and_keep_their_ids(model, scene):
    frames = pan_scene(scene, 8)
    expected = list(model.stream(frames))
    results = list(model.stream(frames, propagate=4, track=True))
    assert [result.propagated for result in results] == [False, True, True, True] * 2
    assert compute_mean_iou(results, expected) > 0.88
    assert compute_mean_iou([expected[0]] * 3, expected[1:4]) < 0.75
    assert results[3].track_id[0] == results[0].track_id[0] > 0
    assert results[3].xyxy[0] == pytest.approx(results[0].xyxy[0] - (12, 0, 12, 0), abs=3)
    np.testing.assert_array_equal(results[3].image, frames[3])
    assert Result.from_dict(results[3].to_dict()).propagated


def test_masks_follow_a_video_with_a_rotation_tag(model, scene):
    with av.open("b.mp4", "w") as container:
        stream = container.add_stream("libx264", 10)
        stream.codec_context.width, stream.codec_context.height = 560, 480
        stream.set_display_rotation(90)
        for frame in pan_scene(scene, 4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy(), "bgr24")))
        container.mux(stream.encode())
    results = list(model.stream("b.mp4", propagate=4))
    assert results[-1].propagated
    assert results[-1].masks.image_size == (560, 480)
    assert compute_mean_iou(results, list(model.stream("b.mp4"))) > 0.85


@pytest.mark.parametrize("change", ["appearance", "disappearance", "cut", "size"])
def test_a_change_that_flow_cannot_explain_is_inferred_at_once(model, scene, change):
    half_empty = scene.copy()
    half_empty[:, 320:] = np.median(scene, axis=(0, 1))
    before, after = {
        "appearance": (half_empty, scene),
        "disappearance": (scene, half_empty),
        "cut": (scene, scene[::-1, ::-1]),
        "size": (scene, scene[::2, ::2]),
    }[change]
    results = list(model.stream([before, before, after, after], propagate=10))
    assert [result.propagated for result in results] == [False, True, False, True]
    np.testing.assert_allclose(results[2].xyxy, model(after).xyxy, atol=0.01)


def test_zones_are_measured_on_propagated_masks(model, scene):
    zones = {"left": [(0, 0), (200, 0), (200, 480), (0, 480)]}
    first, *_, last = model.stream(pan_scene(scene, 4), propagate=4, zones=zones)
    assert last.propagated
    assert last.zones["left"]["coverage"] != first.zones["left"]["coverage"]
    expected_coverage = last.masks.dense().any(axis=0)[:, :200].mean()
    assert last.zones["left"]["coverage"] == pytest.approx(expected_coverage, abs=0.002)


def test_the_command_marks_propagated_records_and_refuses_redaction(sample, scene):
    write_video("a.mp4", pan_scene(scene, 4))
    arguments = ["segrun", "a.mp4", "--model", sample, "--propagate", 2]
    process = run_command(*arguments, "--json")
    assert [record.get("propagated") for record in parse_records(process.stdout)] == [
        None,
        True,
    ] * 2
    assert "2 frames propagated" in process.stderr
    process = run_command(*arguments, "--save", "redacted", status=2)
    assert "--propagate and --save redacted" in process.stderr
