"""Images and JSON files for LabelMe."""

import json

from segrun.outputs.base import OutputItem, Writer
from segrun.outputs.datasets import save_dataset_image
from segrun.outputs.label_polygons import extract_label_polygons
from segrun.system import atomic_write

_FORMAT_VERSION = "5.5.0"


class LabelMeWriter(Writer):
    """Writes a JSON file beside each image. The polygons of one instance share a `group_id`."""

    target_name = "labelme"
    frame_directories = ("",)
    used_options = ("simplify",)

    def write_frame(self, item: OutputItem) -> None:
        image_path = save_dataset_image(self.target, item.name, item)
        height, width = item.result.masks.image_size
        shapes = [
            {
                "label": polygon.label,
                "points": polygon.points.astype(float).tolist(),
                "group_id": polygon.instance_index,
                "description": f"Model-labelled, score {polygon.score}",
                "shape_type": "polygon",
                "flags": {},
            }
            for polygon in extract_label_polygons(item.result, self.options.simplify)
        ]
        document: dict[str, object] = {
            "version": _FORMAT_VERSION,
            "flags": {},
            "shapes": shapes,
            "imagePath": image_path.name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        with atomic_write(self.target / f"{item.name}.json") as temporary_path:
            temporary_path.write_text(json.dumps(document))
