"""Measures a tiled model at its best thresholds, by running it again.

Which detections of adjacent tiles merge depends on the threshold. So, unlike without tiles,
filtering the instances of a lower threshold does not give those of a higher one.
"""

from dataclasses import replace
from functools import cache

from segexport.evaluate.curve import sum_curves
from segexport.evaluate.evaluation_run import EvaluationRun
from segexport.evaluate.report import ModelReport
from segexport.evaluate.scoring import Scorer
from segrun.commands import show_progress
from segrun.sources import Input


def measure_tiled_thresholds(
    run: EvaluationRun, report: ModelReport, inputs: list[Input]
) -> tuple[ModelReport, Scorer]:
    """Return `report` with the deployed model's metrics, and the scorer of its overall threshold.

    `run` must have labels. AP and the curves stay those of `run`.
    """
    assert report.scores is not None

    @cache
    def score_threshold(conf_option: str) -> Scorer:
        options = report.deployment_options | {"conf": conf_option}
        deployed = EvaluationRun(run.model, options, run.dataset, uses_validation_defaults=False)
        for _ in show_progress(deployed.stream_results(inputs), len(inputs)):
            pass
        assert deployed.scorer is not None
        return deployed.scorer

    estimates = report.scores.thresholds
    scorer = score_threshold(estimates.overall_option)
    overall_curve = sum_curves(scorer.matches.compute_curves().values())
    class_curves = score_threshold(estimates.per_class_option).matches.compute_curves()
    # Index 0 of a curve counts every prediction of its run.
    thresholds = replace(
        estimates,
        overall=replace(estimates.overall, metrics=overall_curve.get_metrics(0)),
        by_class={
            name: replace(point, metrics=class_curves[name].get_metrics(0))
            for name, point in estimates.by_class.items()
            if name in class_curves
        },
        per_class_metrics=sum_curves(class_curves.values()).get_metrics(0),
    )
    unscored_count = scorer.count_unscored_predictions(estimates.overall.conf)
    scores = replace(report.scores, thresholds=thresholds, unscored_instance_count=unscored_count)
    return replace(report, scores=scores), scorer
