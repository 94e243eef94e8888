"""Turns the path of one track into events. An observation's point is the object's centroid."""

import copy
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from segrun.analytics.layout import RegionLayout
from segrun.boxes import Rect
from segrun.events import Event, EventType
from segrun.options import Line, Point

# A crossing or an exit is final once the object is this far beyond the boundary, as a fraction of
# the square root of its area. Less movement is jitter.
_HYSTERESIS_FRACTION = 0.25
_MIN_HYSTERESIS_PIXELS = 3.0
# In the same unit: an object that appears or vanishes this close to an edge has passed that edge.
_EDGE_DISTANCE_FRACTION = 0.5
_MAX_INTERPOLATED_FRAMES = 100
_TIME_DECIMALS = 6


class Observation(NamedTuple):
    """A track's instance in one frame."""

    frame: int
    time: float | None
    name: str
    confidence: float
    point: Point
    rect: Rect
    area: float
    line_distances: list[float]
    """See `RegionLayout.compute_line_distances`."""
    is_in_zone: list[bool]

    @property
    def hysteresis_pixels(self) -> float:
        return max(_HYSTERESIS_FRACTION * math.sqrt(self.area), _MIN_HYSTERESIS_PIXELS)


class TrackMonitor:
    """Appends the events of one track to `events`, as its observations arrive in order.

    Args:
        first: The track's first observation, which the constructor processes.
        has_appeared: Whether `first` follows a frame of the same scene without the object.
    """

    def __init__(
        self,
        track_id: int,
        first: Observation,
        layout: RegionLayout,
        has_appeared: bool,
        events: list[Event],
    ) -> None:
        self.last = first
        self._track_id = track_id
        self._first = first
        self._layout = layout
        self._events = events
        self._class_scores: dict[str, float] = defaultdict(float)
        # By line index: the distance at the start or at the latest final crossing.
        self._settled_distances = list(first.line_distances)
        # By line index: where the track changed sides, or None if it went around the line's end.
        self._pending_crossings: dict[int, Observation | None] = {}
        # Lines that the object may have passed on its way in, before it was seen in full.
        self._entry_lines = self._find_lines_to_border(first)
        self._has_appeared = has_appeared
        # Both by zone index.
        self._entries: dict[int, Observation] = {}
        self._pending_exits: dict[int, Observation] = {}
        self.add_observation(first, layout)

    def add_observation(self, observation: Observation, layout: RegionLayout) -> None:
        """Advance to `observation`, along a straight path through any frames in between."""
        self._layout = layout
        self._class_scores[observation.name] += observation.confidence
        steps = [observation]
        if observation.frame > self.last.frame + 1:
            steps[:0] = self._interpolate_path(observation)
        for step in steps:
            self._update_lines(step)
            self._update_zones(step)
            self.last = step

    def end_track(self, is_lost: bool) -> None:
        """Report what is still open. `is_lost`: the object vanished while its scene continued."""
        last = self.last
        exit_lines = self._find_lines_to_border(last) if is_lost else set()
        for index, distance in enumerate(last.line_distances):
            settled_distance = self._settled_distances[index]
            is_forward = settled_distance <= 0
            progress = distance - settled_distance if is_forward else settled_distance - distance
            if progress < last.hysteresis_pixels:
                continue
            if crossing := self._pending_crossings.get(index):
                self._report_crossing(index, crossing, is_forward)
            elif index in exit_lines and index not in self._pending_crossings:
                self._report_crossing(index, last, is_forward)
        for index in list(self._entries):
            self._report_exit(index, self._pending_exits.get(index, last))
        self._report_event("track_end", last)

    def list_pending_events(self, is_lost: bool) -> list[Event]:
        """Return the crossings and exits that have happened, and that `end_track` would report."""
        preview = copy.copy(self)
        preview._events = []
        preview._pending_exits = dict(self._pending_exits)
        preview._entries = {index: self._entries[index] for index in self._pending_exits}
        preview.end_track(is_lost)
        return [event for event in preview._events if event.type != "track_end"]

    def _interpolate_path(self, end: Observation) -> list[Observation]:
        start = self.last
        frame_count = end.frame - start.frame
        if not (end.line_distances or end.is_in_zone):
            return []
        offsets = range(1, frame_count, math.ceil(frame_count / _MAX_INTERPOLATED_FRAMES))
        fractions = np.divide(offsets, frame_count)
        points = start.point + np.outer(fractions, np.subtract(end.point, start.point))
        line_distances = self._layout.compute_line_distances(points).tolist()
        is_in_zone = self._layout.find_containing_zones(points).tolist()
        steps = []
        for index, (x, y) in enumerate(points.tolist()):
            time = None
            if start.time is not None and end.time is not None:
                elapsed_seconds = (end.time - start.time) * offsets[index] / frame_count
                time = round(start.time + elapsed_seconds, _TIME_DECIMALS)
            step = end._replace(
                frame=start.frame + offsets[index],
                time=time,
                point=(x, y),
                line_distances=line_distances[index],
                is_in_zone=is_in_zone[index],
            )
            steps.append(step)
        return steps

    def _update_lines(self, step: Observation) -> None:
        pending = self._pending_crossings
        previous_distances = self.last.line_distances
        for index, distance in enumerate(step.line_distances):
            if (distance > 0) == (previous_distances[index] > 0):
                continue
            if index in pending:
                del pending[index]
            else:
                line = self._layout.regions.lines[index][1]
                is_within_ends = _separates_ends(line, self.last.point, step.point)
                pending[index] = step if is_within_ends else None
        if not pending and not self._entry_lines:
            return

        for index, crossing in list(pending.items()):
            distance = step.line_distances[index]
            if abs(distance) >= step.hysteresis_pixels:
                del pending[index]
                self._entry_lines.discard(index)
                self._settled_distances[index] = distance
                if crossing:
                    self._report_crossing(index, crossing, distance > 0)
        for index in sorted(self._entry_lines - pending.keys()):
            # Only an object that moves away from the line can have come across it.
            first_distance = self._first.line_distances[index]
            if abs(step.line_distances[index]) < abs(first_distance) + step.hysteresis_pixels:
                continue
            if self._has_appeared or self._has_started_beyond(index, step):
                self._entry_lines.remove(index)
                self._report_crossing(index, self._first, first_distance > 0)
            elif index not in self._find_lines_to_border(step):
                self._entry_lines.remove(index)

    def _has_started_beyond(self, line_index: int, step: Observation) -> bool:
        """Return whether the clipped first observation hid that the object was beyond the line.

        The edges away from the border show how far the object has really moved since then.
        """
        edge_shifts = np.subtract(step.rect, self._first.rect).reshape(2, 2)
        is_high_edge_inner = np.add(self._first.rect[:2], self._first.rect[2:]) < np.add(
            self._layout.view[:2], self._layout.view[2:]
        )
        start = step.point - np.where(is_high_edge_inner, edge_shifts[1], edge_shifts[0])
        start_distance = self._layout.compute_line_distances(start)[line_index]
        return bool((start_distance > 0) != (self._first.line_distances[line_index] > 0))

    def _update_zones(self, step: Observation) -> None:
        is_unchanged = step is not self._first and step.is_in_zone == self.last.is_in_zone
        if is_unchanged and not self._pending_exits:
            return
        for index, is_inside in enumerate(step.is_in_zone):
            if is_inside:
                self._pending_exits.pop(index, None)
                if index not in self._entries:
                    self._entries[index] = step
                    name = self._layout.regions.zones[index][0]
                    self._report_event("zone_enter", step, zone=name)
            elif index in self._entries:
                first_outside = self._pending_exits.setdefault(index, step)
                if self._layout.compute_zone_distance(index, step.point) >= step.hysteresis_pixels:
                    self._report_exit(index, first_outside)

    def _find_lines_to_border(self, observation: Observation) -> set[int]:
        """Return the lines between the object and an edge of the view that it is close to.

        An object is detected only once enough of it is in view, so such a line is crossed before
        its first observation, or after its last.
        """
        layout = self._layout
        if not layout.regions.lines:
            return set()
        x, y = observation.point
        left, top, right, bottom = layout.view
        outside_points = [(left - 1, y), (x, top - 1), (right + 1, y), (x, bottom + 1)]
        max_edge_distance = _EDGE_DISTANCE_FRACTION * math.sqrt(observation.area)
        indices = set()
        for edge, view_edge, point in zip(
            observation.rect, layout.view, outside_points, strict=True
        ):
            if abs(edge - view_edge) > max_edge_distance:
                continue
            distances = layout.compute_line_distances(np.array(point)).tolist()
            for index, (_, line) in enumerate(layout.regions.lines):
                changes_side = (distances[index] > 0) != (observation.line_distances[index] > 0)
                if changes_side and _separates_ends(line, point, observation.point):
                    indices.add(index)
        return indices

    def _report_crossing(self, line_index: int, crossing: Observation, is_forward: bool) -> None:
        name = self._layout.regions.lines[line_index][0]
        direction = "forward" if is_forward else "backward"
        self._report_event("line_cross", crossing, line=name, direction=direction)

    def _report_exit(self, zone_index: int, departure: Observation) -> None:
        entry = self._entries.pop(zone_index)
        self._pending_exits.pop(zone_index, None)
        dwell_seconds = None
        if entry.time is not None and departure.time is not None:
            dwell_seconds = round(departure.time - entry.time, _TIME_DECIMALS)
        name = self._layout.regions.zones[zone_index][0]
        self._report_event("zone_exit", departure, zone=name, dwell_seconds=dwell_seconds)

    def _report_event(self, event_type: EventType, when: Observation, **details: Any) -> None:
        name = max(self._class_scores, key=self._class_scores.__getitem__)
        event = Event(event_type, self._track_id, name, when.frame, when.time, **details)
        self._events.append(event)


def _separates_ends(line: Line, start: Point, end: Point) -> bool:
    """Return whether the straight path through `start` and `end` passes between `line`'s ends."""
    step_x = end[0] - start[0]
    step_y = end[1] - start[1]
    first, second = (step_x * (y - start[1]) - step_y * (x - start[0]) for x, y in line)
    return first * second <= 0
