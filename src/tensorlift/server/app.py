"""The routes."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from typing import Any, TypeVar

import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tensorlift.server.answer import Answer, json_response
from tensorlift.server.dialects import anthropic
from tensorlift.server.dialects.asking import Asking
from tensorlift.server.dialects.body import Body
from tensorlift.server.dialects.chat import ChatRequest
from tensorlift.server.dialects.completions import TextRequest
from tensorlift.server.dialects.responses import ResponsesRequest
from tensorlift.server.dialects.tokens import DetokenizeRequest, TokenizeRequest
from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError
from tensorlift.server.gate import LOCAL_ORIGIN, Gate
from tensorlift.server.log import RequestLog, note
from tensorlift.server.metrics import Metrics
from tensorlift.server.openapi import described
from tensorlift.server.served import Served
from tensorlift.server.settings import Settings

T = TypeVar("T")

_NAME = "tensorlift"
_MESSAGES = "/v1/messages"
_REPLYING: dict[str, type[Asking]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": TextRequest,
    "/v1/responses": ResponsesRequest,
    _MESSAGES: anthropic.MessagesRequest,
}


def _input_tokens(served: Served, body: Asking) -> Json:
    return {"input_tokens": len(served.prompt_ids(body))}


def _response_tokens(served: Served, body: Asking) -> Json:
    return {"object": "response.input_tokens"} | _input_tokens(served, body)


def _tokenize(served: Served, body: TokenizeRequest) -> Json:
    ids = served.prompt_ids(body) if body.messages else body.text_ids(served.tokenizer, served.model.context)
    return {"tokens": ids, "count": len(ids), "max_model_len": served.context}


def _detokenize(served: Served, body: DetokenizeRequest) -> Json:
    return body.answer(served.tokenizer)


# The routes that need no pass of the model.
_TOKENISING: dict[str, tuple[type[Body], Callable[[Served, Any], Json]]] = {
    f"{_MESSAGES}/count_tokens": (anthropic.MessagesRequest, _input_tokens),
    "/v1/responses/input_tokens": (ResponsesRequest, _response_tokens),
    "/tokenize": (TokenizeRequest, _tokenize),
    "/detokenize": (DetokenizeRequest, _detokenize),
}


def build_app(only: Served, settings: Settings, gate: Gate) -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app = FastAPI(title=_NAME, version=version(_NAME), lifespan=only.runner.started, docs_url=None, redoc_url=None)
    # Two, so that a long prompt does not hold up short ones, and many cannot fill the memory.
    tokenising = ThreadPoolExecutor(2, "tokenising")
    registry, guarded = prometheus_client.CollectorRegistry(), [Depends(gate.check_caller)]

    def served_as(name: str) -> Served:
        if not only.is_called(name):
            raise ApiError(
                404, f"this server has the model `{only.name}`, and not `{name}`", "model", "model_not_found"
            )
        return only

    async def off_the_loop(work: Callable[..., T], *arguments: object) -> T:
        return await asyncio.wrap_future(tokenising.submit(work, *arguments))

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
        return json_response({"object": "list", "data": [only.card], "has_more": False})

    @app.get("/v1/models/{name:path}", dependencies=guarded, name="model")
    async def one_model(name: str) -> Response:
        return json_response(served_as(name).card) if name else await models()

    def add_post(path: str, kind: type[Body], respond: Callable[[Served, Any], Response]) -> None:
        async def endpoint(request: Request) -> Response:
            body = kind.parse(await gate.read_body(request))
            return respond(served_as(body.model), body)

        name = path.removeprefix("/v1").strip("/").replace("/", "_")
        app.post(path, name=name, dependencies=guarded, openapi_extra=described(kind))(endpoint)

    def reply(served: Served, asking: Asking) -> Answer:
        async def write(answer: Answer) -> None:
            with served.runner.room_for(asking.prompt_count * asking.choices_per_prompt):
                writer = await off_the_loop(served.writer, asking)
                with served.runner.running(writer.decoders) as events:
                    await answer.reply(events, writer, asking.stream)

        return Answer(write)

    def computing(compute: Callable[[Served, Any], Json]) -> Callable[[Served, Body], Answer]:
        async def write(answer: Answer, served: Served, body: Body) -> None:
            with served.runner.room_for(1):
                await answer.json(await off_the_loop(compute, served, body))

        return lambda served, body: Answer(lambda answer: write(answer, served, body))

    for path, asking in _REPLYING.items():
        add_post(path, asking, reply)
    for path, (kind, compute) in _TOKENISING.items():
        add_post(path, kind, computing(compute))

    app.exception_handler(ApiError)(_refused)
    app.exception_handler(HTTPException)(_not_routed)
    origins = ".*" if settings.api_key else LOCAL_ORIGIN
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Metrics, only.runner, registry)
    if settings.request_log:
        app.add_middleware(RequestLog)
    return app


async def _refused(request: Request, error: ApiError) -> Response:
    return _refusal(request, error, error.headers)


async def _not_routed(request: Request, error: HTTPException) -> Response:
    routes = f"POST {', '.join(_REPLYING)}, or GET /v1/models"
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}. Use {routes}")
    return _refusal(request, refusal, error.headers)


def _refusal(request: Request, error: ApiError, headers: Mapping[str, str] | None) -> Response:
    if error.code:
        note(request.scope, error=error.code)
    is_anthropic = request.scope["path"].startswith(_MESSAGES) or "anthropic-version" in request.headers
    return json_response(anthropic.error_body(error) if is_anthropic else error.body, error.status, headers)
