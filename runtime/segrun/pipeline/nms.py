"""Greedy non-maximum suppression, limited by count and never by time."""

import cv2
import numpy as np

_MIN_CHUNK_SIZE = 256
_MAX_CHUNK_SIZE = 2048
# OpenCV gives any two empty boxes an IoU of 1.
_MIN_SIDE_PIXELS = 1e-6


def apply_nms(
    xyxy: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou: float, limit: int
) -> np.ndarray:
    """Return the indices of the best `limit` boxes that NMS at `iou` keeps, by descending score.

    `xyxy` is [n, 4]. Only boxes with the same integer in `groups` [n] suppress each other.
    """
    order = np.argsort(-scores, kind="stable")
    if len(order) <= 1:
        return order
    xywh = xyxy.astype(np.float64)
    xywh[:, 2:] = np.maximum(xywh[:, 2:] - xywh[:, :2], _MIN_SIDE_PIXELS)
    # Shift each group sideways, so that no two groups overlap.
    xywh[:, 0] += groups * (np.ptp(xywh[:, 0]) + xywh[:, 2].max() + 1)
    kept = order[:0]
    # Chunks let the work end at `limit`. The cost of a chunk is quadratic in its size.
    chunk_size = min(max(2 * limit, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)
    for start in range(0, len(order), chunk_size):
        indices = np.concatenate([kept, order[start : start + chunk_size]])
        ranks = np.arange(len(indices), 0, -1, dtype=np.float32)
        kept = indices[np.asarray(cv2.dnn.NMSBoxes(xywh[indices], ranks, 0, iou))]  # type: ignore[arg-type]
        if len(kept) >= limit:
            break
    return kept[:limit]
