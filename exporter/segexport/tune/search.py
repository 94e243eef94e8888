"""Times and scores candidates, and prunes those that cannot be the fastest within the budget."""

import logging
import math
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from enum import Enum

from segexport.errors import ExportError
from segexport.evaluate.evaluation_run import EvaluationRun
from segexport.evaluate.matching import COCO_MAX_PER_CLASS, MatchAccumulator
from segexport.evaluate.report import ModelReport
from segexport.evaluate.scoring import VALIDATION_MAX_DET
from segexport.labels import Dataset
from segexport.tune.ap_loss import ApLoss, measure_ap_loss
from segexport.tune.backend_configs import BackendConfig
from segexport.tune.split import MIN_SCORED_IMAGES
from segrun import SegrunError
from segrun.commands import show_progress
from segrun.model import round_up
from segrun.sources import DecodeOptions, load_image

log = logging.getLogger(__name__)

_SIZE_FRACTIONS = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)
_TIMED_IMAGE_COUNT = 12
_INITIAL_ROUND_COUNT = 2
_FINAL_ROUND_COUNT = 5
_FINALIST_COUNT = 3
# Timings vary by this ratio, so a smaller gain does not justify any loss of AP.
_TIMING_NOISE_RATIO = 1.05
# A backend whose latency exceeds this multiple of the baseline's is not scored.
_MAX_SCORED_SLOWDOWN = 3
# Beyond this multiple, even in the warm-up round, its timing is aborted.
_MAX_WARMUP_SLOWDOWN = 30
_MIN_IMAGES_BEFORE_ABORT = 2
# Thread pools spin for a while after their last job, which would slow the next candidate.
_SPIN_DOWN_SECONDS = 0.05


class Verdict(Enum):
    """A candidate's outcome. The values are the report's text."""

    WITHIN_BUDGET = "within budget"
    OVER_BUDGET = "over budget"
    INCONCLUSIVE = "too close to tell"
    NOT_SCORED = "too slow to be worth scoring"


@dataclass(eq=False)
class Candidate:
    """A backend at an input size (height, width).

    `speedup` is relative to the baseline, and `loss` is from the first `scored_image_count`
    images. `report` is set if the candidate is within the budget.
    """

    backend: BackendConfig
    imgsz: tuple[int, int]
    speedup: float = 1.0
    verdict: Verdict = Verdict.NOT_SCORED
    loss: ApLoss | None = None
    scored_image_count: int = 0
    report: ModelReport | None = None

    def __str__(self) -> str:
        height, width = self.imgsz
        return f"{self.backend.precision.upper()} on {self.backend.device} at {height}x{width}"


