"""Who may call, and how much they may send."""

import asyncio
import ipaddress
import re
import secrets
from contextlib import suppress

from fastapi import Request
from starlette.requests import ClientDisconnect

from tensorlift.server import settings
from tensorlift.server.errors import ApiError


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_caller(request: Request, api_key: str | None) -> None:
    if api_key is not None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode("latin-1"), api_key.encode()):
            message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise ApiError(401, message, code="invalid_api_key")
    elif origin := request.headers.get("origin"):
        # Any page in the user's browser can reach the loopback address.
        page = re.fullmatch(r"https?://\[?(.*?)\]?(:\d+)?", origin)
        if origin == "null" or (page and not is_loopback(page[1])):
            raise ApiError(403, "a web page from another site may call only a server that has an API key")


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, f"the body is larger than {settings.MAX_BODY_BYTES >> 20} MiB", code="body_too_large")
    if int(request.headers.get("content-length", 0)) > settings.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(settings.PATIENCE_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > settings.MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise ApiError(408, f"the body did not arrive within {settings.PATIENCE_SECONDS:g} seconds") from error
    return bytes(body)
