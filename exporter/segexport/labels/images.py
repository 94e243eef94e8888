"""Lists the images in a dataset's directory."""

import logging
from collections import Counter
from pathlib import Path

from segexport.errors import LabelError
from segrun.sources import find_inputs

log = logging.getLogger(__name__)


def find_images(directory: Path, unsupported_files: Counter[str]) -> list[Path]:
    """Return the images under `directory`, and count other files in `unsupported_files`.

    Raises LabelError if an entry cannot be read.
    """
    image_paths = []
    for item in find_inputs(directory, unsupported_files):
        if item.input_type == "missing":
            raise LabelError(f"Cannot read {item.source}: {item.error_message}.")
        if item.input_type == "image":
            image_paths.append(Path(item.location))
        else:
            log.warning("%s is not an image, and is skipped.", item.source)
    return image_paths
