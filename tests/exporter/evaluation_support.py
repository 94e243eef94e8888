"""Models and datasets with known instances, for the tests of segeval."""

import json
from pathlib import Path

import cv2
import numpy as np

from segexport.evaluate.json_report import serialize_report
from segexport.evaluate.run import evaluate_model
from segrun import Segmenter
from tests.support import run_command, write_boxes_graph

GRID_BOXES = [[x, y, x + 8, y + 8] for x in range(0, 216, 12) for y in range(0, 132, 12)]
BLANK_IMAGE = np.zeros((256, 256, 3), np.uint8)


def create_box_model(boxes, names=("thing",), path="model.onnx"):
    """Return a model that predicts these filled boxes, with the classes in rotation."""
    return Segmenter(write_boxes_graph(path, boxes, np.ones((64, 64)), names))


def write_labels_from_model(model):
    """Write a COCO file of one blank image, whose labels are the model's own instances."""
    cv2.imwrite("a.png", BLANK_IMAGE)
    annotations = [
        {
            "id": annotation_id,
            "image_id": 1,
            "category_id": instance["class_id"],
            "segmentation": instance["rle"],
            "area": instance["area"],
            "iscrowd": 0,
            "score": instance["confidence"],
        }
        for annotation_id, instance in enumerate(model(BLANK_IMAGE).to_dict()["instances"], 1)
    ]
    document = {
        "images": [{"id": 1, "file_name": "a.png", "width": 256, "height": 256}],
        "categories": [{"id": class_id, "name": name} for class_id, name in model.names.items()],
        "annotations": annotations,
    }
    Path("labels.json").write_text(json.dumps(document))
    return Path("labels.json")


def evaluate_to_json(model, data=None, reference=None, images=None, **options):
    return serialize_report(evaluate_model(model, reference, data, images, options))


def run_segeval(*arguments, status=0):
    """Run the command, and return the object that `--json` prints."""
    return json.loads(run_command("segeval", *arguments, "--json", status=status).stdout)
