"""The request log: a line on stderr as each request ends."""

import logging
from time import perf_counter
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_NOTES = "tensorlift.notes"
# Monitors poll these.
_QUIET_PATHS = ("/health", "/metrics")
# nginx's status for a client that left before its answer.
_CLIENT_LEFT = 499


def note(scope: Scope, **fields: object) -> None:
    """Adds to the request's line. Nothing that a client wrote belongs here."""
    scope.setdefault(_NOTES, {}).update(fields)


class RequestLog:
    """Middleware around the whole app."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._logger = logging.Logger(__name__)
        self._logger.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = _CLIENT_LEFT, perf_counter()

        async def watching(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watching)
        except Exception:
            status = 500
            raise
        finally:
            if scope["type"] == "http" and not (status == 200 and scope["path"] in _QUIET_PATHS):
                self._logger.info(_line(scope, status, perf_counter() - started))


def _line(scope: Scope, status: int, seconds: float) -> str:
    """Without the query, which may hold a key. A proxy's header can set the address, so that is escaped too."""
    address = (scope.get("client") or "-")[0]
    words = [_escaped(text) for text in (address, scope["method"], scope["path"])]
    notes = [f"{name}={_escaped(str(value))}" for name, value in scope.get(_NOTES, {}).items()]
    return " ".join([*words, str(status), f"{seconds:.3f}s", *notes])


def _escaped(text: str) -> str:
    return quote(text, safe="/:,", errors="replace")[:100]
