"""Converts HDR video frames (ITU-R BT.2100 PQ and HLG) to SDR with BT.709 primaries.

FFmpeg's scaler can do this too, but takes seconds to build its lookup table.
"""

from functools import cache

import cv2
import numpy as np

# Transfer characteristics and color primaries, as numbered by ITU-T H.273.
_TRANSFER_PQ = 16
_TRANSFER_HLG = 18
HDR_TRANSFERS = (_TRANSFER_PQ, _TRANSFER_HLG)
_PRIMARIES_BT709 = 1

_SDR_WHITE_NITS = 203  # ITU-R BT.2408.
_SDR_GAMMA = 2.4
_PQ_PEAK_NITS = 10_000
_HLG_PEAK_NITS = 1000
_HLG_SYSTEM_GAMMA = 1.2
# Light up to this fraction of SDR white is unchanged. Brighter light is compressed, not clipped.
_KNEE = 0.7
_LINEAR_WHITE = np.iinfo(np.uint16).max
_STRIP_ROWS = 32
# ITU-R BT.2407, for linear light, with rows and columns in BGR order.
_BT2020_TO_BT709 = np.array(
    [[1.1187, -0.1006, -0.0182], [-0.0083, 1.1329, -0.1246], [-0.0728, -0.5876, 1.6605]]
)


def tone_map_image(image: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Return the SDR version of a uint8 BGR [height, width, 3] HDR signal, in the same shape.

    `transfer` is one of `HDR_TRANSFERS`. `primaries` other than BT.709 are taken as BT.2020.
    """
    result = np.empty(image.shape, np.uint8)
    # In strips, so that the intermediate arrays stay in the CPU cache.
    for top in range(0, len(image), _STRIP_ROWS):
        rows = slice(top, top + _STRIP_ROWS)
        linear: np.ndarray = cv2.LUT(image[rows], _build_linear_table(transfer))
        if primaries != _PRIMARIES_BT709:
            linear = cv2.transform(linear, _BT2020_TO_BT709)
        _build_gamma_table().take(linear, out=result[rows], mode="clip")
    return result


@cache
def _build_linear_table(transfer: int) -> np.ndarray:
    """Return the uint16 [256] table from the HDR signal to tone-mapped linear light."""
    signal = np.linspace(0, 1, 256)
    nits = _decode_pq(signal) if transfer == _TRANSFER_PQ else _decode_hlg(signal)
    linear = nits / _SDR_WHITE_NITS
    excess = np.maximum(linear - _KNEE, 0)
    compressed = np.minimum(linear, _KNEE) + excess / (1 + excess / (1 - _KNEE))
    table: np.ndarray = np.rint(compressed * _LINEAR_WHITE).astype(np.uint16)
    return table


@cache
def _build_gamma_table() -> np.ndarray:
    """Return the uint8 [65536] table from linear light to the SDR signal."""
    linear = np.linspace(0, 1, _LINEAR_WHITE + 1)
    return np.rint(255 * linear ** (1 / _SDR_GAMMA)).astype(np.uint8)


def _decode_pq(signal: np.ndarray) -> np.ndarray:
    """Apply the PQ transfer function, with the constants as BT.2100 names them. Returns nits."""
    m1, m2 = 2610 / 16384, 2523 / 32
    c1, c2, c3 = 3424 / 4096, 2413 / 128, 2392 / 128
    power = signal ** (1 / m2)
    nits: np.ndarray = _PQ_PEAK_NITS * (np.maximum(power - c1, 0) / (c2 - c3 * power)) ** (1 / m1)
    return nits


def _decode_hlg(signal: np.ndarray) -> np.ndarray:
    """Apply the HLG transfer function to each channel, for a 1000-nit display. Returns nits."""
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    scene_light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - c) / a) + b) / 12)
    nits: np.ndarray = _HLG_PEAK_NITS * scene_light**_HLG_SYSTEM_GAMMA
    return nits
