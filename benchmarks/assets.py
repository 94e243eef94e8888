"""The models and inputs of the benchmarks, which are cached in build/benchmarks."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image

from benchmarks.peers import ROOT, get_peer_version, run_offline, run_worker
from tests.export_cache import hash_exporter
from tests.support import BIN, DATA, SAMPLE

CACHE_DIRECTORY = ROOT / "build/benchmarks"
COCO_IMAGES = DATA / "coco-val/images"
COCO_LABELS = DATA / "coco-val/instances.json"
CROWDED_IMAGE = COCO_IMAGES / "000000000139.jpg"
CALIBRATION_IMAGES = DATA / "coco64/images"

ULTRALYTICS_MODELS = ("yolov8n", "yolo11n", "yolo26n")
TRAINED_MODELS = ("yolov5n", *ULTRALYTICS_MODELS)
# For the tables that have one model.
DEFAULT_MODEL = "yolo11n"

type Size = tuple[int, int]  # Width and height.
VGA = (640, 480)
FULL_HD = (1920, 1080)
TWELVE_MEGAPIXELS = (4000, 3000)

_EXPORT_FLAGS = {
    "fp32": [],
    "fp16": ["--precision", "fp16"],
    "int8": ["--precision", "int8", "--calib", CALIBRATION_IMAGES],
    "standalone": ["--standalone"],
}
_FRAME_RATE = 30
_FRAMES_PER_SCENE = 15
_PAN_PIXELS_PER_FRAME = 4


@dataclass(frozen=True)
class ImageSet:
    """Paths of saved BGR arrays."""

    timed: list[Path]
    warm_up: list[Path]


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def get_or_create(name: str, create: Callable[[Path], object]) -> Path:
    """Return a cached file or directory. If it is missing, `create` writes it, atomically."""
    path = CACHE_DIRECTORY / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as directory:
            temporary_path = Path(directory, path.name)
            create(temporary_path)
            temporary_path.rename(path)
    return path


def get_checkpoint(model_name: str) -> Path:
    """Return trained weights for the sample and the n scale, and random ones for other scales."""
    if model_name == "sample":
        return SAMPLE
    if model_name in TRAINED_MODELS:
        return DATA / f"models/{model_name}-seg.pt"
    options = {"config": f"{model_name}-seg.yaml", "force_detections": True}
    return get_or_create(
        f"{model_name}-seg.pt",
        lambda path: run_worker("ultralytics", "save_random_checkpoint", target=path, **options),
    )


def get_export(model_name: str, variant: str = "fp32") -> Path:
    """Return segexport's file, which is exported again whenever the exporter changes."""
    command = [BIN / "segexport", get_checkpoint(model_name), *_EXPORT_FLAGS[variant]]
    return get_or_create(
        f"segexport-{hash_exporter().hex()[:12]}/{model_name}-{variant}.onnx",
        lambda path: run_offline([*command, "-o", path]),
    )


def get_calibration_dataset() -> Path:
    """Return the data.yaml of a copy, because ultralytics writes a cache beside the labels."""
    directory = get_or_create("coco64", lambda path: shutil.copytree(DATA / "coco64", path))
    return directory / "data.yaml"


def get_peer_export(
    model_name: str, file_format: str = "onnx", input_size: Size | None = None, int8: bool = False
) -> Path:
    """Return the training library's export, with dynamic axes if `input_size` is None."""
    library = "yolov5" if model_name == "yolov5n" else "ultralytics"
    options: dict[str, object] = {"dynamic": input_size is None}
    stem = f"{model_name}-{format_size(input_size) if input_size else 'dynamic'}"
    if library == "ultralytics":
        options["format"] = file_format
    if input_size:
        options["imgsz"] = input_size[::-1]
    if int8:
        options |= {"quantize": 8, "data": get_calibration_dataset()}
        stem += "-int8"
    # ultralytics detects the format from this suffix.
    suffix = ".onnx" if file_format == "onnx" else f"_{file_format}_model"
    source = get_checkpoint(model_name)
    return get_or_create(
        f"{library}-{get_peer_version(library)}/{stem}{suffix}",
        lambda path: run_worker(library, "export_model", source=source, target=path, **options),
    )


def list_landscape_images(directory: Path) -> list[Path]:
    def is_landscape(path: Path) -> bool:
        with Image.open(path) as image:
            return image.width > image.height

    return list(filter(is_landscape, sorted(directory.iterdir())))


def read_resized_image(path: Path, size: Size) -> np.ndarray:
    return cv2.resize(cv2.imread(str(path)), size)


def _get_arrays(directory: Path, count: int, size: Size) -> list[Path]:
    def get_array(source: Path) -> Path:
        return get_or_create(
            f"arrays/{source.stem}-{format_size(size)}.npy",
            lambda path: np.save(path, read_resized_image(source, size)),
        )

    sources = list_landscape_images(directory)
    assert len(sources) >= count
    return [get_array(source) for source in sources[:: len(sources) // count][:count]]


def get_image_set(count: int, size: Size, warm_up_count: int) -> ImageSet:
    """Return `count` landscape COCO images scaled to `size`, and others for the warm-up."""
    return ImageSet(
        timed=_get_arrays(COCO_IMAGES, count, size),
        warm_up=_get_arrays(CALIBRATION_IMAGES, warm_up_count, size),
    )


def get_large_jpeg(size: Size) -> Path:
    """Return a JPEG of one crowded COCO image at 12 megapixels, repeated to fill `size`."""

    def create(path: Path) -> None:
        width, height = size
        image = read_resized_image(CROWDED_IMAGE, TWELVE_MEGAPIXELS)
        repeats = (height // image.shape[0] + 1, width // image.shape[1] + 1, 1)
        cv2.imwrite(str(path), np.tile(image, repeats)[:height, :width])

    return get_or_create(f"large-{format_size(size)}.jpg", create)


def get_image_directory(count: int) -> Path:
    """Return a directory with `count` links to the COCO images, which repeat if necessary."""

    def create(path: Path) -> None:
        path.mkdir()
        for index, source in enumerate(islice(cycle(sorted(COCO_IMAGES.iterdir())), count)):
            (path / f"{index:05}.jpg").symlink_to(source)

    return get_or_create(f"images-{count}", create)


def _generate_panning_frames(size: Size) -> Iterator[np.ndarray]:
    width, height = size
    pan_width = _FRAMES_PER_SCENE * _PAN_PIXELS_PER_FRAME
    for source in cycle(sorted(COCO_IMAGES.iterdir())[::7]):
        image = read_resized_image(source, (width + pan_width, height))
        for left in range(0, pan_width, _PAN_PIXELS_PER_FRAME):
            yield np.ascontiguousarray(image[:, left : left + width])


def write_h264(path: Path, frames: Iterable[np.ndarray], size: Size) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", _FRAME_RATE, options={"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = size
        # One slice per frame, as ffmpeg writes. PyAV's default is one for each CPU.
        stream.codec_context.thread_type = "FRAME"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")))
        container.mux(stream.encode())


def get_video(frame_count: int, size: Size) -> Path:
    """Return an H.264 video that pans over COCO images, so that its frames have instances."""
    frames = islice(_generate_panning_frames(size), frame_count)
    return get_or_create(
        f"h264-{frame_count}-{format_size(size)}.mp4", lambda path: write_h264(path, frames, size)
    )
