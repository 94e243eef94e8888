"""The library's entry point."""

import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack, cast, overload

import numpy as np

from segrun.backends import Session
from segrun.devices import GPU_DEVICE_TYPES
from segrun.errors import InputError, ModelError, OptionError, SegrunError
from segrun.frame_tracker import FrameTracker
from segrun.model import ModelInfo
from segrun.model_file import fetch_model
from segrun.options import (
    DEFAULT_DEVICE,
    ConfigOptions,
    ImageOptions,
    LoadOptions,
    PipelineSettings,
    StreamOptions,
    list_video_options,
    merge_options,
    parse_options,
    read_config,
    select_image_options,
)
from segrun.pipeline import resolve_pipeline_settings
from segrun.pipeline.pipeline import FrameResult, Pipeline
from segrun.pipeline.predict import Predictor
from segrun.result import Result
from segrun.sources import DecodeOptions, ImageLike, Input, Source, decode_image
from segrun.sources.background_copy import can_copy_in_background, copy_in_background
from segrun.sources.frames import Frame, InputFailure, LazyImage
from segrun.system import count_usable_cpus
from segrun.system.heap import retain_freed_memory


class Segmenter:
    """A loaded ONNX file or TensorRT engine. Many threads may use one instance at once.

    Args:
        model: The path or the fsspec URL of the file.
        device: "auto", "cpu", "cuda[:N]", "webgpu[:N]" or "openvino[:fp32]".
        threads: The number of CPU threads. Defaults to the CPUs that the process may use.
        **defaults: Prediction options for every call. A call's own options override them, and
            those for video apply only to `stream`.

    Raises:
        ModelError: The file cannot be read, or is not a supported model.
        DeviceError: `device` is not available.
        OptionError: An option is unknown or invalid, or the model cannot honor it.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Session,
        device: str = DEFAULT_DEVICE,
        threads: int | None = None,
        **defaults: Unpack[StreamOptions],
    ) -> None:
        load_options = parse_options(LoadOptions, device=device, threads=threads)
        device = load_options.get("device", DEFAULT_DEVICE)
        self._defaults = cast(StreamOptions, parse_options(**defaults))
        self.threads: int = load_options.get("threads") or count_usable_cpus()
        if not isinstance(model, Session):
            # Kept, because a downloaded file is deleted with it and a backend may read it again.
            model = self._model_file = fetch_model(model)
        try:
            self._predictor = Predictor.open(
                model if isinstance(model, Session) else Path(model), device, self.threads
            )
        except OSError as error:
            raise ModelError(f"Cannot read {model}: {error.strerror}.") from error
        except ModelError as error:
            raise ModelError(f"Cannot use {model}: {str(error).rstrip('.')}.") from error
        if self.device_type in GPU_DEVICE_TYPES:
            retain_freed_memory()  # Page faults would be a large part of a frame's time.
        self._is_closed = False
        self._default_image_pipeline: Pipeline | None = None
        try:
            settings = resolve_pipeline_settings(self._predictor.info, self._defaults)
        except SegrunError:
            self.close()
            raise
        self.info: ModelInfo = replace(self._predictor.info, imgsz=settings.inference.imgsz)

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **overrides: Unpack[ConfigOptions]) -> Self:
        """Load the model and the options of a TOML file. `overrides` take precedence.

        Raises what the constructor raises, and `OptionError` if the file is invalid or no model
        is named.
        """
        options = merge_options(read_config(path), overrides)
        if "model" not in options:
            raise OptionError(f'{path} has no "model" key. Add it, or give model=.')
        return cls(**cast(dict[str, Any], options))

    def close(self) -> None:
        """Free the device. Later predictions raise `ModelError`; results stay valid."""
        if not self._is_closed:
            self._is_closed = True
            self._predictor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    @property
    def names(self) -> dict[int, str]:
        """Class names by id."""
        return dict(self.info.names)

    @property
    def imgsz(self) -> tuple[int, int]:
        """The (height, width), in pixels, that images are scaled to fit."""
        return self.info.imgsz

    @property
    def device(self) -> str:
        """A description of the device that runs the model, for display."""
        return self._predictor.device

    @property
    def device_type(self) -> str:
        """One of "cpu", "openvino", "cuda" and "webgpu"."""
        return self._predictor.device_type

    @property
    def defaults(self) -> StreamOptions:
        """The prediction options that were given to the constructor, validated and normalized."""
        return self._defaults.copy()

    def resolve_settings(self, **options: Unpack[StreamOptions]) -> PipelineSettings:
        """Return `options` with all defaults filled in. Raises `OptionError`."""
        return resolve_pipeline_settings(self.info, merge_options(self._defaults, options))

    def create_pipeline(self, **options: Unpack[StreamOptions]) -> Pipeline:
        """Return the pipeline that `stream` runs. Raises `OptionError`."""
        return self._build_pipeline(merge_options(self._defaults, options))

    def _build_pipeline(self, options: Mapping[str, object]) -> Pipeline:
        if self._is_closed:
            raise ModelError("This Segmenter is closed.")
        settings = resolve_pipeline_settings(self.info, options)
        return Pipeline(self._predictor, settings, self.threads)

    def _get_image_pipeline(self, options: ImageOptions) -> Pipeline:
        if not options and self._default_image_pipeline and not self._is_closed:
            return self._default_image_pipeline
        pipeline = self._build_pipeline(
            merge_options(select_image_options(self._defaults), options)
        )
        if not options:
            self._default_image_pipeline = pipeline
        return pipeline

    # A string is both an image and a sequence. The first overload wins, as at run time.
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, image: ImageLike, *, color: str = "bgr", **options: Unpack[ImageOptions]
    ) -> Result: ...
    @overload
    def __call__(
        self, image: Sequence[ImageLike], *, color: str = "bgr", **options: Unpack[ImageOptions]
    ) -> list[Result]: ...
    def __call__(
        self,
        image: ImageLike | Sequence[ImageLike],
        *,
        color: str = "bgr",
        **options: Unpack[ImageOptions],
    ) -> Result | list[Result]:
        """Segment one image, or a list or tuple of images, which gives a list of results.

        Args:
            image: A path, encoded bytes, an open binary file, a PIL image, or an array or host
                tensor shaped [height, width] or [height, width, channels].
            color: The channel order of an array: "bgr" or "rgb".
            **options: The prediction options, except those for video.

        Raises:
            InputError: An image cannot be read.
            OptionError: An option is unknown or invalid, or applies only to video.
        """
        if video_options := list_video_options(options):
            raise OptionError(
                f"{video_options[0]} is for the frames of a video: use stream() for a whole "
                "source, or create_tracker() for frames that arrive one at a time."
            )
        pipeline = self._get_image_pipeline(options)
        decode_options = pipeline.get_decode_options(color)
        if isinstance(image, list | tuple):
            return _predict_frames(
                pipeline, [_create_frame(item, decode_options) for item in image]
            )
        if isinstance(image, np.ndarray) and can_copy_in_background(image, decode_options):
            with copy_in_background(image) as copy:
                [result] = _predict_frames(pipeline, [Frame(LazyImage.from_array(image))])
                return replace(result, image=copy)
        [result] = _predict_frames(
            pipeline, [_create_frame(cast(ImageLike, image), decode_options)]
        )
        return result

    def stream(
        self,
        source: Source,
        *,
        color: str = "bgr",
        on_error: Callable[[InputError], object] | None = None,
        **options: Unpack[StreamOptions],
    ) -> Generator[Result, None, None]:
        """Return a generator of one result per image or frame, in order.

        Args:
            source: A file, directory, glob, video, camera number, URL or image, or an iterable
                of these.
            color: The channel order of arrays: "bgr" or "rgb".
            on_error: Called with the error of each unreadable input; the stream then continues.
            **options: The prediction options, including those for video.

        Raises:
            InputError: During iteration, if an input cannot be read and `on_error` is None.
            OptionError: At the call, if an option is unknown or invalid. After the last result,
                if a video option was given and `source` held only still images.
        """
        pipeline = self.create_pipeline(**options)
        pipeline.get_decode_options(color)  # An invalid color fails here, not at the first frame.
        return _stream_results(pipeline, source, color, on_error, list_video_options(options))

    def create_tracker(
        self, *, color: str = "bgr", **options: Unpack[StreamOptions]
    ) -> FrameTracker:
        """Return a tracker for one source, whose frames are passed to its `update` in order.

        Args:
            color: The channel order of arrays: "bgr" or "rgb".
            **options: The options of `stream`, except `every`, `start` and `end`.

        Raises:
            OptionError: An option is unknown or invalid, or does not apply.
        """
        for name in ("every", "start", "end"):
            if options.get(name):
                raise OptionError(f"{name} does not apply: a tracker processes every frame given.")
        if options.get("track") is False:
            raise OptionError("track=False does not apply: a tracker always tracks.")
        # The constructor's frame selection applies only to `stream`.
        overrides = {"track": True, "every": None, "start": None, "end": None}
        pipeline = self._build_pipeline({**merge_options(self._defaults, options), **overrides})
        return FrameTracker(pipeline, color)


def _create_frame(image: ImageLike, options: DecodeOptions) -> Frame:
    item = Input(os.fspath(image), "image") if isinstance(image, str | os.PathLike) else None
    return Frame(LazyImage(partial(decode_image, image, options)), item)


def _predict_frames(pipeline: Pipeline, frames: list[Frame]) -> list[Result]:
    results = []
    with closing(pipeline.process_frames(frames)) as events:
        for event in events:
            if isinstance(event, InputFailure):
                raise event.error
            if isinstance(event, FrameResult):
                results.append(event.result)
    return results


def _stream_results(
    pipeline: Pipeline,
    source: Source,
    color: str,
    on_error: Callable[[InputError], object] | None,
    video_options: list[str],
) -> Generator[Result, None, None]:
    selects_frames = not {"every", "start", "end"}.isdisjoint(video_options)
    has_results = False
    has_sequence = False
    with closing(pipeline.process_source(source, color)) as events:
        for event in events:
            if isinstance(event, FrameResult):
                has_results = True
                # In-memory images form a sequence for the stages, but have no index or time.
                is_in_memory = event.frame.input is None
                if event.frame.index is not None or (is_in_memory and not selects_frames):
                    has_sequence = True
                yield event.result
            elif isinstance(event, InputFailure):
                if on_error is None:
                    raise event.error
                on_error(event.error)
    if video_options and has_results and not has_sequence:
        raise OptionError(f"{video_options[0]} had no effect: there was no video, stream or pages.")
