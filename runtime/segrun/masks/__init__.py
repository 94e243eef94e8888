"""Instance masks: stored as vertical runs, and converted to arrays, RLE or polygons on demand."""

from segrun.masks.mask import Mask, Masks

__all__ = ["Mask", "Masks"]
