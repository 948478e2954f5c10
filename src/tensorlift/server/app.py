"""The routes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import PurePath

import msgspec
import prometheus_client
from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException

from tensorlift.model import Model
from tensorlift.server.answer import Answer, json_response
from tensorlift.server.bodies import Bodies, ChatBodies, TextBodies
from tensorlift.server.errors import ApiError
from tensorlift.server.gate import LOCAL_ORIGIN, Gate
from tensorlift.server.metrics import Metrics
from tensorlift.server.prompts import decoders_of
from tensorlift.server.requests import ChatRequest, CompletionRequest, TextRequest
from tensorlift.server.runner import Runner
from tensorlift.server.settings import Settings

_NAME = "tensorlift"


def build_app(model: Model, settings: Settings, runner: Runner, gate: Gate) -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app = FastAPI(title=_NAME, version=version(_NAME), lifespan=runner.started, docs_url=None, redoc_url=None)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": _NAME}
    # Two, so that a long prompt does not hold up short ones, and many cannot fill the memory.
    tokenising = ThreadPoolExecutor(2, "tokenising")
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
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}", dependencies=guarded, name="model")
    async def one_model(name: str) -> Response:
        _check_name(name, settings.name)
        return json_response(card) if name else await models()

    @app.post("/v1/chat/completions", dependencies=guarded, openapi_extra=_described(ChatRequest))
    async def chat_completions(request: Request) -> Response:
        return answer_to(ChatRequest.parse(await gate.read_body(request)), ChatBodies)

    @app.post("/v1/completions", dependencies=guarded, openapi_extra=_described(TextRequest))
    async def completions(request: Request) -> Response:
        return answer_to(TextRequest.parse(await gate.read_body(request)), TextBodies)

    def answer_to(request: CompletionRequest, make_bodies: type[Bodies]) -> Answer:
        _check_name(request.model, settings.name)
        choices = request.n * len(request.prompts)

        async def write(answer: Answer) -> None:
            with runner.room_for(choices):
                made = tokenising.submit(decoders_of, request, model, runner.budget, settings.decode)
                decoders = await asyncio.wrap_future(made)
                bodies = make_bodies(settings.name, decoders)
                with runner.running(decoders) as events:
                    if request.stream:
                        await answer.stream(events, choices, bodies, bool(request.stream_options.include_usage))
                    else:
                        await answer.whole(events, choices, bodies)

        return Answer(write)

    app.exception_handler(ApiError)(_refused)
    app.exception_handler(HTTPException)(_not_routed)
    origins = ".*" if settings.api_key else LOCAL_ORIGIN
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Metrics, runner, registry)
    return app


def _check_name(name: str, own: str) -> None:
    if name not in ("", own, PurePath(own).name):
        raise ApiError(404, f"this server has the model `{own}`, and not `{name}`", "model", "model_not_found")


async def _refused(request: Request, error: ApiError) -> Response:
    return json_response(error.body, error.status, error.headers)


async def _not_routed(request: Request, error: HTTPException) -> Response:
    routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}. Use {routes}")
    return json_response(refusal.body, error.status_code, error.headers)


def _described(body: type[CompletionRequest]) -> dict[str, object]:
    (schema,), components = msgspec.json.schema_components([body], ref_template="{name}")
    content = {"application/json": {"schema": _inlined(schema, components)}}
    return {"requestBody": {"required": True, "content": content}}


def _inlined(schema: object, components: dict[str, object]) -> object:
    if isinstance(schema, list):
        return [_inlined(item, components) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(components[schema["$ref"]], components)
    return {key: _inlined(value, components) for key, value in schema.items()}
