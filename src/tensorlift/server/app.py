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
from tensorlift.server import requests
from tensorlift.server.answer import Answer, Writer, error_response, json_response
from tensorlift.server.bodies import Bodies, ChatBodies, TextBodies
from tensorlift.server.errors import ApiError
from tensorlift.server.gate import LOCAL_ORIGIN, Gate
from tensorlift.server.metrics import Counted, Metrics
from tensorlift.server.prompts import decoders_of
from tensorlift.server.runner import Runner
from tensorlift.server.settings import Settings

_NAME = "tensorlift"


class Routes:
    def __init__(self, model: Model, settings: Settings, runner: Runner, gate: Gate) -> None:
        self._model, self._settings, self._runner, self._gate = model, settings, runner, gate
        self._card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": _NAME}
        # Two, so that a long prompt does not hold up short ones, and many cannot fill the memory.
        self._tokenising = ThreadPoolExecutor(2, "tokenising")
        self.measured = Metrics(runner)

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        text = prometheus_client.generate_latest(self.measured.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_PLAIN_0_0_4)

    async def models(self) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_name(name)
        return json_response(self._card) if name else await self.models()

    async def chat_completions(self, request: Request) -> Response:
        return self._answer(requests.ChatRequest.parse(await self._gate.read_body(request)), ChatBodies)

    async def completions(self, request: Request) -> Response:
        return self._answer(requests.TextRequest.parse(await self._gate.read_body(request)), TextBodies)

    def _answer(self, request: requests.CompletionRequest, make_bodies: type[Bodies]) -> Answer:
        self._check_name(request.model)
        choices, runner = request.n * len(request.prompts), self._runner

        async def write(writer: Writer) -> None:
            with runner.room_for(choices):
                made = self._tokenising.submit(decoders_of, request, self._model, runner.budget, self._settings.decode)
                decoders = await asyncio.wrap_future(made)
                bodies = make_bodies(self._settings.name, decoders, request.alternatives is not None)
                with runner.running(decoders) as events:
                    if request.stream:
                        await writer.stream(events, choices, bodies, bool(request.stream_options.include_usage))
                    else:
                        await writer.whole(events, choices, bodies)

        return Answer(write)

    def _check_name(self, name: str) -> None:
        if name not in ("", own := self._settings.name, PurePath(own).name):
            raise ApiError(404, f"this server has the model `{own}`, and not `{name}`", "model", "model_not_found")


def build_app(model: Model, settings: Settings, runner: Runner, gate: Gate) -> FastAPI:
    # The documentation pages would load scripts from other sites.
    app = FastAPI(title=_NAME, version=version(_NAME), lifespan=runner.started, docs_url=None, redoc_url=None)
    routes = Routes(model, settings, runner, gate)
    guarded = [Depends(gate.check_caller)]
    app.get("/health")(routes.health)
    app.head("/health", include_in_schema=False)(routes.health)
    app.get("/metrics", dependencies=guarded)(routes.metrics)
    app.get("/v1/models", dependencies=guarded)(routes.models)
    app.get("/v1/models/{name:path}", dependencies=guarded)(routes.model)
    for path, route, body in [
        ("/v1/chat/completions", routes.chat_completions, requests.ChatRequest),
        ("/v1/completions", routes.completions, requests.TextRequest),
    ]:
        (schema,), components = msgspec.json.schema_components([body], ref_template="{name}")
        described = {"required": True, "content": {"application/json": {"schema": _inlined(schema, components)}}}
        app.post(path, dependencies=guarded, openapi_extra={"requestBody": described})(route)
    app.exception_handler(ApiError)(_refused)
    app.exception_handler(HTTPException)(_not_routed)
    origins = ".*" if settings.api_key else LOCAL_ORIGIN
    app.add_middleware(CORSMiddleware, allow_origin_regex=origins, allow_methods=["*"], allow_headers=["*"])
    app.add_middleware(Counted, routes.measured)
    return app


async def _refused(request: Request, error: ApiError) -> Response:
    return error_response(error)


async def _not_routed(request: Request, error: HTTPException) -> Response:
    routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
    refusal = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}. Use {routes}")
    return json_response(refusal.body, error.status_code, error.headers)


def _inlined(schema: object, components: dict[str, object]) -> object:
    if isinstance(schema, list):
        return [_inlined(item, components) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(components[schema["$ref"]], components)
    return {key: _inlined(value, components) for key, value in schema.items()}
