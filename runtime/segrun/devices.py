"""The one list of devices. Each is implemented by the package `segrun.backends.<name>`."""

import re
from dataclasses import dataclass

from segrun.errors import OptionError


@dataclass(frozen=True)
class DeviceType:
    name: str
    syntax: str
    """As help texts show it."""
    argument_pattern: str = ""
    """A regular expression for the optional text after a colon."""
    is_gpu: bool = False
    """Whether "auto" tries it, in the order of `DEVICES`, before the CPU."""


DEVICES = (
    DeviceType("cpu", "cpu"),
    DeviceType("openvino", "openvino[:fp32]", "fp32"),
    DeviceType("cuda", "cuda[:N]", r"\d{1,3}", is_gpu=True),
    DeviceType("webgpu", "webgpu[:N]", r"\d{1,3}", is_gpu=True),
)
DEVICE_TYPES = tuple(device.name for device in DEVICES)
GPU_DEVICE_TYPES = tuple(device.name for device in DEVICES if device.is_gpu)
DEVICE_SYNTAX = f"auto, {', '.join(d.syntax for d in DEVICES[:-1])} or {DEVICES[-1].syntax}"


def parse_device(device: str) -> tuple[str, str]:
    """Return the type ("auto" too) and the text after the colon. Raises `OptionError`."""
    name, colon, argument = str(device).partition(":")
    patterns = {"auto": ""} | {each.name: each.argument_pattern for each in DEVICES}
    if name not in patterns or (
        colon and not (argument and re.fullmatch(patterns[name], argument))
    ):
        raise OptionError(f"device must be {DEVICE_SYNTAX}, not {device!r}.")
    return name, argument
