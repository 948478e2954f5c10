"""What `/metrics` reports."""

from collections.abc import Iterator
from time import perf_counter

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorlift.server.catalog import Catalog

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)
_GAUGES = {
    "running": "Choices in the batch.",
    "waiting": "Choices in the queue.",
    "prefix_cache_bytes": "Memory that holds reusable prefixes.",
    "memory_budget_bytes": "Memory that running choices and prefixes may hold.",
    "encoding": "Requests whose texts an encoder is reading.",
}
_COUNTERS = {
    "passes": "Passes of the model.",
    "computed_prompt_tokens": "Prompt tokens that were computed.",
    "cached_prompt_tokens": "Prompt tokens that were reused.",
    "generated_tokens": "Tokens chosen, stop tokens included.",
    "drafted_tokens": "Drafts that were verified.",
    "accepted_tokens": "Drafts that stood.",
    "cancelled": "Choices, or requests to an encoder, dropped before their end.",
    "preempted": "Times that a choice went back to the queue for lack of memory.",
    "batches": "Batches of texts that an encoder has read.",
    "encoded_texts": "Texts and pairs that an encoder has read.",
    "encoded_tokens": "Tokens that an encoder has read.",
    "truncated_texts": "Texts and pairs that were cut to fit an encoder.",
}


class Metrics:
    """Middleware around the whole app. It labels by route and never by path, which a client could vary without end."""

    def __init__(self, app: ASGIApp, catalog: Catalog, registry: CollectorRegistry) -> None:
        self._app, self._catalog = app, catalog
        self._requests = Counter("tensorlift_requests", "Responses begun.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "tensorlift_request_seconds", "From arrival to the end.", ["route"], buckets=_SECONDS, registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        """A server's only model needs no label."""
        values = {x.name: x.runner.gauges() | x.runner.counters() for x in self._catalog}
        labels = ["model"] if len(values) > 1 else []
        for kind, meanings in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, meaning in meanings.items():
                family = kind(f"tensorlift_{name}", meaning, labels=labels)
                for model, own in values.items():
                    if name in own:
                        family.add_metric([model] if labels else [], own[name])
                if family.samples:
                    yield family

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
