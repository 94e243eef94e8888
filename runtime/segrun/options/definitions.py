"""The single definition of each option.

An entry in one of the typed dictionaries below is at once a keyword of the library, a flag of the
commands, a query parameter of the server and a key of the configuration file. The value None
always means "not given".
"""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, TypedDict, cast, get_type_hints

from segrun.devices import DEVICE_SYNTAX
from segrun.errors import OptionError
from segrun.options import parsers
from segrun.options.limits import MAX_THREAD_COUNT
from segrun.options.parsers import InvalidValueError, NumberRange, Size
from segrun.options.regions import (
    Points,
    Regions,
    parse_ignore,
    parse_lines,
    parse_polygon,
    parse_zones,
)
from segrun.options.regions_file import read_regions

DEFAULT_CONF = 0.25
DEFAULT_MAX_DET = 1000
DEFAULT_MASK_THRESHOLD = 0.5
DEFAULT_SIZE = 640
DEFAULT_DEVICE = "auto"

_EPSILON = 1e-9
_MAX_INTEGER = 2**31
_MAX_SECONDS = 1e9
_parse_count = NumberRange(int, 1, _MAX_INTEGER, "a whole number, 1 or more")


@dataclass(frozen=True)
class Option:
    """How an option is validated, documented and spelled."""

    parse: Callable[[object], object]
    """Validates and normalizes a value. See `segrun.options.parsers`."""
    help: str
    group: str
    """The heading under which `--help` lists the flag."""
    metavar: str | None = None
    default: object = None
    """The value if none is given. None if the option is off, or if the model decides."""
    default_help: str | None = None
    """Describes a default that is not a constant."""
    flags: tuple[str, ...] = ()
    """The flag and its aliases, if they differ from the keyword with hyphens."""
    is_repeatable: bool = False
    """Whether the flag or query parameter may repeat. `parse` then receives all its strings."""
    is_path: bool = False
    """Whether a configuration file gives the value relative to its own directory."""

    @property
    def scalar_type(self) -> type:
        """The type to which a flag or query parameter is converted before `parse`."""
        if isinstance(self.parse, NumberRange):
            return self.parse.number_type
        return bool if self.parse is parsers.parse_boolean else str


class LoadOptions(TypedDict, total=False):
    """Options that are fixed when the model is loaded."""

    model: Annotated[
        str | os.PathLike[str] | None,
        Option(
            parsers.parse_text,
            "The exported model.",
            group="Model",
            metavar="FILE",
            flags=("--model", "--engine"),
            is_path=True,
        ),
    ]
    device: Annotated[
        str | None,
        Option(
            parsers.parse_text,
            f"{DEVICE_SYNTAX}.",
            group="Model",
            metavar="DEVICE",
            default=DEFAULT_DEVICE,
        ),
    ]
    threads: Annotated[
        int | None,
        Option(
            NumberRange(int, 1, MAX_THREAD_COUNT, f"a whole number from 1 to {MAX_THREAD_COUNT}"),
            "Number of CPU threads.",
            group="Model",
            metavar="N",
            default_help="the CPUs that the process may use",
        ),
    ]


