import json
import pickle
from dataclasses import replace

import numpy as np
import pytest

from segrun import InputError, Mask, Result
from segrun.masks.runs import from_pixels
from tests.support import SCENE, assert_same_instances


@pytest.fixture(scope="module")
def result(model):
    return model(SCENE)


def test_a_result_owns_its_memory_and_pickles(model, scene):
    original_image = scene.copy()
    result = model(scene)
    record = result.to_dict()
    scene[:] = 0
    model(scene)
    restored = pickle.loads(pickle.dumps(result))
    assert len(result) > 5
    assert restored.to_dict() == record
    assert np.array_equal(restored.image, original_image)


def test_indexing_selects_instances(model, result):
    nuts = result[result.class_id == 1]
    assert set(nuts.labels) == {"nut"}
    assert len(nuts.masks) == len(nuts)
    assert_same_instances(model(SCENE, classes="nut"), nuts)
    assert_same_instances(model(SCENE, classes=[1]), nuts)
    assert_same_instances(model(SCENE, max_det=2), result[:2])
    assert result[-1].xyxy.tolist() == result.xyxy[-1:].tolist()
    assert (np.diff(result.confidence) <= 0).all()


def test_iteration_yields_one_result_per_instance(result):
    assert [instance.area.tolist() for instance in result] == [
        [mask.pixels.sum()] for mask in result.masks
    ]


def test_labels_compare_with_a_name_and_a_bare_bool_is_not_an_index(model, result):
    assert_same_instances(result[result.labels == "nut"], model(SCENE, classes="nut"))
    assert set(result[result.labels != "nut"].labels) == {"washer", "bolt"}
    assert json.loads(json.dumps(result.labels)) == result.labels
    with pytest.raises(TypeError, match="bare False"):
        result[False]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"frame": 0, "time": 0.0},
        {"frame": 7, "time": 0.7, "gap": 2.5, "reused": True, "truncated": True},
        {"track_id": np.array([3, -1])},
        {"track_id": np.array([-1, -1])},
    ],
)
def test_from_dict_inverts_to_dict(result, fields):
    original = replace(result[:2], **fields)
    record = json.loads(json.dumps(original.to_dict()))
    restored = Result.from_dict(record)
    assert restored.to_dict() == record
    assert_same_instances(restored, original, iou=1)
    for name in ("source", "frame", "time", "gap", "reused", "truncated", "track_id"):
        np.testing.assert_equal(getattr(restored, name), getattr(original, name))


def test_from_dict_accepts_a_record_without_instances(result):
    record = result[:0].to_dict()
    assert Result.from_dict(record).to_dict() == record


@pytest.mark.parametrize(
    ("record", "message"),
    [({"source": "a.jpg", "error": "truncated"}, "failed: truncated"), ({}, "no key 'height'")],
)
def test_from_dict_refuses_a_record_that_is_not_a_result(record, message):
    with pytest.raises(InputError, match=message):
        Result.from_dict(record)


def test_supervision_accepts_a_result(result):
    import supervision

    detections = result.to_supervision()
    assert detections.area.tolist() == result.area.tolist()
    assert detections.data["class_name"].tolist() == result.labels
    assert detections.tracker_id is None
    annotated = supervision.MaskAnnotator().annotate(result.image.copy(), detections)
    assert (annotated != result.image).any()
    assert len(result[:0].to_supervision()) == 0


def test_pickled_rings_keep_their_order_and_is_hole():
    pixels = np.zeros((50, 50), bool)
    pixels[:9, :9] = True
    pixels[12:, 12:] = True
    pixels[20:40, 20:40] = False
    pixels[25:30, 25:30] = True
    rings = Mask(from_pixels(pixels), (0, 0, 50, 50), (50, 50)).polygons()
    restored = pickle.loads(pickle.dumps(rings))
    assert [ring.min() for ring in restored] == [12, 19, 0, 25]
    assert [ring.is_hole for ring in restored] == [False, True, False, False]
