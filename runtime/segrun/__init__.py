"""Run exported instance-segmentation models, without torch."""

import importlib
from typing import TYPE_CHECKING

from segrun.errors import DeviceError, InputError, ModelError, OptionError, SegrunError
from segrun.system import import_optional

__all__ = [
    "DeviceError",
    "Event",
    "InputError",
    "Mask",
    "Masks",
    "ModelError",
    "OptionError",
    "Result",
    "Segmenter",
    "SegrunError",
]

if TYPE_CHECKING:
    from segrun.events import Event
    from segrun.masks import Mask, Masks
    from segrun.result import Result
    from segrun.segmenter import Segmenter

    __version__: str
else:
    _MODULE_BY_NAME = {
        "Event": "segrun.events",
        "Mask": "segrun.masks",
        "Masks": "segrun.masks",
        "Result": "segrun.result",
        "Segmenter": "segrun.segmenter",
    }

    def __getattr__(name: str) -> object:
        # Imports are deferred, so that an install without OpenCV can report what it lacks.
        if name == "__version__":
            from importlib import metadata  # Slow to import.

            return metadata.version("segexport")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'segrun' has no attribute {name!r}")
        import_optional("cv2", "cpu")
        return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
