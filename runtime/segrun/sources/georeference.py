"""Reads an image file's position on the earth, with rasterio."""

import mmap
import os
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from segrun.errors import InputError, MissingExtraError
from segrun.sources.images import SIGNATURE_BYTES, detect_image_format, open_pages
from segrun.sources.orientation import UPRIGHT
from segrun.system import import_optional

if TYPE_CHECKING:
    from rasterio.crs import CRS

RASTERIO_LOCK = threading.Lock()
"""Held around rasterio calls that change the warning filters, which all threads share."""

_LONGITUDE_LATITUDE_CRS = "EPSG:4326"
_GEOCENTRIC_CRS = "EPSG:4978"
# A projection whose scale is this close to the ground's, such as UTM, is measured in its own units.
_SCALE_TOLERANCE = 0.01
_GDAL_DRIVERS = {
    "BMP": "BMP",
    "GIF": "GIF",
    "JPEG": "JPEG",
    "JPEG2000": "JP2OpenJPEG",
    "PNG": "PNG",
    "PPM": "PNM",
    "TIFF": "GTiff",
    "WEBP": "WEBP",
}
# The identifiers of a GeoJP2 box and a GMLJP2 box.
_JPEG2000_GEO_BOXES = (bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03"), b"lbl gml.data")


@dataclass(frozen=True)
class Georeference:
    """The mapping from an image's pixels to the earth."""

    pixel_to_crs: NDArray[np.float64]
    """The (2, 3) affine matrix from (x, y, 1), at pixel edges, to coordinates in `crs`."""
    crs: "CRS"
    image_size: tuple[int, int]
    """(height, width) in pixels."""

    def to_longitude_latitude(self, points: ArrayLike) -> NDArray[np.float64]:
        """Convert (n, 2) pixel coordinates to degrees in WGS 84. Raises `InputError`.

        Longitudes are not normalized: they can be outside -180 to 180.
        """
        degrees = self._transform_points(points, _LONGITUDE_LATITUDE_CRS)[:, :2]
        if abs(degrees[:, 1]).max() > 90:
            raise InputError("its georeference gives latitudes beyond the poles")
        return degrees

    def compute_metres_per_pixel(self) -> list[list[float]]:
        """Return the 2x2 matrix from an (x, y) step in pixels to metres, at the image's centre.

        Raises `InputError` if the centre is not on the earth.
        """
        center = np.divide(self.image_size[::-1], 2)
        points = self._transform_points(
            center + np.array([(0, 0), (1, 0), (0, 1)]), _GEOCENTRIC_CRS
        )
        # The QR decomposition rotates the two steps into a plane, with the first along its x axis.
        scale = np.linalg.qr((points[1:] - points[0]).T, mode="r")
        scale *= np.sign(np.diag(scale))[:, None]
        if self.crs.is_projected:
            _, metres_per_unit = self.crs.linear_units_factor
            nominal_size = abs(np.linalg.det(self.pixel_to_crs[:, :2])) ** 0.5 * metres_per_unit
            ratio = nominal_size / np.linalg.det(scale) ** 0.5
            if abs(ratio - 1) < _SCALE_TOLERANCE:
                scale *= ratio
        return [row.tolist() for row in scale.round(12)]

    def _transform_points(self, points: ArrayLike, target_crs: str) -> NDArray[np.float64]:
        """Convert (n, 2) pixel coordinates, at zero elevation, to (n, 3) in `target_crs`."""
        warp = import_optional("rasterio.warp", "tiff")
        x, y = self.pixel_to_crs[:, :2] @ np.transpose(points) + self.pixel_to_crs[:, 2:]
        message = "its georeference puts part of it off the earth"
        try:
            transformed = np.transpose(warp.transform(self.crs, target_crs, x, y, np.zeros_like(x)))
        except Exception as error:  # GDAL's errors have no public base class.
            raise InputError(f"{message} ({error})") from error
        if not np.isfinite(transformed).all():
            raise InputError(message)
        return np.asarray(transformed, np.float64)


def read_georeference(location: str) -> Georeference | None:
    """Return the georeference in an image file or its sidecar files, or None if it has none.

    Raises `InputError` if it has one that cannot be used, and `MissingExtraError` without rasterio.
    """
    if not os.path.isfile(location):
        return None
    path = Path(location).absolute()  # GDAL would interpret some relative names as URLs.
    try:
        with path.open("rb") as file:
            image_format = detect_image_format(file.read(SIGNATURE_BYTES))
            if image_format is None:
                return None
            if not (_has_embedded_georeference(file, image_format) or _has_sidecar_file(path)):
                return None
        return _read_with_rasterio(path, image_format)
    except MissingExtraError:
        raise
    except Exception as error:  # GDAL's errors have no public base class.
        raise InputError(f"its georeference cannot be used: {error}") from error


def _has_embedded_georeference(file: IO[bytes], image_format: str) -> bool:
    if image_format == "TIFF":
        from segrun.sources.tiff import has_geotiff_tags

        return has_geotiff_tags(file)
    if image_format == "JPEG2000":
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return any(data.find(identifier, 0) >= 0 for identifier in _JPEG2000_GEO_BOXES)
    return False


def _has_sidecar_file(path: Path) -> bool:
    """Return whether a world file, or a GDAL .aux.xml file with a georeference, is beside it."""
    extension = path.suffix[1:].lower()
    for world_extension in (f"{extension[:1]}{extension[-1:]}w", f"{extension}w", "wld"):
        for suffix in (f".{world_extension}", f".{world_extension.upper()}"):
            if os.path.isfile(path.with_suffix(suffix)):
                return True
    auxiliary_path = Path(f"{path}.aux.xml")
    if not os.path.isfile(auxiliary_path):
        return False
    # A GIS also leaves such a file, with statistics only, beside any image that it has opened.
    auxiliary_data = auxiliary_path.read_bytes()
    return b"<GeoTransform" in auxiliary_data or b"<GCPList" in auxiliary_data


def _read_with_rasterio(path: Path, image_format: str) -> Georeference:
    rasterio = import_optional("rasterio", "tiff")
    if image_format not in _GDAL_DRIVERS:
        raise ValueError(f"georeferenced {image_format} is not supported. Save it as a GeoTIFF")
    with open_pages(path) as pages:
        if len(pages) > 1:
            raise ValueError("it has several pages. Save each as its own file")
        if pages[0].orientation != UPRIGHT:
            raise ValueError("it has an orientation tag, which a GIS ignores. Remove the tag")
    with RASTERIO_LOCK, warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        # Only the detected driver: others, such as VRT, can read further files and URLs.
        with rasterio.open(path, driver=_GDAL_DRIVERS[image_format]) as dataset:
            transform = dataset.transform
            crs = dataset.crs
            image_size = dataset.shape
    projection_path = path.with_suffix(".prj")
    if not crs and os.path.isfile(projection_path):  # GDAL reads it for other formats only.
        crs = rasterio.crs.CRS.from_wkt(projection_path.read_text("utf-8-sig", "replace"))
    if not crs or transform.is_identity:
        raise ValueError("it has control points only, or no coordinate system. Warp it first")
    return Georeference(np.reshape(transform, (3, 3))[:2], crs, image_size)
