"""What the processing of inputs reports to the run, locally or from a cluster worker."""

from dataclasses import dataclass, field

import numpy as np

from segrun.job.journal import JsonObject


@dataclass(frozen=True)
class RecordReady:
    """The record of an image or a frame whose files are written, or of a failure.

    Attributes:
        timings: Seconds by stage.
        overlay: The BGR overlay, if the run shows a window.
        dropped_frame_count: The live frames that were dropped before this one.
    """

    record: JsonObject
    timings: dict[str, float] = field(default_factory=dict)
    overlay: np.ndarray | None = None
    dropped_frame_count: int = 0
    is_live: bool = False

    @classmethod
    def from_error(cls, source: str | None, message: str) -> "RecordReady":
        """Return the event of a failure."""
        return cls({"source": source, "error": message})


@dataclass(frozen=True)
class InputDone:
    """All records of a source were reported without a failure, and its files are written."""

    source: str
    file_count: int


type RunEvent = RecordReady | InputDone
