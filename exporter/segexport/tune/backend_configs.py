"""Exports and loads each combination of precision and device that works on this machine."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from segexport.errors import ExportError
from segexport.export import export_model
from segexport.options import ExportOptions
from segexport.tune.split import MIN_CALIBRATION_IMAGES, MIN_SCORED_IMAGES
from segrun import Segmenter, SegrunError
from segrun.devices import DEVICE_TYPES
from segrun.model import MASK_RCNN

log = logging.getLogger(__name__)

# FP16 is faster only on a GPU, and the INT8 of an ONNX file only on a CPU.
_CPU_PRECISIONS = ("fp32", "int8")
_GPU_PRECISIONS = ("fp32", "fp16")
_CPU_DEVICES_BY_TYPE = {"cpu": ("cpu",), "openvino": ("openvino", "openvino:fp32")}


@dataclass(frozen=True)
class BackendConfig:
    """An exported file, loaded on a device. `device` is a value for `--device`."""

    precision: str
    device: str
    path: Path
    model: Segmenter


def open_backend_configs(
    checkpoint: Path, options: ExportOptions, calibration_images: list[Path], directory: Path
) -> Iterator[BackendConfig]:
    """Yield each working configuration, FP32 on the CPU first, and log why any other fails.

    Files are exported to `directory` on demand. An error of the first configuration is raised.
    """
    export_once = cache(partial(_try_export, checkpoint, options, calibration_images, directory))
    opened: set[tuple[str, str]] = set()
    for device, precisions in _list_devices():
        for precision in precisions:
            path = export_once(precision)
            if not path:
                continue
            try:
                model = Segmenter(path, device)
            except SegrunError as error:
                if not opened:
                    raise
                log.warning("%s on %s is not tried. %s", precision.upper(), device, error)
                break
            if model.info.family is MASK_RCNN:
                raise ExportError("--tune does not take a Mask R-CNN. Export it without --tune.")
            # On a CPU without BF16, openvino and openvino:fp32 are the same configuration.
            if (precision, model.device) not in opened:
                opened.add((precision, model.device))
                yield BackendConfig(precision, device, path, model)


def _list_devices() -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield each value of `--device` to try, with its precisions."""
    for device_type in sorted(DEVICE_TYPES, key=lambda device_type: device_type != "cpu"):
        if device_type in _CPU_DEVICES_BY_TYPE:
            yield from ((device, _CPU_PRECISIONS) for device in _CPU_DEVICES_BY_TYPE[device_type])
        else:
            yield device_type, _GPU_PRECISIONS


def _try_export(
    checkpoint: Path,
    options: ExportOptions,
    calibration_images: list[Path],
    directory: Path,
    precision: str,
) -> Path | None:
    calibration_directory = None
    if precision == "int8":
        if not calibration_images:
            required_count = MIN_CALIBRATION_IMAGES + MIN_SCORED_IMAGES
            log.warning("INT8 is not tried: it needs %d labelled images or more.", required_count)
            return None
        calibration_directory = str(_copy_images(calibration_images, directory / "calibration"))
    log.info("Exporting %s", precision.upper())
    options = replace(options, precision=precision, calib=calibration_directory)
    try:
        path, _ = export_model(checkpoint, options, directory / f"{precision}.onnx")
    except ExportError as error:
        if precision == "fp32":
            raise
        log.warning("%s is not tried. %s", precision.upper(), error)
        return None
    return path


def _copy_images(image_paths: list[Path], directory: Path) -> Path:
    directory.mkdir()
    for index, path in enumerate(image_paths):
        shutil.copyfile(path, directory / f"{index:03}{path.suffix}")
    return directory
