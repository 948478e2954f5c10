"""Who may call, and how much they may send."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request
from starlette.requests import ClientDisconnect

from tensorlift.server import settings
from tensorlift.server.errors import ApiError, shutting_down

# Pages served from this machine, and desktop programs, which have schemes of their own.
LOCAL_ORIGIN = r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?|(?!http)[\w.+-]+://.*"


class Gate:
    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key
        self._deadlines: set[asyncio.Timeout] = set()
        self._arriving_bytes = 0
        self._is_closed = False

    async def check_caller(self, request: Request) -> None:
        if self._api_key is not None:
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            given = bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
            if not any(secrets.compare_digest(x.encode("latin-1"), self._api_key.encode()) for x in given):
                message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
                raise ApiError(401, message, code="invalid_api_key")
        # Every page in the user's browser can reach the loopback address.
        elif (origin := request.headers.get("origin")) and not re.fullmatch(LOCAL_ORIGIN, origin):
            raise ApiError(403, "a web page from another site may call only a server that has an API key")

    @asynccontextmanager
    async def body_of(self, request: Request, most_bytes: int) -> AsyncIterator[bytearray]:
        """It counts among those that are arriving until the caller has parsed it."""
        _check_size(int(request.headers.get("content-length", 0)), most_bytes)
        body = bytearray()
        try:
            await self._read(request, body, most_bytes)
            yield body
        finally:
            self._arriving_bytes -= len(body)

    async def _read(self, request: Request, body: bytearray, most_bytes: int) -> None:
        deadline = asyncio.timeout(settings.PATIENCE_SECONDS)
        try:
            async with deadline:
                self._deadlines.add(deadline)
                async for part in request.stream():
                    body += part
                    self._arriving_bytes += len(part)
                    _check_size(len(body), most_bytes)
                    if len(body) > settings.SMALL_BODY_BYTES and self._arriving_bytes > settings.MAX_ARRIVING_BYTES:
                        raise ApiError(429, "too many large bodies are arriving; try again shortly", code="server_busy")
        except (TimeoutError, ClientDisconnect) as error:
            late = ApiError(408, f"the body did not arrive within {settings.PATIENCE_SECONDS:g} seconds")
            raise shutting_down() if self._is_closed else late from error
        finally:
            self._deadlines.discard(deadline)

    def close(self) -> None:
        """Stops waiting for bodies."""
        self._is_closed = True
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)


def _check_size(size: int, most_bytes: int) -> None:
    if size > most_bytes:
        raise ApiError(413, f"the body is larger than {most_bytes >> 20} MiB", code="body_too_large")
