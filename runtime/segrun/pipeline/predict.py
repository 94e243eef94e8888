"""From decoded images to results: preprocessing, the network, decoding, NMS and masks."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from segrun.backends import Session, open_session
from segrun.errors import ModelError
from segrun.masks.lazy import LazyMaskFactory
from segrun.masks.logits import check_finite
from segrun.model import Candidates, Letterbox, read_model_info
from segrun.options import Settings
from segrun.pipeline.assemble import assemble_masks
from segrun.pipeline.nms import apply_nms
from segrun.result import LowScoreDetections, Result


class Predictor:
    """A model's family joined with the backend that executes it. Many threads may call it."""

    def __init__(self, session: Session) -> None:
        self.info = read_model_info(session)
        self.device = session.device
        self.device_type = session.device_type
        self.session = session
        self.image_session = session.with_processing(
            self.info.family.describe_processing(self.info)
        )
        self._is_closed = False

    @classmethod
    def open(cls, model: Path | Session, device: str, threads: int) -> "Predictor":
        """Load `model`. Raises `OSError`, `ModelError`, `DeviceError` or `OptionError`."""
        return cls(model if isinstance(model, Session) else open_session(model, device, threads))

    @property
    def preferred_batch_size(self) -> int:
        return self.session.preferred_batch_size

    def close(self) -> None:
        """Release the device. A call in progress completes, or raises `ModelError`."""
        self._is_closed = True
        self.image_session.close()

    def find_sampled_rows(self, size: tuple[int, int], settings: Settings) -> np.ndarray | None:
        """Return the indices of the rows that determine the result of an image of `size`, or None.

        At an integer scale, bilinear resizing reads only the central one or two of each block.
        """
        letterbox = self.info.family.compute_letterbox(size, settings.imgsz, self.info)
        step, remainder = divmod(size[0], letterbox.scaled[0])
        if remainder or step < 3 or self.image_session.spec.preprocessing.interpolation != "uint8":
            return None
        return np.arange(size[0]).reshape(-1, step)[:, (step - 1) // 2 : step // 2 + 1].ravel()

    def __call__(
        self,
        images: Sequence[np.ndarray],
        settings: Settings,
        sizes: Sequence[tuple[int, int]] | None = None,
    ) -> list[Result]:
        """Return a result for each uint8 BGR image. Raises `ModelError` or `DeviceError`.

        Given each image's (height, width) in `sizes`, it may have only its `find_sampled_rows`.
        """
        if self._is_closed:
            raise ModelError("The model is closed.")
        letterboxes = [
            self.info.family.compute_letterbox(size, settings.imgsz, self.info)
            for size in sizes or [image.shape[:2] for image in images]
        ]
        results: dict[int, Result] = {}
        for indices in self._plan_batches(letterboxes):
            batch_results = self._predict_batch(
                [images[index] for index in indices],
                [letterboxes[index] for index in indices],
                settings,
            )
            results.update(zip(indices, batch_results, strict=True))
        return [results[index] for index in range(len(images))]

    def _plan_batches(self, letterboxes: list[Letterbox]) -> Iterator[list[int]]:
        """Yield the image indices of each batch. Images that pad to one canvas share a batch."""
        if not self.info.family.supports_batching:
            yield from ([index] for index in range(len(letterboxes)))
            return
        indices_by_canvas = defaultdict(list)
        for index, letterbox in enumerate(letterboxes):
            indices_by_canvas[letterbox.canvas].append(index)
        for indices in indices_by_canvas.values():
            remaining = iter(indices)
            for batch_size in self.image_session.plan_batches(len(indices)):
                yield list(islice(remaining, batch_size))

    def _predict_batch(
        self, images: list[np.ndarray], letterboxes: list[Letterbox], settings: Settings
    ) -> list[Result]:
        family = self.info.family
        optional_inputs = {"conf": settings.lowest_conf}
        if not settings.mask_margin:
            # Every pixel of a mask has its centre inside the box, so no other prototype is read.
            optional_inputs["reach"] = 0
        results = []
        factory = LazyMaskFactory(settings.mask_logit_threshold)
        start_time = time.perf_counter()
        with self.image_session.infer_images(images, letterboxes, optional_inputs) as outputs:
            network_seconds = (time.perf_counter() - start_time) / len(images)
            per_image = zip(images, letterboxes, family.split_outputs(outputs), strict=False)
            for image, letterbox, image_outputs in per_image:
                start_time = time.perf_counter()
                candidates = family.decode_outputs(image_outputs, self.info, settings.lowest_conf)
                result = self._create_result(candidates, image, letterbox, settings, factory)
                result.timings["network"] = network_seconds
                result.timings["masks"] = time.perf_counter() - start_time
                results.append(result)
        return results

    def _create_result(
        self,
        candidates: Candidates,
        image: np.ndarray,
        letterbox: Letterbox,
        settings: Settings,
        factory: LazyMaskFactory,
    ) -> Result:
        low_score_detections = None
        if settings.low_score_conf:
            low_score_detections = _select_low_score_detections(candidates, letterbox, settings)
        if settings.low_score_conf or settings.class_conf:
            candidates = candidates[_is_above_threshold(candidates, settings)]
        instances, is_truncated = select_instances(candidates, settings)
        xyxy = letterbox.boxes_to_source(instances.xyxy)
        masks = assemble_masks(
            xyxy, instances, letterbox, settings, factory, self.info.family.crops_masks
        )
        names = self.info.names
        if not names.keys() >= (class_ids := set(instances.class_id.tolist())):
            # A file without names may not even state its number of classes.
            names = {class_id: f"class{class_id}" for class_id in class_ids} | names
        result = Result(
            xyxy=xyxy,
            confidence=instances.scores.astype(np.float32),
            class_id=instances.class_id,
            masks=masks,
            names=dict(names),
            image=image,
            truncated=is_truncated or len(candidates) == self.info.max_rows,
            low_score_detections=low_score_detections,
        )
        has_pixels = [not mask.is_empty for mask in masks]
        return result if all(has_pixels) else result[np.array(has_pixels)]


def select_instances(candidates: Candidates, settings: Settings) -> tuple[Candidates, bool]:
    """Return the requested classes' instances after NMS, best first, and whether `max_det` cut any.

    Raises `ModelError` for NaN boxes or coefficients.
    """
    check_finite(candidates.xyxy)
    candidates.masks.check_finite()
    if settings.classes is not None:
        candidates = candidates[np.isin(candidates.class_id, settings.classes)]
    if settings.iou is None:
        order = np.argsort(-candidates.scores, kind="stable")
    else:
        groups = np.zeros_like(candidates.class_id) if settings.agnostic else candidates.class_id
        order = apply_nms(
            candidates.xyxy, candidates.scores, groups, settings.iou, settings.max_det + 1
        )
    return candidates[order[: settings.max_det]], len(order) > settings.max_det


def _select_low_score_detections(
    candidates: Candidates, letterbox: Letterbox, settings: Settings
) -> LowScoreDetections:
    instances, _ = select_instances(candidates, settings)
    instances = instances[~_is_above_threshold(instances, settings)]
    xyxy = letterbox.boxes_to_source(instances.xyxy)
    return LowScoreDetections(xyxy, instances.scores, instances.class_id)


def _is_above_threshold(candidates: Candidates, settings: Settings) -> np.ndarray:
    thresholds = np.full_like(candidates.scores, settings.conf)
    for class_id, conf in settings.class_conf:
        thresholds[candidates.class_id == class_id] = conf
    return candidates.scores > thresholds
