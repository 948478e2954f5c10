"""Starts a server on the loopback address, and talks to it with the standard library."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPResponse
from typing import IO, Any, NamedTuple

CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
HANG_SECONDS = 120
_LAST_EVENTS = "message_stop", "response.completed", "response.incomplete"


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log_file: IO[bytes]

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def log(self) -> str:
        self.log_file.seek(0)
        return self.log_file.read().decode()

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS))

    @contextmanager
    def open(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPResponse]:
        """A POST if there is a body. Leaving early disconnects."""
        with self.connect() as connection:
            send(connection, path, body, **headers)
            with connection.getresponse() as response:
                yield response

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            lines = [line.rpartition(" ") for line in response.read().decode().splitlines() if line[0] != "#"]
        return {name.removeprefix("tensorlift_"): float(value) for name, _, value in lines}


def send(connection: HTTPConnection, path: str, body: Any, **headers: str) -> None:
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, {"Content-Type": "application/json"} | headers)


def chunks(response: HTTPResponse) -> Iterator[Any]:
    """Of a stream, which must end properly."""
    for line in response:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b"data: "):
            yield (event := json.loads(line[6:]))
            if event.get("type") in _LAST_EVENTS:
                return
    raise ConnectionError("the stream ended early")


@contextmanager
def started(*command: object) -> Iterator[Server]:
    """The command takes --port, and is ready when /health answers."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile("a+b") as log:
        process = subprocess.Popen([*map(str, command), "--port", str(port)], stdout=log, stderr=log)
        try:
            _wait_until_ready(server := Server(process, port, log))
            yield server
        finally:
            process.kill()
            process.wait()


def tensorlift_server(model: object, *options: object) -> Any:
    return started(sys.executable, "-m", "tensorlift", "serve", model, *options)


def _wait_until_ready(server: Server) -> None:
    while server.process.poll() is None:
        with suppress(ConnectionError):
            if server.call("/health")[0] == 200:
                return
        time.sleep(0.05)
    raise RuntimeError(f"the server did not start:\n{server.log}")
