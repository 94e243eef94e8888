"""Serializes a report for `segeval --json`. docs/evaluate.md documents the keys."""

from dataclasses import asdict

from segexport.evaluate.comparison import VERDICTS
from segexport.evaluate.curve import Metrics
from segexport.evaluate.error_types import ERROR_TYPES
from segexport.evaluate.report import AveragePrecision, ModelReport, Report, Scores
from segexport.evaluate.text_report import format_flags
from segexport.evaluate.thresholds import OperatingPoint

type JsonObject = dict[str, object]


def serialize_report(report: Report, page: str | None = None) -> JsonObject:
    """Return the report in JSON types. `page` is the path of its HTML page, if one was written."""
    document = _serialize_model(report.model) | {
        "images": report.image_count,
        "ms_per_image": report.ms_per_image,
        "unread_files": report.unsupported_file_count,
        "page": page,
    }
    if report.errors:
        counts = report.errors.counts
        document["errors"] = {name.replace(" ", "_"): counts[name] for name in ERROR_TYPES}
    if report.dataset:
        document["unlabelled_images"] = len(report.dataset.unlabelled_images)
        document["orphaned_label_files"] = len(report.dataset.orphaned_label_files)
        document["labels_without_mask"] = len(report.dataset.labels_without_mask)
    if report.reference and (comparison := report.comparison):
        document["against"] = {
            **_serialize_model(report.reference),
            **{verdict: comparison.review.counts[verdict] for verdict in VERDICTS},
            "mean_iou": comparison.mean_iou,
            "compared_above": comparison.conf,
            "images_changed": comparison.review.differing_image_count,
            "images_cut_off": comparison.truncated_image_count,
            "page": page,
        }
    return document


def _serialize_model(model: ModelReport) -> JsonObject:
    document: JsonObject = {"conf": model.conf, "class_conf": model.class_conf}
    if model.conditions:
        document |= asdict(model.conditions)
    if model.scores:
        document |= _serialize_scores(model.scores)
        document["segrun_options"] = format_flags(model.deployment_options)
    return document


def _serialize_scores(scores: Scores) -> JsonObject:
    thresholds = scores.thresholds
    per_class = _serialize_metrics(thresholds.per_class_metrics)
    return {
        **_serialize_row(scores.label_count, scores.ap, thresholds.overall),
        "classes": {
            name: _serialize_row(scores.curves[name].label_count, ap, thresholds.by_class[name])
            for name, ap in scores.ap_by_class.items()
        },
        "best_conf_option": thresholds.overall_option,
        "per_class": per_class | {"conf_option": thresholds.per_class_option},
        "as_run": _serialize_metrics(thresholds.configured_threshold_metrics),
        "classes_matched_by": scores.classes_matched_by,
        "unscored_classes": scores.unscored_classes,
        "unscored_instances": scores.unscored_instance_count,
        "labels_over_limit": scores.labels_over_limit,
    }


def _serialize_row(label_count: int, ap: AveragePrecision, point: OperatingPoint) -> JsonObject:
    metrics = _serialize_metrics(point.metrics)
    return {"instances": label_count, **asdict(ap), "best_conf": point.conf, **metrics}


def _serialize_metrics(metrics: Metrics) -> JsonObject:
    return {"precision": metrics.precision, "recall": metrics.recall, "f1": metrics.f1}
