"""Lines and zones: their accuracy on generated belts, and their cost per frame."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from benchmarks import assets
from benchmarks.belt import HEIGHT, MIN_VISIBLE_FRACTION, WIDTH
from benchmarks.report import Table
from samples.make_scenes import NAMES, draw_scene
from segrun import Event, Mask, Masks, Result, Segmenter
from segrun.masks import runs
from segrun.sources.frames import Frame, LazyImage
from segrun.stages import EventStage, FrameContext, TrackingStage

# The rules were chosen on seeds 0 to 19.
_SEEDS = range(20, 28)
_FRAME_COUNT = 240
_POST_LEFT = 280
_POST_RIGHT = 350
_OCCLUDER_BRIGHTNESS = 25
# The x of each vertical line. The belt moves to the left, which is forward.
LINE_POSITIONS = {
    "10 pixels from the entry": WIDTH - 10,
    "30 pixels from the entry": WIDTH - 30,
    "In the open": 480,
    "Behind the post": 315,
    "10 pixels from the exit": 10,
}
# The zone contains the post.
_ZONE_LEFT = 150
_ZONE_RIGHT = 500
_REGIONS: dict[str, Any] = {
    "lines": {name: ((x, 0), (x, HEIGHT)) for name, x in LINE_POSITIONS.items()},
    "zones": {"zone": (_ZONE_LEFT, 0, _ZONE_RIGHT, HEIGHT)},
}
_MAX_MATCH_DISTANCE_PIXELS = 20

_REGION_COUNT = 10
_OBJECT_COUNTS = (5, 20)
_OBJECT_SIDE_PIXELS = 160
_TIMED_FRAME_COUNT = 150


@dataclass(frozen=True)
class CountingBelt:
    """A belt that moves to the left, behind a post."""

    image: np.ndarray
    """The whole belt, BGR."""
    parts: list[tuple[int, np.ndarray]]
    """Each part's class id, and its bool mask in `image`."""
    offsets: np.ndarray
    """int [frames]: the column of `image` at each frame's left edge."""

    def render_frames(self) -> list[np.ndarray]:
        frames = [self.image[:, offset : offset + WIDTH].copy() for offset in self.offsets]
        for frame in frames:
            frame[:, _POST_LEFT:_POST_RIGHT] = _OCCLUDER_BRIGHTNESS
        return frames

    @cached_property
    def centroids(self) -> np.ndarray:
        """Each part's centroid in each frame, visible or not: float [frames, parts, 2]."""
        centroids = [np.argwhere(mask).mean(axis=0)[::-1] + 0.5 for _, mask in self.parts]
        return np.asarray(centroids - np.outer(self.offsets, (1, 0))[:, None])

    @cached_property
    def visible_masks(self) -> list[dict[int, Mask]]:
        """For each frame, the true masks by part index, of the parts that are visible enough."""
        masks: list[dict[int, Mask]] = [{} for _ in self.offsets]
        for part_index, (_, pixels) in enumerate(self.parts):
            part_runs = runs.from_pixels(pixels)
            min_area = MIN_VISIBLE_FRACTION * runs.compute_area(part_runs)
            for frame_masks, offset in zip(masks, self.offsets, strict=True):
                columns = part_runs[0] - offset
                is_occluded = (columns >= _POST_LEFT) & (columns < _POST_RIGHT)
                is_visible = (columns >= 0) & (columns < WIDTH) & ~is_occluded
                visible = runs.pack_runs(columns[is_visible], *part_runs[1:, is_visible])
                if runs.compute_area(visible) > min_area:
                    rect = runs.compute_rect(visible)
                    frame_masks[part_index] = Mask(visible, rect, (HEIGHT, WIDTH))
        return masks

    def find_crossing_parts(self, line_x: int) -> np.ndarray:
        x = self.centroids[..., 0]
        return np.flatnonzero((x[0] >= line_x) & (x[-1] < line_x))

    def count_unobservable_crossings(self, line_x: int) -> int:
        """Count the parts that cross while hidden since the first frame, or until the last."""
        count = 0
        for part in self.find_crossing_parts(line_x):
            crossing_frame = (self.centroids[:, part, 0] < line_x).argmax()
            is_visible = [part in masks for masks in self.visible_masks]
            is_outside = not 0 <= self.centroids[0, part, 0] < WIDTH
            has_left = not 0 <= self.centroids[-1, part, 0] < WIDTH
            is_seen_before = is_outside or any(is_visible[:crossing_frame])
            is_seen_after = has_left or any(is_visible[crossing_frame:])
            count += not (is_seen_before and is_seen_after)
        return count


@dataclass(frozen=True)
class BeltCounts:
    """Crossings by line name, and for each stay in the zone its dwell error in frames."""

    crossings: Counter[str]
    dwell_errors: list[float]
    """Infinite for a stay that no single track covers."""


def generate_counting_belt(seed: int, frame_count: int) -> CountingBelt:
    rng = np.random.default_rng(seed)
    speeds = rng.uniform(4, 9) * (1 + 0.4 * np.sin(np.arange(frame_count) / rng.uniform(15, 30)))
    offsets = speeds.cumsum().round().astype(int)
    return CountingBelt(*draw_scene(rng, HEIGHT, WIDTH + offsets[-1]), offsets)


def count_with_model(model: Segmenter, belt: CountingBelt) -> BeltCounts:
    return _count_events(belt, list(model.stream(belt.render_frames(), **_REGIONS)))


