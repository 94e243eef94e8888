"""What happens to tracked objects at lines and in zones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

type EventType = Literal["line_cross", "zone_enter", "zone_exit", "track_end"]
type Direction = Literal["forward", "backward"]
type CounterKey = tuple[str, str]
"""A line's name and a `Direction`, or a zone's name and "zone_enter" or "zone_exit"."""

_COMMON_KEYS = ("type", "track_id", "name", "frame", "time")
_KEYS_BY_TYPE = {
    "line_cross": (*_COMMON_KEYS, "line", "direction"),
    "zone_enter": (*_COMMON_KEYS, "zone"),
    "zone_exit": (*_COMMON_KEYS, "zone", "dwell_seconds"),
    "track_end": _COMMON_KEYS,
}


class ZoneOccupancy(TypedDict):
    """The state of one zone in one image."""

    count: int
    """The number of instances whose mask has its centroid in the zone."""
    coverage: float
    """The fraction of the zone's pixels that are under a mask."""


@dataclass(frozen=True)
class Event:
    """An event may be reported after it happened: `frame` and `time` say when that was."""

    type: EventType
    track_id: int
    name: str
    """The class with the highest total score on the track so far."""
    frame: int
    time: float | None
    """In seconds. None if the frames have no times, and then `dwell_seconds` is None too."""
    line: str | None = None
    direction: Direction | None = None
    """Forward is downward for a line drawn left to right, and leftward for one drawn downward."""
    zone: str | None = None
    dwell_seconds: float | None = None

    @property
    def counter_key(self) -> CounterKey | None:
        """The running count to which this event adds, or None for the end of a track."""
        if self.line and self.direction:
            return self.line, self.direction
        return (self.zone, self.type) if self.zone else None

    def to_dict(self) -> dict[str, Any]:
        """Return the form in a record, which has only the keys of this event's type."""
        return {key: getattr(self, key) for key in _KEYS_BY_TYPE[self.type]}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Return the event whose `to_dict` is `stored`. Raises `KeyError`."""
        return cls(**{key: stored[key] for key in _KEYS_BY_TYPE[stored["type"]]})
