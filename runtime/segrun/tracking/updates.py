"""What the tracker tells later stages about each frame, beyond the ids in its result."""

from dataclasses import dataclass

import numpy as np

from segrun.result import NO_TRACK_ID

NO_TRACK_KEY = -1
"""The key of an instance that is on no track, such as a second box on a tracked object."""


@dataclass(frozen=True)
class Assignment:
    """The track of each of a frame's n instances, and the tracks that remain afterwards."""

    ids: np.ndarray
    """int64 [n], with `NO_TRACK_ID` for an instance whose track is not confirmed."""
    keys: np.ndarray
    """int64 [n]. A track has its key from its first frame, and keys are never reused."""
    hidden_offsets: np.ndarray
    """float [n, 2], in pixels: from the center of each instance to that of its whole object, which
    an occluder or the image's border may hide in part. Zero for an object in full view."""
    active_ids: set[int]
    active_keys: set[int]
    is_cut: bool
    """Whether all earlier tracks were removed before this frame was associated."""


@dataclass(frozen=True)
class TrackUpdate:
    """How one frame changed the tracks."""

    keys: np.ndarray
    """int64 [n]: the key of each instance's track, confirmed or not, or `NO_TRACK_KEY`."""
    hidden_offsets: np.ndarray
    """See `Assignment`."""
    confirmed: dict[int, int]
    """The id of each key that has one for the first time in this frame. It is the id of an
    earlier key if a lost track was recovered."""
    discarded_keys: list[int]
    """The keys of the tracks that were removed without ever having an id."""
    ended_ids: list[int]
    """The ids that no later frame will have. At a cut, they ended before this frame."""
    is_cut: bool
    """Whether this frame follows a scene cut or a long disconnection, which ends all tracks."""


class TrackRegistry:
    """Derives a `TrackUpdate` from each of a tracker's consecutive assignments."""

    def __init__(self) -> None:
        self._tentative_keys: set[int] = set()
        self._confirmed_keys: set[int] = set()
        self._active_ids: set[int] = set()

    def update(self, assignment: Assignment) -> TrackUpdate:
        confirmed = {}
        for key, track_id in zip(assignment.keys.tolist(), assignment.ids.tolist(), strict=True):
            if key == NO_TRACK_KEY or key in self._confirmed_keys:
                continue
            if track_id == NO_TRACK_ID:
                self._tentative_keys.add(key)
            else:
                confirmed[key] = track_id
                self._tentative_keys.discard(key)
                self._confirmed_keys.add(key)
        discarded_keys = sorted(self._tentative_keys - assignment.active_keys)
        ended_ids = sorted(self._active_ids - assignment.active_ids)
        self._tentative_keys &= assignment.active_keys
        self._confirmed_keys &= assignment.active_keys
        self._active_ids = assignment.active_ids
        return TrackUpdate(
            assignment.keys,
            assignment.hidden_offsets,
            confirmed,
            discarded_keys,
            ended_ids,
            assignment.is_cut,
        )
