"""What `/metrics` reports."""

from collections.abc import Iterator
from time import perf_counter

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorlift.server.scheduler import Scheduler

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, scheduler: Scheduler) -> None:
        self._batch = scheduler.batch
        self.registry = registry = prometheus_client.CollectorRegistry()
        self.requests = prometheus_client.Counter(
            "tensorlift_requests", "Responses begun.", ["route", "status"], registry=registry
        )
        self.seconds = prometheus_client.Histogram(
            "tensorlift_request_seconds", "From arrival to the end.", ["route"], buckets=_SECONDS, registry=registry
        )
        prometheus_client.ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        batch, counts = self._batch, self._batch.counts
        for name, meaning, value in [
            ("running", "Choices in the batch.", len(batch.running)),
            ("waiting", "Choices in the queue.", len(batch.waiting)),
            ("prefix_cache_bytes", "Memory that holds reusable prefixes.", batch.prefixes.bytes),
            ("memory_budget_bytes", "Memory that running choices and prefixes may hold.", batch.budget.bytes),
        ]:
            yield GaugeMetricFamily(f"tensorlift_{name}", meaning, value)
        for name, meaning, value in [
            ("passes", "Passes of the model.", counts.passes),
            ("computed_prompt_tokens", "Prompt tokens that were computed.", counts.computed_prompt_tokens),
            ("cached_prompt_tokens", "Prompt tokens that were reused.", counts.cached_prompt_tokens),
            ("generated_tokens", "Tokens chosen, stop tokens included.", counts.generated_tokens),
            ("cancelled", "Choices dropped before their end.", counts.cancelled),
            ("preempted", "Times that a choice went back to the queue for lack of memory.", counts.preempted),
        ]:
            yield CounterMetricFamily(f"tensorlift_{name}", meaning, value)


class Counted:
    """Middleware. It labels by route and never by path, which a client could vary without end."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def route() -> str:
            return getattr(scope.get("route"), "path", "other")

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route(), message["status"]).inc()
            await send(message)

        started = perf_counter()
        await self._app(scope, receive, counting)
        if scope["type"] == "http":
            self._metrics.seconds.labels(route()).observe(perf_counter() - started)
