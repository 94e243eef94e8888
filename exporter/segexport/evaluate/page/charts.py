"""Converts threshold curves to the line charts of the page."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from segexport.evaluate.curve import SCORE_THRESHOLDS, ThresholdCurve, sum_curves

_LINE_COLORS = ("currentColor", "#3b82f6", "#e8710a", "#1a9e5c", "#be50dc", "#eb3c46", "#12a5b8")
_MAX_CHARTED_CLASSES = len(_LINE_COLORS) - 1


@dataclass(frozen=True)
class Line:
    """`points` is the attribute of an SVG polyline, with both coordinates from 0 to 1."""

    name: str
    color: str
    points: str


@dataclass(frozen=True)
class Chart:
    """`best_conf` is the x coordinate of a vertical marker, if any."""

    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    best_conf: float | None = None
    note: str = ""


def build_charts(
    curves: dict[str, ThresholdCurve], min_conf: float, best_conf: float | None
) -> list[Chart]:
    """Return the metrics by threshold from `min_conf` upward, and precision by recall."""
    total_curve = sum_curves(curves.values())
    return [
        _build_threshold_chart(total_curve, min_conf, best_conf),
        _build_precision_recall_chart(total_curve, curves),
    ]


def _build_threshold_chart(
    curve: ThresholdCurve, min_conf: float, best_conf: float | None
) -> Chart:
    is_measured = min_conf <= SCORE_THRESHOLDS
    # Precision is undefined where there are no predictions.
    has_precision = is_measured & (curve.prediction_counts > 0)
    series = [
        ("F1", curve.f1, is_measured),
        ("precision", curve.precision, has_precision),
        ("recall", curve.recall, is_measured),
    ]
    lines = [
        Line(name, color, _format_points(SCORE_THRESHOLDS[is_shown], values[is_shown]))
        for (name, values, is_shown), color in zip(series, _LINE_COLORS, strict=False)
    ]
    return Chart(
        "Precision, recall and F1 by threshold", "threshold (--conf)", "", lines, best_conf
    )


def _build_precision_recall_chart(
    total_curve: ThresholdCurve, curves: dict[str, ThresholdCurve]
) -> Chart:
    names = [name for name, curve in curves.items() if curve.label_count]
    names.sort(key=lambda name: (-curves[name].label_count, name))
    series = [("all classes", total_curve), *((name, curves[name]) for name in names)]
    lines = []
    for (name, curve), color in zip(series, _LINE_COLORS, strict=False):
        has_precision = curve.prediction_counts > 0
        points = _format_points(curve.recall[has_precision], curve.precision[has_precision])
        lines.append(Line(name, color, points))
    note = ""
    if len(names) > _MAX_CHARTED_CLASSES:
        note = f"Shows the {_MAX_CHARTED_CLASSES} of {len(names)} classes with the most labels."
    return Chart("Precision by recall", "recall", "precision", lines, note=note)


def _format_points(xs: NDArray[np.float64], ys: NDArray[np.float64]) -> str:
    points = list(dict.fromkeys(f"{x:.3f},{y:.3f}" for x, y in zip(xs, ys, strict=True)))
    # The first point is repeated, so that a single point is drawn as a dot.
    return " ".join(points[:1] + points)
