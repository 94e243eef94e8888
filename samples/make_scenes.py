"""Draws labelled scenes of machine parts on a belt, as a YOLO dataset.

python samples/make_scenes.py OUTPUT_DIRECTORY --count 1000 --seed 1
"""

from pathlib import Path

import click
import cv2
import numpy as np

from segrun.masks.polygons import join_rings, trace_outlines

NAMES = ("washer", "nut", "bolt")
METAL_COLORS_BGR = np.array(
    [(205, 200, 195), (90, 175, 215), (215, 195, 165), (110, 150, 205), (150, 150, 150)]
)
# Parts that cross the image's edge are drawn in this border, which is then cropped.
BORDER_PIXELS = 128
MAX_OCCLUDED_FRACTION = 0.25
SHADOW_OFFSET_PIXELS = 4
# Outlines are traced at this scale, so that they follow the pixels' outer edges.
OUTLINE_SCALE = 4


def draw_belt(rng: np.random.Generator, height: int, width: int) -> np.ndarray:
    """Return a float32 BGR image of dark ribbed rubber, with noise and stains."""
    y, x = np.mgrid[:height, :width].astype(np.float32)
    ribs = np.sin((x + y * rng.uniform(-0.1, 0.1)) / rng.uniform(2, 7)) * rng.uniform(2, 8)
    stains = cv2.resize(rng.normal(0, 6, (6, 8)), (width, height), interpolation=cv2.INTER_CUBIC)
    noise = cv2.GaussianBlur(rng.normal(0, 8, (height, width)), (0, 0), 0.8)
    color = rng.uniform(40, 75) + rng.uniform(-10, 10, 3)
    return ((ribs + stains + noise)[..., None] + color).astype(np.float32)


