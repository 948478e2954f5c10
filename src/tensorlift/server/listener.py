"""The socket, and the server's life from its first request to the end of its drain."""

import asyncio
import gc
import ipaddress
import signal
import socket
import sys
import time
from collections.abc import Mapping
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.server import HANDLED_SIGNALS

from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import reporting
from tensorlift.model import Model
from tensorlift.server.app import build_app
from tensorlift.server.catalog import Catalog
from tensorlift.server.gate import Gate
from tensorlift.server.served import Served
from tensorlift.server.settings import MAX_CONNECTIONS, PATIENCE_SECONDS, Settings

# For the errors that end a drain to reach their clients.
_LAST_SECONDS = 5


def bind(host: str, port: int) -> socket.socket:
    """Apart from `serve`, so that a port in use is reported before a model is compiled."""
    with reporting(f"cannot listen on {host} port {port}", OSError, UnicodeError):
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        # On Windows, SO_REUSEADDR would share a port that is in use, and a restart needs no option.
        bound.setsockopt(socket.SOL_SOCKET, getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR), 1)
        bound.bind(address)
    return bound


def serve(model: Model | Encoder | Mapping[str, Model | Encoder], settings: Settings, bound: socket.socket) -> None:
    """Returns after SIGTERM or Ctrl-C, once the open requests have been answered. Several models come by name."""
    catalog = Catalog.of(model if isinstance(model, Mapping) else {settings.name: model}, settings)
    host, port, *_ = bound.getsockname()
    if not ipaddress.ip_address(host).is_loopback and settings.api_key is None:
        print("Anyone who can reach this address can use the model. --api-key restricts that.", file=sys.stderr)
    for served in catalog:
        if isinstance(served, Served) and served.context < served.model.context:
            whose = f"{served.name}: " if len(catalog) > 1 else ""
            shortage = f"{served.runner.budget}, which is less than the context of {served.model.context}."
            print(whose + shortage, file=sys.stderr)
    server = _Server(catalog, settings)
    for stop in HANDLED_SIGNALS:  # from now, and not only once uvicorn has started. Windows adds Ctrl-Break
        signal.signal(stop, server.handle_exit)
    gc.freeze()  # A large body sets off full collections, which would stop every stream to visit all modules.
    bound.listen()
    names = ", ".join(x.name for x in catalog)
    print(f"Serving {names} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)
    server.run([bound])


class _Server(uvicorn.Server):
    def __init__(self, catalog: Catalog, settings: Settings) -> None:
        self._runners, self._gate = [x.runner for x in catalog], Gate(settings.api_key)
        self._drain_seconds = settings.drain_seconds
        self._idle_since: dict[tuple[Any, object], float] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        config = uvicorn.Config(
            build_app(catalog, settings, self._gate),
            log_level="error",
            access_log=False,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS + sum(x.capacity for x in self._runners),
        )
        super().__init__(config)
        self._connections: set[Any] = self.server_state.connections

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._drop_idle_connections()
        return await super().on_tick(counter)

    def _drop_idle_connections(self) -> None:
        """uvicorn would wait for ever for a request that never comes, or for a client to read its last answer."""
        now, since = time.monotonic(), self._idle_since
        idle = [
            (x, x.cycle)
            for x in self._connections
            if not x.cycle or x.cycle.response_complete or x.transport.is_closing()
        ]
        self._idle_since = {key: since.get(key, now) for key in idle}
        for (connection, _), start in self._idle_since.items():
            if now - start > PATIENCE_SECONDS:
                connection.transport.abort()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain. uvicorn's own handler would leave the open requests without an answer."""
        if self.should_exit:
            self._drain_seconds = 0
        if self._loop and not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._end_drain)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.call_later(self._drain_seconds, self._end_drain)
        if any(x.reserved for x in self._runners):
            print(f"Finishing the open requests, for up to {self._drain_seconds} s. Ctrl-C ends them.", file=sys.stderr)
        await super().shutdown(sockets)

    def _end_drain(self) -> None:
        self._gate.close()
        for runner in self._runners:
            runner.stop()
        asyncio.get_running_loop().call_later(_LAST_SECONDS, self._drop_all_connections)

    def _drop_all_connections(self) -> None:
        for connection in list(self._connections):
            connection.transport.abort()
