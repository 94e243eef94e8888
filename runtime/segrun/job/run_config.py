"""The stored configuration of a run: everything that determines its results."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from segrun.errors import OptionError, SegrunError
from segrun.job.journal import JsonObject
from segrun.job.output_log import STATE_DIRECTORY_NAME
from segrun.outputs import WRITERS
from segrun.outputs.base import WriterOptions
from segrun.system import atomic_write

FORMAT_VERSION = 3
_FILE_NAME = "recipe.json"
_DEFAULT_REDACT_STYLE = "blur"
# Stored for --simplify 0, because `find_conflict` takes 0 for an option that is not given.
_EXACT_POLYGONS = "exact"


@dataclass(frozen=True)
class RunConfig:
    """A resumed run must have the same configuration.

    Attributes:
        settings: The output of `serialize_settings`.
        class_names: None in the directories of the earliest releases.
        version: The format version of the directory that it was read from.
    """

    model_digest: str
    device_type: str
    settings: JsonObject
    output_formats: tuple[str, ...]
    writer_options: WriterOptions
    class_names: dict[int, str] | None
    version: int = FORMAT_VERSION

    def serialize(self) -> JsonObject:
        """Return the stored form, less the version and the class names. Its keys never change."""
        simplify = self.writer_options.simplify
        values = {
            "save": self.output_formats,
            "draw": self.writer_options.draw,
            "pixel_size": self.writer_options.pixel_size,
            "redact_style": self.writer_options.redact_style or _DEFAULT_REDACT_STYLE,
            "redact_background": self.writer_options.redact_background,
            "simplify": _EXACT_POLYGONS if simplify == 0 else simplify,
            "model": self.model_digest,
            "device": self.device_type,
            **self.settings,
        }
        return dict(json.loads(json.dumps(values)))  # Tuples become lists, as in a stored file.

    @classmethod
    def deserialize(cls, stored: JsonObject) -> "RunConfig":
        """Read the stored form of any version up to `FORMAT_VERSION`."""
        settings = dict(stored)
        if isinstance(settings.get("tile"), int):
            settings["tile"] = [settings["tile"]]
        draw = settings.pop("draw", None)
        simplify = settings.pop("simplify", None)
        names = settings.pop("names", None)
        return cls(
            version=settings.pop("version"),
            model_digest=settings.pop("model"),
            # Before version 3, this was a display string such as "cuda:0 (TensorRT 10.7)".
            device_type=re.split("[: ]", settings.pop("device"))[0],
            output_formats=tuple(settings.pop("save")),
            writer_options=WriterOptions(
                draw=None if draw is None else tuple(draw),
                pixel_size=settings.pop("pixel_size", None),
                redact_style=settings.pop("redact_style", None),
                redact_background=settings.pop("redact_background", False),
                simplify=0 if simplify == _EXACT_POLYGONS else simplify,
            ),
            class_names=None if names is None else {int(key): names[key] for key in names},
            settings=settings,
        )

    def find_conflict(self, stored: "RunConfig", given_options: Collection[str]) -> str | None:
        """Return a description of the first difference from `stored`, or None.

        An option that `stored` predates is a difference only if it is in `given_options`.
        """
        stored_values = stored.serialize()
        if "conf" in given_options:  # Thresholds per class are given as part of conf.
            given_options = {*given_options, "class_conf"}
        for key, value in self.serialize().items():
            if key not in stored_values and key not in given_options:
                continue
            # None, False and an empty list all mean that an option is off.
            if (stored_values.get(key) or None) != (value or None):
                return f"it was run with {key} {stored_values.get(key)}, not {value}"
        return None


def read_run_config(run_directory: Path) -> RunConfig | None:
    """Return the configuration of the run in `run_directory`, or None if it holds no run.

    Raises:
        OptionError: A later release wrote it.
        SegrunError: The file is damaged.
    """
    path = run_directory / STATE_DIRECTORY_NAME / _FILE_NAME
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] <= FORMAT_VERSION and WRITERS.keys() >= set(stored["save"]):
            return RunConfig.deserialize(stored)
    except (ValueError, LookupError, TypeError) as error:
        raise SegrunError(
            f"{path} is empty or damaged, so the run's options are unknown. "
            "Use another output directory."
        ) from error
    raise OptionError(f"A later release wrote {run_directory}. Upgrade segexport to resume it.")


def write_run_config(run_directory: Path, config: RunConfig) -> None:
    """Store `config` durably: it is the only state that a resumed run cannot rebuild."""
    stored = {"version": FORMAT_VERSION, **config.serialize(), "names": config.class_names}
    path = run_directory / STATE_DIRECTORY_NAME / _FILE_NAME
    with atomic_write(path, durable=True) as temporary_path:
        temporary_path.write_text(json.dumps(stored))
