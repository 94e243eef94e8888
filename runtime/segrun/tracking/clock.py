"""Measures the time between a tracker's updates."""

from collections import deque
from dataclasses import dataclass
from statistics import fmean

_WINDOW_LENGTH = 30


@dataclass(frozen=True)
class TimeStep:
    """The time since the previous update."""

    frames: float
    """In units of the source's mean frame interval."""
    seconds: float = 0.0
    """0 if the frames have no times."""
    unit_ratio: float = 1.0
    """The mean frame interval divided by its previous value, for rescaling velocities."""


class FrameClock:
    """Converts times to frame intervals, so that one set of parameters suits every frame rate.

    Args:
        pause_seconds: A longer interval does not count towards the mean, unless all are longer.
    """

    def __init__(self, pause_seconds: float) -> None:
        self._pause_seconds = pause_seconds
        self._intervals: deque[float] = deque(maxlen=_WINDOW_LENGTH)
        self._mean_interval: float | None = None
        self._index: int | None = None
        self._time: float | None = None

    def advance_time(self, index: int | None, time: float | None) -> TimeStep:
        """Return the step to a frame. Without `time`, it is the difference in `index`, or 1."""
        # The index restarts where one in-memory animation follows another.
        index_step = 1 if index is None or self._index is None else max(index - self._index, 1)
        seconds = 0 if time is None or self._time is None else time - self._time
        self._index = index
        self._time = time
        if seconds <= 0:
            return TimeStep(index_step)
        self._intervals.append(seconds / index_step)
        regular_intervals = [value for value in self._intervals if value <= self._pause_seconds]
        mean_interval = fmean(regular_intervals or self._intervals)
        unit_ratio = mean_interval / (self._mean_interval or mean_interval)
        self._mean_interval = mean_interval
        return TimeStep(seconds / mean_interval, seconds, unit_ratio)
