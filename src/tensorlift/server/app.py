"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tensorlift.server.answer import Answer, json_response
from tensorlift.server.catalog import Catalog
from tensorlift.server.dialects import anthropic
from tensorlift.server.dialects.asking import Asking
from tensorlift.server.dialects.body import Body
from tensorlift.server.dialects.chat import ChatRequest
from tensorlift.server.dialects.completions import TextRequest
from tensorlift.server.dialects.embeddings import EmbeddingsRequest
from tensorlift.server.dialects.encoding import EncodingRequest
from tensorlift.server.dialects.rerank import RerankRequest
from tensorlift.server.dialects.responses import ResponsesRequest
from tensorlift.server.dialects.tokens import DetokenizeRequest, TokenizeRequest
from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError
from tensorlift.server.gate import LOCAL_ORIGIN, Gate
from tensorlift.server.listed import Listed
from tensorlift.server.log import RequestLog, note
from tensorlift.server.metrics import Metrics
from tensorlift.server.openapi import described
from tensorlift.server.served import Served
from tensorlift.server.served_encoder import ServedEncoder
from tensorlift.server.settings import SMALL_BODY_BYTES, Settings

T = TypeVar("T")

_NAME = "tensorlift"
_MESSAGES = "/v1/messages"
_REPLYING: dict[str, type[Asking]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": TextRequest,
    "/v1/responses": ResponsesRequest,
    _MESSAGES: anthropic.MessagesRequest,
}
_ENCODING: dict[str, type[EncodingRequest]] = {
    "/v1/embeddings": EmbeddingsRequest,
    "/v1/rerank": RerankRequest,
    "/v2/rerank": RerankRequest,
}


def _input_tokens(served: Served, body: Asking) -> Json:
    return {"input_tokens": len(served.prompt_ids(body))}


def _response_tokens(served: Served, body: Asking) -> Json:
    return {"object": "response.input_tokens"} | _input_tokens(served, body)


def _tokenize(served: Listed, body: TokenizeRequest) -> Json:
    ids = served.token_ids(body)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.context}


def _detokenize(served: Listed, body: DetokenizeRequest) -> Json:
    return dict.fromkeys(("prompt", "content"), served.text(body))


# The routes that need no pass of the model.
_TOKENISING: dict[str, tuple[type[Body], Callable[[Any, Any], Json]]] = {
    f"{_MESSAGES}/count_tokens": (anthropic.MessagesRequest, _input_tokens),
    "/v1/responses/input_tokens": (ResponsesRequest, _response_tokens),
    "/tokenize": (TokenizeRequest, _tokenize),
    "/detokenize": (DetokenizeRequest, _detokenize),
}


def build_app(served: Catalog | Listed, settings: Settings, gate: Gate) -> FastAPI:
    catalog = served if isinstance(served, Catalog) else Catalog([served])

    @asynccontextmanager
    async def running(app: FastAPI) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for model in catalog:
                await stack.enter_async_context(model.runner.started())
            yield

    # The documentation pages would load scripts from other sites.
    app = FastAPI(title=_NAME, version=version(_NAME), lifespan=running, docs_url=None, redoc_url=None)
    # Two, so that a long prompt does not hold up short ones, and many cannot fill the memory.
    tokenising = ThreadPoolExecutor(2, "tokenising")
    # Large bodies and batches of texts have threads of their own, so that they wait only for each other.
    parsing, bulk = ThreadPoolExecutor(1, "parsing"), ThreadPoolExecutor(1, "bulk")
    registry, guarded = prometheus_client.CollectorRegistry(), [Depends(gate.check_caller)]

    @app.head("/health", include_in_schema=False)
    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> Response:
        return json_response({"object": "list", "data": [x.card for x in catalog], "has_more": False})

    @app.get("/v1/models/{name:path}", dependencies=guarded, name="model")
    async def one_model(name: str) -> Response:
        return json_response(catalog.find(name).card) if name else await models()

    def add_post(path: str, kind: type[Body], respond: Callable[[Any, Any], Response]) -> None:
        async def endpoint(request: Request) -> Response:
            catalog.require(kind.task)
            async with gate.body_of(request, kind.most_bytes) as raw:
                body = kind.parse(raw) if len(raw) <= SMALL_BODY_BYTES else await _on(parsing, kind.parse, raw)
            model = catalog.find(body.model, body.needs)
            if len(catalog) > 1:
                note(request.scope, model=model.name)
            return respond(model, body)

        name = path.removeprefix("/v1").strip("/").replace("/", "_")
        app.post(path, name=name, dependencies=guarded, openapi_extra=described(kind))(endpoint)

    def reply(served: Served, asking: Asking) -> Answer:
        async def write(answer: Answer) -> None:
            with served.runner.room_for(asking.prompt_count * asking.choices_per_prompt):
                writer = await _on(tokenising, served.writer, asking)
                with served.runner.running(writer.decoders) as events:
                    await answer.reply(events, writer, asking.stream)

        return Answer(write)

    def encode(served: ServedEncoder, body: EncodingRequest) -> Answer:
        async def write(answer: Answer) -> None:
            size = body.size
            with served.room_for(size):
                encoded = await served.encoded(body, partial(_on, tokenising if size <= SMALL_BODY_BYTES else bulk))
                answer.note(texts=len(encoded.lengths), tokens=encoded.lengths.sum(), truncated=encoded.cut)
                await answer.json_in_parts(body.answer(served.name, encoded))

        return Answer(write)

    def computing(compute: Callable[[Any, Any], Json]) -> Callable[[Listed, Body], Answer]:
        async def write(answer: Answer, served: Listed, body: Body) -> None:
            with served.runner.room_for(1):
                await answer.json(await _on(tokenising, compute, served, body))

        return lambda served, body: Answer(lambda answer: write(answer, served, body))

    for path, asking in _REPLYING.items():
        add_post(path, asking, reply)
    for path, encoding in _ENCODING.items():
        add_post(path, encoding, encode)
    for path, (kind, compute) in _TOKENISING.items():
        add_post(path, kind, computing(compute))

    app.exception_handler(ApiError)(_refused)
    app.exception_handler(HTTPException)(_not_routed)
    origins = ".*" if settings.api_key else LOCAL_ORIGIN
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Metrics, catalog, registry)
    if settings.request_log:
        app.add_middleware(RequestLog)
    return app


async def _on(threads: ThreadPoolExecutor, work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.wrap_future(threads.submit(work, *arguments))


async def _refused(request: Request, error: ApiError) -> Response:
    return _refusal(request, error, error.headers)


async def _not_routed(request: Request, error: HTTPException) -> Response:
    routes = f"POST {', '.join(_REPLYING | _ENCODING)}, or GET /v1/models"
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}. Use {routes}")
    return _refusal(request, refusal, error.headers)


def _refusal(request: Request, error: ApiError, headers: Mapping[str, str] | None) -> Response:
    if error.code:
        note(request.scope, error=error.code)
    is_anthropic = request.scope["path"].startswith(_MESSAGES) or "anthropic-version" in request.headers
    return json_response(anthropic.error_body(error) if is_anthropic else error.body, error.status, headers)
