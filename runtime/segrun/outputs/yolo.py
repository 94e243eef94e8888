"""A YOLO segmentation dataset."""

import json
import re
from pathlib import Path

from segrun.outputs.base import OutputItem, RunItems, Writer
from segrun.outputs.datasets import save_dataset_image
from segrun.system import atomic_write


class YoloWriter(Writer):
    """Writes images/, labels/, data.yaml and classes.txt."""

    target_name = "yolo"
    frame_directories = ("images", "labels")

    def write_frame(self, item: OutputItem) -> None:
        name = _escape_images_directories(item.name)
        save_dataset_image(self.target / "images", name, item)
        item.result.save_txt(self.target / f"labels/{name}.txt")

    def list_frame_directories(self, input_name: str) -> list[Path]:
        return super().list_frame_directories(_escape_images_directories(input_name))

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        yaml_lines = ["# Model-labelled by segrun.", "train: images", "val: images", "names:"]
        for class_id, name in class_names.items():
            # Every JSON string is also a valid YAML string.
            yaml_lines.append(f"  {class_id}: {json.dumps(name, ensure_ascii=False)}")
        _write_lines(self.target / "data.yaml", yaml_lines)

        # In classes.txt the line index is the class id, so gaps are filled and newlines removed.
        class_count = max(class_names, default=-1) + 1
        names = [class_names.get(class_id, f"class{class_id}") for class_id in range(class_count)]
        _write_lines(self.target / "classes.txt", [" ".join(name.split()) for name in names])


def _escape_images_directories(name: str) -> str:
    """Append "_" to directories named "images": trainers replace the last one with "labels"."""
    return re.sub(r"(?<![^/])(images_*)/", r"\1_/", name)


def _write_lines(path: Path, lines: list[str]) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