def generate_part(rng: np.random.Generator, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return a part at a random angle as two square maps, in pixels.

    The first is the signed distance to its outline, positive inside. The second is its height.
    """
    radius = rng.uniform(50, 95) if name == "bolt" else rng.uniform(22, 46)
    half_size = int(radius * 1.3)
    angle = rng.uniform(0, 2 * np.pi)
    y, x = np.mgrid[-half_size:half_size, -half_size:half_size].astype(np.float32)
    # Coordinates along and across the part's axis.
    u = x * np.cos(angle) + y * np.sin(angle)
    v = y * np.cos(angle) - x * np.sin(angle)
    center_distance = np.hypot(u, v)
    if name == "washer":
        hole_radius = radius * rng.uniform(0.38, 0.58)
        distance = np.minimum(radius - center_distance, center_distance - hole_radius)
        return distance, distance.clip(0, 2)
    if name == "nut":
        hole_radius = radius * rng.uniform(0.4, 0.5)
        hexagon_norm = np.maximum(abs(v), abs(v) / 2 + abs(u) * 0.866)
        distance = np.minimum(radius * 0.87 - hexagon_norm, center_distance - hole_radius)
        chamfer_height = (radius - center_distance) * 0.7 + 1
        return distance, np.minimum(distance * 1.2, chamfer_height).clip(0, 6)
    shank_radius = rng.uniform(8, 13)
    thread_start = radius * rng.uniform(-0.6, 0)
    thread = np.where(u > thread_start, np.sin(u * 1.1 + v * 0.2), 0)
    shank_distance = np.minimum(shank_radius + 0.7 * thread - abs(v), radius - abs(u))
    head_distance = np.minimum(
        shank_radius * 1.8 - abs(v), shank_radius * 0.7 - abs(u + radius - shank_radius * 0.7)
    )
    shank_height = np.sqrt((shank_radius**2 - v**2).clip(0)) * 0.8 + thread * 0.8
    head_height = np.minimum(
        head_distance * 2, shank_radius * 1.6 - (abs(v) - shank_radius * 0.8).clip(0) * 0.7
    )
    height_map = np.where(head_distance > 0, head_height, shank_height)
    return np.maximum(shank_distance, head_distance), height_map


def render_part(
    rng: np.random.Generator,
    target: np.ndarray,
    distance: np.ndarray,
    height_map: np.ndarray,
    light_angle: float,
) -> None:
    """Draw a part from `generate_part`, and its shadow, into `target` of the same size."""
    alpha = (distance + 0.5).clip(0, 1)
    slope_y, slope_x = np.gradient(cv2.GaussianBlur(height_map.astype(np.float32), (0, 0), 0.7))
    highlight = np.tanh(slope_x * np.cos(light_angle) + slope_y * np.sin(light_angle))
    brightness = rng.uniform(0.7, 0.95) + 0.35 * highlight + rng.normal(0, 0.025, distance.shape)
    color = brightness[..., None] * METAL_COLORS_BGR[rng.integers(len(METAL_COLORS_BGR))]
    shadow_offset = (
        round(SHADOW_OFFSET_PIXELS * np.sin(light_angle)),
        round(SHADOW_OFFSET_PIXELS * np.cos(light_angle)),
    )
    shadow = cv2.GaussianBlur(np.roll(alpha, shadow_offset, (0, 1)), (0, 0), 2.5)
    target *= 1 - 0.6 * shadow[..., None]
    target += (color - target) * alpha[..., None]


def draw_scene(
    rng: np.random.Generator, height: int = 480, width: int = 640
) -> tuple[np.ndarray, list[tuple[int, np.ndarray]]]:
    """Return a uint8 BGR image, and each part's class id and bool mask of visible pixels."""
    background = draw_belt(rng, height, width)
    image = cv2.copyMakeBorder(background, *[BORDER_PIXELS] * 4, cv2.BORDER_REFLECT)
    index_map = np.full(image.shape[:2], -1, np.int16)
    light_angle = rng.uniform(0, 2 * np.pi)
    class_ids = []
    areas = []
    attempt_count = round(rng.integers(6, 16) * height * width / (480 * 640))
    for _ in range(attempt_count):
        class_id = int(rng.integers(len(NAMES)))
        distance, height_map = generate_part(rng, NAMES[class_id])
        size = len(distance)
        top = rng.integers(10, height - 10) + BORDER_PIXELS - size // 2
        left = rng.integers(10, width - 10) + BORDER_PIXELS - size // 2
        window = np.s_[top : top + size, left : left + size]
        mask = distance > 0
        occluded_areas = np.bincount(index_map[window][mask] + 1, minlength=len(areas) + 1)[1:]
        if (occluded_areas > MAX_OCCLUDED_FRACTION * np.array(areas)).any():
            continue
        render_part(rng, image[window], distance, height_map, light_angle)
        index_map[window][mask] = len(class_ids)
        class_ids.append(class_id)
        areas.append(mask.sum())
    crop = np.s_[BORDER_PIXELS:-BORDER_PIXELS, BORDER_PIXELS:-BORDER_PIXELS]
    parts = [(class_id, index_map[crop] == index) for index, class_id in enumerate(class_ids)]
    visible_parts = [(class_id, mask) for class_id, mask in parts if mask.any()]
    return image[crop].clip(0, 255).astype(np.uint8), visible_parts


def format_label_line(class_id: int, mask: np.ndarray) -> str:
    """Return a line of a YOLO label file: the class id and a normalized polygon."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    cropped = mask[top : top + height, left : left + width]
    enlarged = cropped.repeat(OUTLINE_SCALE, axis=0).repeat(OUTLINE_SCALE, axis=1)
    outline = join_rings(trace_outlines(enlarged, exact=False))
    points = ((outline + 0.5) / OUTLINE_SCALE + (left, top)) / mask.shape[::-1]
    return " ".join([str(class_id), *(f"{value:.5f}" for value in points.ravel())])


def write_dataset(directory: Path, count: int, seed: int) -> Path:
    """Return the data.yaml. Its train and val entries are equal, so evaluate on another seed."""
    rng = np.random.default_rng(seed)
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, parts = draw_scene(rng)
        (directory / f"images/{index:05}.jpg").write_bytes(cv2.imencode(".jpg", image)[1].tobytes())
        lines = [format_label_line(class_id, mask) + "\n" for class_id, mask in parts]
        (directory / f"labels/{index:05}.txt").write_text("".join(lines))
    yaml_path = directory / "data.yaml"
    yaml_path.write_text(f"train: images\nval: images\nnames: [{', '.join(NAMES)}]\n")
    return yaml_path


@click.command(help="Draw labelled scenes of washers, nuts and bolts into OUTPUT_DIRECTORY.")
@click.argument("output_directory", type=Path)
@click.option("--count", default=100, show_default=True)
@click.option("--seed", default=0, show_default=True)
def main(output_directory: Path, count: int, seed: int) -> None:
    click.echo(write_dataset(output_directory, count, seed))


if __name__ == "__main__":
    main()
