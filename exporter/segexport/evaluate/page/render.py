"""Fills the page's Jinja templates."""

from base64 import b64encode
from pathlib import Path

from segexport.evaluate.comparison import VERDICTS
from segexport.evaluate.error_types import ERROR_TYPES
from segexport.evaluate.page.captions import build_captions
from segexport.evaluate.page.charts import build_charts
from segexport.evaluate.page.confusion import build_confusion_matrix
from segexport.evaluate.report import Report, Scores
from segexport.evaluate.review import BGR_BY_VERDICT
from segexport.evaluate.text_report import (
    CLASS_TABLE_HEADER,
    describe_conditions,
    format_class_row,
    format_total_rows,
    list_recommendations,
)
from segrun.system import atomic_write, import_optional, remove_credentials

_WEAKEST_CLASS_COUNT = 10


def write_page(
    path: Path, report: Report, model_path: str, reference_path: str | None, warnings: list[str]
) -> None:
    """Write the page atomically. Raises OSError."""
    jinja2 = import_optional("jinja2", "eval")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("segexport.evaluate"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(base64=_encode_base64, verdict_color=_get_css_color)
    environment.globals.update(
        ERROR_TYPES=ERROR_TYPES,
        VERDICTS=VERDICTS,
        CLASS_TABLE_HEADER=CLASS_TABLE_HEADER,
        WEAKEST_CLASS_COUNT=_WEAKEST_CLASS_COUNT,
        build_captions=build_captions,
        build_charts=build_charts,
        build_confusion_matrix=build_confusion_matrix,
        describe_conditions=describe_conditions,
    )
    model_path = remove_credentials(model_path)
    reference_path = reference_path and remove_credentials(reference_path)
    scores = report.model.scores
    html = environment.get_template("page.html").render(
        title=" against ".join(Path(name).name for name in (model_path, reference_path) if name),
        model_path=model_path,
        reference_path=reference_path,
        report=report,
        warnings=warnings,
        verdict=_describe_verdict(report),
        class_rows=_rank_classes(scores) if scores else [],
        total_rows=format_total_rows(report),
        recommendations=list_recommendations(report.model),
    )
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(html, "utf-8", "backslashreplace")


def _describe_verdict(report: Report) -> str:
    """Return the page's first sentence: the mask AP and, of two models, which is better."""
    scores = report.model.scores
    if not scores:
        return "Without labels, neither model can be called better. Give --data to score both."
    ap_points = 100 * scores.ap.mask_ap
    if not (report.reference and report.reference.scores):
        return f"Mask AP is {ap_points:.1f}, on {scores.label_count} labels."
    reference_points = 100 * report.reference.scores.ap.mask_ap
    values = (
        f"mask AP is {ap_points:.1f} for the model and {reference_points:.1f} for the reference"
    )
    if scores.ap_by_class.keys() != report.reference.scores.ap_by_class.keys():
        return f"The two are scored on different classes, so they cannot be ranked: {values}."
    if round(ap_points, 1) == round(reference_points, 1):
        return f"The two score the same: {values}."
    return f"The {'model' if ap_points > reference_points else 'reference'} is better: {values}."


def _rank_classes(scores: Scores) -> list[list[str]]:
    """Return the table's rows by ascending mask AP. Of equal ones, more labels come first."""
    names = sorted(
        scores.ap_by_class,
        key=lambda name: (scores.ap_by_class[name].mask_ap, -scores.curves[name].label_count),
    )
    return [format_class_row(scores, name) for name in names]


def _encode_base64(content: bytes) -> str:
    return b64encode(content).decode()


def _get_css_color(verdict: str) -> str:
    blue, green, red = BGR_BY_VERDICT[verdict]
    return f"rgb({red} {green} {blue})"
