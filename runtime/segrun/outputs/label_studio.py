"""Tasks with predictions for Label Studio."""

from html import escape
from urllib.parse import quote

from segrun.outputs.base import OutputItem, RunItems, Writer
from segrun.outputs.datasets import (
    find_dataset_image,
    save_dataset_image,
    write_json_array,
)
from segrun.outputs.label_polygons import extract_label_polygons
from segrun.system import atomic_write

_INTERFACE_TEMPLATE = """\
<View>
  <Image name="image" value="$image" zoom="true"/>
  <PolygonLabels name="label" toName="image">
{labels}  </PolygonLabels>
</View>
"""


class LabelStudioWriter(Writer):
    """Writes images/, tasks.json and the project's labelling interface, config.xml."""

    target_name = "label-studio"
    frame_directories = ("images",)
    used_options = ("simplify",)

    def write_frame(self, item: OutputItem) -> None:
        save_dataset_image(self.target / "images", item.name, item)

    def write_run_files(self, items: RunItems, class_names: dict[int, str]) -> None:
        tasks = (self._build_task(item) for item in items if isinstance(item, OutputItem))
        with (
            atomic_write(self.target / "tasks.json") as temporary_path,
            temporary_path.open("w") as file,
        ):
            write_json_array(file, tasks)

        unique_names = dict.fromkeys(class_names.values())
        labels = "".join(f'    <Label value="{escape(name)}"/>\n' for name in unique_names)
        with atomic_write(self.target / "config.xml") as temporary_path:
            temporary_path.write_text(_INTERFACE_TEMPLATE.format(labels=labels), "utf-8")

    def _build_task(self, item: OutputItem) -> dict[str, object]:
        height, width = item.result.masks.image_size
        polygons = list(extract_label_polygons(item.result, self.options.simplify))
        regions = []
        for index, polygon in enumerate(polygons):
            percentages = 100 * (polygon.points + 0.5) / (width, height)
            regions.append(
                {
                    "id": f"{polygon.instance_index}-{index}",
                    "type": "polygonlabels",
                    "from_name": "label",
                    "to_name": "image",
                    "original_width": width,
                    "original_height": height,
                    "image_rotation": 0,
                    "score": polygon.score,
                    "value": {
                        "points": percentages.round(4).tolist(),
                        "polygonlabels": [polygon.label],
                        "closed": True,
                    },
                }
            )
        # With the lowest score as the task's, sorting by score lists uncertain tasks first.
        task_score = min((polygon.score for polygon in polygons), default=1.0)
        image_path = f"images/{find_dataset_image(self.target / 'images', item.name)}"
        image_url = f"/data/local-files/?d={quote(image_path, errors='surrogateescape')}"
        return {
            "data": {"image": image_url},
            "predictions": [{"model_version": "segrun", "score": task_score, "result": regions}],
        }
