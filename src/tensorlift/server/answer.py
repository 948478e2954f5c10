"""Runs a request while its client stays, and sends what comes of it."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from time import monotonic

import msgspec
from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from tensorlift.decoding.transcript import Piece
from tensorlift.server import settings
from tensorlift.server.dialects.writer import Json, Usage, Writer
from tensorlift.server.errors import ApiError
from tensorlift.server.log import note
from tensorlift.server.runner import EventQueue

_SLICE_BYTES = 256 << 10
_JSON_HEADERS = [(b"content-type", b"application/json")]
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
        self._scope, self._send_now = scope, send
        # The body has been read, so the only message left is the disconnection.
        tasks = [asyncio.ensure_future(x) for x in (self._write(self), receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        await asyncio.wait(tasks)  # for the writer to give back its room, and to note its usage
        with suppress(TimeoutError):
            for task in done:
                task.result()

    async def json(self, body: Json) -> None:
        response = json_response(body)
        await self._send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
        # In slices, so that a slow reader keeps its reservation while the server holds its answer.
        for start in range(0, size := len(response.body), _SLICE_BYTES):
            end = start + _SLICE_BYTES
            await self._send({"type": "http.response.body", "body": response.body[start:end], "more_body": end < size})

    async def json_in_parts(self, parts: Iterable[bytes]) -> None:
        """A large one is never in memory whole, and streams go on between its parts."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _JSON_HEADERS})
        ready = b""
        for part in parts:
            if len(ready := ready + part) >= _SLICE_BYTES:
                await self._send({"type": "http.response.body", "body": ready, "more_body": True})
                ready = b""
                await asyncio.sleep(0)  # Sending gives way only once the socket is full.
        await self._send({"type": "http.response.body", "body": ready})

    def note(self, **fields: object) -> None:
        note(self._scope, **fields)

    async def reply(self, events: EventQueue, writer: Writer, streams: bool) -> None:
        try:
            await (self._stream if streams else self._whole)(_pieces(events, len(writer.decoders)), writer)
        finally:
            reasons = {x.transcript.finish_reason or "unfinished" for x in writer.decoders}
            self.note(**Usage.of(writer.decoders)._asdict(), finish=",".join(sorted(reasons)))

    async def _whole(self, pieces: AsyncIterator[list[Piece]], writer: Writer) -> None:
        async for ready in pieces:
            for piece in ready:
                writer.gather(piece)
        await self.json(writer.whole())

    async def _stream(self, pieces: AsyncIterator[list[Piece]], writer: Writer) -> None:
        async def send(data: bytes, is_last: bool = False) -> None:
            await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})

        def framed(events: Iterable[Json]) -> bytes:
            return b"".join(map(writer.framed, events))

        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await send(framed(writer.opening()))
        try:
            async for ready in pieces:
                if data := framed(event for piece in ready for event in writer.events(piece)):
                    await send(data)
                elif monotonic() - self._sent_at > settings.KEEP_ALIVE_SECONDS / 2:
                    await send(writer.keep_alive)
            last = writer.closing()
        except ApiError as error:
            self.note(error=error.code or error.status)
            last = writer.failing(error)
        await send(framed(last) + writer.end_of_stream, is_last=True)

    async def _send(self, message: Message) -> None:
        self._sent_at = monotonic()
        async with asyncio.timeout(settings.PATIENCE_SECONDS):
            await self._send_now(message)


async def _pieces(events: EventQueue, choices: int) -> AsyncIterator[list[Piece]]:
    """Whatever is ready, until every choice has finished. It yields nothing now and then, in time for a keep-alive."""
    while choices:
        ready: list[Piece] = []
        event: Piece | ApiError | None = None
        with suppress(TimeoutError):
            async with asyncio.timeout(settings.KEEP_ALIVE_SECONDS / 2):
                while choices and not (ready and events.empty()):
                    if isinstance(event := await events.get(), ApiError):
                        break
                    ready.append(event)
                    choices -= event.finish_reason is not None
        yield ready
        if isinstance(event, ApiError):
            raise event