def count_with_true_masks(model: Segmenter, belt: CountingBelt) -> BeltCounts:
    """Count as `count_with_model` does, but with a detector that makes no errors."""
    stages = model.create_pipeline(**_REGIONS).create_stages()
    results = []
    for index, image in enumerate(belt.render_frames()):
        is_last = index == len(belt.offsets) - 1
        context = stages.begin_frame(
            Frame(LazyImage.from_array(image), index=index, is_last=is_last)
        )
        masks = belt.visible_masks[index]
        context.outcome = Result(
            xyxy=np.array([mask.rect for mask in masks.values()], np.float32).reshape(-1, 4),
            confidence=np.full(len(masks), 0.9, np.float32),
            class_id=np.array([belt.parts[part][0] for part in masks], np.int64),
            masks=Masks(masks.values(), (HEIGHT, WIDTH)),
            names=dict(enumerate(NAMES)),
            image=image,
            frame=index,
        )
        result = stages.finish_frame(context)
        assert isinstance(result, Result)
        results.append(result)
    return _count_events(belt, results)


def _count_events(belt: CountingBelt, results: list[Result]) -> BeltCounts:
    events = [event for result in results for event in result.events]
    crossings = Counter(event.line for event in events if event.line)
    return BeltCounts(crossings, _compute_dwell_errors(results, events, belt.centroids))


def _compute_dwell_errors(
    results: list[Result], events: list[Event], centroids: np.ndarray
) -> list[float]:
    dwell_frames: Counter[int] = Counter()
    for event in events:
        if event.zone:
            dwell_frames[event.track_id] += event.frame * (1 if event.type == "zone_exit" else -1)
    is_inside = (centroids[..., 0] >= _ZONE_LEFT) & (centroids[..., 0] < _ZONE_RIGHT)
    errors = []
    for part in np.flatnonzero(is_inside.any(axis=0) & ~is_inside[0] & ~is_inside[-1]):
        entry_frame = is_inside[:, part].argmax()
        result = results[entry_frame]
        positions = np.reshape([mask.centroid for mask in result.masks], (-1, 2))
        distances = np.linalg.norm(positions - centroids[entry_frame, part], axis=1)
        distances[result.track_id < 0] = np.inf
        if distances.min(initial=np.inf) > _MAX_MATCH_DISTANCE_PIXELS:
            errors.append(np.inf)
            continue
        track_id = result.track_id[distances.argmin()]
        errors.append(float(abs(dwell_frames[track_id] - is_inside[:, part].sum())))
    return errors


def measure_counting(smoke: bool) -> Table:
    yield ["Line or zone", "True", "Unobservable", "From true masks", "From the sample model"]
    model = Segmenter(assets.get_export("sample"), "cpu")
    seeds = _SEEDS[:1] if smoke else _SEEDS
    belts = [generate_counting_belt(seed, 12 if smoke else _FRAME_COUNT) for seed in seeds]
    columns = [
        [count(model, belt) for belt in belts]
        for count in (count_with_true_masks, count_with_model)
    ]
    for name, x in LINE_POSITIONS.items():
        totals = [
            sum(len(belt.find_crossing_parts(x)) for belt in belts),
            sum(belt.count_unobservable_crossings(x) for belt in belts),
            *(sum(counts.crossings[name] for counts in column) for column in columns),
        ]
        yield [name, *map(str, totals)]
    errors = [np.concatenate([counts.dwell_errors for counts in column]) for column in columns]
    correct_counts = [str(np.count_nonzero(column <= 2)) for column in errors]
    yield ["Stays with a dwell time within two frames", str(len(errors[0])), "0", *correct_counts]


def _generate_moving_discs(object_count: int, frame_count: int) -> list[Result]:
    """Return results at 1080p, in which discs move through all lines and zones."""
    width, height = assets.FULL_HD
    side = _OBJECT_SIDE_PIXELS
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    indices = np.arange(object_count)
    results = []
    for frame_index in range(frame_count):
        lefts = (indices * (width - side) // object_count + 8 * frame_index) % (width - side)
        tops = indices % 5 * (height // 5)
        rects = np.column_stack([lefts, tops, lefts + side, tops + side]).tolist()
        masks = [
            Mask(runs.from_pixels(disc, *rect[:2]), tuple(rect), (height, width)) for rect in rects
        ]
        result = Result(
            xyxy=np.array(rects, np.float32),
            confidence=np.full(object_count, 0.9, np.float32),
            class_id=np.zeros(object_count, np.int64),
            masks=Masks(masks, (height, width)),
            names={0: "disc"},
            image=np.broadcast_to(np.uint8(0), (height, width, 3)),
            frame=frame_index,
            time=frame_index / 30,
        )
        results.append(result)
    return results


def measure_analytics(smoke: bool) -> Table:
    yield ["Objects", "Events", "CPU ms per frame"]
    width, height = assets.FULL_HD
    step = width // _REGION_COUNT
    lefts = range(0, width, step)
    zones = {f"zone {x}": (x, 0, x + step, 50, x + step, height, x, height - 50) for x in lefts}
    lines = {f"line {x}": (x + step / 2, 0, x + step / 3, height) for x in lefts}
    model = Segmenter(assets.get_export("sample"), "cpu")
    pipeline = model.create_pipeline(zones=zones, lines=lines)
    settings = pipeline.settings
    for object_count in _OBJECT_COUNTS:
        tracking = TrackingStage(settings)
        analytics = EventStage(settings)
        event_count = 0
        cpu_seconds = 0.0
        results = _generate_moving_discs(object_count, 3 if smoke else _TIMED_FRAME_COUNT)
        for result in results:
            frame = Frame(LazyImage.from_array(result.image), index=result.frame, time=result.time)
            context = FrameContext(frame, pipeline, outcome=result)
            tracking.after_inference(context)
            start_time = time.thread_time()
            analytics.after_inference(context)
            cpu_seconds += time.thread_time() - start_time
            event_count += len(context.outcome.events)
        yield [str(object_count), str(event_count), f"{1000 * cpu_seconds / len(results):.2f}"]
