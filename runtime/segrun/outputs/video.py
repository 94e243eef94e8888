"""Writes H.264 video that keeps its source's timing and audio, and plays in a browser."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from segrun.outputs.audio import AudioEncoder
from segrun.sources.audio import AudioChunk, AudioTrack
from segrun.sources.video_container import DEFAULT_FRAME_RATE
from segrun.system import atomic_write, import_optional

if TYPE_CHECKING:
    from av import VideoFrame

_TICKS_PER_SECOND = 90_000
_TIME_BASE = Fraction(1, _TICKS_PER_SECOND)
# The ITU-T H.273 number of the matrix that OpenCV's conversion to YUV uses.
_MATRIX_BT601 = 6
_ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23"}
_LIVE_ENCODER_OPTIONS = _ENCODER_OPTIONS | {"tune": "zerolatency"}
_MUXER_OPTIONS = {"movflags": "+faststart"}
# One-second fragments that are flushed at once, so that the file plays after a crash.
_LIVE_MUXER_OPTIONS = {
    "movflags": "empty_moov+default_base_moof",
    "frag_duration": "1000000",
    "flush_packets": "1",
}


class _DiscardedError(Exception):
    """Makes `atomic_write` delete its temporary file."""


class VideoFile:
    """An MP4 file being written. It appears at `path` when it is closed or, if live, at once."""

    def __init__(self, path: Path, is_live: bool = False) -> None:
        self.is_live = is_live
        self.start_time = 0.0
        """The source time of the first frame, in seconds."""
        self._av = import_optional("av", "video")
        self._exit_stack = ExitStack()
        path.parent.mkdir(parents=True, exist_ok=True)
        if not is_live:
            path = self._exit_stack.enter_context(atomic_write(path))
        muxer_options = _LIVE_MUXER_OPTIONS if is_live else _MUXER_OPTIONS
        self._container = self._av.open(str(path.absolute()), "w", container_options=muxer_options)
        self._exit_stack.enter_context(self._container)
        self._stream = self._container.add_stream("libx264", DEFAULT_FRAME_RATE)
        codec = self._stream.codec_context
        codec.options = dict(_LIVE_ENCODER_OPTIONS if is_live else _ENCODER_OPTIONS)
        codec.pix_fmt = "yuv420p"
        codec.time_base = _TIME_BASE
        codec.colorspace = _MATRIX_BT601
        self._audio_encoders: dict[AudioTrack, AudioEncoder] = {}
        self._size: tuple[int, int] | None = None
        self._last_pts = -1
        self._duration_ticks = _TICKS_PER_SECOND // DEFAULT_FRAME_RATE

    def write_frame(
        self,
        image: np.ndarray,
        time: float,
        duration: float | None = None,
        audio: Sequence[AudioChunk] = (),
    ) -> None:
        """Append a frame and its audio. Raises `OSError` if the file cannot be written.

        Args:
            image: uint8 BGR [height, width, 3]. It is resized to the first frame's size.
            time: Seconds on the source's clock.
            duration: Seconds for which it is shown if it is the last frame. The default is the
                interval since the previous frame.
            audio: The frame's chunks. Those of the first frame determine the tracks.
        """
        is_first_frame = self._size is None
        self._size = self._size or (image.shape[0], image.shape[1])
        frame = self._av.VideoFrame.from_numpy_buffer(
            _convert_to_yuv(image, self._size), format="yuv420p"
        )
        if is_first_frame:
            self.start_time = time
            self._stream.codec_context.width = frame.width
            self._stream.codec_context.height = frame.height
            for track in dict.fromkeys(chunk.track for chunk in audio):
                self._audio_encoders[track] = AudioEncoder(self._container, track, time)
        pts = max(round((time - self.start_time) * _TICKS_PER_SECOND), self._last_pts + 1)
        if duration is not None and duration > 0:
            self._duration_ticks = max(round(duration * _TICKS_PER_SECOND), 1)
        elif not is_first_frame:
            self._duration_ticks = pts - self._last_pts
        self._last_pts = pts
        frame.time_base = _TIME_BASE
        frame.pts = pts
        self._encode_frame(frame)
        for chunk in audio:
            self._audio_encoders[chunk.track].write_chunk(chunk)

    def close(self, keep: bool = True) -> None:
        """Complete the file or, unless `keep`, delete it. A live file is never deleted."""
        with suppress(_DiscardedError), self._exit_stack:
            if not keep and not self.is_live:
                raise _DiscardedError
            self._encode_frame(None)
            for encoder in self._audio_encoders.values():
                encoder.flush_samples()

    def _encode_frame(self, frame: "VideoFrame | None") -> None:
        for packet in self._stream.encode(frame):
            # Only the last frame's duration matters: any other ends where the next begins.
            packet.duration = self._duration_ticks
            self._container.mux(packet)


def _convert_to_yuv(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a BGR image as I420 planes of (height, width) `size`, padded to even dimensions."""
    height, width = size
    if image.shape[:2] != size:
        image = cv2.resize(image, (width, height))
    if height % 2 or width % 2:
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
    return cv2.cvtColor(image, cv2.COLOR_BGR2YUV_I420)
