"""The peers' exports in our runtime, and ours in theirs."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.peers import run_worker
from segrun import OptionError, Segmenter
from tests.support import assert_same_instances, run_command

pytestmark = pytest.mark.peers


def export_with_ultralytics(data, /, model_name="yolo11n-seg", **options):
    options |= {"source": data / f"models/{model_name}.pt", "format": "onnx"}
    run_worker("ultralytics", "export_model", target="peer.onnx", **options)
    return Segmenter("peer.onnx")


@pytest.fixture
def square_image(data):
    """An image that needs no padding in any export. It is also saved as square.png."""
    image = cv2.resize(cv2.imread(str(data / "coco-val/images/000000000139.jpg")), (640, 640))
    cv2.imwrite("square.png", image)
    return image


@pytest.mark.parametrize("dynamic", [False, True])
def test_yolov5_exports(data, real, square_image, dynamic):
    source = data / "models/yolov5n-seg.pt"
    run_worker("yolov5", "export_model", source=source, target="peer.onnx", dynamic=dynamic)
    expected = Segmenter(real("yolov5n-seg"))(square_image)
    assert_same_instances(Segmenter("peer.onnx")(square_image), expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dynamic": True},
        {"batch": 4},
        {"nms": True},
        {"nms": True, "dynamic": True, "batch": 2},
    ],
)
def test_ultralytics_exports(data, real, square_image, options):
    peer_model = export_with_ultralytics(data, **options)
    assert_same_instances(peer_model(square_image), Segmenter(real("yolo11n-seg"))(square_image))


def test_the_thresholds_of_embedded_nms_are_read_from_the_graph(data, real, square_image):
    thresholds = {"conf": 0.1, "iou": 0.6}
    peer_model = export_with_ultralytics(data, nms=True, **thresholds)
    expected = Segmenter(real("yolo11n-seg"))(square_image, **thresholds)
    assert_same_instances(peer_model(square_image, **thresholds), expected)
    with pytest.raises(OptionError, match=r"0\.1\b"):
        peer_model(square_image, conf=0.09)


@pytest.mark.parametrize(
    ("model_name", "options"),
    [
        ("yolov8n-seg", {"quantize": 16}),
        ("yolov8n-seg", {"quantize": 8}),
        ("yolo26n-seg", {"nms": False}),
    ],
)
def test_inexact_ultralytics_exports(data, real, square_image, model_name, options):
    model_path = real(model_name)
    if options.get("quantize") == 8:
        run_command("segrun", "square.png", "--model", model_path, "--save", "yolo", "-o", "out")
        options = options | {"data": Path("out/yolo/data.yaml").resolve()}
    result = export_with_ultralytics(data, model_name, **options)(square_image)
    expected = Segmenter(model_path)(square_image)[:3]
    for label, mask in zip(expected.labels, expected.masks, strict=True):
        assert max(map(mask.iou, result[np.array(result.labels) == label].masks)) > 0.8


ULTRALYTICS_PROGRAM = """
import json, sys
from ultralytics import YOLO
[result] = YOLO(sys.argv[1]).predict("square.png", retina_masks=True)
print(json.dumps([result.boxes.data.tolist(), result.masks.data.sum((1, 2)).tolist()]))
"""
YOLOV5_PROGRAM = """
import cv2, json, sys, yolov5_worker
boxes, masks = yolov5_worker.create_predictor(sys.argv[1])(cv2.imread("square.png"))
print(json.dumps([boxes.tolist(), masks.sum((1, 2)).tolist()]))
"""


@pytest.mark.parametrize("model_name", ["yolov5n-seg", "yolov8n-seg", "yolo11n-seg", "yolo26n-seg"])
def test_the_default_file_runs_in_the_peer(peer, real, square_image, model_name):
    program = YOLOV5_PROGRAM if "v5" in model_name else ULTRALYTICS_PROGRAM
    peer_boxes, peer_areas = json.loads(peer(program, real(model_name)))
    result = Segmenter(real(model_name))(square_image)
    boxes = np.column_stack([result.xyxy, result.confidence, result.class_id])
    np.testing.assert_allclose(peer_boxes, boxes, atol=0.02)
    assert peer_areas == pytest.approx([mask.area for mask in result.masks], rel=0.05)


YOLOV5_VALIDATION_PROGRAM = """
import cv2, json, sys, numpy as np, yolov5_worker
from faster_coco_eval.core import mask as coco_mask
data = sys.argv[1]
yolov5_worker.export_model(f"{data}/models/yolov5n-seg.pt", "peer.onnx", dynamic=True)
predict = yolov5_worker.create_predictor("peer.onnx", conf=0.001, iou=0.6, max_det=300)
detections = []
for image in json.load(open(f"{data}/coco-val/instances.json"))["images"]:
    boxes, masks = predict(cv2.imread(f"{data}/coco-val/images/{image['file_name']}"))
    for (*_, score, class_id), mask in zip(boxes.tolist(), masks.byte().numpy()):
        rle = coco_mask.encode(np.asfortranarray(mask))
        rle["counts"] = rle["counts"].decode()
        detections.append(
            {"image_id": image["id"], "class": int(class_id), "score": score, "segmentation": rle}
        )
json.dump(detections, open("detections.json", "w"))
"""


def test_mask_ap_is_not_below_that_of_yolov5(peer, data, real):
    peer(YOLOV5_VALIDATION_PROGRAM, data)
    labels_path = data / "coco-val/instances.json"
    model_path = real("yolov5n-seg")
    ground_truth = COCO(labels_path)
    class_names = Segmenter(model_path).names
    category_ids = {category["name"]: key for key, category in ground_truth.cats.items()}
    detections = json.loads(Path("detections.json").read_text())
    for detection in detections:
        detection["category_id"] = category_ids[class_names[detection["class"]]]
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(detections), "segm")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    peer_mask_ap = evaluation.stats[0]

    completed = run_command("segeval", "--model", model_path, "--data", labels_path, "--json")
    assert json.loads(completed.stdout)["mask_ap"] >= peer_mask_ap - 0.002 > 0.2
