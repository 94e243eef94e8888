"""From frames to results: inference, tiling, and the scheduling that overlaps them."""

from segrun.pipeline.predict import select_instances
from segrun.pipeline.regions import find_excluded_masks
from segrun.pipeline.settings import (
    resolve_pipeline_settings,
    resolve_settings,
    round_size_to_stride,
)

__all__ = [
    "find_excluded_masks",
    "resolve_pipeline_settings",
    "resolve_settings",
    "round_size_to_stride",
    "select_instances",
]
