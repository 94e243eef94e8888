"""Limits on the cost of one request. Each check precedes the work that it bounds."""

import math
from dataclasses import dataclass

from segrun.errors import InputError, OptionError
from segrun.options import DEFAULT_MAX_DET, Settings, parse_size
from segrun.pipeline.tiling import compute_tile_offsets
from segrun.result import Result

_MAX_SIDE_PIXELS = 16_384
_MAX_MASK_MARGIN_PIXELS = 32
_MIN_CONF = 0.01
# Merging tiles compares their instances pairwise, so it needs stricter thresholds.
_MIN_TILED_CONF = 0.1
_MAX_TILED_IOU = 0.9
_MAX_SAMPLE_BYTES_PER_PIXEL = 4
_MAX_BOX_AREA_FACTOR = 10
_EXTRA_CONNECTION_COUNT = 512
# Rasterizing takes time for each pixel column of each edge.
_MAX_REGION_POINTS = 128


class PayloadTooLargeError(InputError):
    """A request exceeds a size limit."""


@dataclass(frozen=True)
class Limits:
    """The limits that segserve's flags set. The `check_` methods raise `PayloadTooLargeError`."""

    max_request_count: int = 64
    timeout_seconds: int = 30
    max_body_bytes: int = 20_000_000
    max_pixel_count: int = 50_000_000
    max_imgsz: int = 1280
    max_tile_count: int = 64

    @property
    def max_connection_count(self) -> int:
        return self.max_request_count + _EXTRA_CONNECTION_COUNT

    def check_body_size(self, byte_count: int) -> None:
        if byte_count > self.max_body_bytes:
            raise PayloadTooLargeError(
                f"The request body exceeds the limit of {self.max_body_bytes} bytes."
            )

    def check_sample_size(self, byte_count: int) -> None:
        """Check the decoded size of a TIFF page, in all bands."""
        limit = _MAX_SAMPLE_BYTES_PER_PIXEL * self.max_pixel_count
        if byte_count > limit:
            raise PayloadTooLargeError(
                f"The TIFF's samples take {byte_count} bytes. The limit is {limit}."
            )

    def check_image_size(self, height: int, width: int, tile_sizes: tuple[int, ...]) -> None:
        if height * width > self.max_pixel_count or max(height, width) > _MAX_SIDE_PIXELS:
            raise PayloadTooLargeError(
                f"The image is {width}x{height}. The limits are {self.max_pixel_count} pixels, "
                f"and {_MAX_SIDE_PIXELS} per side."
            )
        tile_count = sum(
            math.prod(len(compute_tile_offsets(length, tile_size)) for length in (height, width))
            for tile_size in tile_sizes
        )
        if tile_count > self.max_tile_count:
            raise PayloadTooLargeError(
                f"The image has {tile_count} tiles. The limit is {self.max_tile_count}."
            )

    def check_box_area(self, result: Result) -> None:
        """Polygons and overlays visit each pixel of each box, which RLE does not."""
        rects = (mask.rect for mask in result.masks)
        area = sum((right - left) * (bottom - top) for left, top, right, bottom in rects)
        limit = _MAX_BOX_AREA_FACTOR * self.max_pixel_count
        if area > limit:
            raise PayloadTooLargeError(
                f"The boxes cover {area} pixels, and the limit for polygons and overlays is "
                f"{limit}. Request RLE, or fewer instances."
            )


@dataclass(frozen=True)
class OptionLimits:
    """Bounds on a request's options. The `check_` methods raise `OptionError`."""

    min_conf: float
    min_tiled_conf: float
    max_tiled_iou: float
    max_det: int
    max_mask_margin: float
    max_imgsz: int
    stride: int

    @classmethod
    def from_defaults(cls, defaults: Settings, max_imgsz: int, stride: int) -> "OptionLimits":
        """Return the standard bounds, widened so that the server's own `defaults` are allowed."""
        min_tiled_conf = _MIN_TILED_CONF
        max_tiled_iou = _MAX_TILED_IOU
        if defaults.tile:
            min_tiled_conf = min(min_tiled_conf, defaults.lowest_conf)
            max_tiled_iou = max(max_tiled_iou, defaults.iou or 0)
        return cls(
            min_conf=min(_MIN_CONF, defaults.lowest_conf),
            min_tiled_conf=min_tiled_conf,
            max_tiled_iou=max_tiled_iou,
            max_det=max(DEFAULT_MAX_DET, defaults.max_det),
            max_mask_margin=max(_MAX_MASK_MARGIN_PIXELS, defaults.mask_margin),
            max_imgsz=max(max_imgsz, *defaults.imgsz),
            stride=stride,
        )

    def check_imgsz(self, imgsz: str) -> None:
        """Reject a size that needs rounding, because the library logs and caches each of those."""
        if any(length > self.max_imgsz or length % self.stride for length in parse_size(imgsz)):
            raise OptionError(
                f"imgsz must be a multiple of {self.stride}, up to {self.max_imgsz}, not {imgsz!r}."
            )

    def check_region_size(
        self, roi: str | None, ignore: list[str] | None, zones: list[str] | None
    ) -> None:
        polygons = [roi or "", *(ignore or ()), *(zones or ())]
        point_count = sum((polygon.count(",") + 1) // 2 for polygon in polygons)
        if point_count > _MAX_REGION_POINTS:
            raise OptionError(
                f"roi, ignore and zones have {point_count} points. The limit for a request is "
                f"{_MAX_REGION_POINTS}: give larger polygons to segserve itself."
            )

    def check_thresholds(self, settings: Settings) -> None:
        if settings.lowest_conf < self.min_conf:
            raise OptionError(f"conf must be {self.min_conf} or more.")
        if not settings.tile:
            return
        if settings.lowest_conf < self.min_tiled_conf or (settings.iou or 0) > self.max_tiled_iou:
            raise OptionError(
                f"tile needs a conf of {self.min_tiled_conf} or more, and an iou up to "
                f"{self.max_tiled_iou}."
            )
