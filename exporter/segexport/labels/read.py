"""Selects the reader for a dataset, and reports what it skipped."""

import logging
from pathlib import Path

from segexport.errors import LabelError
from segexport.labels.coco import find_coco_files, read_coco
from segexport.labels.dataset import Dataset
from segexport.labels.labelme import is_labelme_directory, read_labelme
from segexport.labels.yolo import read_yolo
from segrun.sources import describe_unsupported_files

log = logging.getLogger(__name__)

_DATA_YAML_NAME = "data.yaml"


def contains_labels(directory: Path) -> bool:
    """Return whether `directory` holds a data.yaml, LabelMe files or a COCO file."""
    return (
        (directory / _DATA_YAML_NAME).exists()
        or is_labelme_directory(directory)
        or bool(find_coco_files(directory))
    )


def read_labels(path: Path, image_directory: Path | None = None, split: str = "val") -> Dataset:
    """Read a COCO file, a YOLO data.yaml, or a directory that holds one or LabelMe files.

    `image_directory` overrides the location of the images. `split`, "train" or "val", selects
    an entry of a data.yaml. Whatever is skipped is logged as a warning.

    Raises LabelError if a label is invalid or unreadable, or if no label has a mask.
    """
    try:
        dataset = _read_dataset(path, image_directory, split)
    except OSError as error:
        raise LabelError(f"Cannot read {error.filename}: {error.strerror}.") from error
    _log_skipped_items(dataset)
    if dataset.list_labelled_classes():
        return dataset
    if dataset.labels_without_mask:
        raise LabelError(
            f"None of the {len(dataset.labels_without_mask)} labels of {path} has a mask. "
            "Boxes alone cannot score or train masks."
        )
    raise LabelError(
        f"{path} has no labelled instance in its {len(dataset.samples)} images. "
        "In a YOLO dataset, the labels of images/a.jpg belong in labels/a.txt."
    )


def _read_dataset(path: Path, image_directory: Path | None, split: str) -> Dataset:
    if (path / _DATA_YAML_NAME).is_file():
        return read_yolo(path / _DATA_YAML_NAME, image_directory, split)
    if path.is_dir():
        if is_labelme_directory(path):
            return read_labelme(path, image_directory)
        coco_files = find_coco_files(path)
        if len(coco_files) == 1:
            return read_coco(coco_files[0], image_directory)
        if coco_files:
            listing = ", ".join(map(str, coco_files))
            raise LabelError(f"{path} holds several COCO files. Give one of them: {listing}.")
    elif path.suffix.lower() == ".json":
        return read_coco(path, image_directory)
    elif path.suffix.lower() in (".yaml", ".yml"):
        return read_yolo(path, image_directory, split)
    raise LabelError(
        f"{path} is neither a COCO .json file, a YOLO data.yaml nor a LabelMe directory."
    )


def _log_skipped_items(dataset: Dataset) -> None:
    for items, description in (
        (dataset.unlabelled_images, "Images without labels, which count as empty"),
        (dataset.orphaned_label_files, "Label files without an image, which are skipped"),
        (dataset.labels_without_mask, "Labels without a mask, which are skipped"),
    ):
        if items:
            log.warning("%s: %d, such as %s.", description, len(items), items[0])
    if dataset.unsupported_files:
        log.warning("Among the images: %s.", describe_unsupported_files(dataset.unsupported_files))
