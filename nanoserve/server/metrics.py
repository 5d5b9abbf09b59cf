"""What `/metrics` shows Prometheus: the engine's own counts, and how long requests took."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from nanoserve.asynchronous.driver import Driver
from nanoserve.outputs import RequestOutput

if TYPE_CHECKING:
    from nanoserve.engine import Engine

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 500)
_COUNTERS = {
    "steps": "Steps run",
    "prompt_tokens": "Prompt tokens admitted",
    "cached_tokens": "Prompt tokens found in the prefix cache",
    "host_hit_tokens": "Tokens whose KV came back from host memory",
    "disk_hit_tokens": "Tokens whose KV came back from disk",
    "generated_tokens": "Tokens generated",
    "preemptions": "Requests preempted",
    "draft_tokens": "Drafts proposed",
    "accepted_tokens": "Drafts accepted",
    "forced_tokens": "Accepted drafts that a grammar supplied",
    "failed_requests": "Requests that ended with an error",
    "adapter_loads": "Adapters loaded into a slot",
}


class Metrics(Collector):
    def __init__(self, engine: "Engine", driver: Driver) -> None:
        self._engine = engine
        self._driver = driver
        self.registry = CollectorRegistry()  # not the global one: a process may have two servers
        self.registry.register(self)
        self._first_token, self._total = (
            Histogram(f"nanoserve_{name}_seconds", what, buckets=_SECONDS, registry=self.registry)
            for name, what in [
                ("time_to_first_token", "From a prompt's queueing to its first token"),
                ("request", "From a prompt's queueing to its last token"),
            ]
        )

    def observe(self, outputs: Sequence[RequestOutput]) -> None:
        for output in outputs:
            self._total.observe(output.metrics.total_time)
            if output.metrics.time_to_first_token is not None:
                self._first_token.observe(output.metrics.time_to_first_token)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats
        choices = self._driver.open_choices
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"nanoserve_{name}", meaning, getattr(stats, name))
        yield GaugeMetricFamily("nanoserve_kv_bytes_used", "KV in use", stats.kv_bytes_used)
        yield GaugeMetricFamily(
            "nanoserve_host_bytes_used", "KV on the host", stats.host_bytes_used
        )
        yield GaugeMetricFamily("nanoserve_open_choices", "Choices not yet delivered", choices)
