"""Selects the score thresholds with the best F1, overall and per class."""

from dataclasses import dataclass, field

from segexport.evaluate.curve import SCORE_THRESHOLDS, Metrics, ThresholdCurve, sum_curves

MIN_LABELS_PER_CLASS = 10
"""With fewer labels, a class's own best threshold is mostly noise, so it uses the overall one."""


@dataclass(frozen=True)
class ScoreFloor:
    """The thresholds with which the predictions were made. Nothing is known below them."""

    conf: float
    by_class_id: dict[int, float] = field(default_factory=dict)

    @property
    def minimum(self) -> float:
        return min([self.conf, *self.by_class_id.values()])


@dataclass(frozen=True)
class OperatingPoint:
    """A score threshold, and the metrics that it gives."""

    conf: float
    metrics: Metrics


@dataclass(frozen=True)
class Thresholds:
    """The best thresholds. Each `*_option` is a value for `--conf`."""

    overall: OperatingPoint
    overall_option: str
    by_class: dict[str, OperatingPoint]
    per_class_option: str
    per_class_metrics: Metrics
    """Over all classes, each at its own threshold."""
    configured_threshold_metrics: Metrics
    """At the thresholds with which the predictions were made."""


def select_thresholds(
    curves: dict[str, ThresholdCurve],
    scored_names: dict[int, str],
    model_names: dict[int, str],
    floor: ScoreFloor,
) -> Thresholds:
    """Maximize F1 over `curves`, whose keys are the values of `scored_names`.

    Both maps of names are keyed by the model's class ids. No threshold is below `floor`.
    """
    total_curve = sum_curves(curves.values())
    overall_index = total_curve.find_best_index(floor.minimum)
    floors_by_id = {
        class_id: floor.by_class_id.get(class_id, floor.conf)
        for class_id in model_names | scored_names
    }
    floors_by_name = dict.fromkeys(curves, floor.conf)
    floors_by_name |= {name: floors_by_id[class_id] for class_id, name in scored_names.items()}
    # `--conf` cannot refer to the classes of a file that has no metadata.
    addressable_names = {name for class_id, name in scored_names.items() if class_id in model_names}
    indices = dict.fromkeys(curves, overall_index)
    for name, curve in curves.items():
        has_evidence = curve.label_count >= MIN_LABELS_PER_CLASS and curve.correct_counts.any()
        if has_evidence and name in addressable_names:
            indices[name] = curve.find_best_index(floors_by_name[name])

    def format_option(indices_by_name: dict[str, int]) -> str:
        default_conf = _get_conf(overall_index, floor.conf)
        entries = [str(default_conf)]
        for class_id, class_floor in floors_by_id.items():
            index = indices_by_name.get(scored_names.get(class_id, ""), overall_index)
            conf = _get_conf(index, class_floor)
            if conf != default_conf:
                entries.append(f"{_get_class_key(class_id, model_names)}={conf}")
        return ",".join(entries)

    per_class_curve = sum_curves(curves[name].fix_threshold(i) for name, i in indices.items())
    return Thresholds(
        overall=OperatingPoint(
            _get_conf(overall_index, floor.minimum), total_curve.get_metrics(overall_index)
        ),
        overall_option=format_option({}),
        by_class={
            name: OperatingPoint(
                _get_conf(index, floors_by_name[name]), curves[name].get_metrics(index)
            )
            for name, index in indices.items()
        },
        per_class_option=format_option(indices),
        per_class_metrics=per_class_curve.get_metrics(0),
        configured_threshold_metrics=total_curve.get_metrics(0),
    )


def _get_conf(index: int, min_conf: float) -> float:
    return max(float(SCORE_THRESHOLDS[index]), min_conf)


def _get_class_key(class_id: int, names: dict[int, str]) -> str:
    """Return the class's name or, if `--conf` would parse that ambiguously, its id."""
    name = names.get(class_id, "")
    is_parsable = name and name == name.strip() and "," not in name
    is_unique = list(names.values()).count(name) == 1
    return name if is_parsable and is_unique else str(class_id)
