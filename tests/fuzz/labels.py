"""Fuzzes the COCO and YOLO readers: they must refuse clearly, or give labels that can be drawn.

Needs atheris. Run: python -m tests.fuzz.labels -max_total_time=600 -rss_limit_mb=2048
"""

import json
import logging
import os
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
from PIL import Image

from segrun import SegrunError

with atheris.instrument_imports(include=["segexport"]):
    from segexport.labels import read_labels
    from segexport.labels.rasterize import rasterize_label

SEGMENTATIONS = [
    [[1, 1, 6, 1, 6, 3.5]],
    *({"size": [4, 8], "counts": c} for c in ("53h0", [5, 3, 24])),
]
COCO = {
    "images": [{"id": 1, "file_name": "x/a.png", "width": 8, "height": 4}],
    "categories": [{"id": 2, "name": "nut"}],
    "annotations": [
        {"image_id": 1, "category_id": 2, "segmentation": s, "bbox": [1, 1, 5, 2], "iscrowd": 0}
        for s in SEGMENTATIONS
    ],
}
FILES = {
    "coco.json": json.dumps(COCO).encode(),
    "data.yaml": b"path: C:/me\ntrain: &a images\nval: [*a, val.txt]\nnc: 1\nnames: {0: nut}\n",
    "val.txt": b"./images/a.png\n",
    "labels/a.txt": b"0 0.1 0.1 0.9 0.1 0.5 0.9\n",
}


@atheris.instrument_func
def fuzz_readers(data):
    """Splices `data` into one of the valid files, so that most inputs get past the syntax."""
    provider = atheris.FuzzedDataProvider(data)
    name = provider.PickValueInList(list(FILES))
    valid_content = FILES[name]
    start = provider.ConsumeIntInRange(0, len(valid_content))
    end = start + provider.ConsumeIntInRange(
        0, provider.PickValueInList([3, 20, len(valid_content)])
    )
    Path(name).write_bytes(
        valid_content[:start] + provider.ConsumeBytes(len(data)) + valid_content[end:]
    )
    try:
        samples = read_labels(Path(name if name == "coco.json" else "data.yaml")).samples
    except SegrunError:
        samples = []
    Path(name).write_bytes(valid_content)
    for sample in samples:
        size = sample.height, sample.width
        for label in sample.labels if size == (4, 8) else []:  # Other sizes stop at check_size.
            assert rasterize_label(label, *size).shape == size
            assert np.isfinite(label.get_box()).all()


def restrict_file_access(event, arguments):
    """A fuzzed path must not lead the reader to the rest of the machine."""
    if event in ("open", "os.listdir", "os.scandir") and not isinstance(arguments[0], int):
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if not path.startswith(ALLOWED_PREFIXES):
            raise PermissionError(13, "Outside the dataset", path)


if __name__ == "__main__":
    logging.disable()
    root = Path(tempfile.mkdtemp()).resolve()
    ALLOWED_PREFIXES = (str(root), *map(os.path.abspath, sys.path))
    for directory in ("images", "labels"):
        (root / "set" / directory).mkdir(parents=True)
    os.chdir(root / "set")
    Image.new("L", (8, 4)).save("images/a.png")
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    assert read_labels(Path("coco.json"))
    assert read_labels(Path("data.yaml"))
    sys.addaudithook(restrict_file_access)
    atheris.Setup(sys.argv, fuzz_readers)
    atheris.Fuzz()
