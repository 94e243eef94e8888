"""A constant-velocity Kalman filter of box centers, vectorized over tracks.

Both axes share one 2x2 covariance, which is stored as its three distinct entries: the position's
variance, the covariance of position and velocity, and the velocity's variance. It is measured in
object sizes and frames, while positions and errors are in pixels.
"""

from dataclasses import dataclass

import numpy as np

from segrun.tracking.parameters import KalmanParameters


@dataclass(frozen=True)
class Correction:
    """The effect of one measurement on each of n tracks."""

    position_change: np.ndarray
    """[n, 2], in pixels."""
    velocity_change: np.ndarray
    """[n, 2], in pixels per frame."""
    covariance: np.ndarray
    """The new covariance, [n, 3]."""


@dataclass(frozen=True)
class KalmanFilter:
    """The filter's equations. The caller holds the state."""

    parameters: KalmanParameters

    @property
    def initial_covariance(self) -> tuple[float, float, float]:
        """The covariance of a track that has one measurement."""
        return self.parameters.measurement_std**2, 0, self.parameters.initial_velocity_std**2

    def predict_state(
        self,
        position: np.ndarray,
        velocity: np.ndarray,
        covariance: np.ndarray,
        elapsed_frames: float,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the position [n, 2] and the covariance [n, 3] after `elapsed_frames` frames."""
        position_variance, cross_covariance, velocity_variance = covariance.T
        noise = self.parameters.acceleration_std**2 * elapsed_frames
        predicted_covariance = [
            position_variance
            + 2 * elapsed_frames * cross_covariance
            + elapsed_frames**2 * (velocity_variance + noise / 3),
            cross_covariance + elapsed_frames * (velocity_variance + noise / 2),
            velocity_variance + noise,
        ]
        return position + velocity * elapsed_frames, np.column_stack(predicted_covariance)

    def compute_correction(
        self,
        covariance: np.ndarray,
        error: np.ndarray,
        object_size: np.ndarray,
        score: np.ndarray,
        occlusion_std: np.ndarray | float = 0,
    ) -> Correction:
        """Return the update for one measurement per track.

        Args:
            covariance: The predicted covariance, [n, 3].
            error: The measured position minus the predicted one, [n, 2], in pixels.
            object_size: [n], in pixels.
            score: [n], from 0 to 1. A measurement with a lower score has less weight.
            occlusion_std: [n], in object sizes: further measurement noise, from a partial view.
        """
        parameters = self.parameters
        position_variance, cross_covariance, velocity_variance = covariance.T
        squared_error = np.square(error / object_size[:, None]).sum(axis=1)
        measurement_std = parameters.measurement_std / score.clip(parameters.min_measurement_score)
        detector_variance = measurement_std**2
        measurement_variance = detector_variance + occlusion_std**2
        innovation_variance = np.maximum(
            position_variance + measurement_variance,
            squared_error / parameters.max_normalized_innovation,
        )
        position_gain = position_variance / innovation_variance
        velocity_gain = cross_covariance / innovation_variance
        # An object that is far from its prediction may have turned or stopped, unless the
        # occlusion explains the error.
        squared_error *= detector_variance / measurement_variance
        maneuver_variance = parameters.maneuver_gain * squared_error
        corrected_covariance = [
            position_variance * (1 - position_gain),
            cross_covariance * (1 - position_gain),
            velocity_variance - cross_covariance * velocity_gain + maneuver_variance,
        ]
        return Correction(
            position_change=position_gain[:, None] * error,
            velocity_change=velocity_gain[:, None] * error,
            covariance=np.column_stack(corrected_covariance),
        )
