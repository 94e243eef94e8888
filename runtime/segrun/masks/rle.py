"""COCO's run-length encoding, to and from runs."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from segrun.errors import InputError
from segrun.masks import runs as run_ops
from segrun.options import MAX_PIXELS

# A count is written as a signed number, five bits to a character, lowest bits first.
_BITS_PER_CHARACTER = 5
_MAX_CHARACTERS_PER_COUNT = 7
_VALUE_MASK = 0x1F
_SIGN_BIT = 0x10
_CONTINUATION_BIT = 0x20
_ASCII_OFFSET = 48
_SHIFTS = np.arange(np.uint64().nbytes) * _BITS_PER_CHARACTER
# Nearly all counts are differences between neighbouring columns, which are smaller than this.
_MAX_TABULATED_COUNT = 2048
# Every column takes a run, so a few characters could otherwise request gigabytes.
_MAX_COLUMNS = 1 << 20
# No count is written with this character.
_SEPARATOR = " "


def encode_masks(masks: Sequence[np.ndarray], height: int, width: int) -> list[str]:
    """Return the compressed counts of each mask's runs, in an image of `height` x `width` pixels.

    NumPy's cost per call exceeds the work on one mask, so all are encoded as one sequence.
    """
    if not masks:
        return []
    # An empty run after the last pixel ends each mask, and gives its last count of background.
    terminator = np.array([[width], [0], [0]], np.int32)
    runs = np.concatenate([part for runs in masks for part in (runs, terminator)], 1)
    bounds = run_ops.compute_bounds(runs, (0, 0, width, height))[:-1]
    counts = bounds[1:] - bounds[:-1]
    [ends] = (counts[1::2] == 0).nonzero()
    ends = 2 * ends + 2
    counts[ends[:-1]] += height * width
    counts, ends = _join_touching_runs(counts, ends)

    # From a mask's fourth count on, each is stored as its difference from the one two before it.
    differences = counts.copy()
    differences[2:] -= counts[:-2]
    first_indices = np.minimum(np.add.outer([0, *ends[:-1].tolist()], (0, 1, 2)), len(counts) - 1)
    differences[first_indices] = counts[first_indices]
    codes = _look_up_codes(differences)
    codes[ends - 2] *= counts[ends - 2] != 0  # A mask that ends in foreground has no such count.
    codes[ends - 1] = ord(_SEPARATOR)
    return codes.tobytes().translate(None, b"\0").decode("ascii").split()


def _join_touching_runs(counts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove the empty gaps between two runs of one mask. Each mask's counts stop at `ends`."""
    is_empty_gap = counts[::2] == 0
    is_empty_gap[ends // 2 - 1] = is_empty_gap[ends[:-1] // 2] = is_empty_gap[0] = False
    if not is_empty_gap.any():
        return counts, ends
    [indices] = (~is_empty_gap).repeat(2).nonzero()
    return np.add.reduceat(counts, indices), indices.searchsorted(ends)


def _look_up_codes(counts: np.ndarray) -> np.ndarray:
    """As `_encode_counts`, but faster for small counts."""
    table_indices = counts + _MAX_TABULATED_COUNT
    codes: np.ndarray = _build_code_table().take(table_indices, mode="clip")
    # As unsigned numbers, negative indices are out of range too.
    [large_indices] = (table_indices.view(np.uint64) >= 2 * _MAX_TABULATED_COUNT).nonzero()
    codes[large_indices] = _encode_counts(counts[large_indices])
    return codes


def _encode_counts(counts: np.ndarray) -> np.ndarray:
    """Return a uint64 per count, whose bytes are its characters and then zeros."""
    remainders = counts[:, None] >> _SHIFTS
    continues = (remainders + _SIGN_BIT) >> _BITS_PER_CHARACTER != 0
    characters = (remainders & _VALUE_MASK) + continues * _CONTINUATION_BIT + _ASCII_OFFSET
    characters[:, 1:] *= continues[:, :-1]
    return np.asarray(characters, np.uint8).view(np.uint64).ravel()


@cache
def _build_code_table() -> np.ndarray:
    return _encode_counts(np.arange(-_MAX_TABULATED_COUNT, _MAX_TABULATED_COUNT))


def decode(encoded: Mapping[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the runs of an RLE, and its (height, width). Raises `InputError` if it is invalid."""
    if not isinstance(encoded, Mapping) or not {"size", "counts"} <= encoded.keys():
        raise InputError('An RLE must be a dict with "size" and "counts".')
    size = encoded["size"]
    counts = encoded["counts"]
    if not _is_count_list(size) or len(size) != 2 or int(size[0]) * int(size[1]) > MAX_PIXELS:
        raise InputError(
            f"An RLE's size must be [height, width], of at most {MAX_PIXELS:,} pixels."
        )
    height, width = map(int, size)
    if isinstance(counts, str | bytes):
        lengths = _decompress_counts(counts)
    elif _is_count_list(counts):
        lengths = np.array(counts, np.int64)
    else:
        raise InputError("An RLE's counts must be text, or a list of numbers of pixels.")
    area = height * width
    if not area or ((lengths < 0) | (lengths > area)).any() or lengths.sum() != area:
        raise InputError(f"The RLE's counts do not add up to an image of {width}x{height}.")
    return _convert_to_runs(lengths, height), (height, width)


def _is_count_list(values: Any) -> bool:
    """Return whether `values` is a list of integers from 0 to `MAX_PIXELS`."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    return isinstance(values, list | tuple) and all(
        isinstance(value, int | float | np.integer)
        and 0 <= value <= MAX_PIXELS
        and value == int(value)
        for value in values
    )


def _decompress_counts(text: str | bytes) -> np.ndarray:
    """Return the lengths of the alternating runs of background and foreground pixels."""
    data = text.encode(errors="surrogatepass") if isinstance(text, str) else text
    characters = np.frombuffer(data, np.uint8).astype(np.int64) - _ASCII_OFFSET
    if not len(characters):
        return characters
    if characters.min() < 0 or characters.max() >= 2 * _CONTINUATION_BIT:
        raise InputError("The RLE's counts hold a character that COCO's encoding does not use.")
    last_indices = np.flatnonzero((characters & _CONTINUATION_BIT) == 0)
    character_counts = np.diff(last_indices, prepend=-1)
    if characters[-1] & _CONTINUATION_BIT or character_counts.max() > _MAX_CHARACTERS_PER_COUNT:
        raise InputError("The RLE's counts are truncated or damaged.")
    first_indices = last_indices - character_counts + 1
    positions = np.arange(len(characters)) - np.repeat(first_indices, character_counts)
    digits = characters & _VALUE_MASK
    digits[last_indices] -= (digits[last_indices] & _SIGN_BIT) * 2
    lengths = np.add.reduceat(digits << (_BITS_PER_CHARACTER * positions), first_indices)
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths


def _convert_to_runs(lengths: np.ndarray, height: int) -> np.ndarray:
    bounds = lengths.cumsum()
    ends = bounds[1::2]
    starts = bounds[::2][: len(ends)]
    # A run that wraps around is split into one run per column.
    column_counts = np.maximum((ends - 1) // height - starts // height + 1, 0)
    if column_counts.sum() > len(column_counts) + _MAX_COLUMNS:
        raise InputError(f"The RLE's mask is over the limit of {_MAX_COLUMNS:,} pixels wide.")
    run_indices = np.repeat(np.arange(len(starts)), column_counts)
    first_indices = (column_counts.cumsum() - column_counts)[run_indices]
    columns = starts[run_indices] // height + np.arange(len(run_indices)) - first_indices
    tops = (starts[run_indices] - columns * height).clip(0, height)
    bottoms = (ends[run_indices] - columns * height).clip(0, height)
    return run_ops.pack_runs(columns, tops, bottoms)
