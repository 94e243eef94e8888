"""Turns uploads into responses, in a thread of the server or in a worker process."""

import logging
import warnings
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from starlette.responses import Response

from segrun.masks import Masks
from segrun.options import PipelineSettings
from segrun.pipeline.pipeline import Pipeline
from segrun.result import Result
from segrun.segmenter import Segmenter
from segrun.serve.image_headers import read_image_size
from segrun.serve.limits import Limits
from segrun.serve.responses import encode_result
from segrun.serve.schema import ResponseOptions
from segrun.serve.statuses import create_error_response
from segrun.serve.upload import extract_file
from segrun.sources import decode_image
from segrun.sources.frames import Frame, InputFailure, LazyImage
from segrun.system.heap import retain_freed_memory


@dataclass(frozen=True)
class Upload:
    """The content of one request. It can be pickled."""

    body: bytes
    content_type: str
    response_options: ResponseOptions


@dataclass(frozen=True)
class ResponseReady:
    """The response to the upload with the key `index`."""

    index: int
    response: Response
    result: Result | None = None
    """For the metrics, without pixels or masks. None for an error."""


@dataclass(frozen=True)
class BatchDone:
    image_count: int


type UploadEvent = ResponseReady | BatchDone


def configure_process() -> None:
    """Retain freed memory, and keep clients from filling the log with decoder warnings."""
    retain_freed_memory()
    warnings.filterwarnings("ignore", module="PIL")
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    # The TIFF reader detects damage from tifffile's error records, so those must stay enabled.
    logging.getLogger("tifffile").setLevel(logging.ERROR)


_configure_process_once = cache(configure_process)


def process_uploads(
    pipeline: Pipeline, uploads: Mapping[int, Upload], limits: Limits
) -> Generator[UploadEvent, None, None]:
    """Yield one response for each upload, after the `BatchDone` of its batch if it had one."""
    frames: dict[int, Frame] = {}
    for index, upload in uploads.items():
        try:
            frames[index] = _create_frame(upload, pipeline, limits)
        except Exception as error:
            yield report_error(index, error)

    # A batch has the same pixel limit as a single image.
    if sum(frame.image.pixel_count for frame in frames.values()) > limits.max_pixel_count:
        for index, frame in frames.items():
            yield from _segment_batch(pipeline, {index: frame}, uploads, limits)
    elif frames:
        yield from _segment_batch(pipeline, frames, uploads, limits)


def process_uploads_in_worker(
    model: Segmenter, settings: PipelineSettings, uploads: Mapping[int, Upload], limits: Limits
) -> Generator[UploadEvent, None, None]:
    """`process_uploads` as a function for `WorkerProcess.call`."""
    _configure_process_once()
    return process_uploads(replace(model.create_pipeline(), settings=settings), uploads, limits)


def report_error(index: int, error: Exception) -> ResponseReady:
    response = create_error_response(error)
    # These refer to stack frames that refer to the error: a cycle that would retain the pixels.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return ResponseReady(index, response)


def _create_frame(upload: Upload, pipeline: Pipeline, limits: Limits) -> Frame:
    file = extract_file(upload.body, upload.content_type)
    decode_options = pipeline.get_decode_options()
    height, width = read_image_size(file, decode_options, limits)
    limits.check_image_size(height, width, pipeline.settings.inference.tile or ())
    return Frame(LazyImage(partial(decode_image, file, decode_options), height * width))


def _segment_batch(
    pipeline: Pipeline, frames: dict[int, Frame], uploads: Mapping[int, Upload], limits: Limits
) -> Iterator[UploadEvent]:
    try:
        events = pipeline.process_batch(list(frames.values()))
    except Exception as error:
        for index, frame in frames.items():
            if len(frames) > 1:  # Only the image that causes the error may fail.
                yield from _segment_batch(pipeline, {index: frame}, uploads, limits)
            else:
                yield report_error(index, error)
        return
    yield BatchDone(len(frames))
    for index, event in zip(frames, events, strict=True):
        if isinstance(event, InputFailure):
            yield report_error(index, event.error)
            continue
        try:
            response = encode_result(event.result, uploads[index].response_options, limits)
        except Exception as error:
            yield report_error(index, error)
        else:
            yield ResponseReady(index, response, _remove_pixels(event.result))


def _remove_pixels(result: Result) -> Result:
    return replace(result, image=np.empty(0, np.uint8), masks=Masks([], result.masks.image_size))
