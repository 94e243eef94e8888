"""Prediction options: their definitions, their resolved settings and the configuration file."""

from segrun.options.config import format_value, read_config, write_config
from segrun.options.definitions import (
    DEFAULT_CONF,
    DEFAULT_DEVICE,
    DEFAULT_MAX_DET,
    DEFAULT_SIZE,
    OPTIONS,
    ConfigOptions,
    ImageOptions,
    LoadOptions,
    Option,
    StreamOptions,
    VideoOptions,
    describe_unknown_option,
    get_definitions,
    has_lines,
    list_video_options,
    merge_options,
    parse_options,
    select_image_options,
)
from segrun.options.limits import MAX_CHANNELS, MAX_PIXELS
from segrun.options.parsers import Size, parse_size
from segrun.options.regions import Line, Point, Polygon, Regions
from segrun.options.settings import DecodeSettings, PipelineSettings, Settings, StageSettings

__all__ = [
    "DEFAULT_CONF",
    "DEFAULT_DEVICE",
    "DEFAULT_MAX_DET",
    "DEFAULT_SIZE",
    "MAX_CHANNELS",
    "MAX_PIXELS",
    "OPTIONS",
    "ConfigOptions",
    "DecodeSettings",
    "ImageOptions",
    "Line",
    "LoadOptions",
    "Option",
    "PipelineSettings",
    "Point",
    "Polygon",
    "Regions",
    "Settings",
    "Size",
    "StageSettings",
    "StreamOptions",
    "VideoOptions",
    "describe_unknown_option",
    "format_value",
    "get_definitions",
    "has_lines",
    "list_video_options",
    "merge_options",
    "parse_options",
    "parse_size",
    "read_config",
    "select_image_options",
    "write_config",
]