class Search:
    """Measures every loss and speedup against `backend` at its own size. `budget` is AP points.

    The constructor scores that baseline, and raises ExportError if its AP is within `budget` of 0.
    """

    def __init__(self, backend: BackendConfig, dataset: Dataset, budget: float) -> None:
        self.dataset = dataset
        self.budget = budget
        decode_options = DecodeOptions(channels=backend.model.info.channels)
        timed_samples = dataset.samples[:_TIMED_IMAGE_COUNT]
        self.timed_images = [load_image(sample.path, decode_options) for sample in timed_samples]
        # Labels beyond COCO's limit would count as missed for every candidate, and hide a loss.
        max_label_count = max(len(sample.labels) for sample in dataset.samples)
        self._max_det = None
        if max_label_count > COCO_MAX_PER_CLASS:
            self._max_det = max(VALIDATION_MAX_DET, 2 * max_label_count)

        self.baseline = Candidate(backend, backend.model.imgsz)
        self.candidates = [self.baseline]
        self._baseline_matches = MatchAccumulator()
        self._measure_latency_ms(self.baseline)  # Warm-up.
        self.baseline_ms = self._measure_latency_ms(self.baseline)
        self._score_candidate(self.baseline)
        if not (self.baseline.loss and self.baseline.loss.mask_ap > budget):
            raise ExportError(
                f"The model's own mask AP on these labels is within the budget of {budget:g}, so "
                "one that finds nothing would pass. Check it with segeval, or lower --budget."
            )

    def find_fastest(self, other_backends: list[BackendConfig]) -> Candidate:
        """Return the fastest candidate within the budget. `candidates` has all that ran."""
        sizes = self._find_acceptable_sizes()
        full_size_candidates = []
        for backend in other_backends:
            try:
                full_size_candidates.append(self._add_candidate(backend, self.baseline.imgsz))
            except SegrunError as error:
                log.warning("%s on %s failed. %s", backend.precision.upper(), backend.device, error)
        # The fastest first, because its results prune the most.
        for candidate in sorted(full_size_candidates, key=lambda candidate: -candidate.speedup):
            if candidate.speedup * _MAX_SCORED_SLOWDOWN < 1:
                continue
            self._score_candidate(candidate)
            if candidate.verdict is not Verdict.OVER_BUDGET:
                self._try_sizes(candidate.backend, sizes)
        return self._select_finalist()

    def _list_accepted(self) -> list[Candidate]:
        """Return the candidates within the budget, fastest first."""
        accepted = [c for c in self.candidates if c.verdict is Verdict.WITHIN_BUDGET]
        return sorted(accepted, key=lambda candidate: -candidate.speedup)

    def _find_acceptable_sizes(self) -> list[tuple[int, int]]:
        """Return the reduced sizes at which the baseline is within the budget, smallest first.

        It stops at the first failure: with more trials, one would pass by chance.
        """
        backend = self.baseline.backend
        stride = backend.model.info.stride
        height, width = self.baseline.imgsz
        sizes: list[tuple[int, int]] = []
        for fraction in _SIZE_FRACTIONS:
            size = round_up(int(height * fraction), stride), round_up(int(width * fraction), stride)
            if size == self.baseline.imgsz or size in sizes or 0 in size:
                continue
            candidate = self._add_candidate(backend, size)
            self._score_candidate(candidate)
            if candidate.verdict is not Verdict.WITHIN_BUDGET:
                break
            sizes.insert(0, size)
        return sizes

    def _try_sizes(self, backend: BackendConfig, sizes: list[tuple[int, int]]) -> None:
        """Try ascending `sizes` until one is within the budget or too slow to be the fastest."""
        for size in sizes:
            candidate = self._add_candidate(backend, size)
            if candidate.speedup * _TIMING_NOISE_RATIO < self._list_accepted()[0].speedup:
                return
            self._score_candidate(candidate)
            if candidate.verdict is Verdict.WITHIN_BUDGET:
                return

    def _add_candidate(self, backend: BackendConfig, imgsz: tuple[int, int]) -> Candidate:
        """Create a candidate, and measure its speedup."""
        candidate = Candidate(backend, imgsz)
        abort_above_ms = _MAX_WARMUP_SLOWDOWN * self.baseline_ms
        warmup_ms = self._measure_latency_ms(candidate, abort_above_ms)
        if warmup_ms > abort_above_ms:
            candidate.speedup = self.baseline_ms / warmup_ms
        else:
            self._measure_speedups([candidate], _INITIAL_ROUND_COUNT)
        self.candidates.append(candidate)
        return candidate

    def _measure_speedups(self, candidates: list[Candidate], round_count: int) -> None:
        """Interleave with the baseline: a machine's speed drifts by more than candidates differ."""
        baseline_latencies = []
        speedups: dict[Candidate, list[float]] = {candidate: [] for candidate in candidates}
        for _ in range(round_count):
            baseline_ms = self._measure_latency_ms(self.baseline)
            baseline_latencies.append(baseline_ms)
            for candidate in candidates:
                speedups[candidate].append(baseline_ms / self._measure_latency_ms(candidate))
        self.baseline_ms = statistics.median(baseline_latencies)
        for candidate in candidates:
            candidate.speedup = statistics.median(speedups[candidate])

    def _measure_latency_ms(self, candidate: Candidate, abort_above_ms: float = math.inf) -> float:
        """Return the mean time from a decoded image to its masks, with the prediction defaults."""
        time.sleep(_SPIN_DOWN_SECONDS)
        latencies_ms = []
        for image in self.timed_images:
            start_time = time.perf_counter()
            candidate.backend.model(image, imgsz=candidate.imgsz)
            latencies_ms.append(1000 * (time.perf_counter() - start_time))
            if len(latencies_ms) == _MIN_IMAGES_BEFORE_ABORT and min(latencies_ms) > abort_above_ms:
                break
        return statistics.fmean(latencies_ms)

    def _score_candidate(self, candidate: Candidate) -> None:
        """Set the loss and the verdict. Stops early once the loss is clearly over the budget."""
        options = {"imgsz": candidate.imgsz, "max_det": self._max_det}
        run = EvaluationRun(candidate.backend.model, options, self.dataset)
        scorer = run.scorer
        assert scorer
        image_count = len(self.dataset.samples)
        check_counts = {image_count}
        if candidate is self.baseline:
            scorer.log_coverage()
            self._baseline_matches = scorer.matches
        else:
            early_counts = (image_count // 4, image_count // 2)
            check_counts.update(count for count in early_counts if count >= MIN_SCORED_IMAGES)

        with closing(run.stream_results(self.dataset.list_inputs())) as results:
            for _ in show_progress(results, image_count, str(candidate)):
                candidate.scored_image_count += 1
                if candidate.scored_image_count not in check_counts:
                    continue
                loss = measure_ap_loss(self._baseline_matches, scorer.matches, scorer.max_per_class)
                if loss.is_significantly_over(self.budget):
                    break
        candidate.loss = loss
        if loss.is_within_budget(self.budget):
            candidate.verdict = Verdict.WITHIN_BUDGET
            candidate.report = run.build_report()
        elif loss.points > self.budget:
            candidate.verdict = Verdict.OVER_BUDGET
        else:
            candidate.verdict = Verdict.INCONCLUSIVE
        log.info("%s: speed %.2fx, loss %s", candidate, candidate.speedup, loss)

    def _select_finalist(self) -> Candidate:
        """Time the fastest few again. Of those that tie, the least loss plus error wins."""
        finalists = [c for c in self._list_accepted()[:_FINALIST_COUNT] if c is not self.baseline]
        log.info("Timing the fastest again")
        self._measure_speedups(finalists, _FINAL_ROUND_COUNT)
        finalists.insert(0, self.baseline)
        max_speedup = max(candidate.speedup for candidate in finalists)
        loss_bounds = {
            candidate: max(candidate.loss.points, 0) + candidate.loss.standard_error
            for candidate in finalists
            if candidate.loss and candidate.speedup * _TIMING_NOISE_RATIO >= max_speedup
        }
        return min(loss_bounds, key=loss_bounds.__getitem__)
