"""Tracking where some classes have a lower score threshold than the others."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count

import numpy as np

from segrun.result import NO_TRACK_ID, LowScoreDetections, Result
from segrun.tracking.global_motion import GlobalMotion
from segrun.tracking.parameters import DEFAULT_PARAMETERS, TrackerParameters
from segrun.tracking.tracker import Tracker
from segrun.tracking.updates import NO_TRACK_KEY, Assignment


class ClassThresholdTracker:
    """Keeps the extra instances of a lowered threshold from changing other classes' tracks.

    In one tracker they would capture and suppress those tracks. So a primary tracker sees each
    frame as if no threshold were lowered, and its ids take precedence. A secondary tracker sees
    all instances, and supplies the ids that the lowered classes still lack.

    Args:
        conf: The score threshold of the classes that are not in `class_conf`.
        class_conf: Score thresholds by class id.
        low_score_conf: The minimum score of the primary tracker's low-score detections.
        parameters: See `TrackerParameters`.
    """

    def __init__(
        self,
        conf: float,
        class_conf: Mapping[int, float],
        low_score_conf: float,
        parameters: TrackerParameters = DEFAULT_PARAMETERS,
    ) -> None:
        self._conf = conf
        self._low_score_conf = low_score_conf
        self._lowered_class_ids = [key for key, value in class_conf.items() if value < conf]
        self._primary = Tracker(conf, parameters=parameters)
        self._secondary = Tracker(conf, class_conf, parameters)
        # The reported id of each tracker's own ids.
        self._primary_to_reported: dict[int, int] = {}
        self._secondary_to_reported: dict[int, int] = {}
        self._unused_ids = count(1)

    def update(self, result: Result) -> Result:
        """Return the source's next `result` with `track_id` set, as `Tracker.update` does."""
        return replace(result, track_id=self.assign_tracks(result).ids, low_score_detections=None)

    def assign_tracks(self, result: Result, motion: GlobalMotion | None = None) -> Assignment:
        """Advance the tracks as `update` does, and return the track of each instance."""
        is_lowered = np.isin(result.class_id, self._lowered_class_ids)
        is_extra = is_lowered & (result.confidence <= self._conf)
        primary = self._primary.assign_tracks(self._demote_instances(result, is_extra), motion)
        secondary = self._secondary.assign_tracks(result, motion, primary.is_cut)
        primary_ids = np.full(len(result), NO_TRACK_ID)
        primary_ids[~is_extra] = primary.ids
        secondary_ids = secondary.ids

        track_id = np.full(len(result), NO_TRACK_ID, np.int64)
        has_primary_id = primary_ids != NO_TRACK_ID
        for index in np.flatnonzero(has_primary_id):
            track_id[index] = self._link_ids(primary_ids[index], secondary_ids[index])
        for index in np.flatnonzero(is_lowered & ~has_primary_id & (secondary_ids != NO_TRACK_ID)):
            reported_id = self._get_secondary_reported_id(secondary_ids[index])
            if reported_id not in track_id:
                track_id[index] = reported_id

        self._primary_to_reported = _select_active(self._primary_to_reported, primary)
        self._secondary_to_reported = _select_active(self._secondary_to_reported, secondary)
        active_ids = {*self._primary_to_reported.values(), *self._secondary_to_reported.values()}

        # Even keys are the primary tracker's, and odd keys the secondary's.
        keys = np.full(len(result), NO_TRACK_KEY, np.int64)
        keys[~is_extra] = np.where(primary.keys == NO_TRACK_KEY, NO_TRACK_KEY, 2 * primary.keys)
        has_secondary_key = is_lowered & (secondary.keys != NO_TRACK_KEY)
        keys[has_secondary_key] = 2 * secondary.keys[has_secondary_key] + 1
        active_keys = {2 * key for key in primary.active_keys}
        active_keys.update(2 * key + 1 for key in secondary.active_keys)
        hidden_offsets = secondary.hidden_offsets
        hidden_offsets[~is_extra] = primary.hidden_offsets
        return Assignment(track_id, keys, hidden_offsets, active_ids, active_keys, primary.is_cut)

    def _demote_instances(self, result: Result, is_extra: np.ndarray) -> Result:
        """Return `result` as the default threshold would have given it."""
        demoted = result[is_extra]
        parts = [LowScoreDetections(demoted.xyxy, demoted.confidence, demoted.class_id)]
        if result.low_score_detections:
            parts.append(result.low_score_detections)
        low_scores = LowScoreDetections.concatenate(parts)
        low_scores = low_scores.select(low_scores.confidence > self._low_score_conf)
        return replace(result[~is_extra], low_score_detections=low_scores)

    def _link_ids(self, primary_id: int, secondary_id: int) -> int:
        """Return the reported id of a primary track, and give it to the secondary track too."""
        if primary_id not in self._primary_to_reported:
            # The secondary tracker may have confirmed the same object earlier.
            reported_id = self._secondary_to_reported.get(secondary_id)
            if reported_id is None or reported_id in self._primary_to_reported.values():
                reported_id = next(self._unused_ids)
            self._primary_to_reported[primary_id] = reported_id
        if secondary_id != NO_TRACK_ID:
            self._secondary_to_reported[secondary_id] = self._primary_to_reported[primary_id]
        return self._primary_to_reported[primary_id]

    def _get_secondary_reported_id(self, secondary_id: int) -> int:
        if secondary_id not in self._secondary_to_reported:
            self._secondary_to_reported[secondary_id] = next(self._unused_ids)
        return self._secondary_to_reported[secondary_id]


def _select_active(reported_ids: dict[int, int], assignment: Assignment) -> dict[int, int]:
    """Drop the entries of removed tracks, so that memory stays bounded on a live source."""
    active_ids = assignment.active_ids
    return {key: value for key, value in reported_ids.items() if key in active_ids}
