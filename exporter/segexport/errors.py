"""The errors that a user of the exporter can cause."""

from segrun.errors import SegrunError


class CheckpointError(SegrunError):
    """The checkpoint cannot be read, or is not a supported segmentation model."""


class LabelError(SegrunError):
    """A dataset's labels cannot be read."""


class TrainingError(SegrunError):
    """A model cannot be built or trained as requested."""


class ExportError(SegrunError):
    """The network could not be exported as requested, or the file failed its self-check."""
