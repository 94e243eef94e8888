"""Regions, rasterized for one image size."""

from functools import lru_cache

import cv2
import numpy as np

from segrun.boxes import Rect
from segrun.errors import InputError
from segrun.events import ZoneOccupancy
from segrun.masks.intervals import PixelSet, RunGroups, rasterize_polygon
from segrun.options import Line, Polygon, Regions

_COVERAGE_DECIMALS = 4
_CACHED_LAYOUT_COUNT = 8


class RegionLayout:
    """Raises `InputError` if a region has no pixel in an image of (height, width).

    Attributes:
        view: The part of the image that the model sees: the bounds of the roi, or all of it.
        roi_runs: The pixels of the roi, or None if they are all of `view`.
        excluded_pixels: The pixels that are ignored or outside the roi, or None for none.
    """

    def __init__(self, regions: Regions, image_size: tuple[int, int]) -> None:
        height, width = image_size
        if regions.image_size not in (None, image_size):
            drawn_height, drawn_width = regions.image_size or image_size
            raise InputError(
                f"it is {width}x{height}, but the regions were drawn on an image of "
                f"{drawn_width}x{drawn_height}."
            )
        self.regions = regions
        self._image_size = image_size
        self.view: Rect = (0, 0, width, height)
        self._view_name = f"the {width}x{height} image"
        ignored_runs = [
            self._rasterize_in_view(polygon, f"ignore region {number}")
            for number, polygon in enumerate(regions.ignore, 1)
        ]
        excluded_intervals = RunGroups(ignored_runs, height).intervals
        self.roi_runs: np.ndarray | None = None
        if regions.roi:
            outside_intervals = self._restrict_view(regions.roi)
            excluded_intervals = np.hstack([excluded_intervals, outside_intervals])
        self.excluded_pixels = PixelSet(excluded_intervals) if excluded_intervals.size else None

        zone_runs = [
            self._rasterize_in_view(zone, f"zone {name!r}") for name, zone in regions.zones
        ]
        self._zones = RunGroups(zone_runs, height)
        self._last_pixel = np.array([width - 1, height - 1])
        self._pixel_strides = np.array([[height], [1]])
        self._zone_contours = [np.array(zone, np.float32) for _, zone in regions.zones]
        # With a separate range of indices for each zone, one search finds a point in all of them.
        self._zone_offsets = np.arange(len(zone_runs)) * (height * width + 1)
        run_offsets = self._zone_offsets.repeat(self._zones.run_counts)
        self._zone_bounds = (self._zones.intervals + run_offsets).T.ravel()

        for name, line in regions.lines:
            self._check_line_in_view(line, name)
        starts, ends = np.reshape([line for _, line in regions.lines], (-1, 2, 2)).swapaxes(0, 1)
        tangents = (ends - starts) / np.linalg.norm(ends - starts, axis=1, keepdims=True)
        self._line_normals = np.array([-tangents[:, 1], tangents[:, 0]])
        self._line_offsets = (starts * self._line_normals.T).sum(axis=1)

    def find_containing_zones(self, points: np.ndarray) -> np.ndarray:
        """Return bool [n, zones] for (x, y) `points` [n, 2].

        A point outside the image counts as the nearest pixel.
        """
        pixels = np.minimum(np.maximum(points.astype(np.int64), 0), self._last_pixel)
        indices = pixels @ self._pixel_strides + self._zone_offsets
        is_inside: np.ndarray = self._zone_bounds.searchsorted(indices, "right") % 2 == 1
        return is_inside

    def compute_line_distances(self, points: np.ndarray) -> np.ndarray:
        """Return float [n, lines] in pixels, positive on the side where a forward crossing ends."""
        distances: np.ndarray = points @ self._line_normals - self._line_offsets
        return distances

    def compute_zone_distance(self, zone_index: int, point: tuple[float, float]) -> float:
        """Return the distance in pixels from `point` to a zone's outline."""
        return abs(cv2.pointPolygonTest(self._zone_contours[zone_index], point, True))

    def measure_zones(self, masks: RunGroups, centroids: np.ndarray) -> dict[str, ZoneOccupancy]:
        """Return each zone's occupancy by `masks`, whose `centroids` are [n, 2]."""
        if not self.regions.zones:
            return {}
        counts = self.find_containing_zones(centroids).sum(axis=0).tolist()
        coverages = self._zones.compute_fractions_in(PixelSet(masks.intervals))
        rounded_coverages = coverages.round(_COVERAGE_DECIMALS).tolist()
        return {
            name: {"count": counts[index], "coverage": rounded_coverages[index]}
            for index, (name, _) in enumerate(self.regions.zones)
        }

    def _restrict_view(self, roi: Polygon) -> np.ndarray:
        """Set `view` and `roi_runs`, and return the intervals [2, n] outside `roi`."""
        height, width = self._image_size
        runs = self._rasterize_in_view(roi, "roi")
        columns, tops, bottoms = runs
        left, top, right, bottom = columns[0], tops.min(), columns[-1] + 1, bottoms.max()
        self.view = (int(left), int(top), int(right), int(bottom))
        self._view_name = f"the roi, which spans {left},{top},{right},{bottom}"
        pixels = RunGroups([runs], height)
        if pixels.areas[0] < int(right - left) * int(bottom - top):
            self.roi_runs = runs
        starts, ends = pixels.intervals
        return np.array([np.append(0, ends), np.append(starts, height * width)])

    def _rasterize_in_view(self, polygon: Polygon, label: str) -> np.ndarray:
        runs = rasterize_polygon(polygon, self.view)
        if not runs.size:
            raise InputError(f"{label} lies outside {self._view_name}.")
        return runs

    def _check_line_in_view(self, line: Line, name: str) -> None:
        left, top, right, bottom = self.view
        start, end = ((round(x), round(y)) for x, y in line)
        if not cv2.clipLine((left, top, right - left + 1, bottom - top + 1), start, end)[0]:
            raise InputError(f"line {name!r} lies outside {self._view_name}.")


@lru_cache(maxsize=_CACHED_LAYOUT_COUNT)
def get_layout(regions: Regions, image_size: tuple[int, int]) -> RegionLayout:
    """Return the layout for (height, width). Raises `InputError`."""
    return RegionLayout(regions, image_size)