class ImageOptions(TypedDict, total=False):
    """Options that apply to a single image: the keywords of `Segmenter.__call__`."""

    conf: Annotated[
        float | str | Mapping[str, float] | Mapping[int, float] | Mapping[str | int, float] | None,
        Option(
            parsers.parse_conf,
            "Minimum score, for all classes or per class, as in 0.4,person=0.6.",
            group="Detection",
            metavar="X[,CLASS=X...]",
            default_help=str(DEFAULT_CONF),
        ),
    ]
    iou: Annotated[
        float | None,
        Option(
            NumberRange(float, 0, 1, "a number from 0 to 1"),
            "IoU above which NMS suppresses a box.",
            group="Detection",
            metavar="X",
            default_help="the model family's",
        ),
    ]
    agnostic: Annotated[
        bool | None,
        Option(
            parsers.parse_boolean,
            "Let boxes of different classes suppress each other.",
            group="Detection",
            default=False,
        ),
    ]
    classes: Annotated[
        str | int | Iterable[str | int] | None,
        Option(
            parsers.parse_classes,
            "Keep only these class names or ids, comma-separated.",
            group="Detection",
            metavar="NAMES",
        ),
    ]
    max_det: Annotated[
        int | None,
        Option(
            _parse_count,
            "Maximum number of instances per image.",
            group="Detection",
            metavar="N",
            default=DEFAULT_MAX_DET,
        ),
    ]
    mask_threshold: Annotated[
        float | None,
        Option(
            NumberRange(float, _EPSILON, 1 - _EPSILON, "a probability above 0 and below 1"),
            "Probability above which a pixel belongs to the mask.",
            group="Detection",
            metavar="X",
            default=DEFAULT_MASK_THRESHOLD,
        ),
    ]
    mask_margin: Annotated[
        float | None,
        Option(
            NumberRange(float, 0, _MAX_INTEGER, "a number, 0 or more"),
            "How far a mask may extend beyond its box: a fraction of the box's size if below 1, "
            "otherwise pixels.",
            group="Detection",
            metavar="X",
            default=0.0,
        ),
    ]
    imgsz: Annotated[
        Size | None,
        Option(
            parsers.parse_imgsz,
            "Network input size in pixels, as N or HxW.",
            group="Image",
            metavar="N|HxW",
            default_help="the model's",
        ),
    ]
    tile: Annotated[
        int | str | Iterable[int] | None,
        Option(
            parsers.parse_tile_sizes,
            "Also run on overlapping tiles of these sizes in pixels.",
            group="Image",
            metavar="SIZE[,SIZE...]",
        ),
    ]
    sample_range: Annotated[
        str | Iterable[float] | None,
        Option(
            parsers.parse_sample_range,
            "The sample values that map to black and white, as LOW:HIGH or auto.",
            group="Image",
            metavar="LOW:HIGH|auto",
            flags=("--range",),
        ),
    ]
    bands: Annotated[
        int | str | Iterable[int] | None,
        Option(
            parsers.parse_bands,
            "The bands to use, counted from 1, as in 3,2,1.",
            group="Image",
            metavar="R,G,B",
        ),
    ]
    roi: Annotated[
        Points | None,
        Option(
            parse_polygon,
            "Run the model on this region only. Two points are a rectangle, more a polygon.",
            group="Regions",
            metavar="X1,Y1,X2,Y2[,...]",
        ),
    ]
    ignore: Annotated[
        Iterable[Points] | None,
        Option(
            parse_ignore,
            "Drop instances whose mask lies mostly in this region. Repeatable.",
            group="Regions",
            metavar="X1,Y1,...",
            is_repeatable=True,
        ),
    ]
    min_area: Annotated[
        float | None,
        Option(
            NumberRange(float, 0, _MAX_INTEGER, "a number of pixels, 0 or more"),
            "Drop instances whose mask has fewer pixels.",
            group="Regions",
            metavar="PIXELS",
            default=0.0,
        ),
    ]
    zones: Annotated[
        Mapping[str, Points] | Iterable[str] | None,
        Option(
            parse_zones,
            "A zone, as NAME=X1,Y1,..., for counts, coverage and, with tracking, dwell time. "
            "Repeatable.",
            group="Regions",
            metavar="NAME=X1,Y1,...",
            flags=("--zone",),
            is_repeatable=True,
        ),
    ]
    regions: Annotated[
        str | os.PathLike[str] | None,
        Option(
            read_regions,
            "Zones and lines from a LabelMe file. Shapes labelled roi and ignore mean those.",
            group="Regions",
            metavar="FILE",
            is_path=True,
        ),
    ]


