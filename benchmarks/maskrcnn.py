"""Mask R-CNN with random weights, against torchvision and its own ONNX export."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks import assets
from benchmarks.peers import get_peer_version, run_offline, run_worker
from benchmarks.report import Table, format_with_ratio
from benchmarks.timing import measure_command, run_benchmark, start_workers
from tests.export_cache import hash_exporter
from tests.support import BIN, parse_records

_COCO_ID_COUNT = 91
# With these weights, a photograph has a few instances above _CONF, and 100 above _LOWEST_CONF.
_BACKGROUND_LOGIT = 7.0
_CONF = 0.15
_LOWEST_CONF = 0.05
_IMGSZ = [800, 1333]
_SMOKE_IMGSZ = [96, 160]
_TIMED_IMAGE_COUNT = 3


def _save_random_weights(path: Path) -> None:
    import torch

    from tests.maskrcnn_weights import create_state_dict

    torch.save(create_state_dict("v1", _COCO_ID_COUNT, _BACKGROUND_LOGIT), path)


def get_models(imgsz: list[int] = _IMGSZ) -> tuple[Path, Path, Path]:
    """Return the state dict, segexport's file, and torchvision's file for `imgsz`."""
    source = assets.get_or_create("maskrcnn.pth", _save_random_weights)
    own_export = assets.get_or_create(
        f"segexport-{hash_exporter().hex()[:12]}/maskrcnn.onnx",
        lambda path: run_offline([BIN / "segexport", source, "-o", path]),
    )
    options = {"source": source, "conf": _CONF, "imgsz": imgsz, "example": assets.CROWDED_IMAGE}
    peer_export = assets.get_or_create(
        f"torchvision-{get_peer_version('torchvision')}/maskrcnn-{imgsz[0]}.onnx",
        lambda path: run_worker("torchvision", "export_model", target=path, **options),
    )
    return source, own_export, peer_export


def measure_maskrcnn(smoke: bool) -> Table:
    yield ["Image", "Instances", "segrun (ms)", "torchvision (ms)", "Its ONNX export (ms)"]
    imgsz = _SMOKE_IMGSZ if smoke else _IMGSZ
    source, own_export, peer_export = get_models(imgsz)
    configs = {
        "segrun": {"library": "segrun", "model": own_export, "conf": _CONF, "imgsz": imgsz},
        "torch": {"library": "torchvision", "source": source, "conf": _CONF, "imgsz": imgsz},
        "onnx": {"library": "torchvision", "model": peer_export},
    }
    size = assets.VGA if smoke else assets.FULL_HD
    images = assets.get_image_set(1 if smoke else _TIMED_IMAGE_COUNT, size, warm_up_count=1)
    with start_workers(configs) as workers:
        own, *peers = run_benchmark(workers, images).values()
    # segrun drops an instance whose mask is empty.
    peer_counts = [peer.instances_per_image for peer in peers]
    np.testing.assert_allclose(peer_counts, own.instances_per_image, rtol=0.2)
    yield [
        assets.format_size(size),
        f"{own.instances_per_image:.0f}",
        f"{own.ms_per_image:.0f}",
        *(format_with_ratio(peer.ms_per_image, own.ms_per_image) for peer in peers),
    ]


def measure_maskrcnn_memory(smoke: bool) -> Table:
    yield ["Image", "Instances", "Peak memory (MB)"]
    imgsz = _SMOKE_IMGSZ if smoke else _IMGSZ
    _, own_export, _ = get_models(imgsz)
    size = assets.VGA if smoke else assets.TWELVE_MEGAPIXELS
    with tempfile.TemporaryDirectory() as directory:
        command = [BIN / "segrun", assets.get_large_jpeg(size), "--model", own_export]
        flags = ["--device", "cpu", "--conf", _LOWEST_CONF, "--imgsz", "x".join(map(str, imgsz))]
        usage = measure_command([*command, *flags, "--save", "overlay,json", "-o", directory])
        [record] = parse_records(Path(directory, "results.jsonl").read_text())
    yield [assets.format_size(size), str(len(record["instances"])), f"{usage.peak_megabytes:.0f}"]
