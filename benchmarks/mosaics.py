"""Tiling accuracy on labelled mosaics: COCO images at mixed scales on one large canvas."""

import json
import tempfile
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from faster_coco_eval import COCO
from pycocotools import mask as coco_mask

from benchmarks import assets
from benchmarks.configurations import get_thresholds
from benchmarks.peers import run_offline, run_worker
from benchmarks.report import Table
from tests.support import BIN

WIDTH = 3840
HEIGHT = 2400
_MOSAIC_COUNT = 10
_TILE_SIZE = 640
# Left, top, width and height: one image at 4x, two at 2x, and six at about their original size.
_CELLS = (
    (0, 0, 2560, 1920),
    *((2560, top, 1280, 960) for top in (0, 960)),
    *((left, 1920, 640, 480) for left in range(0, WIDTH, 640)),
)


def _encode_in_cell(mask: np.ndarray, cell: tuple[int, int, int, int]) -> dict[str, Any]:
    """Return the geometry fields of a COCO annotation, for `mask` scaled into `cell`."""
    left, top, width, height = cell
    canvas = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    canvas[top : top + height, left : left + width] = cv2.resize(mask * 255, (width, height)) > 127
    rle = coco_mask.encode(canvas)
    return {
        "area": int(coco_mask.area(rle)),
        "bbox": coco_mask.toBbox(rle).tolist(),
        "segmentation": rle | {"counts": rle["counts"].decode()},
    }


def write_mosaics(directory: Path, count: int) -> None:
    """Write `count` mosaics as INDEX.jpg, and their COCO annotations as labels.json."""
    dataset = COCO(str(assets.COCO_LABELS))
    sources = [
        image
        for image in dataset.imgs.values()
        if image["width"] > image["height"] and dataset.imgToAnns[image["id"]]
    ]
    rng = np.random.default_rng(0)
    source_indices = iter(np.concatenate([rng.permutation(len(sources)) for _ in range(count)]))
    images = []
    annotations = []
    directory.mkdir()
    for image_id in range(count):
        canvas = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        for cell in _CELLS:
            left, top, width, height = cell
            source = sources[next(source_indices)]
            pixels = cv2.imread(str(assets.COCO_IMAGES / Path(source["file_name"]).name))
            resized = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_CUBIC)
            canvas[top : top + height, left : left + width] = resized
            for annotation in dataset.imgToAnns[source["id"]]:
                geometry = _encode_in_cell(dataset.annToMask(annotation), cell)
                if geometry["area"]:
                    ids = {"id": len(annotations) + 1, "image_id": image_id}
                    annotations.append(annotation | geometry | ids)
        file_name = f"{image_id}.jpg"
        cv2.imwrite(str(directory / file_name), canvas)
        images.append({"id": image_id, "file_name": file_name, "width": WIDTH, "height": HEIGHT})
    categories = list(dataset.cats.values())
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (directory / "labels.json").write_text(json.dumps(labels))


def _run_segeval(directory: Path, *flags: object) -> list[str]:
    """Return the mask AP and AP50 that segeval reports for the mosaics in `directory`."""
    with tempfile.TemporaryDirectory() as working_directory:
        command = [BIN / "segeval", "--data", directory / "labels.json", "--json", *flags]
        report = json.loads(run_offline(command, Path(working_directory)))
    return [f"{100 * report[key]:.1f}" for key in ("mask_ap", "mask_ap50")]


def measure_mosaics(smoke: bool) -> Table:
    yield ["Method", "Mask AP", "Mask AP50"]
    count = 1 if smoke else _MOSAIC_COUNT
    directory = assets.get_or_create(f"mosaics-{count}", lambda path: write_mosaics(path, count))
    thresholds = get_thresholds(assets.DEFAULT_MODEL)
    flags = ["--model", assets.get_export(assets.DEFAULT_MODEL), "--device", "cpu"]
    flags += [f"--{name}={value}" for name, value in thresholds.items()]
    yield ["Untiled", *_run_segeval(directory, *flags)]
    yield [f"`--tile {_TILE_SIZE}`", *_run_segeval(directory, *flags, "--tile", _TILE_SIZE)]

    with tempfile.TemporaryDirectory() as temporary_directory:
        records_path = Path(temporary_directory, "results.jsonl")
        run_worker(
            "ultralytics",
            "save_records",
            model=assets.get_peer_export(assets.DEFAULT_MODEL),
            sources=[directory / f"{index}.jpg" for index in range(count)],
            target=records_path,
            tile=_TILE_SIZE,
            **thresholds,
        )
        scores = _run_segeval(directory, "--predictions", records_path)
    yield [f"ultralytics, `tile={_TILE_SIZE}`", *scores]
