"""Resolves options against a model: fills in defaults, and rejects what it cannot honour."""

import difflib
import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from typing import Any, Unpack

from segrun.errors import OptionError
from segrun.model import BuiltInNms, ModelInfo, round_up
from segrun.options import (
    OPTIONS,
    DecodeSettings,
    PipelineSettings,
    Regions,
    Settings,
    StageSettings,
    StreamOptions,
    parse_options,
)
from segrun.system import import_optional

log = logging.getLogger(__name__)

LOW_SCORE_CONF = 0.1
"""The minimum score of detections that can continue a track."""

_DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
_FIELD_NAMES: dict[type, tuple[str, ...]] = {
    settings_type: tuple(field.name for field in fields(settings_type))
    for settings_type in (Settings, DecodeSettings, StageSettings)
}
_MAX_LISTED_CLASS_COUNT = 10


def resolve_pipeline_settings(info: ModelInfo, options: Mapping[str, object]) -> PipelineSettings:
    """Return the settings for `StreamOptions` on the model that `info` describes.

    Raises `OptionError` for an unknown or invalid option, or one that the model cannot honour.
    """
    given = parse_options(**options)
    given |= _resolve_regions(given)
    if "track_buffer" in given and not given.setdefault("track", True):
        raise OptionError("track_buffer needs tracking, which track=False (--no-track) turns off.")
    _check_supported(given, info)
    values = _DEFAULTS | given | _resolve_thresholds(given, info)
    values["imgsz"] = _resolve_imgsz(given["imgsz"], info) if "imgsz" in given else info.imgsz
    if "classes" in given:
        values["classes"] = _resolve_class_ids(given["classes"], info.names)
    return PipelineSettings(
        inference=_build_settings(Settings, values),
        decoding=_build_settings(DecodeSettings, values),
        stages=_build_settings(StageSettings, values),
    )


def resolve_settings(info: ModelInfo, **options: Unpack[StreamOptions]) -> Settings:
    """Return only the inference settings of `resolve_pipeline_settings`."""
    return resolve_pipeline_settings(info, options).inference


@cache  # A loop over images then logs the warning only once.
def round_size_to_stride(size: tuple[int, int], stride: int) -> tuple[int, int]:
    """Round (height, width) up to multiples of `stride`, with a warning if that changes it."""
    rounded_size = round_up(size[0], stride), round_up(size[1], stride)
    if rounded_size != size:
        message = "Image size %dx%d is rounded up to %dx%d, a multiple of the stride (%d)."
        log.warning(message, *size, *rounded_size, stride)
    return rounded_size


def _build_settings[Group](settings_type: type[Group], values: Mapping[str, object]) -> Group:
    return settings_type(*[values[name] for name in _FIELD_NAMES[settings_type]])


def _resolve_regions(given: Mapping[str, Any]) -> dict[str, object]:
    """Return `regions` with all geometry options merged into it and, for lines, `track`."""
    shapes = {name: given.get(name) for name in ("roi", "ignore", "zones", "lines")}
    if "regions" not in given and not any(shapes.values()):
        return {}
    regions = given.get("regions", Regions()).merge_options(**shapes)
    if not regions.lines:
        return {"regions": regions}
    if given.get("track") is False:
        raise OptionError("Lines need tracking, which track=False (--no-track) turns off.")
    return {"regions": regions, "track": True}


def _check_supported(given: Mapping[str, Any], info: ModelInfo) -> None:
    if info.max_rows and given.get("max_det", 0) > info.max_rows:
        raise OptionError(
            f"max_det {given['max_det']} is more than the {info.max_rows} instances that this "
            "model's graph returns. Export it again with a higher limit, or without NMS."
        )
    for name, reason in info.family.unsupported_options.items():
        if given.get(name):
            raise OptionError(f"{name} is not possible: {reason}.")
    if given.get("start", 0) >= given.get("end", math.inf):
        raise OptionError(f"end ({given['end']}) must lie after start ({given['start']}).")
    if "bands" in given:
        band_counts = (1, 3) if info.channels in (1, 3) else (info.channels,)
        if len(given["bands"]) not in band_counts:
            expected = " or ".join(map(str, band_counts))
            raise OptionError(f"bands must be {expected} numbers for this model.")
    if given.get("track"):
        import_optional("lap", "track")


