"""Runs a request while its client stays, and sends what comes of it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from tensorlift.decoding.transcript import Piece
from tensorlift.server import settings
from tensorlift.server.bodies import Bodies, Json
from tensorlift.server.errors import ApiError
from tensorlift.server.runner import EventQueue

_SLICE_BYTES = 256 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


class Answer(Response):
    """Calls `write`, and cancels it if the client leaves or stops reading. The app's handler sends what it raises."""

    def __init__(self, write: Callable[["Answer"], Awaitable[None]]) -> None:
        super().__init__()
        self._write = write

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send_now = send
        # The body has been read, so the only message left is the disconnection.
        tasks = [asyncio.ensure_future(x) for x in (self._write(self), receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        with suppress(TimeoutError):
            for task in done:
                task.result()

    async def whole(self, events: EventQueue, choices: int, bodies: Bodies) -> None:
        async for ready in _pieces(events, choices):
            for piece in ready:
                bodies.gather(piece)
        response = json_response(bodies.whole())
        await self._send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        # In slices, so that a slow reader keeps its reservation while the server holds its answer.
        for start in range(0, size := len(response.body), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await self._send({"type": "http.response.body", "body": response.body[start:end], "more_body": end < size})

    async def stream(self, events: EventQueue, choices: int, bodies: Bodies, with_usage: bool) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send_chunks(bodies.opening())
        try:
            async for ready in _pieces(events, choices):
                await self._send_chunks([chunk for piece in ready for chunk in bodies.chunks(piece)])
            last = [bodies.usage_chunk()] if with_usage else []
        except ApiError as error:  # too late for a status
            last = [error.body]
        await self._send_chunks(last, is_last=True)

    async def _send_chunks(self, chunks: list[Json], is_last: bool = False) -> None:
        lines = [*map(msgspec.json.encode, chunks), *[b"[DONE]"] * is_last]
        if body := b"".join(b"data: %s\n\n" % line for line in lines):
            await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(settings.PATIENCE_SECONDS):
            await self._send_now(message)


async def _pieces(events: EventQueue, choices: int) -> AsyncIterator[list[Piece]]:
    """Whatever is ready, until every choice has finished."""
    while choices:
        ready: list[Piece] = []
        while choices and not (ready and events.empty()):
            if isinstance(event := await events.get(), ApiError):
                yield ready
                raise event
            ready.append(event)
            choices -= event.finish_reason is not None
        yield ready
