"""The outputs that are images or videos: overlays, redacted copies, masks and crops."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from segrun.masks import Mask
from segrun.outputs.base import OrderedStep, OutputItem, Writer, WriterOptions, sanitize_name
from segrun.outputs.redact import REDACTION_FILTERS, Redactor
from segrun.outputs.video import VideoFile
from segrun.result import Result
from segrun.system.image_files import choose_image_suffix, write_image

MAX_SEGMENT_SECONDS = 600
"""A live recording continues in a new file after this duration, and after each gap."""

_JPEG_QUALITY = 90


class _RenderingWriter(Writer):
    """Saves a rendering of each frame: as a JPEG for an image or a page, as MP4 for a video."""

    frame_directories = ("",)

    def __init__(self, output_directory: Path, options: WriterOptions) -> None:
        super().__init__(output_directory, options)
        self._videos: dict[str, VideoFile] = {}
        self._segment_counts: Counter[str] = Counter()

    def close_input(self, input_name: str, keep: bool) -> None:
        if video := self._videos.pop(input_name, None):
            video.close(keep)

    def _save_rendering(self, item: OutputItem, rendering: np.ndarray) -> None:
        frame = item.frame
        if frame is None or frame.time is None:
            path = self.target / f"{item.name}{choose_image_suffix(rendering)}"
            write_image(path, rendering, cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY)
            return
        name = item.input_name
        if frame.live and name in self._videos:
            segment_seconds = frame.time - self._videos[name].start_time
            if frame.live.gap_seconds or segment_seconds >= MAX_SEGMENT_SECONDS:
                self._videos.pop(name).close()
        if name not in self._videos:
            self._videos[name] = self._open_segment(name, is_live=frame.live is not None)
        self._videos[name].write_frame(rendering, frame.time, frame.duration, frame.audio)

    def _open_segment(self, input_name: str, is_live: bool) -> VideoFile:
        self._segment_counts[input_name] += 1
        number = self._segment_counts[input_name]
        file_name = f"{input_name}.mp4" if number == 1 else f"{input_name}.{number:04}.mp4"
        return VideoFile(self.target / file_name, is_live)


class OverlayWriter(_RenderingWriter):
    """Writes each input with its instances drawn on it."""

    target_name = "overlay"
    used_options = ("draw",)

    def write_frame(self, item: OutputItem) -> OrderedStep | None:
        overlay = item.result.plot(self.options.draw)
        if item.result.time is not None:
            return partial(self._save_rendering, item, overlay)
        self._save_rendering(item, overlay)
        return None


class RedactedWriter(_RenderingWriter):
    """Writes each input with its instances, or their background, made unrecognizable."""

    target_name = "redacted"
    used_options = ("redact_style", "redact_background")

    def __init__(self, output_directory: Path, options: WriterOptions) -> None:
        super().__init__(output_directory, options)
        redaction_filter = REDACTION_FILTERS[options.redact_style or "blur"]
        self._create_redactor = partial(Redactor, redaction_filter, options.redact_background)
        self._redactors: dict[str, Redactor] = defaultdict(self._create_redactor)

    def write_frame(self, item: OutputItem) -> OrderedStep | None:
        if item.result.frame is not None:
            return partial(self._redact_frame, item)
        self._save_rendering(item, self._create_redactor().redact_image(item.result))
        return None

    def close_input(self, input_name: str, keep: bool) -> None:
        self._redactors.pop(input_name, None)
        super().close_input(input_name, keep)

    def _redact_frame(self, item: OutputItem) -> None:
        redactor = self._redactors[item.input_name]
        self._save_rendering(item, redactor.redact_image(item.result))


class MaskWriter(Writer):
    """Writes a 1-bit PNG for each instance, so that overlapping masks are preserved."""

    target_name = "masks"
    frame_directories = ("",)

    def write_frame(self, item: OutputItem) -> None:
        for path, mask in _generate_instance_paths(self.target / item.name, item.result):
            write_image(path, mask.dense().view(np.uint8), cv2.IMWRITE_PNG_BILEVEL, 1)


class CropWriter(Writer):
    """Writes a PNG of each instance's box, with its mask as the alpha channel."""

    target_name = "crops"
    frame_directories = ("",)

    def write_frame(self, item: OutputItem) -> None:
        for path, mask in _generate_instance_paths(self.target / item.name, item.result):
            write_image(path, _crop_instance(item.result.image, mask))


def _generate_instance_paths(directory: Path, result: Result) -> Iterator[tuple[Path, Mask]]:
    for index, (label, mask) in enumerate(zip(result.labels, result.masks, strict=True)):
        yield directory / f"{index:03}-{sanitize_name(label)}.png", mask


def _crop_instance(image: np.ndarray, mask: Mask) -> np.ndarray:
    left, top, right, bottom = mask.rect
    if left >= right or top >= bottom:
        return np.zeros((1, 1, 4), np.uint8)  # A PNG cannot be empty.
    crop = cv2.cvtColor(image[top:bottom, left:right], cv2.COLOR_BGR2BGRA)
    # Not only alpha: a tool that ignores or removes it would show the background.
    crop[~mask.pixels] = 0
    return crop
