"""Reduces class-pair counts to a confusion matrix that fits the page."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from segexport.evaluate.review import ClassPair

_MAX_CLASSES = 20


@dataclass(frozen=True)
class Cell:
    """`is_agreement` says that in most of the `count` pairs the two classes are equal."""

    count: int
    row_fraction: float
    is_agreement: bool


@dataclass(frozen=True)
class ConfusionMatrix:
    """Square `rows`. The first `class_count` titles are classes, and the others are aggregates."""

    titles: list[str]
    class_count: int
    rows: list[list[Cell]]


def build_confusion_matrix(confusion: Counter[ClassPair]) -> ConfusionMatrix:
    """Return a matrix of up to 20 classes, then "N others" if there are more, then "nothing"."""
    names, omitted_count = _select_classes(confusion)
    titles = list(names)
    if omitted_count:
        titles.append(f"{omitted_count} others")
    titles.append("nothing")
    indices: dict[str | None, int] = {name: index for index, name in enumerate(names)}
    indices[None] = len(titles) - 1
    others_index = len(names)

    counts = np.zeros((len(titles), len(titles)), int)
    agreement_counts = np.zeros_like(counts)
    for (reference_name, model_name), count in confusion.items():
        index = indices.get(reference_name, others_index), indices.get(model_name, others_index)
        counts[index] += count
        if reference_name == model_name:
            agreement_counts[index] += count
    rows = [
        [
            Cell(count, count / max(sum(row), 1), 2 * agreement_count > count)
            for count, agreement_count in zip(row, agreement_row, strict=True)
        ]
        for row, agreement_row in zip(counts.tolist(), agreement_counts.tolist(), strict=True)
    ]
    return ConfusionMatrix(titles, len(names), rows)


def _select_classes(confusion: Counter[ClassPair]) -> tuple[list[str], int]:
    """Return the most frequent and the most confused classes, and the number of other classes."""
    frequencies: Counter[str] = Counter()
    confusion_counts: Counter[str] = Counter()
    for pair, count in confusion.items():
        is_confusion = None not in pair and pair[0] != pair[1]
        for name in filter(None, pair):
            frequencies[name] += count
            if is_confusion:
                confusion_counts[name] += count
    ranking = [
        *frequencies.most_common(_MAX_CLASSES // 2),
        *confusion_counts.most_common(),
        *frequencies.most_common(),
    ]
    names = list(dict.fromkeys(name for name, _ in ranking))[:_MAX_CLASSES]
    return sorted(names, key=str.casefold), len(frequencies) - len(names)
