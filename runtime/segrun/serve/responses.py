"""Encodes a result as the response that the client requested."""

import json
from dataclasses import asdict

import cv2
from starlette.responses import Response

from segrun.errors import OptionError
from segrun.result import Result
from segrun.serve.limits import Limits
from segrun.serve.schema import ResponseOptions

_SIGNIFICANT_DIGIT_COUNT = 6


def check_response_options(options: ResponseOptions) -> None:
    """Raise `OptionError` if a parameter would have no effect."""
    if options.pixel_size != 1 and not options.measurements:
        raise OptionError("pixel_size needs measurements=true.")
    if options.format == "overlay" and (options.measurements or options.masks != "rle"):
        raise OptionError("masks and measurements apply to the record, not to format=overlay.")


def encode_result(result: Result, options: ResponseOptions, limits: Limits) -> Response:
    """Return a JSON record or a JPEG. Raises `PayloadTooLargeError` if that would cost too much."""
    if options.format == "overlay" or options.masks == "polygons":
        limits.check_box_area(result)
    if options.format == "overlay":
        _, jpeg = cv2.imencode(".jpg", result.plot())
        return Response(jpeg.tobytes(), media_type="image/jpeg")

    record = result.to_dict()
    for instance, mask in zip(record["instances"], result.masks, strict=True):
        if options.masks != "rle":
            del instance["rle"]
        if options.masks == "polygons":
            instance["polygons"] = [ring.tolist() for ring in mask.polygons()]
        if options.measurements:
            instance["measurements"] = {
                name: float(f"{value:.{_SIGNIFICANT_DIGIT_COUNT}g}")
                for name, value in asdict(mask.measure(options.pixel_size)).items()
            }
    return Response(json.dumps(record, separators=(",", ":")), media_type="application/json")
