import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from samples.make_scenes import draw_scene
from segrun import InputError, Mask, Segmenter
from segrun.backends import Session, TensorSpec
from segrun.masks import runs
from segrun.pipeline import tile_merge, tiling
from segrun.pipeline.tiling import compute_tile_offsets, compute_tile_sizes
from tests.support import write_boxes_graph


class BlobSession(Session):
    """A perfect model of bright blobs, so that only the tiling can be wrong.

    A blob scores 0.81 if it is white, and 0.15 if it is gray.
    """

    device = "cpu"
    input = TensorSpec("images", np.float32, (None, 3, None, None))

    def __init__(self):
        self.metadata = {"stride": "32", "segexport": '{"version": 1, "layout": "yolov5"}'}
        self.call_count = 0

    def execute(self, inputs):
        self.call_count += 1
        brightness = inputs["images"][0, 0]
        count, labels, stats, _ = cv2.connectedComponentsWithStats(
            (brightness > 0.7).view(np.uint8)
        )
        rows = np.zeros((count, 6 + count), np.float32)
        rows[:, :2] = stats[:, :2] + stats[:, 2:4] / 2
        rows[:, 2:4] = stats[:, 2:4]
        for label in range(1, count):
            is_white = brightness[labels == label].max() > 0.85
            rows[label, 4:6] = 0.9 if is_white else 0.15**0.5
        rows[:, 6:] = np.eye(count)
        prototypes = np.stack([labels == label for label in range(count)]) - np.float32(0.5)
        return {"output0": rows[None], "output1": prototypes[None]}


@given(st.integers(1, 20000), st.integers(32, 3000))
def test_tiles_cover_the_image_and_overlap(length, tile_size):
    offsets = compute_tile_offsets(length, tile_size)
    assert offsets[0] == 0
    assert offsets[-1] == max(length - tile_size, 0)
    assert all(0 < stride <= 0.8 * tile_size + 1 for stride in np.diff(offsets))


def test_objects_that_cross_tile_borders_are_merged(monkeypatch):
    image = np.zeros((3100, 5000), np.uint8)
    cv2.circle(image, (1200, 1200), 700, 255, 90)
    cv2.line(image, (2200, 200), (4900, 2900), 255, 60)
    for x in range(100, 3600, 170):
        cv2.circle(image, (x, 2560), 40, 255, cv2.FILLED)
    _, labels = cv2.connectedComponents(image)
    object_count = labels.max()
    assert object_count == 23

    assert len(Segmenter(BlobSession())(image, tile=640, iou=1.0)) == object_count
    # At a single scale, the merged masks are exact.
    monkeypatch.setattr(tiling, "compute_tile_sizes", lambda requested_sizes, _: requested_sizes)
    result = Segmenter(BlobSession())(image, tile=640, iou=1.0)
    assert len(result) == object_count
    for mask, box in zip(result.masks, result.xyxy, strict=True):
        column, top, _ = mask.runs[:, 0]
        expected = labels == labels[top, column]
        x, y, width, height = cv2.boundingRect(expected.view(np.uint8))
        assert box.tolist() == [x, y, x + width, y + height]
        assert np.array_equal(mask.pixels, expected[y : y + height, x : x + width])
        assert np.array_equal(mask.probabilities() > 0.5, mask.pixels)


def test_the_sample_model_detects_small_parts_in_a_large_image(model):
    image, parts = draw_scene(np.random.default_rng(5), 1400, 2000)
    result = model(image, tile=640, conf=0.4)
    true_masks = [
        Mask(runs.from_pixels(pixels), (0, 0, 2000, 1400), pixels.shape) for _, pixels in parts
    ]
    best_ious = np.array([max(map(true_mask.iou, result.masks)) for true_mask in true_masks])
    assert (best_ious > 0.6).mean() > 0.9
    assert len(result) < 1.1 * len(parts)