class VideoOptions(TypedDict, total=False):
    """Options that apply only to a sequence of frames."""

    every: Annotated[
        int | None,
        Option(_parse_count, "Process every Nth frame.", group="Video", metavar="N"),
    ]
    start: Annotated[
        float | None,
        Option(
            NumberRange(float, 0, _MAX_SECONDS, "a number of seconds, 0 or more"),
            "Start at this time in each video.",
            group="Video",
            metavar="SECONDS",
        ),
    ]
    end: Annotated[
        float | None,
        Option(
            NumberRange(float, _EPSILON, _MAX_SECONDS, "a number of seconds, above 0"),
            "Stop at this time.",
            group="Video",
            metavar="SECONDS",
        ),
    ]
    skip_still: Annotated[
        bool | None,
        Option(
            parsers.parse_boolean,
            "Reuse the last result while nothing moves.",
            group="Video",
            default=False,
        ),
    ]
    track: Annotated[
        bool | None,
        Option(
            parsers.parse_boolean,
            "Track instances through each video, and assign ids.",
            group="Video",
            default=False,
        ),
    ]
    track_buffer: Annotated[
        float | None,
        Option(
            NumberRange(float, _EPSILON, _MAX_SECONDS, "a number of seconds, above 0"),
            "How long a hidden object keeps its id. Implies --track.",
            group="Video",
            metavar="SECONDS",
            default_help="45 frames",
        ),
    ]
    propagate: Annotated[
        int | None,
        Option(
            _parse_count,
            "Run the model on at least every Nth frame, and move masks by optical flow in between.",
            group="Video",
            metavar="N",
        ),
    ]
    lines: Annotated[
        Mapping[str, Points] | Iterable[str] | None,
        Option(
            parse_lines,
            "Count crossings of this line. Implies --track. Repeatable.",
            group="Regions",
            metavar="NAME=X1,Y1,X2,Y2",
            flags=("--line",),
            is_repeatable=True,
        ),
    ]


class StreamOptions(ImageOptions, VideoOptions, total=False):
    """All prediction options: the keywords of `Segmenter.stream`."""


class ConfigOptions(LoadOptions, StreamOptions, total=False):
    """The keys of a configuration file."""


@cache
def get_definitions(options_type: type) -> Mapping[str, Option]:
    """Return the definitions in one of the typed dictionaries above, by keyword."""
    annotations = get_type_hints(options_type, include_extras=True)
    return {name: annotation.__metadata__[0] for name, annotation in annotations.items()}


OPTIONS = get_definitions(ConfigOptions)


def parse_options(options_type: type = StreamOptions, /, **options: object) -> dict[str, Any]:
    """Validate and normalize `options`, and drop those that are None.

    Raises `OptionError` for an invalid value, or a keyword that `options_type` does not define.
    """
    definitions = get_definitions(options_type)
    parsed = {}
    for name, value in options.items():
        if name not in definitions:
            raise OptionError(describe_unknown_option(name, definitions))
        if value is None:
            continue
        option = definitions[name]
        try:
            parsed[name] = option.parse(value)
        except InvalidValueError as error:
            is_renamed = option.flags and option.flags[0] != f"--{name}"
            label = f"{name} ({option.flags[0]})" if is_renamed else name
            raise OptionError(f"{label} must be {error}, not {value!r}.") from None
    return parsed


def describe_unknown_option(name: str, known_names: Iterable[str]) -> str:
    """Return the error message for an unknown option, with the closest known name if any."""
    known_names = list(known_names)
    matches = difflib.get_close_matches(name, known_names, n=1)
    suggestion = f" Did you mean {matches[0]!r}?" if matches else ""
    return f"Unknown option {name!r}.{suggestion} The options are: {', '.join(known_names)}."


def merge_options[Options: Mapping[str, object]](
    defaults: Options, overrides: Mapping[str, object]
) -> Options:
    """Return `defaults` updated with those `overrides` that are not None."""
    given = {name: value for name, value in overrides.items() if value is not None}
    return cast(Options, {**defaults, **given})


def select_image_options(options: Mapping[str, object]) -> ImageOptions:
    """Return those `options` that apply to a single image."""
    definitions = get_definitions(ImageOptions)
    selected = {name: value for name, value in options.items() if name in definitions}
    if isinstance(regions := selected.get("regions"), Regions):
        selected["regions"] = replace(regions, lines=())
    return cast(ImageOptions, selected)


def list_video_options(options: Mapping[str, object]) -> list[str]:
    """Return the names of the enabled options that apply only to a sequence of frames."""
    options = {**options, "lines": has_lines(options)}
    return [name for name in get_definitions(VideoOptions) if options.get(name)]


def has_lines(options: Mapping[str, object]) -> bool:
    """Return whether `options` define a line, directly or in a regions file."""
    regions = options.get("regions")
    return bool(options.get("lines") or (regions is not None and read_regions(regions).lines))