def _resolve_thresholds(given: Mapping[str, Any], info: ModelInfo) -> dict[str, object]:
    """Return the score and IoU thresholds, by the name of their field in `Settings`."""
    family = info.family
    conf = given.get("conf")
    class_conf: dict[int, float] = {}
    if isinstance(conf, dict):
        class_conf = _resolve_class_thresholds(conf, info.names)
        conf = conf.get(None)
    if conf is None:
        conf = max(family.conf, info.nms.conf) if info.nms else family.conf

    if info.nms:
        _check_built_in_nms(given, min([conf, *class_conf.values()]), info.nms)
        iou = None
    else:
        needs_nms = family.needs_nms or given.get("agnostic")
        iou = given.get("iou", family.iou if needs_nms else None)
    return {
        "conf": conf,
        "iou": iou,
        "class_conf": tuple(sorted(class_conf.items())),
        "low_score_conf": LOW_SCORE_CONF if given.get("track") else None,
    }


def _check_built_in_nms(given: Mapping[str, Any], lowest_conf: float, nms: BuiltInNms) -> None:
    hint = "Export it again with that setting, or without NMS."
    if lowest_conf < nms.conf:
        raise OptionError(f"conf {lowest_conf} is below the graph's own {nms.conf}. {hint}")
    if given.get("iou", nms.iou) != nms.iou:
        raise OptionError(f"iou cannot be {given['iou']}: NMS is inside this graph. {hint}")
    if given.get("agnostic") and not nms.agnostic:
        raise OptionError(f"agnostic is not possible: NMS is inside this graph. {hint}")


def _resolve_imgsz(requested_size: tuple[int, int], info: ModelInfo) -> tuple[int, int]:
    height, width = round_size_to_stride(requested_size, info.stride)
    if info.fixed_size and (height, width) != info.imgsz:
        raise OptionError(
            f"imgsz cannot be {height}x{width}: this model is fixed at {info.imgsz[0]}x"
            f"{info.imgsz[1]}. Export it again at that size, or without --static."
        )
    return height, width


def _resolve_class_thresholds(
    thresholds: Mapping[object, float], names: Mapping[int, str]
) -> dict[int, float]:
    resolved: dict[int, float] = {}
    for class_key, conf in thresholds.items():
        if class_key is None:
            continue
        for class_id in _find_class_ids(class_key, names):
            if class_id in resolved:
                raise OptionError(
                    f"conf has two thresholds for class {class_id} ({names[class_id]!r}): "
                    f"{resolved[class_id]} and {conf}. Give one."
                )
            resolved[class_id] = conf
    return resolved


def _resolve_class_ids(
    classes: str | Iterable[object], names: Mapping[int, str]
) -> tuple[int, ...]:
    if isinstance(classes, str):
        is_one_name = classes in names.values()
        classes = [classes] if is_one_name else [name.strip() for name in classes.split(",")]
    class_ids = {class_id for key in classes for class_id in _find_class_ids(key, names)}
    return tuple(sorted(class_ids))


def _find_class_ids(class_key: object, names: Mapping[int, str]) -> list[int]:
    """Return the ids of the classes with this name or, if there are none, the id that it spells."""
    class_ids = [class_id for class_id, name in names.items() if name == class_key]
    if not class_ids:
        class_ids = [class_id for class_id in names if str(class_id) == str(class_key)]
    if not class_ids:
        similar_names = difflib.get_close_matches(str(class_key), names.values(), n=5, cutoff=0.5)
        listed = ", ".join(similar_names or list(names.values())[:_MAX_LISTED_CLASS_COUNT])
        raise OptionError(f"The model has no class {class_key!r}. Its classes include: {listed}.")
    return class_ids
