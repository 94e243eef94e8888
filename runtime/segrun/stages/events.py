"""Adds zone occupancy and the events of tracks to a source's results."""

from collections import Counter, defaultdict, deque
from dataclasses import replace

import numpy as np

from segrun.analytics.layout import RegionLayout, get_layout
from segrun.analytics.track_events import Observation, TrackMonitor
from segrun.events import CounterKey, Event
from segrun.masks.intervals import RunGroups
from segrun.options import PipelineSettings, Regions
from segrun.result import NO_TRACK_ID, Result
from segrun.stages.base import FrameContext, Stage
from segrun.tracking.updates import NO_TRACK_KEY, TrackUpdate

# Bounds the memory of a track whose scores are never high enough to confirm it.
_MAX_TENTATIVE_OBSERVATIONS = 1000


class EventStage(Stage):
    """Keeps each track's observations until it is confirmed, and then replays them."""

    def __init__(self, settings: PipelineSettings) -> None:
        super().__init__(settings)
        self._regions = settings.inference.regions or Regions()
        self._monitors: dict[int, TrackMonitor] = {}
        self._tentative_histories: dict[int, deque[Observation]] = defaultdict(
            lambda: deque(maxlen=_MAX_TENTATIVE_OBSERVATIONS)
        )
        self._events: list[Event] = []
        self._event_counts: Counter[CounterKey] = Counter()
        self._frame_index: int | None = None
        self._scene_start_index = 0

    @staticmethod
    def is_enabled(settings: PipelineSettings) -> bool:
        return settings.stages.track

    def after_inference(self, context: FrameContext) -> None:
        result = context.outcome
        if not isinstance(result, Result):
            return
        layout = get_layout(self._regions, result.masks.image_size)
        centroids = np.zeros((len(result), 2))
        areas = np.zeros(len(result))
        zones = {}
        if self._regions.zones or self._regions.lines:
            masks = RunGroups.from_masks(result.masks)
            centroids = masks.compute_centroids()
            areas = masks.areas
            zones = layout.measure_zones(masks, centroids)
        if context.tracks is None:
            context.outcome = replace(result, zones=zones)
            return

        self._advance_frame(result.frame, context.tracks)
        positions = centroids + context.tracks.hidden_offsets
        observations = self._create_observations(result, layout, positions, areas)
        self._update_tracks(result, context.tracks, observations, layout)
        if context.frame.is_last:
            self._end_tracks(list(self._monitors))
        events = self._pop_events()
        context.outcome = replace(
            result,
            zones=zones,
            events=events,
            pending_events=self._list_pending_events() if context.frame.live else [],
            event_counts=dict(self._event_counts),
        )

    def end_source(self) -> list[Event]:
        """End all open tracks, for a source whose last frame was not known in advance."""
        self._end_tracks(list(self._monitors))
        return self._pop_events()

    def _advance_frame(self, frame_index: int | None, tracks: TrackUpdate) -> None:
        previous_index = self._frame_index
        if frame_index is None:
            frame_index = 0 if previous_index is None else previous_index + 1
        if tracks.is_cut:
            self._end_tracks(tracks.ended_ids)
        if tracks.is_cut or previous_index is None:
            self._scene_start_index = frame_index
        self._frame_index = frame_index

    def _create_observations(
        self, result: Result, layout: RegionLayout, positions: np.ndarray, areas: np.ndarray
    ) -> list[Observation]:
        columns = zip(
            result.labels,
            result.confidence.tolist(),
            map(tuple, positions.tolist()),
            [mask.rect for mask in result.masks],
            areas.tolist(),
            layout.compute_line_distances(positions).tolist(),
            layout.find_containing_zones(positions).tolist(),
            strict=True,
        )
        return [Observation(self._frame_index or 0, result.time, *values) for values in columns]

    def _update_tracks(
        self,
        result: Result,
        tracks: TrackUpdate,
        observations: list[Observation],
        layout: RegionLayout,
    ) -> None:
        assert result.track_id is not None
        rows = zip(tracks.keys.tolist(), result.track_id.tolist(), observations, strict=True)
        for key, track_id, observation in rows:
            if track_id != NO_TRACK_ID:
                for earlier in self._tentative_histories.pop(key, ()):
                    self._add_observation(track_id, earlier, layout)
                self._add_observation(track_id, observation, layout)
            elif key != NO_TRACK_KEY:
                self._tentative_histories[key].append(observation)
        for key in tracks.discarded_keys:
            self._tentative_histories.pop(key, None)
        if not tracks.is_cut:
            self._end_tracks(tracks.ended_ids)

    def _add_observation(
        self, track_id: int, observation: Observation, layout: RegionLayout
    ) -> None:
        if monitor := self._monitors.get(track_id):
            monitor.add_observation(observation, layout)
            return
        has_appeared = observation.frame > self._scene_start_index
        self._monitors[track_id] = TrackMonitor(
            track_id, observation, layout, has_appeared, self._events
        )

    def _end_tracks(self, track_ids: list[int]) -> None:
        for track_id in track_ids:
            if monitor := self._monitors.pop(track_id, None):
                monitor.end_track(is_lost=monitor.last.frame != self._frame_index)

    def _list_pending_events(self) -> list[Event]:
        return [
            event
            for monitor in self._monitors.values()
            for event in monitor.list_pending_events(monitor.last.frame != self._frame_index)
        ]

    def _pop_events(self) -> list[Event]:
        events = sorted(self._events, key=lambda event: event.frame)
        self._events.clear()
        self._event_counts.update(key for event in events if (key := event.counter_key))
        return events
