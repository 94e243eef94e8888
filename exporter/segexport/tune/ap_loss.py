"""Estimates how much mask AP one model loses against another, with a standard error."""

from dataclasses import dataclass

import numpy as np

from segexport.evaluate.matching import MatchAccumulator

_RESAMPLE_COUNT = 200
# The half-width of a 95% confidence interval, in standard errors.
_CONFIDENCE_FACTOR = 2
# The upper end of that interval may be this multiple of the budget.
_MAX_BUDGET_RATIO = 2


@dataclass(frozen=True)
class ApLoss:
    """A candidate's mask AP and its loss against the baseline, in points from 0 to 100."""

    mask_ap: float
    points: float
    standard_error: float

    def __str__(self) -> str:
        # Adding 0 turns -0.0 into 0.0.
        return f"{round(self.points, 1) + 0:.1f} +/- {self.standard_error:.1f}"

    def is_within_budget(self, budget: float) -> bool:
        """Return whether the loss is within `budget`, and its upper bound within twice that."""
        upper_bound = self.points + _CONFIDENCE_FACTOR * self.standard_error
        return self.points <= budget and upper_bound <= _MAX_BUDGET_RATIO * budget

    def is_significantly_over(self, budget: float) -> bool:
        """Return whether even the lower bound of the loss exceeds `budget`."""
        return self.points - _CONFIDENCE_FACTOR * self.standard_error > budget


def measure_ap_loss(
    baseline: MatchAccumulator, candidate: MatchAccumulator, max_per_class: int
) -> ApLoss:
    """Compare on the images that `candidate` has so far. All values are NaN if they lack labels.

    The standard error is a paired bootstrap's: both models are scored on the same resamples.
    """
    labelled_names = +candidate.count_labels()
    if not labelled_names:
        return ApLoss(np.nan, np.nan, np.nan)
    image_count = len(candidate.label_counts)
    probabilities = np.full(image_count, 1 / image_count)
    resamples = np.random.default_rng(0).multinomial(image_count, probabilities, _RESAMPLE_COUNT)
    # Row 0 is the original set of images.
    weights = np.vstack([np.ones(image_count), resamples])
    labels_per_image = [counts.total() for counts in candidate.label_counts]
    weights = weights[weights @ labels_per_image > 0]

    ap_points = []
    for matches in (baseline, candidate):
        class_aps = [
            matches.compute_ap(name, "mask", weights, max_per_class).mean(axis=1)
            for name in labelled_names
        ]
        ap_points.append(100 * np.nanmean(class_aps, axis=0))
    baseline_ap, candidate_ap = ap_points
    losses = baseline_ap - candidate_ap
    return ApLoss(float(candidate_ap[0]), float(losses[0]), float(losses[1:].std()))
