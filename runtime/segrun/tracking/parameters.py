"""The tracker's parameters.

Distances are in object sizes (the mean of a track's width and height), so they do not depend on
the resolution. A frame is the source's mean frame interval, as `FrameClock` measures it. A score is
a detection's confidence, scaled as `reference_conf` describes.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class KalmanParameters:
    """The noise model of the constant-velocity filter."""

    measurement_std: float = 0.04
    """The standard deviation of a detection's center at a score of 1, in object sizes."""
    min_measurement_score: float = 0.4
    """`measurement_std` is divided by the score, but by no less than this."""
    acceleration_std: float = 0.007
    """The standard deviation of the change in velocity, in object sizes per frame squared."""
    initial_velocity_std: float = 0.2
    """The standard deviation of a new track's velocity, in object sizes per frame."""
    max_normalized_innovation: float = 2.0
    """A measurement is down-weighted until squared error / variance is at most this."""
    maneuver_gain: float = 0.005
    """The fraction of a squared error that is added to the velocity's variance."""


@dataclass(frozen=True)
class TrackerParameters:
    """How detections are associated, and when tracks are confirmed and removed."""

    kalman: KalmanParameters = KalmanParameters()

    # Scores
    reference_conf: float = 0.25
    """A class with a lower threshold has its scores multiplied by reference_conf / threshold."""
    min_conf: float = 0.01
    """A lower threshold counts as this one, which bounds that factor."""
    high_score: float = 0.5
    """Detections above it are matched first, and are confirmed at once in the first frame."""

    # Association. Similarity is the IoU of two boxes that are expanded by the track's uncertainty.
    min_similarity: float = 0.15
    """The minimum similarity of a track and a high-score detection."""
    min_low_score_similarity: float = 0.5
    """The minimum similarity of a track and any other detection."""
    class_mismatch_factor: float = 0.6
    """Multiplies the similarity if the classes differ."""
    max_search_margin: float = 0.3
    """The limit of the expansion on each side, in object sizes."""
    ambiguity_ratio: float = 0.6
    """Masks are compared if several pairs have more than this fraction of the best similarity."""
    mask_iou_offset: float = 0.5
    """Such a pair's similarity is multiplied by mask_iou_offset + mask IoU."""
    appearance_decay_per_frame: float = 0.98
    """A track keeps the mask and class of its best detection, whose quality decays at this rate."""

    # Duplicates, which neither start nor continue a track
    duplicate_iou: float = 0.2
    """An instance is compared with those of higher confidence whose boxes have this IoU with it."""
    duplicate_coverage_offset: float = 0.1
    max_distinct_coverage: float = 0.85
    """It is a duplicate if their masks cover a fraction of its mask that exceeds its score plus
    `duplicate_coverage_offset`, or exceeds `max_distinct_coverage`."""

    # Box size
    occlusion_size_change: float = 0.15
    """At this relative change in size, only one edge of the box is used to measure motion."""
    size_growth_per_frame: float = 0.25
    """The fraction of the difference by which a track's size follows a larger box."""
    size_shrink_per_frame: float = 0.03
    """The same for a smaller box. It is lower, because that box may be partly occluded."""
    max_scale_error: float = 0.1
    max_receding_size_error: float = 0.25
    """If no side is smaller by more than `max_receding_size_error`, the fraction by which both are
    smaller, up to `max_scale_error`, is perspective. The size follows it at the growth rate."""
    occlusion_std_factor: float = 0.5
    """Times the relative difference in size, the standard deviation that a partial view adds to a
    detection's center, in object sizes."""

    # Motion that tracks share, as on a conveyor belt or under a panning camera
    min_shared_motion_tracks: int = 3
    """With this many steady tracks, their median acceleration is applied to all tracks."""
    min_steady_hits: int = 4
    """A steady track has this many hits, the last of them in the previous update."""
    max_velocity_deviation: float = 0.6
    """A velocity is similar to the median if it differs by less than this times its speed."""
    min_similar_fraction: float = 0.6
    """If more than this fraction of the steady tracks is similar, they move together."""
    alignment_rate: float = 0.3
    """A similar velocity then moves this fraction of the way to the median in each update. That of
    a hidden track becomes the median."""
    new_track_max_hits: int = 7
    new_track_max_velocity_deviation: float = 1.5
    new_track_alignment_rate: float = 0.6
    """Up to `new_track_max_hits`, these apply instead. An object that is partly hidden from its
    first frame on may seem to rest."""
    min_predicted_score: float = 0.5
    """Below this mean squared IoU of tracks and detections, the image's motion is estimated."""
    min_compensation_gain: float = 0.1
    """That motion is applied to all tracks if it raises the mean squared IoU by this much."""
    continuity_iou: float = 0.6
    min_continuity_tracks: int = 2
    min_continuity_fraction: float = 0.33
    """An apparent cut is ignored if this many tracks, and this fraction of the visible ones, have
    `continuity_iou` with a detection."""

    # Life cycle
    confirmation_threshold: float = 1.2
    """A track is confirmed when the sum of (score - frame_penalty) over its frames exceeds it."""
    frame_penalty: float = 0.33
    recovery_margin: float = 0.75
    """A newly confirmed track takes the id of a lost one that it overlaps once both boxes are
    expanded by this many object sizes."""
    recovery_std_count: float = 2.0
    """That expansion is at most this many standard deviations of the lost track's position."""
    max_outside_distance: float = 0.3
    """A hidden track is removed once its center is this fraction of its size outside the image."""
    max_age_frames: int = 45
    """A confirmed track is removed after this many frames without a match."""
    max_age_seconds: float | None = None
    """Replaces `max_age_frames`. The results must then have times."""
    max_gap_seconds: float = 2.0
    """All tracks are removed if a live source was disconnected for longer."""


DEFAULT_PARAMETERS = TrackerParameters()
