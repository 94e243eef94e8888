"""The public mask types."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from segrun.boxes import Rect
from segrun.errors import SegrunError
from segrun.masks import rle
from segrun.masks import runs as run_ops
from segrun.masks.logits import Logits
from segrun.masks.measure import Measurements, measure_runs, parse_pixel_size
from segrun.masks.polygons import Ring, join_rings, trace_outlines

type MaskSelector = slice | Sequence[int] | NDArray[np.bool_] | NDArray[np.integer[Any]]


class Mask:
    """One instance's pixels. `np.array(mask)` is `mask.dense()`."""

    runs: NDArray[np.int32]
    """Shaped (3, n): the column, top row and exclusive bottom row of each vertical run."""
    rect: Rect
    """The (left, top, right, bottom) that contains the mask; right and bottom are exclusive."""
    image_size: tuple[int, int]
    """The image's (height, width)."""
    logits: tuple[Logits, ...]
    """The model's logits, one for each tile that contributed; none for a mask from RLE."""

    def __init__(
        self,
        runs: NDArray[np.int32],
        rect: Rect,
        image_size: tuple[int, int],
        logits: tuple[Logits, ...] = (),
    ) -> None:
        self.runs = runs
        self.rect = rect
        self.image_size = image_size
        self.logits = logits

    @classmethod
    def from_rle(cls, encoded: dict[str, Any]) -> "Mask":
        """Decode a COCO RLE whose counts are compressed (str or bytes) or a list of numbers.

        `rect` is the mask's bounding box. Raises `InputError` for an invalid RLE.
        """
        runs, image_size = rle.decode(encoded)
        if not runs.size:
            return cls(runs, (0, 0, 0, 0), image_size)
        return cls(runs, run_ops.compute_rect(runs), image_size)

    def __repr__(self) -> str:
        return f"Mask(rect={self.rect}, area={self.area})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(Masks([self], self.image_size).__array__(dtype, copy)[0])

    @property
    def x(self) -> int:
        """The image column of the left edge of `pixels`."""
        return self.rect[0]

    @property
    def y(self) -> int:
        """The image row of the top edge of `pixels`."""
        return self.rect[1]

    @property
    def pixels(self) -> NDArray[np.bool_]:
        """A bool array with the (height, width) of `rect`, computed on each access."""
        return run_ops.to_pixels(self.runs, self.rect)

    @property
    def area(self) -> int:
        """The number of pixels."""
        return run_ops.compute_area(self.runs)

    @property
    def is_empty(self) -> bool:
        """Whether it has no pixel."""
        return not self.runs.size

    @property
    def centroid(self) -> tuple[float, float] | None:
        """The centre of mass (x, y) in image pixels, or None for an empty mask."""
        columns, tops, bottoms = self.runs.astype(np.float64)
        if not columns.size:
            return None
        x, y = np.average([columns + 0.5, (tops + bottoms) / 2], axis=1, weights=bottoms - tops)
        return float(x), float(y)

    @property
    def touches_border(self) -> bool:
        """Whether a pixel lies in the image's first or last row or column."""
        columns, tops, bottoms = self.runs
        height, width = self.image_size
        is_at_border = (columns == 0) | (columns == width - 1) | (tops == 0) | (bottoms == height)
        return bool(is_at_border.any())

    def dense(self) -> NDArray[np.bool_]:
        """Return a bool array with the image's (height, width)."""
        return np.asarray(self)

    def rle(self) -> dict[str, Any]:
        """Return COCO's compressed RLE: {"size": [height, width], "counts": str}."""
        return Masks([self], self.image_size).encode_rles()[0]

    def polygons(self, exact: bool = False) -> list[Ring]:
        """Return each part and hole as an int32 (points, 2) ring of (x, y) image pixels.

        The largest part comes first, and each is followed by its holes, which have `is_hole` and
        the opposite winding. `cv2.fillPoly` of all the rings reproduces the mask, with an IoU of
        at least 0.99 or, with `exact`, of 1.
        """
        return trace_outlines(self.pixels, exact, (self.x, self.y))

    def measure(self, pixel_size: float | ArrayLike = 1.0) -> Measurements:
        """Return the area, perimeter, axes, angle and widths, in the unit of `pixel_size`.

        `pixel_size` is a pixel's side length, or a 2x2 matrix that maps an (x, y) step in pixels to
        units. Raises `OptionError` for anything else.
        """
        return measure_runs(self.runs, parse_pixel_size(pixel_size))

    def probabilities(self) -> NDArray[np.float32]:
        """Return each pixel's probability as float32, shaped like `pixels`.

        Raises `SegrunError` for a propagated mask, or one from RLE.
        """
        if not self.logits:
            raise SegrunError("A mask that was propagated or read from RLE has no probabilities.")
        left, top, right, bottom = self.rect
        max_logits = np.full((bottom - top, right - left), -np.inf, np.float32)
        for tile_logits in self.logits:
            x1, y1, x2, y2 = tile_logits.rect
            window = max_logits[y1 - top : y2 - top, x1 - left : x2 - left]
            np.maximum(window, tile_logits.sample(), out=window)
        sigmoid = 0.5 + 0.5 * np.tanh(max_logits / 2)  # This form cannot overflow.
        return np.asarray(sigmoid, np.float32)

    def iou(self, other: "Mask") -> float:
        """Return the intersection over union with a mask of the same image; 1 if both are empty."""
        union_area = run_ops.compute_area(run_ops.compute_union(self.runs, other.runs))
        return (self.area + other.area - union_area) / union_area if union_area else 1.0


