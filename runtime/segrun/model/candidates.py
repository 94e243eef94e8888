"""One image's decoded instances before NMS, and the forms that their masks take."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from segrun.errors import ModelError
from segrun.masks.logits import Logits, check_finite

# A quantized output can pass 0 or 1 by one step.
_SCORE_TOLERANCE = 0.01
_UNIT_COEFFICIENT = np.ones(1, np.float32)


@dataclass(frozen=True)
class PrototypeMasks:
    """A mask's logits are its row of `coefficients` [n, k] times `prototypes` [k, rows, columns].

    The prototypes span the network's input.
    """

    coefficients: np.ndarray
    prototypes: np.ndarray

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.coefficients[indices], self.prototypes)

    def get_terms(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return coefficients [k] and maps [k, rows, columns], whose product is the logits."""
        return self.coefficients[index], self.prototypes

    def check_finite(self) -> None:
        check_finite(self.coefficients)


@dataclass(frozen=True)
class InstanceMasks:
    """Mask i has the logits `logits[indices[i]]`, [rows, columns], which span the canvas."""

    indices: np.ndarray
    logits: np.ndarray

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.indices[indices], self.logits)

    def get_terms(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """As `PrototypeMasks.get_terms`, with k = 1."""
        return _UNIT_COEFFICIENT, self.logits[self.indices[index], None]

    def check_finite(self) -> None:
        """The logits are checked where they are sampled."""


class BoxMasks(InstanceMasks):
    """As `InstanceMasks`, but each mask's logits span its own box."""


@dataclass(frozen=True)
class PastedMasks(ABC):
    """One of `grids` [n, rows, columns] for each mask, which the family's own rule places."""

    grids: np.ndarray

    def select(self, indices: np.ndarray) -> Self:
        return type(self)(self.grids[indices])

    @abstractmethod
    def paste(self, index: int, box: np.ndarray, image_size: tuple[int, int]) -> Logits:
        """Place mask `index` at `box`, float32 xyxy, in an image of (height, width) pixels."""

    def check_finite(self) -> None:
        check_finite(self.grids)


@dataclass(frozen=True)
class Candidates:
    """`xyxy` is float [n, 4], in pixels of the network's input. `scores` and `class_id` are [n]."""

    xyxy: np.ndarray
    scores: np.ndarray
    class_id: np.ndarray
    masks: PrototypeMasks | InstanceMasks | PastedMasks

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, indices: np.ndarray) -> "Candidates":
        return Candidates(
            self.xyxy[indices],
            self.scores[indices],
            self.class_id[indices],
            self.masks.select(indices),
        )


def find_above_threshold(scores: np.ndarray, conf: float) -> np.ndarray:
    """Return the indices of `scores` above `conf`.

    Raises `ModelError` if they are not probabilities, which would otherwise read as "no instances".
    """
    if (
        scores.size
        and not -_SCORE_TOLERANCE <= scores.min() <= scores.max() <= 1 + _SCORE_TOLERANCE
    ):
        check_finite(scores)
        raise ModelError(
            f"The model's scores run from {scores.min():.3g} to {scores.max():.3g}, not within "
            "0 to 1, so its outputs are not laid out as YOLO's are. Export the .pt with segexport."
        )
    return np.flatnonzero(scores > conf)
