"""A mask whose probabilities, and not its logits, are interpolated between the cells."""

import math

import numpy as np

from segrun.masks.logits import Logits, convert_to_logits


class Probabilities(Logits):
    """As `Logits`, but `cells` holds probabilities. The methods still take and return logits."""

    def shift_origin(self, right: int, down: int) -> "Probabilities":
        return Probabilities(*super().shift_origin(right, down))

    def sample(self) -> np.ndarray:
        return convert_to_logits(super().sample())

    def convert_threshold(self, threshold: float) -> float:
        return 1 / (1 + math.exp(-threshold))
