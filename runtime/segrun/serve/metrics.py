"""The Prometheus metrics that /metrics reports."""

import collections
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from segrun.result import Result

# From a small model on a GPU to a tiled image on a CPU.
_LATENCY_BUCKETS_SECONDS = (
    *(0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075),
    *(0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30),
)
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32)
_SCORE_BUCKETS = tuple(tenths / 10 for tenths in range(1, 11))


class Metrics:
    """The metrics of one server, in their own registry. The methods are thread-safe."""

    def __init__(self, class_names: Iterable[str]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.active_requests = Gauge(
            "segserve_queue", "Requests that are uploading, waiting or running.", registry=registry
        )
        self.batch_sizes = Histogram(
            "segserve_batch_size",
            "Images per batch.",
            buckets=_BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self._responses = Counter(
            "segserve_requests", "Responses sent.", ["route", "status"], registry=registry
        )
        self._latencies = Histogram(
            "segserve_request_seconds",
            "Time from a request's headers to its successful response.",
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=registry,
        )
        self._stage_seconds = Counter(
            "segserve_stage_seconds", "Time spent in each stage.", ["stage"], registry=registry
        )
        self._instances = Counter(
            "segserve_instances", "Instances returned, by class.", ["class"], registry=registry
        )
        self._scores = Histogram(
            "segserve_score",
            "Scores of the instances returned.",
            buckets=_SCORE_BUCKETS,
            registry=registry,
        )
        # A class that is never detected must appear as 0, not be absent.
        for class_name in class_names:
            self._instances.labels(class_name)

    def record_response(self, route: str, status: int, elapsed_seconds: float) -> None:
        self._responses.labels(route, status).inc()
        if route == "/segment" and status == 200:
            self._latencies.observe(elapsed_seconds)

    def record_result(self, result: Result) -> None:
        for stage, seconds in result.timings.items():
            self._stage_seconds.labels(stage).inc(seconds)
        for class_name, count in collections.Counter(result.labels).items():
            self._instances.labels(class_name).inc(count)
        for score in result.confidence.tolist():
            self._scores.observe(score)
