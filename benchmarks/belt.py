"""Videos of parts on a moving belt with known identities, and tracking metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import cv2
import lap
import numpy as np

from samples.make_scenes import draw_scene
from segrun.boxes import compute_iou

HEIGHT = 480
WIDTH = 640
FRAME_RATE = 30
_OCCLUDED_COLUMNS = np.array([280, 350])
_OCCLUDER_BRIGHTNESS = 25
_BLUR_PROBABILITY = 0.08
_BLUR_KERNEL_SIZE = (31, 5)
MIN_VISIBLE_FRACTION = 0.3
_MATCH_IOU = 0.5
_JUMP_INTERVAL_FRAMES = 20
_MAX_JUMP_PIXELS = 100
_SHOT_FRAME_COUNT = 25
_DROP_PROBABILITY = 0.15
_MAX_DROPPED_FRAME_COUNT = 10

# The id and the xyxy box of each object in one frame.
type TrackedBoxes = list[tuple[int, np.ndarray]]


@dataclass(frozen=True)
class BeltFrame:
    image: np.ndarray
    time: float
    ground_truth: TrackedBoxes


def generate_belt_video(
    seed: int, frame_count: int, height: int = HEIGHT
) -> Iterator[tuple[np.ndarray, TrackedBoxes]]:
    """Yield BGR frames with their ground truth.

    The belt's speed oscillates, a post occludes the parts, and some frames have motion blur.
    """
    rng = np.random.default_rng(seed)
    return _render_belt(rng, _generate_speeds(rng, frame_count), height=height)


def generate_steady_frames(seed: int, frame_count: int) -> list[BeltFrame]:
    """Return the frames of `generate_belt_video`."""
    return _add_times(generate_belt_video(seed, frame_count))


def generate_jumping_frames(seed: int, frame_count: int) -> list[BeltFrame]:
    """Return a video whose camera jumps to a random position at regular intervals."""
    rng = np.random.default_rng(seed)
    positions = rng.integers(0, _MAX_JUMP_PIXELS + 1, (frame_count, 2))
    positions = positions.repeat(_JUMP_INTERVAL_FRAMES, axis=0)[:frame_count]
    return _add_times(_render_belt(rng, _generate_speeds(rng, frame_count), positions))


def generate_indexing_frames(seed: int, frame_count: int) -> list[BeltFrame]:
    """Return a video whose belt alternates abruptly between rest and a high speed."""
    rng = np.random.default_rng(seed)
    cycle = [0] * rng.integers(8, 16) + [rng.uniform(20, 45)] * rng.integers(4, 9)
    return _add_times(_render_belt(rng, np.resize(cycle, frame_count)))


def generate_dropped_frames(seed: int, frame_count: int) -> list[BeltFrame]:
    """Return a video that lacks bursts of frames, as only the frames' times show."""
    rng = np.random.default_rng(seed)
    burst_lengths = rng.integers(1, _MAX_DROPPED_FRAME_COUNT + 1, frame_count)
    steps = 1 + burst_lengths * (rng.random(frame_count) < _DROP_PROBABILITY)
    indices = steps.cumsum() - steps[0]
    frames = generate_steady_frames(seed, indices[-1] + 1)
    return [frames[index] for index in indices]


def generate_cut_frames(seed: int, frame_count: int) -> list[BeltFrame]:
    """Return a video that cuts between different belts, all behind the same post."""
    rng = np.random.default_rng(seed)
    frames = []
    while len(frames) < frame_count:
        first_id = 256 * len(frames)  # A belt has fewer parts than this.
        for image, boxes in _render_belt(rng, _generate_speeds(rng, _SHOT_FRAME_COUNT)):
            frames.append((image, [(first_id + object_id, box) for object_id, box in boxes]))
    return _add_times(frames[:frame_count])


def _add_times(frames: Iterable[tuple[np.ndarray, TrackedBoxes]]) -> list[BeltFrame]:
    return [
        BeltFrame(image, index / FRAME_RATE, boxes) for index, (image, boxes) in enumerate(frames)
    ]


def _generate_speeds(rng: np.random.Generator, frame_count: int) -> np.ndarray:
    """Return an oscillating speed, in pixels per frame."""
    mean_speed = rng.uniform(4, 9)
    phases = np.arange(frame_count) / rng.uniform(15, 30)
    return mean_speed * (1 + 0.4 * np.sin(phases))


