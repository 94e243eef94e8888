"""Aggregates verdicts over images: their counts, the class confusion, and the worst images."""

import heapq
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import cv2
import numpy as np
from numpy.typing import NDArray

from segexport.compare import Change
from segexport.evaluate.instances import Instances
from segrun import Mask
from segrun.drawing import draw_overlay

type ClassPair = tuple[str | None, str | None]
"""The class in the reference and in the candidate. None means that it has no instance."""

_GREEN = (110, 190, 60)
_AMBER = (30, 180, 250)
_RED = (70, 60, 235)
_BLUE = (245, 130, 60)
_PURPLE = (220, 80, 190)
_CYAN = (220, 210, 40)
BGR_BY_VERDICT = {
    **dict.fromkeys(("correct", "same"), _GREEN),
    **dict.fromkeys(("poor mask", "drifted"), _AMBER),
    **dict.fromkeys(("missed", "missing"), _RED),
    **dict.fromkeys(("false", "new"), _BLUE),
    **dict.fromkeys(("wrong class", "reclassed"), _PURPLE),
    "duplicate": _CYAN,
}
AGREEING_VERDICTS = ("correct", "same")
_PARTIAL_VERDICTS = ("poor mask", "drifted")

_MAX_WORST_IMAGES = 12
_PREVIEW_SIDE_PIXELS = 800
_PREVIEW_JPEG_QUALITY = 85


@dataclass(frozen=True)
class ImageChanges:
    """One image's changes, from the labels or the reference's instances to the model's."""

    source: str
    changes: list[Change]
    reference: Instances
    candidate: Instances

    @property
    def errors(self) -> list[Change]:
        """The changes in which the two sides disagree."""
        return [change for change in self.changes if change.verdict not in AGREEING_VERDICTS]

    @property
    def severity(self) -> float:
        """The number of errors, in which an inexact mask counts as 1 - IoU."""
        return sum(
            1 - error.iou if error.verdict in _PARTIAL_VERDICTS else 1 for error in self.errors
        )

    def get_classes(self, change: Change) -> ClassPair:
        """Return the class on each side of `change`."""
        return (
            None if change.reference is None else self.reference.names[change.reference],
            None if change.candidate is None else self.candidate.names[change.candidate],
        )


@dataclass(frozen=True, order=True)
class WorstImage:
    """An image with errors, and a JPEG preview of each side. Ordered by `severity`."""

    severity: float
    source: str
    changes: ImageChanges = field(compare=False)
    size: tuple[int, int] = field(compare=False)
    """The source's (height, width) in pixels."""
    reference_jpeg: bytes = field(compare=False)
    candidate_jpeg: bytes = field(compare=False)


class VerdictSummary:
    """Counts verdicts and class pairs. `worst_images` is a min-heap of at most twelve."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.confusion: Counter[ClassPair] = Counter()
        self.differing_image_count = 0
        self.worst_images: list[WorstImage] = []

    def add_image(
        self, changes: ImageChanges, load_image: Callable[[], NDArray[np.uint8]] | None = None
    ) -> None:
        """Count one image's changes.

        `load_image` returns BGR [height, width, 3], and is called only if the image is among the
        worst so far.
        """
        self.counts.update(change.verdict for change in changes.changes)
        self.confusion.update(map(changes.get_classes, changes.changes))
        severity = changes.severity
        if not severity:
            return
        self.differing_image_count += 1
        is_full = len(self.worst_images) == _MAX_WORST_IMAGES
        if not load_image or (is_full and severity <= self.worst_images[0].severity):
            return
        if is_full:
            heapq.heappop(self.worst_images)
        heapq.heappush(self.worst_images, _render_worst_image(load_image(), changes))


def _render_worst_image(image: NDArray[np.uint8], changes: ImageChanges) -> WorstImage:
    # Earlier instances are drawn on top, so errors come first.
    ordered = sorted(changes.changes, key=lambda change: change.verdict in AGREEING_VERDICTS)
    reference_verdicts = {c.reference: c.verdict for c in ordered if c.reference is not None}
    candidate_verdicts = {c.candidate: c.verdict for c in ordered if c.candidate is not None}
    return WorstImage(
        severity=changes.severity,
        source=changes.source,
        changes=changes,
        size=(image.shape[0], image.shape[1]),
        reference_jpeg=_render_preview(image, changes.reference, reference_verdicts),
        candidate_jpeg=_render_preview(image, changes.candidate, candidate_verdicts),
    )


def _render_preview(
    image: NDArray[np.uint8], instances: Instances, verdicts_by_index: dict[int, str]
) -> bytes:
    """Draw no captions: the page adds them as text, whose size is independent of the image's."""
    selected = instances[np.array(list(verdicts_by_index), np.int64)]
    colors = [BGR_BY_VERDICT[verdict] for verdict in verdicts_by_index.values()]
    masks = [Mask.from_rle(rle) for rle in selected.rles]
    overlay = draw_overlay(image, selected.xyxy, masks, colors, [""] * len(selected))
    height, width = overlay.shape[:2]
    scale = min(1, _PREVIEW_SIDE_PIXELS / max(height, width))
    preview_size = max(1, round(width * scale)), max(1, round(height * scale))
    preview = cv2.resize(overlay, preview_size, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", preview, [cv2.IMWRITE_JPEG_QUALITY, _PREVIEW_JPEG_QUALITY])
    return jpeg.tobytes()
