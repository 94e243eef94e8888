"""What a prediction returns."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from segrun import boxes
from segrun.errors import InputError
from segrun.events import CounterKey, Event, ZoneOccupancy
from segrun.masks import Mask, Masks
from segrun.options import Regions
from segrun.system import atomic_write, import_optional

if TYPE_CHECKING:
    from supervision import Detections

    from segrun.drawing import Colors

NO_TRACK_ID = -1
"""The `track_id` of an instance that is on no confirmed track."""

_BOX_DECIMALS = 2
_CONFIDENCE_DECIMALS = 5
_GAP_DECIMALS = 3


class Labels(list[str]):
    """Class names. Comparing the list with one name gives a bool array [n]."""

    def __eq__(self, other: object) -> Any:
        if isinstance(other, str):
            return np.array([name == other for name in self], bool)
        return super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class LowScoreDetections:
    """Detections below their score threshold. They can continue a track, but are not reported."""

    xyxy: np.ndarray
    """float [n, 4], in source pixels."""
    confidence: np.ndarray
    """float [n]."""
    class_id: np.ndarray
    """int [n]."""

    @classmethod
    def concatenate(cls, parts: Sequence["LowScoreDetections"]) -> Self:
        """Return the detections of all `parts`, of which there is at least one."""
        return cls(
            np.concatenate([part.xyxy for part in parts]),
            np.concatenate([part.confidence for part in parts]),
            np.concatenate([part.class_id for part in parts]),
        )

    def select(self, index: np.ndarray) -> Self:
        """Return the detections that an index array or a bool array selects."""
        return type(self)(self.xyxy[index], self.confidence[index], self.class_id[index])


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The n instances of one image, as parallel arrays in order of descending confidence."""

    xyxy: np.ndarray
    """float32 [n, 4]: left, top, right and bottom, in pixels of `image`."""
    confidence: np.ndarray
    """float32 [n], from 0 to 1."""
    class_id: np.ndarray
    """int64 [n]."""
    masks: Masks
    names: dict[int, str]
    """Class names by id."""
    image: np.ndarray
    """The upright image: uint8 [height, width, 3], BGR."""
    truncated: bool = False
    """Whether `max_det`, or the model's own limit, dropped instances."""
    source: str | None = None
    """The input's name. None for an in-memory image."""
    frame: int | None = None
    """The index of a video's frame or of a page, from 0."""
    time: float | None = None
    """Seconds from the start of the video."""
    timings: dict[str, float] = field(default_factory=dict)
    """The duration of each processing step, in seconds."""
    track_id: np.ndarray | None = None
    """With tracking, int64 [n]: -1 for an instance that is on no confirmed track."""
    reused: bool = False
    """Whether the frame was still, so that the instances and `image` are an earlier frame's."""
    propagated: bool = False
    """Whether the instances were moved from an earlier frame by optical flow, not inferred."""
    gap: float | None = None
    """Seconds for which a live source was disconnected, on the first frame afterwards."""
    timestamp: str | None = None
    """For a live source, when the frame arrived: ISO 8601 in UTC."""
    zones: dict[str, ZoneOccupancy] = field(default_factory=dict)
    """Each zone's `count` and `coverage`, by name. Selecting instances does not change them."""
    events: list[Event] = field(default_factory=list)
    """With tracking, the events that became certain in this frame, in order of their `frame`."""
    pending_events: list[Event] = field(default_factory=list)
    """For a live source, the crossings and exits that count if this is its last frame."""
    regions: Regions | None = None
    """The geometry that `plot` draws."""
    event_counts: dict[CounterKey, int] | None = None
    """The running counts that `plot` draws. None without tracking."""
    low_score_detections: LowScoreDetections | None = None
    """Passed from inference to the tracker, which removes it."""

    def __len__(self) -> int:
        return len(self.confidence)

    def __repr__(self) -> str:
        return f"Result(source={self.source!r}, frame={self.frame}, instances={len(self)})"

    def __iter__(self) -> Iterator[Self]:
        """Yield a result with one instance for each instance."""
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        """Return a result with the instances that an index, a slice or an array selects."""
        if isinstance(index, bool | np.bool_):
            raise TypeError(f"A bare {index} is not an index. Give one bool for each instance.")
        indices = np.atleast_1d(np.arange(len(self))[index])
        return replace(
            self,
            xyxy=self.xyxy[indices],
            confidence=self.confidence[indices],
            class_id=self.class_id[indices],
            masks=self.masks[indices],
            track_id=None if self.track_id is None else self.track_id[indices],
        )

    @property
    def labels(self) -> Labels:
        """The class name of each instance."""
        return Labels(self.names[class_id] for class_id in self.class_id.tolist())

    @property
    def area(self) -> np.ndarray:
        """int64 [n]: the number of pixels in each mask."""
        return np.array([mask.area for mask in self.masks], np.int64)

    @property
    def xywh(self) -> np.ndarray:
        """float32 [n, 4]: center x, center y, width and height, in pixels."""
        return np.hstack([boxes.compute_centers(self.xyxy), boxes.compute_sizes(self.xyxy)])

    @property
    def xyxyn(self) -> np.ndarray:
        """`xyxy` as fractions of the image's width and height."""
        return self._normalize_boxes(self.xyxy)

    @property
    def xywhn(self) -> np.ndarray:
        """`xywh` as fractions of the image's width and height."""
        return self._normalize_boxes(self.xywh)

    def _normalize_boxes(self, coordinates: np.ndarray) -> np.ndarray:
        height, width = self.masks.image_size
        normalized: np.ndarray = coordinates / np.array([width, height, width, height], np.float32)
        return normalized

    def plot(
        self,
        draw: str | Iterable[str] | None = None,
        *,
        colors: "Colors | None" = None,
        line_width: int | None = None,
        **part_switches: bool,
    ) -> np.ndarray:
        """Return a copy of `image` with the instances drawn: uint8 [height, width, 3], BGR.

        Args:
            draw: Some of masks, outlines, boxes, labels, scores and regions. Defaults to all.
            colors: One BGR color, one for each instance, or a dict by class name or id.
            line_width: In pixels. Defaults to a width that suits the image.
            **part_switches: Turns single parts on or off, as in `plot(boxes=False)`.

        Raises:
            OptionError: A part is unknown, or `colors` or `line_width` is invalid.
        """
        from segrun import drawing  # Slow to import, and many programs never draw.

        parts = drawing.select_overlay_parts(draw, part_switches)
        canvas = drawing.draw_instances(
            self.image,
            self.xyxy,
            self.masks,
            self.class_id,
            self.labels,
            self.confidence,
            self.track_id,
            parts=parts,
            colors=colors,
            line_width=line_width,
        )
        if self.regions and "regions" in parts:
            drawing.draw_regions(canvas, self.regions, self.zones, self.event_counts)
        return canvas

    def save(self, path: str | os.PathLike[str], **plot_options: Any) -> None:
        """Write `plot(**plot_options)` to an image file, in the format of its suffix.

        Raises `InputError` for an unsupported suffix, and `OSError` if writing fails.
        """
        from segrun.system.image_files import write_image

        write_image(Path(path), self.plot(**plot_options))

    def save_txt(self, path: str | os.PathLike[str], save_conf: bool = False) -> None:
        """Write a YOLO label file: a line with the class id and normalized outline of each mask.

        `save_conf` appends the confidence to each line. Raises `OSError` if writing fails.
        """
        height, width = self.masks.image_size
        lines = []
        for index, outline in enumerate(self.masks.xy):
            if not len(outline):
                continue
            # Pixel centers, which trainers truncate back to the same pixels.
            values = ((outline.astype(np.float64) + 0.5) / (width, height)).ravel().tolist()
            if save_conf:
                values.append(self.confidence[index])
            columns = [str(self.class_id[index]), *(f"{value:.6f}" for value in values)]
            lines.append(" ".join(columns) + "\n")
        with atomic_write(Path(path)) as temporary_path:
            temporary_path.write_text("".join(lines))

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-compatible record that `segrun` writes as a line of results.jsonl."""
        height, width = self.masks.image_size
        record: dict[str, Any] = {
            "source": self.source,
            "frame": self.frame,
            "width": width,
            "height": height,
        }
        if self.time is not None:
            record["time"] = self.time
        if self.truncated:
            record["truncated"] = True
        if self.reused:
            record["reused"] = True
        if self.propagated:
            record["propagated"] = True
        if gap := round(self.gap or 0, _GAP_DECIMALS):
            record["gap"] = gap
        if self.timestamp:
            record["timestamp"] = self.timestamp
        if self.zones:
            record["zones"] = {name: dict(zone) for name, zone in self.zones.items()}
        if self.events or self.event_counts is not None:
            record["events"] = [event.to_dict() for event in self.events]
        if self.pending_events:
            record["pending_events"] = [event.to_dict() for event in self.pending_events]
        record["instances"] = self._serialize_instances()
        return record

    def _serialize_instances(self) -> list[dict[str, object]]:
        rounded_boxes = self.xyxy.astype(np.float64).round(_BOX_DECIMALS).tolist()
        columns = (
            self.class_id.tolist(),
            self.confidence.tolist(),
            rounded_boxes,
            self.masks,
            self.masks.encode_rles(),
        )
        instances: list[dict[str, object]] = [
            {
                "class_id": class_id,
                "name": self.names[class_id],
                "confidence": round(confidence, _CONFIDENCE_DECIMALS),
                "box": box,
                "area": mask.area,
                "rle": rle,
            }
            for class_id, confidence, box, mask, rle in zip(*columns, strict=True)
        ]
        if self.track_id is not None:
            for instance, track_id in zip(instances, self.track_id.tolist(), strict=True):
                instance["track_id"] = None if track_id == NO_TRACK_ID else track_id
        return instances

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        """Return the result whose `to_dict` is `record`.

        `image` is black and takes no memory, and `names` has only the classes that occur.
        Boxes and confidences are float64, which preserves the record's decimal values.
        Raises `InputError` for the record of a failed input, a missing key or an invalid RLE.
        """
        if "error" in record:
            message = f"The record is of an input that failed: {record['error']}"
            raise InputError(message, record.get("source"))
        try:
            image_size = (record["height"], record["width"])
            instances = record["instances"]
            return cls(
                xyxy=np.array([item["box"] for item in instances], np.float64).reshape(-1, 4),
                confidence=np.array([item["confidence"] for item in instances], np.float64),
                class_id=np.array([item["class_id"] for item in instances], np.int64),
                masks=Masks((Mask.from_rle(item["rle"]) for item in instances), image_size),
                names={item["class_id"]: item["name"] for item in instances},
                image=np.broadcast_to(np.uint8(0), (*image_size, 3)),
                truncated=record.get("truncated", False),
                source=record["source"],
                frame=record["frame"],
                time=record.get("time"),
                track_id=_parse_track_ids(instances),
                reused=record.get("reused", False),
                propagated=record.get("propagated", False),
                gap=record.get("gap"),
                timestamp=record.get("timestamp"),
                zones=dict(record.get("zones", {})),
                events=[Event.from_dict(event) for event in record.get("events", ())],
                pending_events=list(map(Event.from_dict, record.get("pending_events", ()))),
                event_counts={} if "events" in record else None,
            )
        except KeyError as error:
            raise InputError(f"The record has no key {error}.", record.get("source")) from None

    def to_supervision(self) -> "Detections":
        """Return a `supervision.Detections` with dense masks, bool [n, height, width].

        An instance without a track has `tracker_id` -1, which that library's zones, smoother and
        annotators treat as unconfirmed. Raises `MissingExtraError` without the `supervision` extra.
        """
        detections: Detections = import_optional("supervision", "supervision").Detections(
            xyxy=self.xyxy.copy(),
            mask=self.masks.dense(),
            confidence=self.confidence.copy(),
            class_id=self.class_id.copy(),
            tracker_id=None if self.track_id is None else self.track_id.copy(),
            data={"class_name": np.array(self.labels, dtype=str)},
        )
        return detections


def _parse_track_ids(instances: list[Mapping[str, Any]]) -> np.ndarray | None:
    """Return int64 [n], or None if the record was made without tracking or has no instances."""
    if not any("track_id" in item for item in instances):
        return None
    track_ids = (item.get("track_id") for item in instances)
    return np.array([NO_TRACK_ID if value is None else value for value in track_ids], np.int64)