def _render_belt(
    rng: np.random.Generator,
    speeds: np.ndarray,
    camera_positions: np.ndarray | None = None,
    height: int = HEIGHT,
) -> Iterator[tuple[np.ndarray, TrackedBoxes]]:
    """Yield a frame for each speed. `camera_positions` is int [frames, 2], as (x, y) from 0."""
    if camera_positions is None:
        camera_positions = np.zeros((len(speeds), 2), int)
    offsets = speeds.cumsum().round().astype(int)
    max_x, max_y = camera_positions.max(axis=0)
    belt_image, parts = draw_scene(rng, height + max_y, WIDTH + offsets[-1] + max_x)
    id_map = np.zeros(belt_image.shape[:2], np.uint8)
    for object_id, (_, mask) in enumerate(parts, 1):
        id_map[mask] = object_id
    areas = np.bincount(id_map.flat)
    for offset, (x, y) in zip(offsets, camera_positions, strict=True):
        window = np.s_[y : y + height, offset + x : offset + x + WIDTH]
        frame = belt_image[window].copy()
        visible_ids = id_map[window].copy()
        occluded_columns = slice(*_OCCLUDED_COLUMNS - x)
        frame[:, occluded_columns] = _OCCLUDER_BRIGHTNESS
        visible_ids[:, occluded_columns] = 0
        if rng.random() < _BLUR_PROBABILITY:
            frame = cv2.blur(frame, _BLUR_KERNEL_SIZE)
        yield frame, _find_visible_boxes(visible_ids, areas)


def _find_visible_boxes(visible_ids: np.ndarray, areas: np.ndarray) -> TrackedBoxes:
    visible_areas = np.bincount(visible_ids.flat, minlength=len(areas))
    boxes = []
    for object_id in range(1, len(areas)):
        if visible_areas[object_id] > MIN_VISIBLE_FRACTION * areas[object_id]:
            left, top, width, height = cv2.boundingRect((visible_ids == object_id).view(np.uint8))
            boxes.append((object_id, np.array([left, top, left + width, top + height])))
    return boxes


def compute_idf1(ground_truth: list[TrackedBoxes], tracks: list[TrackedBoxes]) -> float:
    """Return the F1 score of the boxes under the best assignment of track ids to object ids."""
    match_counts: Counter[tuple[int, int]] = Counter()
    for true_boxes, tracked_boxes in zip(ground_truth, tracks, strict=True):
        for row, column in np.argwhere(_compute_ious(true_boxes, tracked_boxes) >= _MATCH_IOU):
            match_counts[true_boxes[row][0], tracked_boxes[column][0]] += 1
    if not match_counts:
        return 0.0
    # Ids are sparse, and the solver's cost follows the size of the matrix.
    rows, columns = (
        np.unique(ids, return_inverse=True)[1] for ids in np.transpose(list(match_counts))
    )
    match_matrix = np.zeros((rows.max() + 1, columns.max() + 1))
    match_matrix[rows, columns] = list(match_counts.values())
    true_positive_count = -lap.lapjv(-match_matrix, extend_cost=True)[0]
    return 2 * true_positive_count / sum(map(len, [*ground_truth, *tracks]))


def count_id_errors(
    ground_truth: list[TrackedBoxes], tracks: list[TrackedBoxes]
) -> tuple[int, int]:
    """Return how often an object changed its id (switches), and an id its object (transfers)."""
    last_track_ids = {}
    last_object_ids = {}
    switch_count = transfer_count = 0
    for true_boxes, tracked_boxes in zip(ground_truth, tracks, strict=True):
        if not (true_boxes and tracked_boxes):
            continue
        costs = 1 - _compute_ious(true_boxes, tracked_boxes)
        _, columns, _ = lap.lapjv(costs, extend_cost=True, cost_limit=1 - _MATCH_IOU)
        for (object_id, _), column in zip(true_boxes, columns, strict=True):
            if column >= 0:
                track_id = tracked_boxes[column][0]
                switch_count += last_track_ids.get(object_id, track_id) != track_id
                transfer_count += last_object_ids.get(track_id, object_id) != object_id
                last_track_ids[object_id] = track_id
                last_object_ids[track_id] = object_id
    return switch_count, transfer_count


def _compute_ious(true_boxes: TrackedBoxes, tracked_boxes: TrackedBoxes) -> np.ndarray:
    true_xyxy = np.reshape([box for _, box in true_boxes], (-1, 1, 4))
    return compute_iou(true_xyxy, np.reshape([box for _, box in tracked_boxes], (-1, 4)))


def count_unique_ids(frames: list[TrackedBoxes]) -> int:
    return len({object_id for boxes in frames for object_id, _ in boxes})
