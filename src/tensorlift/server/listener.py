"""The socket, and the server's life from its first request to the end of its drain."""

import asyncio
import signal
import socket
import sys

import uvicorn

from tensorlift.errors import TensorliftError
from tensorlift.model import Model
from tensorlift.server.app import build_app
from tensorlift.server.gate import is_loopback
from tensorlift.server.scheduler import Scheduler
from tensorlift.server.settings import MAX_CONNECTIONS, Settings

# For the errors that end a drain to reach their clients.
_LAST_SECONDS = 5


def bind(host: str, port: int) -> socket.socket:
    """Apart from `serve`, so that a port in use is reported before a model is compiled."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise TensorliftError(f"cannot listen on {host} port {port}: {error}") from error
    return bound


def serve(model: Model, settings: Settings, bound: socket.socket) -> None:
    """Returns after SIGTERM, once the open requests have been answered."""
    if model.tokenizer is None:
        raise TensorliftError("this model has no tokenizer files (such as tokenizer.json), so it cannot serve text")
    host, port, *_ = bound.getsockname()
    if not is_loopback(host) and settings.api_key is None:
        print("Anyone who can reach this address can use the model. --api-key restricts that.", file=sys.stderr)
    server = _Server(model, settings)
    # uvicorn hands the signal on after draining, which by default would end the process as killed.
    signal.signal(signal.SIGTERM, server.handle_exit)
    bound.listen()
    print(f"Serving {settings.name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1", file=sys.stderr)
    server.run([bound])


class _Server(uvicorn.Server):
    def __init__(self, model: Model, settings: Settings) -> None:
        self._scheduler, self._drain_seconds = Scheduler(model.engine, settings), settings.drain_seconds
        config = uvicorn.Config(
            build_app(model, settings, self._scheduler),
            log_level="error",
            access_log=False,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS + self._scheduler.capacity,
            timeout_graceful_shutdown=settings.drain_seconds + _LAST_SECONDS,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._scheduler.reserved:
            print(f"Finishing the open requests, for up to {self._drain_seconds} s.", file=sys.stderr)
        asyncio.get_running_loop().call_later(self._drain_seconds, self._scheduler.stop)
        await super().shutdown(sockets)
