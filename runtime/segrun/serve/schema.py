"""The query parameters and the response bodies, from which OpenAPI is generated."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, create_model

from segrun.events import ZoneOccupancy
from segrun.masks.measure import Measurements
from segrun.options import ImageOptions, get_definitions
from segrun.options.parsers import NumberRange
from segrun.serve.limits import OptionLimits

_MAX_PARAMETER_LENGTH = 2000
_MIN_PIXEL_SIZE = 1e-12
_MAX_PIXEL_SIZE = 1e12

QUERY_OPTIONS = {
    name: option for name, option in get_definitions(ImageOptions).items() if not option.is_path
}
"""The options that a request may set. A client must not name a file on the server."""


class ResponseOptions(BaseModel):
    """The query parameters that choose the content of a response."""

    model_config = ConfigDict(
        extra="forbid", str_max_length=_MAX_PARAMETER_LENGTH, allow_inf_nan=False
    )

    format: Literal["json", "overlay"] = Field(
        default="json", description="json for the record, or overlay for a JPEG."
    )
    masks: Literal["rle", "polygons", "none"] = Field(
        default="rle", description="The encoding of masks in the record: rle, polygons or none."
    )
    measurements: bool = Field(
        default=False, description="Add each mask's area, perimeter, axes, angle and widths."
    )
    pixel_size: float = Field(
        default=1,
        ge=_MIN_PIXEL_SIZE,
        le=_MAX_PIXEL_SIZE,
        description="Units per pixel, for measurements.",
    )


def create_query_model(limits: OptionLimits) -> type[ResponseOptions]:
    """Return the model of /segment's query: `ResponseOptions` and `QUERY_OPTIONS`."""
    maxima = {"max_det": limits.max_det, "mask_margin": limits.max_mask_margin}
    fields: dict[str, Any] = {}
    for name, option in QUERY_OPTIONS.items():
        minimum = maximum = None
        if isinstance(option.parse, NumberRange):
            minimum = option.parse.minimum
            maximum = maxima.get(name, option.parse.maximum)
        value_type = list[str] if option.is_repeatable else option.scalar_type
        field = Field(None, description=option.help, ge=minimum, le=maximum)
        fields[name] = (value_type | None, field)
    return create_model("SegmentQuery", __base__=ResponseOptions, **fields)


class Rle(BaseModel):
    """COCO's compressed run-length encoding. `size` is the image's height and width."""

    size: tuple[int, int]
    counts: str


class Instance(BaseModel):
    class_id: int
    name: str
    confidence: float
    box: tuple[float, float, float, float] = Field(description="x1, y1, x2, y2 in pixels.")
    area: int = Field(description="The number of pixels in the mask.")
    rle: Rle | None = None
    polygons: list[list[tuple[int, int]]] | None = Field(
        None, description="With masks=polygons: a ring of (x, y) points for each part and hole."
    )
    measurements: Measurements | None = Field(
        None, description="With measurements=true, in the units of pixel_size."
    )


class Record(BaseModel):
    """What `segrun --json` prints for an image. The size is that after EXIF rotation."""

    source: None
    frame: None
    width: int
    height: int
    truncated: bool = Field(False, description="Present if max_det dropped instances.")
    zones: dict[str, ZoneOccupancy] = Field({}, description="Present if there are zones.")
    instances: list[Instance] = Field(description="In order of descending score.")


class Problem(BaseModel):
    detail: str = Field(description="The cause of the error.")
