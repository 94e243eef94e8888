"""The events that a source produces: frames, failures and the end of an input."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import cv2
import numpy as np

from segrun.errors import InputError
from segrun.sources.audio import AudioChunk
from segrun.sources.discovery import Input
from segrun.sources.transparency import DecodedImage


class LazyImage:
    """Pixels that are converted when they are first needed, possibly in another thread.

    Args:
        convert: Returns the upright uint8 [height, width, channels] image (BGR for a model with
            1 or 3 channels), as a `DecodedImage` if it may be transparent, or raises `InputError`.
        pixel_count: Width times height, by which read-ahead is bounded. 0 if it is unknown.
        get_planes: Returns uint8 [height, width] planes for motion detection, such as a video
            frame's YUV planes, at less cost than `convert`.
        read_seconds: The time already spent on reading and decoding.
        opaque_size: The (height, width) of an image that is known to have no transparent pixel.
        convert_rows: Returns the image's rows at the given indices, at less cost than `convert`.
    """

    def __init__(
        self,
        convert: Callable[[], np.ndarray | DecodedImage],
        pixel_count: int = 0,
        get_planes: Callable[[], Sequence[np.ndarray]] | None = None,
        read_seconds: float = 0.0,
        opaque_size: tuple[int, int] | None = None,
        convert_rows: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        self._convert = convert
        self._image: DecodedImage | None = None
        self.pixel_count = pixel_count
        self.get_planes = get_planes
        self.read_seconds = read_seconds
        self._opaque_size = opaque_size
        self.convert_rows = convert_rows

    @classmethod
    def from_array(cls, array: np.ndarray) -> Self:
        """Wrap a uint8 [height, width, channels] image, without copying it."""
        return cls.from_decoded_image(DecodedImage(array))

    @classmethod
    def from_decoded_image(cls, image: DecodedImage) -> Self:
        """Wrap `image`, without copying it."""
        height, width = image.pixels.shape[:2]
        return cls(lambda: image, height * width, partial(cv2.split, image.pixels))

    def load(self) -> np.ndarray:
        """Return the pixels, converting them on the first call. Raises `InputError`."""
        return self._load_image().pixels

    def load_size(self) -> tuple[int, int]:
        """Return (height, width). Like `load`, it may convert the image and raise `InputError`."""
        return self._opaque_size or self.load().shape[:2]

    def load_transparency(self) -> np.ndarray | None:
        """Return the fully transparent pixels as bool [height, width], or None if there are none.

        Like `load`, it converts the image if necessary, and raises `InputError`.
        """
        return None if self._opaque_size else self._load_image().is_transparent

    def _load_image(self) -> DecodedImage:
        if self._image is None:
            image = self._convert()
            self._image = image if isinstance(image, DecodedImage) else DecodedImage(image)
        return self._image


@dataclass(frozen=True)
class ImageFileInfo:
    """What writers need to know about a single-image file that can be opened again."""

    copy_suffix: str | None = None
    """The suffix for a byte-for-byte copy. None if other tools would decode different pixels."""


@dataclass(frozen=True)
class LiveInfo:
    """What happened between the previous frame of a live source and this one."""

    dropped_frame_count: int = 0
    gap_seconds: float | None = None
    """How long the source was disconnected, on the first frame after a reconnection."""
    arrival_time: float = field(default_factory=time.time, compare=False)
    """Seconds since the Unix epoch."""


@dataclass(frozen=True)
class Frame:
    """One image of a source: a photo, a page, an array or a video frame."""

    image: LazyImage
    input: Input | None = None
    """None for arrays, PIL images and encoded bytes."""
    index: int | None = None
    """The frame or page number, from 0. None for a single image."""
    time: float | None = None
    """Seconds from the start of the video. None for images and pages."""
    duration: float | None = None
    """Seconds for which a video frame is shown, if the source says so."""
    file: ImageFileInfo = ImageFileInfo()
    live: LiveInfo | None = None
    """None unless the source is live."""
    audio: tuple[AudioChunk, ...] = ()
    """The audio that was read since the previous frame. The last frame has all the rest."""
    is_last: bool = False
    """Whether its sequence is known to end here, which a live source's never is."""

    @property
    def source(self) -> str | None:
        """The input's name for records and messages."""
        return self.input.source if self.input else None

    def merge_dropped(self, dropped: "Frame") -> Self:
        """Return this live frame with the audio, gap and drop count of its dropped predecessor."""
        previous = dropped.live or LiveInfo()
        current = self.live or LiveInfo()
        live = replace(
            current,
            dropped_frame_count=previous.dropped_frame_count + 1,
            gap_seconds=current.gap_seconds or previous.gap_seconds,
        )
        return replace(self, live=live, audio=dropped.audio + self.audio)


@dataclass(frozen=True)
class InputFailure:
    """An input, or one frame of it, that could not be read or segmented."""

    input: Input | None
    error: InputError

    def __post_init__(self) -> None:
        self.error.source = self.input.source if self.input else None


@dataclass(frozen=True)
class EndOfSource:
    """The last event of every `Input`, whether or not it failed. Arrays and bytes have none."""

    input: Input


type SourceEvent = Frame | InputFailure | EndOfSource