class Masks(Sequence[Mask]):
    """The masks of one image. `np.array(masks)` is `masks.dense()`.

    An integer index gives a `Mask`. A slice, a list of indices or a bool array gives `Masks`.
    """

    image_size: tuple[int, int]
    """The image's (height, width)."""

    def __init__(self, masks: Iterable[Mask], image_size: tuple[int, int]) -> None:
        self._masks = list(masks)
        self.image_size = image_size

    def __len__(self) -> int:
        return len(self._masks)

    def __iter__(self) -> Iterator[Mask]:
        return iter(self._masks)

    def __repr__(self) -> str:
        height, width = self.image_size
        return f"Masks({len(self)} in {width}x{height})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("Masks are stored as runs, so copy=False cannot be honoured.")
        return np.asarray(self.dense(), dtype)

    @overload
    def __getitem__(self, index: int | np.integer[Any]) -> Mask: ...
    @overload
    def __getitem__(self, index: MaskSelector) -> "Masks": ...
    def __getitem__(self, index: int | np.integer[Any] | MaskSelector) -> "Mask | Masks":
        if isinstance(index, bool | np.bool_):
            raise TypeError(f"A bare {index} selects no masks. Give one bool for each.")
        if isinstance(index, int | np.integer):
            return self._masks[index]
        indices = np.arange(len(self))[index]
        return Masks((self._masks[mask_index] for mask_index in indices), self.image_size)

    @property
    def xy(self) -> list[NDArray[np.float32]]:
        """For each mask, one float32 (points, 2) outline in pixels, with parts and holes joined."""
        outlines = []
        for mask in self._masks:
            rings = mask.polygons()
            outlines.append(np.array(join_rings(rings) if rings else np.zeros((0, 2)), np.float32))
        return outlines

    @property
    def xyn(self) -> list[NDArray[np.float32]]:
        """`xy` as fractions of the image's width and height."""
        width_and_height = np.array(self.image_size[::-1], np.float32)
        return [outline / width_and_height for outline in self.xy]

    def encode_rles(self) -> list[dict[str, Any]]:
        """Return `rle()` of each mask, in less time than one by one."""
        texts = rle.encode_masks([mask.runs for mask in self._masks], *self.image_size)
        return [{"size": list(self.image_size), "counts": text} for text in texts]

    def dense(self) -> NDArray[np.bool_]:
        """Return a bool array (instances, height, width), which takes one byte per element."""
        dense_masks = np.zeros((len(self), *self.image_size), bool)
        for dense_mask, mask in zip(dense_masks, self._masks, strict=True):
            left, top, right, bottom = mask.rect
            dense_mask[top:bottom, left:right] = mask.pixels
        return dense_masks
