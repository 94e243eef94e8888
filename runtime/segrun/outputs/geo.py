"""Writes instances as GeoJSON."""

import json
import logging
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from segrun.drawing import get_class_color
from segrun.errors import InputError, MissingExtraError
from segrun.masks import Mask
from segrun.outputs.base import OutputItem, Writer
from segrun.sources import Input
from segrun.sources.georeference import RASTERIO_LOCK, Georeference, read_georeference
from segrun.system import atomic_write, import_optional

log = logging.getLogger(__name__)

type Polygon = list[NDArray[np.float64]]
"""Closed (n, 2) rings: the exterior, then the holes."""


def compute_metres_per_pixel(item: Input) -> list[list[float]] | None:
    """Return the 2x2 matrix from a step in pixels to metres, or None without a georeference.

    One that cannot be used is only a warning, because a table names its unit.
    """
    try:
        georeference = read_georeference(item.path)
        return georeference.compute_metres_per_pixel() if georeference else None
    except (InputError, MissingExtraError) as error:
        log.warning("%s is measured in pixels, because %s", item.source, error)
        return None


class GeoJsonWriter(Writer):
    """Uses longitude and latitude for a georeferenced image, and else pixels, as QuPath does."""

    target_name = "geojson"
    frame_directories = ("",)
    required_extra = ("rasterio", "tiff")
    used_options = ("pixel_size",)

    def write_frame(self, item: OutputItem) -> None:
        result = item.result
        source_input = item.frame.input if item.frame else None
        georeference = read_georeference(source_input.path) if source_input else None
        metres_per_pixel = georeference.compute_metres_per_pixel() if georeference else None
        scale, unit = self.options.get_scale(metres_per_pixel)
        features = []
        for class_id, name, score, mask in zip(
            result.class_id.tolist(),
            result.labels,
            result.confidence.tolist(),
            result.masks,
            strict=True,
        ):
            if not mask.area:
                continue
            measurements = asdict(mask.measure(scale))
            properties = {
                "class_id": class_id,
                "class": name,
                "confidence": round(score, 5),
                "unit": unit,
                **{key: float(f"{value:.6g}") for key, value in measurements.items()},
                "objectType": "detection",
                "classification": {"name": name, "color": get_class_color(class_id)[::-1]},
            }
            geometry = build_geometry(mask, georeference)
            features.append({"type": "Feature", "geometry": geometry, "properties": properties})
        with atomic_write(self.target / f"{item.name}.geojson") as temporary_path:
            collection = {"type": "FeatureCollection", "features": features}
            temporary_path.write_text(json.dumps(collection))


def build_geometry(mask: Mask, georeference: Georeference | None) -> dict[str, Any]:
    """Return a valid GeoJSON Polygon or MultiPolygon along the pixel edges of a non-empty mask.

    It is in degrees with a `georeference`, and else in pixels. Raises `InputError` if a part of
    the mask is not on the earth.
    """
    polygons = _trace_pixel_edges(mask)
    if georeference:
        polygons = _convert_to_degrees(polygons, mask, georeference)
    coordinates = [
        [_orient_ring(ring, is_hole=index > 0).tolist() for index, ring in enumerate(polygon)]
        for polygon in polygons
    ]
    if len(coordinates) == 1:
        return {"type": "Polygon", "coordinates": coordinates[0]}
    return {"type": "MultiPolygon", "coordinates": coordinates}


def _trace_pixel_edges(mask: Mask) -> list[Polygon]:
    features = import_optional("rasterio.features", "tiff")
    pixels = mask.pixels
    with RASTERIO_LOCK:
        # With 8-connectivity, pixels that share only a corner would make an invalid polygon.
        shapes = list(features.shapes(pixels.view(np.uint8), pixels, connectivity=4))
    return [
        [np.add(ring, (mask.x, mask.y)) for ring in shape["coordinates"]] for shape, _ in shapes
    ]


def _convert_to_degrees(
    polygons: list[Polygon], mask: Mask, georeference: Georeference
) -> list[Polygon]:
    """Return `polygons` with longitudes from -180 to 180, cut at the antimeridian (RFC 7946)."""
    rings = [ring for polygon in polygons for ring in polygon]
    degrees = georeference.to_longitude_latitude(np.concatenate([[mask.centroid], *rings]))
    # Move the centroid into the standard range, and every point to within 180 degrees of it.
    center_longitude = (degrees[0, 0] + 180) % 360 - 180
    points = degrees[1:]
    points[:, 0] -= 360 * np.round((points[:, 0] - center_longitude) / 360)
    converted_rings = iter(np.split(points, np.cumsum([len(ring) for ring in rings])))
    polygons = [[next(converted_rings) for _ in polygon] for polygon in polygons]
    if abs(points[:, 0]).max() <= 180:
        return polygons
    return [part for polygon in polygons for part in _cut_at_antimeridian(polygon)]


def _cut_at_antimeridian(polygon: Polygon) -> list[Polygon]:
    shapely = import_optional("shapely", "tiff")
    shape = shapely.Polygon(polygon[0], polygon[1:])
    parts = []
    for offset in (-360, 0, 360):
        clipped = shape.intersection(shapely.box(offset - 180, -90, offset + 180, 90))
        for part in shapely.get_parts(clipped):
            if part.area:  # An edge on the antimeridian also intersects as a line.
                rings = (part.exterior, *part.interiors)
                parts.append([np.subtract(ring.coords, (offset, 0)) for ring in rings])
    return parts


def _orient_ring(ring: NDArray[np.float64], is_hole: bool) -> NDArray[np.float64]:
    """Return `ring` counterclockwise, or clockwise if it `is_hole`, as RFC 7946 requires."""
    x, y = (ring - ring[0]).T
    is_counterclockwise = x[:-1] @ y[1:] > x[1:] @ y[:-1]
    return ring[::-1] if is_counterclockwise == is_hole else ring
