"""The board's counters, as Prometheus and as Triton's clients read them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from gpuflow.serve import board
from gpuflow.serve.board import Board, Histogram
from gpuflow.serve.model import VERSION
from gpuflow.tensor import Array

CONTENT_TYPE = CONTENT_TYPE_LATEST
_HISTOGRAMS = {
    "request_seconds": (board.REQUEST, "From a request's arrival to its result."),
    "queue_seconds": (board.QUEUE, "A request's time in the queue."),
    "decode_seconds": (board.DECODE, "Its time while files are decoded and texts tokenised."),
    "run_seconds": (board.RUN, "From then until its last batch has run."),
    "batch_size": (board.BATCH, "The samples in each batch."),
}


class Metrics:
    def __init__(self, counters: Board, names: Sequence[str]) -> None:
        self._board, self._names = counters, names
        self._registry = CollectorRegistry()
        self._registry.register(self)  # type: ignore[arg-type]

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        totals = self._board.totals()
        requests = CounterMetricFamily("gpuflow_requests", "By HTTP status.", labels=["model", "status"])
        for name, row in zip([*self._names, ""], totals, strict=True):
            for status, count in zip(board.STATUSES, row[board.FIRST_STATUS :], strict=False):
                if count or (name and status == 200):
                    requests.add_metric([name, str(status)], count)
        yield requests
        for family, values in (
            (
                CounterMetricFamily("gpuflow_failures", "Requests with no result.", labels=["model"]),
                map(_failures, totals),
            ),
            (
                CounterMetricFamily("gpuflow_samples", "Samples with a result.", labels=["model"]),
                totals[:, board.SAMPLES],
            ),
            (
                GaugeMetricFamily("gpuflow_queued", "Requests accepted and not answered.", labels=["model"]),
                totals[:, board.QUEUED],
            ),
        ):
            for name, value in zip(self._names, values, strict=False):
                family.add_metric([name], value)
            yield family
        for title, (histogram, meaning) in _HISTOGRAMS.items():
            unit = 1 if histogram is board.BATCH else 1e9
            bounds = [*(str(it / unit) for it in histogram.bounds), "+Inf"]
            spread = HistogramMetricFamily(f"gpuflow_{title}", meaning, labels=["model"])
            for name, row in zip(self._names, totals, strict=False):
                counts = row[histogram.start + 1 : histogram.stop].cumsum().tolist()
                spread.add_metric([name], list(zip(bounds, counts, strict=True)), row[histogram.start] / unit)
            yield spread
        yield GaugeMetricFamily("gpuflow_ready", "Whether it reports itself ready.", self._board.is_ready)
        yield CounterMetricFamily("gpuflow_restarts", "Processes that have died.", totals[-1, board.RESTARTS])

    def statistics(self, only: str | None) -> dict[str, Any]:
        rows = zip(self._names, self._board.totals(), strict=False)
        return {"model_stats": [_statistics(name, row) for name, row in rows if only in (None, name)]}


def _failures(row: Array) -> int:
    return int(row[board.FIRST_STATUS + 1 : board.FIRST_STATUS + len(board.STATUSES)].sum())


def _statistics(name: str, row: Array) -> dict[str, Any]:
    def duration(histogram: Histogram) -> dict[str, int]:
        return {
            "count": int(row[histogram.start + 1 : histogram.stop].sum()),
            "ns": int(row[histogram.start]),
        }

    nothing = {"count": 0, "ns": 0}
    return {
        "name": name,
        "version": VERSION,
        "inference_count": int(row[board.SAMPLES]),
        "execution_count": duration(board.BATCH)["count"],
        "inference_stats": {
            "success": duration(board.REQUEST),
            "fail": {"count": _failures(row), "ns": int(row[board.FAILED_NANOSECONDS])},
            "queue": duration(board.QUEUE),
            "compute_input": duration(board.DECODE),
            "compute_infer": duration(board.RUN),
            "compute_output": duration(board.RUN) | {"ns": 0},
            "cache_hit": nothing,
            "cache_miss": nothing,
        },
    }