def test_a_clipped_detection_does_not_merge_two_unclipped_objects():
    def create_detection(tile, is_clipped):
        return tile_merge.TileDetection(None, 0.9, 0, None, None, tile, is_clipped)

    first = create_detection("left", is_clipped=False)
    second = create_detection("left", is_clipped=False)
    clipped = create_detection("right", is_clipped=True)
    links = [tile_merge._Link(0.6, first, clipped), tile_merge._Link(0.8, clipped, second)]
    groups = tile_merge._group_detections([first, second, clipped], links)
    assert groups == [[first], [second, clipped]]


def test_tile_sizes_range_from_the_requested_size_to_the_whole_image():
    assert compute_tile_sizes((640,), 500) == [500]
    assert compute_tile_sizes((640,), 2000) == [640, 2000]
    assert compute_tile_sizes((640,), 10240) == [640, 2560, 10240]
    assert compute_tile_sizes((320, 640), 10240) == [320, 640, 10240]


def test_a_huge_object_is_reported_once_and_small_objects_are_kept(data, real):
    model = Segmenter(real("yolov8n-seg"))
    bus_image = cv2.imread(str(data / "coco-val/images/000000143931.jpg"))
    room_image = cv2.imread(str(data / "coco-val/images/000000000139.jpg"))
    mosaic = np.zeros((2400, 3840, 3), np.uint8)
    mosaic[:1875, :2500] = cv2.resize(bus_image, (2500, 1875))
    mosaic[:426, 2560:3200] = room_image

    result = model(mosaic, tile=640)
    [bus] = result[result.labels == "bus"].masks
    assert bus.iou(model(mosaic, classes="bus").masks[0]) > 0.9
    assert bus.area > 3e6
    fragments = result[(result.xyxy[:, 0] < 2500) & (result.labels != "bus")]
    assert fragments.area.sum() < 0.2 * bus.area
    assert len(result[result.xyxy[:, 0] > 2500]) >= 0.8 * len(model(room_image))


def test_blank_tiles_are_skipped_and_too_many_tiles_are_refused():
    session = BlobSession()
    model = Segmenter(session, threads=1)
    image = np.zeros((6000, 6000), np.uint8)
    image[100:130, 100:130] = 255
    assert len(model(image, tile=640)) == 1
    assert session.call_count == 3
    with pytest.raises(InputError, match=r"limit is 20,000.*--tile"):
        model(image, tile=32)


def test_empty_masks_are_not_reported():
    model = Segmenter(write_boxes_graph("a.onnx", [5, 5, 30, 30], -np.ones((16, 16))))
    image = np.random.default_rng(0).integers(0, 256, (100, 100), np.uint8)
    assert len(model(image, tile=64)) == 0


def test_low_score_detections_in_tiles_continue_a_track():
    def draw_frame(left, brightness):
        frame = np.zeros((64, 160), np.uint8)
        frame[20:40, left : left + 20] = brightness
        return frame

    # While its score is low, the object crosses tiles and outlasts the maximum age of a track.
    low_score_frames = [draw_frame(left, 200) for left in range(40, 100)]
    frames = [draw_frame(39, 255), *low_score_frames, draw_frame(100, 255)]
    results = list(Segmenter(BlobSession(), imgsz=64).stream(frames, tile=64, track=True))
    assert [result.track_id.tolist() for result in results] == [[1], *[[]] * 60, [1]]


def test_tiles_give_one_low_score_detection_per_unreported_object():
    image = np.zeros((64, 160, 3), np.uint8)
    image[20:40, 40:56] = 200
    image[20:40, 120:140] = 255
    pipeline = Segmenter(BlobSession(), imgsz=64).create_pipeline(tile=64, track=True)
    settings = pipeline.settings.inference
    result = tiling.predict_tiled(
        lambda tiles: [pipeline.predictor([tile], settings)[0] for tile in tiles], image, settings
    )
    np.testing.assert_allclose(result.xyxy, [[120, 20, 140, 40]], atol=3)
    np.testing.assert_allclose(result.low_score_detections.xyxy, [[40, 20, 56, 40]], atol=3)
