"""YOLO12 and YOLOv9 against ultralytics' ONNX export, with every prototype computed."""

from benchmarks import assets
from benchmarks.configurations import configure_peer, configure_segrun, select_fastest
from benchmarks.report import Table, format_speedup
from benchmarks.timing import run_benchmark, start_workers

# Their weights are random, and detect boxes all over the image.
IMAGE_COUNTS = {"yolo12n": 48, "yolov9c": 18}
# About as many as a COCO image has. More would favour segrun, whose masks cost less.
_MAX_DET = 6
_WARM_UP_COUNT = 3


def measure_families(smoke: bool) -> Table:
    yield ["Model", "segrun, ms", "Peer, ms", "Speedup"]
    for model_name, image_count in list(IMAGE_COUNTS.items())[: 1 if smoke else None]:
        peer_model = assets.get_peer_export(model_name, "onnx", assets.VGA)
        configs = {
            "segrun": configure_segrun(model_name, max_det=_MAX_DET),
            "peer": configure_peer(model_name, peer_model, max_det=_MAX_DET),
        }
        images = assets.get_image_set(3 if smoke else image_count, assets.VGA, _WARM_UP_COUNT)
        with start_workers(configs) as workers:
            timings = run_benchmark(workers, images)
        segrun = timings.pop("segrun")
        peer = timings[select_fastest(timings, segrun)]
        cells = [f"{timing.ms_per_image:.1f}" for timing in (segrun, peer)]
        yield [model_name, *cells, format_speedup(peer, segrun)]
