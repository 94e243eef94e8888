"""The errors that a user can cause. Any other exception is a bug."""


class SegrunError(Exception):
    """Base class. The message names the cause and, if possible, how to fix it."""


class ModelError(SegrunError):
    """The model file cannot be used."""


class InputError(SegrunError):
    """An image, a video or another input cannot be used. `stream` sets `source` to its name."""

    def __init__(self, message: str, source: str | None = None) -> None:
        super().__init__(message)
        self.source = source


class OptionError(SegrunError, ValueError):
    """An option is out of range, or the model cannot honour it."""


class DeviceError(SegrunError):
    """The requested device is not available."""


class MissingExtraError(SegrunError, ImportError):
    """An optional dependency is not installed."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation in Python or in OpenCV."""
    return isinstance(error, MemoryError) or "Insufficient memory" in str(error)
