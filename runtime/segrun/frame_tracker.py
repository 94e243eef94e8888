"""Tracking for frames that the caller pushes one at a time."""

import math
import numbers
import threading

from segrun.errors import InputError, OptionError
from segrun.events import Event
from segrun.pipeline.pipeline import Pipeline
from segrun.result import Result
from segrun.sources import ImageLike, decode_image
from segrun.sources.frames import Frame, LazyImage


class FrameTracker:
    """Runs the stages of `Segmenter.stream` on one source. Create it with `create_tracker`."""

    def __init__(self, pipeline: Pipeline, color: str) -> None:
        self._pipeline = pipeline
        self._decode_options = pipeline.get_decode_options(color)
        self._lock = threading.Lock()
        self._reset_state()

    def _reset_state(self) -> None:
        self._stages = self._pipeline.create_stages()
        self._frame_count = 0
        self._previous_time: float | None = None

    def update(self, frame: ImageLike, time: float | None = None) -> Result:
        """Segment and track the source's next frame. The caller may then reuse its buffer.

        Args:
            frame: Any image that `Segmenter.__call__` takes.
            time: Seconds from any origin. Give it for every frame or for none; without it, frames
                count as evenly spaced.

        Raises:
            InputError: `frame` cannot be read. The tracks are kept.
            OptionError: `time` is invalid, or earlier than the previous frame's.
        """
        with self._lock:
            self._check_time(time)
            time = None if time is None else float(time)
            image = LazyImage.from_decoded_image(decode_image(frame, self._decode_options))
            outcome = self._pipeline.process_frame(
                Frame(image, index=self._frame_count, time=time), self._stages
            )
            self._frame_count += 1
            self._previous_time = time
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    def finish(self) -> list[Event]:
        """End all tracks, and return their last events. The next `update` starts a new source."""
        with self._lock:
            events = self._stages.end_source()
            self._reset_state()
        return events

    def _check_time(self, time: float | None) -> None:
        if time is not None and not (isinstance(time, numbers.Real) and math.isfinite(time)):
            raise OptionError(f"time must be a finite number of seconds, not {time!r}.")
        if time is None and self._pipeline.settings.stages.track_buffer:
            raise OptionError("track_buffer is in seconds, so update() needs time=.")
        previous_time = self._previous_time
        if self._frame_count and (time is None) != (previous_time is None):
            raise OptionError("time must be given for every frame, or for none.")
        if time is not None and previous_time is not None and time < previous_time:
            raise OptionError(f"time ({time}) is before the previous frame's ({previous_time}).")
