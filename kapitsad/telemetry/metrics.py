"""The Prometheus export. Every label comes from a small fixed set, never from a request."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, get_args

import prometheus_client as prometheus
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from kapitsad.scheduler.config import DEFAULT_ROWS
from kapitsad.scheduler.report import CycleReport, Gauges, Mode
from kapitsad.scheduler.request import Outcome, RequestStats

_PREFIX = "kapitsad_"
_PASS_BUCKETS_S = tuple(round(step * 10.0**power, 4) for power in (-3, -2, -1) for step in (1, 1.5, 2, 3, 5, 7))
_WAIT_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)


class Metrics:
    def __init__(self) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = prometheus.CollectorRegistry()
        # Finding a series by its labels costs more than counting in it, and every cycle does both many times.
        self._series: Callable[..., Any] = cache(lambda metric, *labels: metric.labels(*labels))
        counter, histogram, pass_buckets_s = self._counter, self._histogram, (*_PASS_BUCKETS_S, 1, 2, 5)

        self._rows = histogram(
            "kflash_selected_rows", "Rows of one sequence in one cycle, its anchor included.", DEFAULT_ROWS, "mode"
        )
        self._gpu = histogram(
            "kflash_gpu_seconds",
            "Wall time around a cycle's draft or verify call on the device thread, graph building and evaluation "
            "included: MLX has no GPU timer. Lookup drafts in no device time. Passes that read prompts are left out.",
            pass_buckets_s,
            "mode",
            "phase",
        )
        self._cycles = counter("kflash_cycles", "Cycles in which a sequence decoded.", "mode")
        self._expected = counter("kflash_expected_tokens", "Tokens that the budget expected of its cycles.", "mode")
        self._emitted = counter("kflash_emitted_tokens", "Tokens that those cycles wrote.", "mode")
        self._cycle_time = counter("kflash_cycle_seconds", "Whole time of those cycles, from picks to picks.", "mode")
        self._host_time = counter(
            "kflash_host_seconds", "The scheduler's own time in those cycles, whether or not a pass ran.", "mode"
        )
        self._idle_time = counter(
            "kflash_device_idle_seconds", "Time in those cycles when the device had no draft or pass to run.", "mode"
        )
        self._predicted = counter("kflash_predicted_seconds", "Verify time that the cost table predicted.")
        self._missed = counter("kflash_prediction_error_seconds", "Absolute error of those predictions.")
        self._tested = counter("kflash_tested_drafts", "Drafted tokens whose parent was accepted.", "source", "depth")
        self._accepted = counter("kflash_accepted_drafts", "Tested drafts that were accepted.", "source", "depth")
        self._batch = histogram("batch_size", "Sequences that decoded in one cycle.", (1, 2, 3, 4, 6, 8, 12, 16, 32))

        self._first_token = histogram(
            "time_to_first_token_seconds",
            "From a request entering the queue to its first token, recorded when it ends. Tokenizing is not included.",
            _WAIT_BUCKETS_S,
        )
        self._per_token = histogram(
            "time_per_output_token_seconds", "A request's decoding time over its tokens but the first.", pass_buckets_s
        )
        self._queued = histogram("request_queue_seconds", "A request's wait for admission.", _WAIT_BUCKETS_S)
        self._duration = histogram("request_duration_seconds", "Queue, prefill and decoding time.", _WAIT_BUCKETS_S)
        self._requests = counter("requests", "Requests that ended; each of n choices counts.", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens of ended requests, cached or not.")
        self._cached = counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
        self._completion = counter("completion_tokens", "Reply tokens of ended requests.")
        self._preemptions = counter("preemptions", "Times that ended requests were set aside for memory.")
        self._responses = counter("http_responses", "HTTP responses; 499 is a client that left first.", "api", "code")

        # A series that is born at 1 shows no rate, so those that can be foreseen start at 0.
        for mode in get_args(Mode):
            for by_mode in (self._rows, self._cycles, self._expected, self._emitted):
                by_mode.labels(mode)
            for by_mode in (self._cycle_time, self._host_time, self._idle_time):
                by_mode.labels(mode)
            for phase in ("draft", "verify"):
                self._gpu.labels(mode, phase)
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)

    def watch(
        self, gauges: Callable[[], Gauges], device_bytes: Callable[[], Mapping[str, int]], about: Mapping[str, str]
    ) -> None:
        """Both functions are called at each scrape."""
        self._registry.register(_GaugeCollector(gauges, device_bytes, about))

    def count_cycle(self, report: CycleReport) -> None:
        mode, timing, series = report.mode, report.timing, self._series
        series(self._cycles, mode).inc()
        series(self._expected, mode).inc(report.expected_tokens)
        series(self._emitted, mode).inc(report.emitted_tokens)
        series(self._cycle_time, mode).inc(timing.cycle_ms / 1000)
        series(self._host_time, mode).inc(timing.host_ms / 1000)
        series(self._idle_time, mode).inc(timing.idle_ms / 1000)
        self._batch.observe(len(report.member_rows))
        for num_rows in report.member_rows:
            series(self._rows, mode).observe(num_rows)
        if timing.draft_ms or mode != "plain":
            series(self._gpu, mode, "draft").observe(timing.draft_ms / 1000)
        series(self._gpu, mode, "verify").observe(timing.verify_ms / 1000)
        if report.predicted_verify_ms is not None:
            self._predicted.inc(report.predicted_verify_ms / 1000)
            self._missed.inc(abs(timing.verify_ms - report.predicted_verify_ms) / 1000)
        for (key, accepted), count in Counter((record.key, record.accepted) for record in report.records).items():
            series(self._tested, key.source, key.depth).inc(count)
            series(self._accepted, key.source, key.depth).inc(count * accepted)

    def count_request(self, outcome: Outcome, stats: RequestStats) -> None:
        self._requests.labels(outcome).inc()
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)
        self._completion.inc(stats.completion_tokens)
        self._preemptions.inc(stats.preemptions)
        self._queued.observe(stats.queue_ms / 1000)
        self._duration.observe((stats.queue_ms + stats.prefill_ms + stats.decode_ms) / 1000)
        if stats.completion_tokens > 0:
            self._first_token.observe((stats.queue_ms + stats.prefill_ms) / 1000)
        if stats.completion_tokens > 1:
            self._per_token.observe(stats.decode_ms / 1000 / (stats.completion_tokens - 1))

    def count_response(self, api: str, status: int) -> None:
        self._responses.labels(api, status).inc()

    async def scrape(self, request: Request) -> Response:
        """A coroutine, because the engine's gauges may only be read on the event loop."""
        return Response(prometheus.generate_latest(self._registry), media_type="text/plain; version=0.0.4")

    def _counter(self, name: str, about: str, *labels: str) -> prometheus.Counter:
        return prometheus.Counter(_PREFIX + name, about, labels, registry=self._registry)

    def _histogram(self, name: str, about: str, buckets: Sequence[float], *labels: str) -> prometheus.Histogram:
        return prometheus.Histogram(_PREFIX + name, about, labels, registry=self._registry, buckets=buckets)


