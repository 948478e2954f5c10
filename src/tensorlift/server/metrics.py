"""What `/metrics` reports."""

from collections.abc import Iterator
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorlift.server.runner import Runner

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_COUNTERS = {
    "passes": "Passes of the model.",
    "computed_prompt_tokens": "Prompt tokens that were computed.",
    "cached_prompt_tokens": "Prompt tokens that were reused.",
    "generated_tokens": "Tokens chosen, stop tokens included.",
    "drafted_tokens": "Drafts that were verified.",
    "accepted_tokens": "Drafts that stood.",
    "cancelled": "Choices dropped before their end.",
    "preempted": "Times that a choice went back to the queue for lack of memory.",
}


class Metrics:
    """Middleware around the whole app. It labels by route and never by path, which a client could vary without end."""

    def __init__(self, app: ASGIApp, runner: Runner, registry: CollectorRegistry) -> None:
        self._app, self._scheduler, self._budget = app, runner.scheduler, runner.budget
        self._requests = Counter("tensorlift_requests", "Responses begun.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "tensorlift_request_seconds", "From arrival to the end.", ["route"], buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        for name, meaning, value in [
            ("running", "Choices in the batch.", len(scheduler.running)),
            ("waiting", "Choices in the queue.", len(scheduler.waiting)),
            ("prefix_cache_bytes", "Memory that holds reusable prefixes.", scheduler.prefixes.bytes),
            ("memory_budget_bytes", "Memory that running choices and prefixes may hold.", self._budget.bytes),
        ]:
            yield GaugeMetricFamily(f"tensorlift_{name}", meaning, value)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"tensorlift_{name}", meaning, scheduler.counts[name])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def route() -> str:
            return getattr(scope.get("route"), "path", "other")

        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._requests.labels(route(), message["status"]).inc()
            await send(message)

        started = perf_counter()
        await self._app(scope, receive, counting)
        if scope["type"] == "http":
            self._seconds.labels(route()).observe(perf_counter() - started)
