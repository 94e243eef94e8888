"""The life cycle of tracks: prediction, correction, creation, confirmation and removal."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from segrun import boxes
from segrun.options import DEFAULT_CONF
from segrun.result import NO_TRACK_ID, Result
from segrun.tracking.association import associate_detections, compute_similarity
from segrun.tracking.clock import FrameClock, TimeStep
from segrun.tracking.compensation import (
    align_velocities,
    compute_median,
    compute_track_ious,
    estimate_shared_offset,
)
from segrun.tracking.duplicates import find_duplicates
from segrun.tracking.global_motion import GlobalMotion
from segrun.tracking.kalman import KalmanFilter
from segrun.tracking.occlusion import measure_boxes
from segrun.tracking.pairs import solve_assignment
from segrun.tracking.parameters import DEFAULT_PARAMETERS, TrackerParameters
from segrun.tracking.state import TENTATIVE_ID, TRACK_DTYPE, UNMATCHED, Detections
from segrun.tracking.updates import NO_TRACK_KEY, Assignment


class Tracker:
    """The tracks of one source.

    Args:
        conf: The score threshold with which the results were predicted.
        class_conf: The thresholds that override `conf`, by class id.
        parameters: See `TrackerParameters`.
    """

    def __init__(
        self,
        conf: float = DEFAULT_CONF,
        class_conf: Mapping[int, float] | None = None,
        parameters: TrackerParameters = DEFAULT_PARAMETERS,
    ) -> None:
        self._conf = conf
        self._class_conf = dict(class_conf or {})
        self._parameters = parameters
        self._filter = KalmanFilter(parameters.kalman)
        self._tracks = np.zeros(0, TRACK_DTYPE)
        self._last_id = 0
        self._key_count = 0
        self._clock = FrameClock(parameters.max_gap_seconds)
        self._is_first_frame = True
        self._unscored_frames = 0.0
        self._previous_offset = np.zeros(2)

    def update(self, result: Result, motion: GlobalMotion | None = None) -> Result:
        """Return the source's next `result` with `track_id` set. Its instances are unchanged.

        The time step follows `result.time`, or else `result.frame`. `motion` compares the frame
        with the previous one. Raises `MissingExtraError` without the `track` extra.
        """
        track_id = self.assign_tracks(result, motion).ids
        return replace(result, track_id=track_id, low_score_detections=None)

    def assign_tracks(
        self,
        result: Result,
        motion: GlobalMotion | None = None,
        is_discontinuity: bool | None = None,
    ) -> Assignment:
        """Advance the tracks as `update` does, and return the track of each instance.

        `is_discontinuity` overrides the tracker's own decision.
        """
        step = self._clock.advance_time(result.frame, result.time)
        self._tracks["velocity"] *= step.unit_ratio
        is_long_gap = (result.gap or 0) > self._parameters.max_gap_seconds
        if result.reused and not is_long_gap:
            is_discontinuity = False
            self._repeat_observation()
        else:
            detections = self._collect_detections(result)
            self._predict_tracks(step)
            if motion:
                self._compensate_motion(detections, motion, step.frames)
            if is_discontinuity is None:
                is_discontinuity = is_long_gap or self._detect_cut(detections, motion)
            if is_discontinuity:
                self._tracks = self._tracks[:0]
            self._observe_detections(detections, step.frames)
        # A propagated frame repeats its keyframe's detections, so it adds no evidence.
        self._unscored_frames += step.frames
        if not result.propagated:
            self._confirm_tracks(self._unscored_frames, self._is_first_frame or is_discontinuity)
            self._unscored_frames = 0
        self._is_first_frame = False
        self._remove_lost_tracks(result.masks.image_size)
        return self._create_assignment(len(result), is_discontinuity)

    def _select_visible_tracks(self) -> np.ndarray:
        """After prediction, return the tracks that were matched in the previous update."""
        visible_tracks: np.ndarray = self._tracks[self._tracks["missed_updates"] == 1]
        return visible_tracks

    def _detect_cut(self, detections: Detections, motion: GlobalMotion | None) -> bool:
        if motion is None or not motion.is_cut:
            return False
        # A flash, or objects that fill the image and move independently, can resemble a cut.
        parameters = self._parameters
        ious = compute_track_ious(self._select_visible_tracks(), detections)
        continued_count = np.count_nonzero(ious > parameters.continuity_iou)
        min_count = parameters.min_continuity_fraction * len(ious)
        return bool(continued_count < max(parameters.min_continuity_tracks, min_count))

    def _compensate_motion(
        self, detections: Detections, motion: GlobalMotion, elapsed_frames: float
    ) -> None:
        visible_tracks = self._select_visible_tracks()
        offset = estimate_shared_offset(
            visible_tracks,
            detections,
            motion,
            elapsed_frames,
            self._previous_offset,
            self._parameters,
        )
        if offset.any():
            self._tracks["center"] += offset
            # A single offset is a jump. One that repeats, or precedes any velocity, is a velocity.
            if offset @ self._previous_offset > 0 or (visible_tracks["hit_count"] == 1).all():
                self._tracks["velocity"] += offset / elapsed_frames
        self._previous_offset = offset

    def _observe_detections(self, detections: Detections, elapsed_frames: float) -> None:
        track_indices = associate_detections(self._tracks, detections, self._parameters)
        self._correct_tracks(detections, track_indices, elapsed_frames)
        self._start_tracks(detections, track_indices)
        self._record_instances(detections, track_indices, elapsed_frames)

    def _repeat_observation(self) -> None:
        """Count a still frame as a repeat of each hit and miss. No track moves or ages."""
        is_matched = self._tracks["missed_updates"] == 0
        self._tracks["hit_count"][is_matched] += 1
        self._tracks["missed_updates"][~is_matched] += 1

    def _collect_detections(self, result: Result) -> Detections:
        xyxy = result.xyxy
        confidence = result.confidence
        class_id = result.class_id
        if low_scores := result.low_score_detections:
            xyxy = np.concatenate([xyxy, low_scores.xyxy])
            confidence = np.concatenate([confidence, low_scores.confidence])
            class_id = np.concatenate([class_id, low_scores.class_id])
        xyxy = xyxy.astype(np.float64)
        sizes = np.maximum(boxes.compute_sizes(xyxy), 1)

        # A threshold is lowered for a model, or a class, whose scores are low.
        thresholds = np.full(len(class_id), self._conf, np.float64)
        for threshold_class_id, conf in self._class_conf.items():
            thresholds[class_id == threshold_class_id] = conf
        reference_conf = self._parameters.reference_conf
        factors = reference_conf / thresholds.clip(self._parameters.min_conf, reference_conf)
        scores = np.minimum(factors * confidence, 1)
        count = len(result)
        is_duplicate = np.zeros(len(xyxy), bool)
        is_duplicate[:count] = find_duplicates(
            xyxy[:count], scores[:count], result.masks, self._parameters
        )
        return Detections(
            boxes=boxes.create_boxes(boxes.compute_centers(xyxy), sizes),
            scores=scores,
            class_id=class_id,
            masks=result.masks,
            is_duplicate=is_duplicate,
        )

    def _predict_tracks(self, step: TimeStep) -> None:
        tracks = self._tracks
        tracks["center"], tracks["covariance"] = self._filter.predict_state(
            tracks["center"], tracks["velocity"], tracks["covariance"], step.frames
        )
        tracks["missed_updates"] += 1
        tracks["missed_frames"] += step.frames
        tracks["missed_seconds"] += step.seconds
        # One long step can exceed the age limit of a track that is already hidden.
        if self._parameters.max_age_seconds is not None:
            self._tracks = tracks[~self._find_expired_tracks() | (tracks["missed_updates"] == 1)]

    def _correct_tracks(
        self, detections: Detections, track_indices: np.ndarray, elapsed_frames: float
    ) -> None:
        parameters = self._parameters
        is_matched = track_indices != UNMATCHED
        rows = track_indices[is_matched]
        if not len(rows):
            return
        tracks = self._tracks
        sizes = tracks["size"][rows]
        measurement = measure_boxes(
            tracks["center"][rows],
            sizes,
            detections.boxes[is_matched],
            detections.masks.image_size,
            elapsed_frames,
            parameters,
        )
        correction = self._filter.compute_correction(
            tracks["covariance"][rows],
            error=measurement.center_error,
            object_size=sizes.sum(axis=1) / 2,
            score=detections.scores[is_matched],
            occlusion_std=parameters.occlusion_std_factor * measurement.mismatch,
        )
        is_continuous = tracks["missed_updates"][rows] == 1
        is_steady = is_continuous & (tracks["hit_count"][rows] >= parameters.min_steady_hits)
        velocities = tracks["velocity"][rows] + correction.velocity_change

        tracks["center"][rows] += correction.position_change + measurement.center_change
        tracks["covariance"][rows] = correction.covariance
        tracks["size"][rows] = sizes + measurement.size_change
        tracks["hidden_offset"][rows] = measurement.hidden_offset
        tracks["hit_count"][rows] += 1
        for name in ("missed_updates", "missed_frames", "missed_seconds"):
            tracks[name][rows] = 0

        has_shared_motion = np.count_nonzero(is_steady) >= parameters.min_shared_motion_tracks
        if has_shared_motion:
            # An acceleration that the visible tracks share also applies to the occluded ones.
            tracks["velocity"] += compute_median(correction.velocity_change[is_steady])
        tracks["velocity"][rows] = velocities
        # In a scene's first frames, no track is steady yet.
        reference_rows = rows[is_steady if has_shared_motion else is_continuous]
        if len(reference_rows) >= parameters.min_shared_motion_tracks:
            align_velocities(tracks, reference_rows, parameters)

    def _start_tracks(self, detections: Detections, track_indices: np.ndarray) -> None:
        """Start a track for each unmatched instance, and store its index in `track_indices`."""
        is_new = (track_indices == UNMATCHED) & ~detections.is_duplicate
        [indices] = is_new[: detections.instance_count].nonzero()
        if not len(indices):
            return

        tracks = self._tracks
        new_tracks = np.zeros(len(indices), TRACK_DTYPE)
        new_tracks["key"] = self._allocate_keys(len(indices))
        new_tracks["center"] = boxes.compute_centers(detections.boxes[indices])
        new_tracks["size"] = boxes.compute_sizes(detections.boxes[indices])
        new_tracks["covariance"] = self._filter.initial_covariance
        new_tracks["hit_count"] = 1
        # On a belt, or under a panning camera, a new object moves as the others do.
        has_velocity = (tracks["hit_count"] > 1) & (tracks["missed_updates"] == 0)
        if has_velocity.any():
            new_tracks["velocity"] = compute_median(tracks["velocity"][has_velocity])
        track_indices[indices] = len(tracks) + np.arange(len(indices))
        self._tracks = np.concatenate([tracks, new_tracks])

    def _record_instances(
        self, detections: Detections, track_indices: np.ndarray, elapsed_frames: float
    ) -> None:
        """Store each track's instance, and its mask and class if it is the track's best."""
        tracks = self._tracks
        [indices] = (track_indices[: detections.instance_count] != UNMATCHED).nonzero()
        rows = track_indices[indices]
        tracks["instance_index"] = UNMATCHED
        tracks["instance_index"][rows] = indices
        tracks["instance_score"] = 0
        tracks["instance_score"][rows] = detections.scores[indices]

        tracks["appearance_quality"][rows] *= (
            self._parameters.appearance_decay_per_frame**elapsed_frames
        )
        qualities = detections.scores * boxes.compute_areas(detections.boxes)
        best_indices = indices[qualities[indices] >= tracks["appearance_quality"][rows]]
        best_rows = track_indices[best_indices]
        tracks["appearance_quality"][best_rows] = qualities[best_indices]
        tracks["class_id"][best_rows] = detections.class_id[best_indices]
        tracks["mask_center"][best_rows] = boxes.compute_centers(detections.boxes[best_indices])
        # Assigning a list would make NumPy convert each mask to a dense array.
        tracks["mask"][best_rows] = np.fromiter(detections.masks, object)[best_indices]

    def _confirm_tracks(self, elapsed_frames: float, is_first_frame: bool) -> None:
        parameters = self._parameters
        tracks = self._tracks
        tracks["confirmation_score"] += (
            tracks["instance_score"] - parameters.frame_penalty
        ) * elapsed_frames
        tracks["scored_count"] += tracks["missed_updates"] == 0
        if is_first_frame:
            is_ready = tracks["instance_score"] > parameters.high_score
        else:
            has_evidence = tracks["confirmation_score"] > parameters.confirmation_threshold
            is_ready = has_evidence & (tracks["scored_count"] > 1) & (tracks["missed_updates"] == 0)
        [rows] = (is_ready & (tracks["id"] == TENTATIVE_ID)).nonzero()
        if len(rows):
            self._recover_lost_ids(rows)
            rows = rows[tracks["id"][rows] == TENTATIVE_ID]
            tracks["id"][rows] = self._last_id + 1 + np.arange(len(rows))
            self._last_id += len(rows)

    def _recover_lost_ids(self, new_rows: np.ndarray) -> None:
        """Move the id of each track that was lost near a new track, before that began, to it."""
        parameters = self._parameters
        tracks = self._tracks
        [lost_rows] = ((tracks["id"] != TENTATIVE_ID) & (tracks["missed_updates"] > 0)).nonzero()
        if not len(lost_rows):
            return
        lost, new = tracks[lost_rows], tracks[new_rows]
        new_boxes = boxes.create_boxes(new["center"], new["size"])
        position_std = np.sqrt(lost["covariance"][:, 0])
        margins = np.minimum(
            parameters.recovery_margin, parameters.recovery_std_count * position_std
        )
        pairs = compute_similarity(lost, margins, new_boxes, new["class_id"], parameters)
        was_lost_before = lost["missed_updates"][pairs.rows] >= new["hit_count"][pairs.columns] - 1
        rows, columns = solve_assignment(pairs.select(was_lost_before), parameters.min_similarity)
        tracks["id"][new_rows[columns]] = lost["id"][rows]
        tracks["id"][lost_rows[rows]] = TENTATIVE_ID
        tracks["key"][lost_rows[rows]] = self._allocate_keys(len(rows))

    def _allocate_keys(self, count: int) -> np.ndarray:
        self._key_count += count
        return np.arange(self._key_count - count, self._key_count)

    def _create_assignment(self, instance_count: int, is_discontinuity: bool) -> Assignment:
        tracks = self._tracks
        has_instance = tracks["instance_index"] != UNMATCHED
        is_confirmed = tracks["id"] != TENTATIVE_ID
        is_reported = is_confirmed & has_instance
        ids = np.full(instance_count, NO_TRACK_ID, np.int64)
        ids[tracks["instance_index"][is_reported]] = tracks["id"][is_reported]
        indices = tracks["instance_index"][has_instance]
        keys = np.full(instance_count, NO_TRACK_KEY, np.int64)
        keys[indices] = tracks["key"][has_instance]
        hidden_offsets = np.zeros((instance_count, 2))
        hidden_offsets[indices] = tracks["hidden_offset"][has_instance]
        active_ids = set(tracks["id"][is_confirmed].tolist())
        active_keys = set(tracks["key"].tolist())
        return Assignment(ids, keys, hidden_offsets, active_ids, active_keys, is_discontinuity)

    def _find_expired_tracks(self) -> np.ndarray:
        parameters = self._parameters
        if parameters.max_age_seconds is None:
            return np.asarray(self._tracks["missed_frames"] > parameters.max_age_frames)
        return np.asarray(self._tracks["missed_seconds"] > parameters.max_age_seconds)

    def _remove_lost_tracks(self, image_size: tuple[int, int]) -> None:
        """Every track survives one miss. A confirmed track inside the image survives longer."""
        tracks = self._tracks
        is_hidden = tracks["missed_updates"] > 1
        if not is_hidden.any():
            return
        half_image = np.divide(image_size[::-1], 2)
        max_distances = half_image + self._parameters.max_outside_distance * tracks["size"]
        positions = tracks["center"] - half_image
        # A camera's jump can move an object out of the image that is still on its way in.
        is_leaving = positions * tracks["velocity"] >= 0
        is_outside = ((abs(positions) > max_distances) & is_leaving).any(axis=1)
        is_removable = (tracks["id"] == TENTATIVE_ID) | is_outside | self._find_expired_tracks()
        is_removed = is_removable & is_hidden
        if is_removed.any():
            self._tracks = tracks[~is_removed]
