"""A COCO dataset in CVAT's layout."""

from collections.abc import Iterator
from itertools import count

from segrun.outputs.base import OutputItem, RunItems, Writer
from segrun.outputs.datasets import find_dataset_image, save_dataset_image, write_json_array
from segrun.result import Result
from segrun.system import atomic_write

_IMAGE_DIRECTORY = "images/default"


class CocoWriter(Writer):
    """File names are relative to images/default. A category id is the class id plus 1."""

    target_name = "coco"
    frame_directories = (_IMAGE_DIRECTORY,)

    def write_frame(self, item: OutputItem) -> None:
        save_dataset_image(self.target / _IMAGE_DIRECTORY, item.name, item)

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        images: list[dict[str, object]] = []
        category_names = dict(class_names)

        def generate_annotations() -> Iterator[dict[str, object]]:
            annotation_ids = count(1)
            for item in items:
                if not isinstance(item, OutputItem):
                    continue
                image_id = len(images) + 1
                images.append(self._describe_image(image_id, item))
                category_names.update(item.result.names)
                for annotation in _describe_instances(item.result):
                    yield {"id": next(annotation_ids), "image_id": image_id, **annotation}

        path = self.target / "annotations/instances_default.json"
        with atomic_write(path) as temporary_path, temporary_path.open("w") as file:
            file.write('{"info": {"description": "Model-labelled by segrun"}, "licenses": []')
            # Annotations are streamed first, and fill `images` and `category_names` meanwhile.
            file.write(',\n"annotations": ')
            write_json_array(file, generate_annotations())
            file.write(',\n"images": ')
            write_json_array(file, images)
            file.write(',\n"categories": ')
            categories = [
                {"id": class_id + 1, "name": name, "supercategory": ""}
                for class_id, name in category_names.items()
            ]
            write_json_array(file, categories)
            file.write("}\n")

    def _describe_image(self, image_id: int, item: OutputItem) -> dict[str, object]:
        file_name = find_dataset_image(self.target / _IMAGE_DIRECTORY, item.name)
        height, width = item.result.masks.image_size
        return {"id": image_id, "file_name": file_name, "width": width, "height": height}


def _describe_instances(result: Result) -> Iterator[dict[str, object]]:
    rles = result.masks.encode_rles()
    for index, mask in enumerate(result.masks):
        if not mask.area:  # Records of earlier releases may hold empty masks.
            continue
        x1, y1, x2, y2 = result.xyxy[index].tolist()
        yield {
            "category_id": int(result.class_id[index]) + 1,
            "segmentation": rles[index],
            "area": mask.area,
            "bbox": [x1, y1, round(x2 - x1, 2), round(y2 - y1, 2)],
            "iscrowd": 0,
            "score": float(result.confidence[index]),
        }
