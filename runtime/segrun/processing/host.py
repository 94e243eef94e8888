"""Applies a `Preprocessing` on the CPU."""

from collections.abc import Sequence

import cv2
import numpy as np

from segrun.processing.letterbox import Letterbox
from segrun.processing.spec import PADDING_VALUE, PIXEL_SCALE, Preprocessing, get_channel_order

_YOLO_PREPROCESSING = Preprocessing()
# Converting more pixels at once wakes OpenCV's threads, which then spin for up to 2 ms.
_MAX_SERIAL_PIXELS = 1 << 16


def create_input(
    images: Sequence[np.ndarray],
    letterboxes: Sequence[Letterbox],
    preprocessing: Preprocessing,
    shape: tuple[int, int],
) -> np.ndarray:
    """Return the network's input for uint8 BGR `images`, whose `letterboxes` share one canvas.

    `shape` is (batch size, channels). Batch entries beyond the images are zero.
    """
    if preprocessing.input_format == "uint8_hwc":
        [image] = images
        return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if shape[1] == 3 else image
    if preprocessing.input_format == "float_chw":
        [image] = images
        tensor = np.empty((shape[1], *letterboxes[0].canvas), np.float32)
        preprocess_image(image, letterboxes[0], tensor, preprocessing)
        return tensor
    batch = np.empty((*shape, *letterboxes[0].canvas), np.float32)
    batch[len(images) :] = 0
    for image, letterbox, tensor in zip(images, letterboxes, batch, strict=False):
        preprocess_image(image, letterbox, tensor, preprocessing)
    return batch


def preprocess_image(
    image: np.ndarray,
    letterbox: Letterbox,
    tensor: np.ndarray,
    preprocessing: Preprocessing = _YOLO_PREPROCESSING,
) -> None:
    """Fill `tensor`, float32 [channels, *letterbox.canvas], from uint8 BGR or other bands."""
    channel_count = len(tensor)
    if channel_count == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    planes = _PLANE_RESIZERS[preprocessing.interpolation](image, letterbox.scaled)
    means = preprocessing.means or (0.0,) * channel_count
    deviations = preprocessing.deviations or (1.0,) * channel_count
    for channel, source_channel in enumerate(get_channel_order(channel_count)):
        gain = PIXEL_SCALE / deviations[channel]
        bias = -means[channel] / deviations[channel]
        interior = _fill_padding(tensor[channel], letterbox, PADDING_VALUE * gain + bias)
        plane = planes[source_channel]
        cv2.addWeighted(plane, gain, plane, 0, bias, dst=interior, dtype=cv2.CV_32F)


def preprocess_to_uint8(image: np.ndarray, letterbox: Letterbox, pixels: np.ndarray) -> None:
    """Fill `pixels`, uint8 [*letterbox.canvas, channels], keeping the image's channel order."""
    if pixels.shape[2] == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    interior = _fill_padding(pixels, letterbox, PADDING_VALUE)
    resized = _resize_uint8(image, letterbox.scaled, interior)
    if resized is not interior:
        interior[:] = resized.reshape(interior.shape)


def fill_uint8_batch(
    images: Sequence[np.ndarray], letterboxes: Sequence[Letterbox], batch: np.ndarray
) -> None:
    """Fill `batch`, uint8 [n, *canvas, channels]. Its entries beyond the images become zero."""
    batch[len(images) :] = 0
    for image, letterbox, pixels in zip(images, letterboxes, batch[: len(images)], strict=True):
        preprocess_to_uint8(image, letterbox, pixels)


def _fill_padding(canvas: np.ndarray, letterbox: Letterbox, value: float) -> np.ndarray:
    """Returns the view of `canvas`, [height, width, ...], inside the padding."""
    height, width = letterbox.scaled
    top, left = letterbox.offset
    canvas[:top] = canvas[top + height :] = value
    canvas[:, :left] = canvas[:, left + width :] = value
    return canvas[top : top + height, left : left + width]


def _resize_uint8(
    image: np.ndarray, size: tuple[int, int], out: np.ndarray | None = None
) -> np.ndarray:
    """The result is written to `out` where possible, which saves a copy."""
    if image.shape[:2] == size:
        return image
    height, width = size
    row_step, step = len(image) // height, image.shape[1] // width
    is_multiple = image.shape == (row_step * height, step * width, 3)
    if is_multiple and row_step % 2 and step % 2 and step > 1 and image.flags.c_contiguous:
        # As from 1080p to 640x360: each sample is at a pixel's centre, so subsampling is exact. It
        # takes half the time if each pixel moves as one uint32, with a byte of its neighbour.
        blocks = image[row_step // 2 :: row_step].reshape(height, width, -1)
        first_byte = step // 2 * 3
        samples = blocks[..., first_byte : first_byte + 4].view(np.uint32).copy()
        out = np.empty((height, width, 3), np.uint8) if out is None else out
        strip_height = max(1, _MAX_SERIAL_PIXELS // width)
        for top in range(0, height, strip_height):
            strip = slice(top, top + strip_height)
            cv2.cvtColor(samples[strip].view(np.uint8), cv2.COLOR_BGRA2BGR, out[strip])
        return out
    return cv2.resize(image, (width, height), out, interpolation=cv2.INTER_LINEAR)


def _resize_planes_uint8(image: np.ndarray, size: tuple[int, int]) -> Sequence[np.ndarray]:
    return cv2.split(_resize_uint8(image, size))


def _resize_planes_float(image: np.ndarray, size: tuple[int, int]) -> Sequence[np.ndarray]:
    height, width = size
    # Only the rows that are sampled are converted to float.
    rows = ((np.arange(height) + 0.5) * len(image) / height - 0.5).clip(0, len(image) - 1)
    upper = cv2.resize(image[np.floor(rows).astype(int)].astype(np.float32), (width, height))
    lower = cv2.resize(image[np.ceil(rows).astype(int)].astype(np.float32), (width, height))
    fractions = (rows % 1).astype(np.float32)[:, None]
    return [
        upper_plane + (lower_plane - upper_plane) * fractions
        for upper_plane, lower_plane in zip(cv2.split(upper), cv2.split(lower), strict=True)
    ]


def _resize_planes_antialiased(image: np.ndarray, size: tuple[int, int]) -> Sequence[np.ndarray]:
    from PIL import Image  # Slow to import, and few families need it.

    planes = (Image.fromarray(plane).convert("F") for plane in cv2.split(image))
    return [np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR)) for plane in planes]


_PLANE_RESIZERS = {
    "uint8": _resize_planes_uint8,
    "float": _resize_planes_float,
    "antialias": _resize_planes_antialiased,
}
