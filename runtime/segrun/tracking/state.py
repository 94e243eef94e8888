"""The tracker's data: its tracks, and the detections of one frame."""

from dataclasses import dataclass

import numpy as np

from segrun.masks import Masks

UNMATCHED = -1
"""In place of the index of a track or a detection."""
TENTATIVE_ID = 0
"""The id of a track that is not confirmed yet. Confirmed tracks count from 1."""

TRACK_DTYPE = np.dtype(
    [
        ("id", int),
        ("key", int),  # Unlike the id, assigned in the first frame
        ("class_id", int),
        ("center", float, 2),  # (x, y) in pixels
        ("velocity", float, 2),  # Pixels per frame
        ("covariance", float, 3),  # See segrun.tracking.kalman.
        ("size", float, 2),  # (width, height) in pixels
        ("hit_count", int),  # Updates with a match
        ("scored_count", int),  # Those among them that were not propagated
        ("missed_updates", int),  # Updates since the last match
        ("missed_frames", float),  # Source frames since the last match
        ("missed_seconds", float),
        ("confirmation_score", float),  # The sum that is compared with confirmation_threshold
        ("instance_index", int),  # The matched instance of the latest result, or UNMATCHED
        ("instance_score", float),  # Its score, or 0
        ("hidden_offset", float, 2),  # See segrun.tracking.occlusion.
        ("appearance_quality", float),  # Score times box area of the best detection, decayed
        ("mask", object),  # That detection's Mask
        ("mask_center", float, 2),  # The center of that detection's box
    ]
)
"""One row for each track."""


@dataclass(frozen=True)
class Detections:
    """A result's instances, followed by its low-score detections, which have no masks."""

    boxes: np.ndarray
    """[n, 4] in pixels, with a width and height of at least 1."""
    scores: np.ndarray
    """[n], from 0 to 1, scaled for each class's threshold."""
    class_id: np.ndarray
    masks: Masks
    is_duplicate: np.ndarray
    """bool [n]: see `find_duplicates`."""

    @property
    def instance_count(self) -> int:
        return len(self.masks)