class _GaugeCollector(Collector):
    def __init__(
        self, gauges: Callable[[], Gauges], device_bytes: Callable[[], Mapping[str, int]], about: Mapping[str, str]
    ) -> None:
        self._gauges, self._device_bytes, self._about = gauges, device_bytes, about

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._gauges()
        yield _gauge("info", "What is being served.", {tuple(self._about.values()): 1}, *self._about)
        yield _gauge("engine_up", "1 while the engine takes requests.", {(): now.status == "ready"})
        yield _gauge("requests_waiting", "Sequences in the queue.", {(): now.waiting})
        yield _gauge("requests_running", "Sequences being read or decoded.", {(): now.running})
        yield _gauge("queue_capacity", "Sequences that may wait before more are refused.", {(): now.max_queue})
        yield _gauge("disk_cache_bytes", "Prefixes kept on disk.", {(): now.disk_cache_bytes})
        if now.memory_limit_bytes is not None:
            yield _gauge("memory_limit_bytes", "The limit on all uses together.", {(): now.memory_limit_bytes})
        by_use = {(use,): num_bytes for use, num_bytes in now.memory_bytes.items()}
        yield _gauge("memory_bytes", "Memory as the scheduler accounts for it.", by_use, "use")
        by_kind = {(kind,): num_bytes for kind, num_bytes in self._device_bytes().items()}
        yield _gauge("mlx_memory_bytes", "Memory as MLX's allocator reports it.", by_kind, "kind")

        costs = {(members, rows): ms / 1000 for members, table in now.cost_ms.items() for rows, ms in table.items()}
        yield _gauge("kflash_cost_seconds", "The budget's table of verify time.", costs, "members", "rows")
        for index, name in enumerate(("alpha", "beta")):
            yield _gauge(
                f"kflash_calibration_{name}",
                f"The {name} of p = sigmoid(alpha + beta * logit q), which turns a draft's score into a probability.",
                {key: curve[index] for key, curve in now.calibration.items()},
                "source",
                "acceptance",
                "depth",
            )


def _gauge(name: str, about: str, samples: Mapping[Any, float], *labels: str) -> GaugeMetricFamily:
    """Each sample is keyed by a tuple of its label values."""
    family = GaugeMetricFamily(_PREFIX + name, about, labels=labels)
    for label_values, value in samples.items():
        family.add_metric([str(label) for label in label_values], value)
    return family
