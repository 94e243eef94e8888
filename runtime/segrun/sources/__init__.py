"""Files, directories, globs, videos, cameras and streams, as a sequence of frames."""

from segrun.sources.discovery import Input, describe_unsupported_files, find_inputs
from segrun.sources.frames import EndOfSource, Frame, InputFailure, LazyImage
from segrun.sources.images import ImageLike, decode_image, load_image, read_upright_size
from segrun.sources.read import Source, read_segments
from segrun.sources.samples import DecodeOptions
from segrun.sources.transparency import DecodedImage

__all__ = [
    "DecodeOptions",
    "DecodedImage",
    "EndOfSource",
    "Frame",
    "ImageLike",
    "Input",
    "InputFailure",
    "LazyImage",
    "Source",
    "decode_image",
    "describe_unsupported_files",
    "find_inputs",
    "load_image",
    "read_segments",
    "read_upright_size",
]
