"""The library against the peer's fastest format: from an array to masks at source size."""

from collections import defaultdict

from benchmarks import assets
from benchmarks.configurations import (
    compute_input_size,
    configure_peer_formats,
    configure_segrun,
    select_fastest,
)
from benchmarks.report import Table, format_speedup
from benchmarks.timing import Timing, WorkerConfig, run_benchmark, start_workers
from segrun import Segmenter

IMAGE_COUNTS = {assets.VGA: 48, assets.FULL_HD: 36, assets.TWELVE_MEGAPIXELS: 18}
LARGER_MODEL = "yolo11s"
# About as many as a COCO image has. More would favour segrun, whose masks cost less.
_LARGER_MODEL_MAX_DET = 6
_OUTPUT_TYPES = {"dense": "Whole-frame masks", "polygons": "Polygons", "overlay": "An overlay"}
_COLUMNS = ["Instances", "segrun, ms", "Peer, ms", "Peer's format", "Speedup"]


def _get_images(size: assets.Size, smoke: bool) -> assets.ImageSet:
    if smoke:
        return assets.get_image_set(3, size, warm_up_count=1)
    return assets.get_image_set(IMAGE_COUNTS[size], size, warm_up_count=6)


def _format_comparison(segrun: Timing, peers: dict[str, Timing]) -> list[str]:
    """Return the cells under `_COLUMNS`."""
    peer_format = select_fastest(peers, segrun)
    return [
        f"{segrun.instances_per_image:.1f}",
        f"{segrun.ms_per_image:.1f}",
        f"{peers[peer_format].ms_per_image:.1f}",
        peer_format,
        format_speedup(peers[peer_format], segrun),
    ]


def _compare_at_sizes(
    segrun: WorkerConfig, peers: dict[str, WorkerConfig], sizes: list[assets.Size], smoke: bool
) -> dict[assets.Size, list[str]]:
    cells = {}
    with start_workers({"segrun": segrun} | peers) as workers:
        for size in sizes:
            timings = run_benchmark(workers, _get_images(size, smoke))
            cells[size] = _format_comparison(timings.pop("segrun"), timings)
    return cells


def measure_library(smoke: bool) -> Table:
    yield ["Model", "Image", *_COLUMNS]
    # Sizes with the same aspect ratio share the peer's exports, and so its processes.
    sizes_by_input_size = defaultdict(list)
    for size in IMAGE_COUNTS:
        sizes_by_input_size[compute_input_size(size)].append(size)
    for model_name in assets.TRAINED_MODELS:
        cells = {}
        for input_size, sizes in sizes_by_input_size.items():
            peers = configure_peer_formats(model_name, input_size)
            cells |= _compare_at_sizes(configure_segrun(model_name), peers, sizes, smoke)
        for size in IMAGE_COUNTS:
            yield [model_name, assets.format_size(size), *cells[size]]


def summarize_library(table: Table) -> Table:
    """Reduce the table of `measure_library` to the README's: a speedup per model and size."""
    yield ["Model", *map(assets.format_size, IMAGE_COUNTS)]
    speedups = defaultdict(list)
    for model_name, *_, speedup in list(table)[1:]:
        speedups[model_name].append(f"{float(speedup.partition('x')[0]):.1f}x")
    for model_name, cells in speedups.items():
        yield [model_name.replace("yolo", "YOLO"), *cells]


def measure_variants(smoke: bool) -> Table:
    """Compare segrun's faster device with the peer, in reduced precision and at a larger scale."""
    yield ["Model", "Precision", "segrun's device", *_COLUMNS]
    cases = [(model_name, "INT8", ["cpu", "openvino"]) for model_name in assets.ULTRALYTICS_MODELS]
    if "bf16" in Segmenter(assets.get_export(assets.DEFAULT_MODEL), "openvino").device:
        cases.append((assets.DEFAULT_MODEL, "BF16", ["openvino"]))
    cases.append((LARGER_MODEL, "FP32", ["cpu", "openvino:fp32"]))
    for model_name, precision, devices in cases:
        options = {"max_det": _LARGER_MODEL_MAX_DET} if model_name == LARGER_MODEL else {}
        variant = "int8" if precision == "INT8" else "fp32"
        configs = configure_peer_formats(model_name, assets.VGA, precision, **options)
        for device in devices:
            configs[device] = configure_segrun(model_name, variant, device=device, **options)
        with start_workers(configs) as workers:
            timings = run_benchmark(workers, _get_images(assets.VGA, smoke))
        segrun_timings = {device: timings.pop(device) for device in devices}
        device = select_fastest(segrun_timings, segrun_timings[devices[0]])
        yield [model_name, precision, device, *_format_comparison(segrun_timings[device], timings)]


def measure_outputs(smoke: bool) -> Table:
    yield ["Output", *_COLUMNS]
    size = assets.FULL_HD
    model_name = assets.DEFAULT_MODEL
    for output_type, label in _OUTPUT_TYPES.items():
        segrun = configure_segrun(model_name, output_type=output_type)
        peers = configure_peer_formats(
            model_name, compute_input_size(size), output_type=output_type
        )
        yield [label, *_compare_at_sizes(segrun, peers, [size], smoke)[size]]
