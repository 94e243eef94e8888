"""The user's images, on which an INT8 file is calibrated and checked."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from segexport.errors import ExportError
from segexport.input_tensors import to_input_tensor
from segrun.model import Letterbox
from segrun.sources import DecodeOptions, Frame, InputFailure, read_segments

_MIN_IMAGE_COUNT = 8
_MAX_IMAGE_COUNT = 160
_HOLDOUT_INTERVAL = 5


@dataclass(frozen=True)
class CalibrationSet:
    """uint8 BGR images, scaled to fit `imgsz`. Only the self-check uses `held_out_images`."""

    images: list[np.ndarray]
    held_out_images: list[np.ndarray]
    imgsz: tuple[int, int]
    stride: int

    def iterate_batches(
        self, batch_size: int, channels: int, is_static: bool
    ) -> Iterator[NDArray[np.float32]]:
        """Yield `images` as network inputs [batch_size, channels, height, width].

        They are padded to `imgsz` if `is_static`, else to the stride. The last batch wraps around.
        """
        stride = None if is_static else self.stride
        for start in range(0, len(self.images), batch_size):
            tensors = []
            for index in range(start, start + batch_size):
                image = self.images[index % len(self.images)]
                letterbox = Letterbox.fit(image.shape[:2], self.imgsz, stride)
                tensors.append(to_input_tensor(image, letterbox, channels))
            yield np.stack(tensors)


def read_calibration_set(
    source: str, imgsz: tuple[int, int], stride: int, channels: int = 3
) -> CalibrationSet:
    """Draw a uniform, seeded sample of the images of a directory, a glob or a video.

    Raises InputError for an unreadable input, and ExportError for a live source or too few images.
    """
    rng = random.Random(0)
    reservoir: dict[int, np.ndarray] = {}
    frame_count = 0
    for frame in _iterate_frames(source, channels):
        frame_count += 1
        index = frame_count - 1 if frame_count <= _MAX_IMAGE_COUNT else rng.randrange(frame_count)
        if index < _MAX_IMAGE_COUNT:
            image = frame.image.load()
            height, width = Letterbox.fit(image.shape[:2], imgsz, stride=1).scaled
            reservoir[index] = cv2.resize(image, (width, height))
    if frame_count < _MIN_IMAGE_COUNT:
        raise ExportError(f"--calib needs {_MIN_IMAGE_COUNT} images or more; it has {frame_count}.")
    return CalibrationSet(
        images=[image for index, image in reservoir.items() if index % _HOLDOUT_INTERVAL],
        held_out_images=list(reservoir.values())[::_HOLDOUT_INTERVAL],
        imgsz=imgsz,
        stride=stride,
    )


def _iterate_frames(source: str, channels: int) -> Iterator[Frame]:
    for segment in read_segments(source, DecodeOptions(channels=channels)):
        if segment.is_live:
            raise ExportError("--calib takes files, not a camera or a stream.")
        for event in segment.events:
            if isinstance(event, InputFailure):
                raise event.error
            if isinstance(event, Frame):
                yield event
