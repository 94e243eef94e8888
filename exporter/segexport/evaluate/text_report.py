"""Renders a report as text. The page reuses its table and its sentences."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import astuple, dataclass

from segexport.evaluate.comparison import VERDICTS
from segexport.evaluate.curve import Metrics
from segexport.evaluate.error_types import ERROR_TYPES
from segexport.evaluate.report import AveragePrecision, ModelReport, Report, Scores
from segexport.evaluate.thresholds import OperatingPoint
from segrun.commands import escape_control_characters, get_flag
from segrun.options import OPTIONS, Polygon, Regions
from segrun.system import quote_path

CLASS_TABLE_HEADER = [
    *("class", "instances", "mask AP", "mask AP50", "box AP", "box AP50"),
    *("conf", "precision", "recall", "F1"),
]
# A flag's items are separated by commas, with these exceptions.
_SEPARATORS = {"imgsz": "x", "sample_range": ":"}


@dataclass(frozen=True)
class Recommendation:
    """A choice of thresholds, and the flags with which segrun reproduces its metrics."""

    description: str
    flags: str


def format_report(report: Report, is_conf_given: bool) -> Iterator[str]:
    """Yield the lines that segeval prints."""
    scores = report.model.scores
    if scores:
        rows = [format_class_row(scores, name) for name in scores.ap_by_class]
        yield from align_columns([CLASS_TABLE_HEADER, *rows, *format_total_rows(report)])
    scope = " for both models" if report.reference else ""
    yield (
        f"{report.image_count} images {describe_conditions(report.model)}: "
        f"{report.ms_per_image:.1f} ms per image{scope}"
    )
    if scores and report.errors:
        if is_conf_given:
            metrics = _format_metrics(scores.thresholds.configured_threshold_metrics)
            yield f"At the --conf that you gave: {metrics}"
        errors = _format_counts(report.errors.counts, ERROR_TYPES)
        yield f"Above conf {scores.thresholds.overall.conf}: {errors}"
        for recommendation in list_recommendations(report.model):
            yield f"{recommendation.description}: {recommendation.flags}"
    if report.reference and (comparison := report.comparison):
        summary = _format_counts(comparison.review.counts, VERDICTS)
        if comparison.mean_iou is not None:
            summary += f"; mean mask IoU {comparison.mean_iou:.4f}"
        yield f"The reference ran {describe_conditions(report.reference)}"
        yield f"Against the reference, above conf {comparison.conf}: {summary}"


def describe_conditions(model: ModelReport) -> str:
    """Return a phrase such as "at size 320x320 and conf 0.001 on cpu"."""
    if not model.conditions:
        return f"from saved predictions above conf {model.conf}"
    height, width = model.conditions.imgsz
    class_entries = [f"{name}={conf}" for name, conf in model.class_conf.items()]
    conf = ",".join([str(model.conf), *class_entries])
    return f"at size {height}x{width} and conf {conf} on {model.conditions.device}"


def align_columns(rows: list[list[str]], left_aligned: Collection[int] = (0,)) -> Iterator[str]:
    """Yield a table's lines. Columns whose index is not in `left_aligned` are right-aligned."""
    rows = [[escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [
            cell.ljust(widths[index]) if index in left_aligned else cell.rjust(widths[index])
            for index, cell in enumerate(row)
        ]
        yield "  ".join(cells).rstrip()


def format_class_row(scores: Scores, name: str) -> list[str]:
    """Return a labelled class's cells under CLASS_TABLE_HEADER."""
    label_count = scores.curves[name].label_count
    return _format_row(
        name, label_count, scores.ap_by_class[name], scores.thresholds.by_class[name]
    )


def format_total_rows(report: Report) -> list[list[str]]:
    """Return the rows for all classes together: the model's, and the reference's if scored."""
    models = {"all": report.model, "all (reference)": report.reference}
    return [
        _format_row(title, scores.label_count, scores.ap, scores.thresholds.overall)
        for title, model in models.items()
        if model and (scores := model.scores)
    ]


def list_recommendations(model: ModelReport) -> list[Recommendation]:
    """Return the best threshold and, if they differ, the best per class. Empty if F1 is 0."""
    if not model.scores or not model.scores.thresholds.overall.metrics.f1:
        return []
    thresholds = model.scores.thresholds
    choices = [("Best threshold", thresholds.overall_option, thresholds.overall.metrics)]
    if thresholds.per_class_option != thresholds.overall_option:
        choices.append(
            ("Best per class", thresholds.per_class_option, thresholds.per_class_metrics)
        )
    other_flags = format_flags(model.deployment_options)
    return [
        Recommendation(
            description=f"{title} ({_format_metrics(metrics)})",
            flags=" ".join(map(quote_path, ["--conf", conf_option, *other_flags])),
        )
        for title, conf_option, metrics in choices
    ]


def format_flags(options: Mapping[str, object]) -> list[str]:
    """Convert parsed options to segrun's command-line arguments."""
    arguments = []
    for name, value in options.items():
        flag = get_flag(name, OPTIONS[name])
        if value is True:
            arguments.append(flag)
        elif isinstance(value, Polygon):
            arguments += [flag, _format_polygon(value)]
        elif isinstance(value, Regions):
            arguments += [flag, value.path]
        elif name == "ignore" and isinstance(value, tuple):
            for polygon in value:
                arguments += [flag, _format_polygon(polygon)]
        elif name == "zones" and isinstance(value, Mapping):
            for zone_name, polygon in value.items():
                arguments += [flag, f"{zone_name}={_format_polygon(polygon)}"]
        elif isinstance(value, tuple):
            arguments += [flag, _SEPARATORS.get(name, ",").join(map(str, value))]
        elif value is not False:
            arguments += [flag, str(value)]
    return arguments


def _format_polygon(polygon: Polygon) -> str:
    return ",".join(str(number).removesuffix(".0") for point in polygon for number in point)


def _format_row(
    title: str, label_count: int, ap: AveragePrecision, point: OperatingPoint
) -> list[str]:
    ap_cells = map(_format_percent, astuple(ap))
    metric_cells = map(_format_percent, astuple(point.metrics))
    return [title, str(label_count), *ap_cells, str(point.conf), *metric_cells]


def _format_percent(fraction: float) -> str:
    return f"{100 * fraction:.1f}"


def _format_metrics(metrics: Metrics) -> str:
    precision, recall, f1 = map(_format_percent, astuple(metrics))
    return f"precision {precision}, recall {recall}, F1 {f1}"


def _format_counts(counts: Mapping[str, int], verdicts: Collection[str]) -> str:
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts)
