"""Failures, and their body as OpenAI's clients expect it."""

from typing import Any

from tensorlift.decoding.budget import is_out_of_memory
from tensorlift.errors import BadValueError, TensorliftError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
# A message may quote the request.
_MOST_CHARACTERS = 500


class ApiError(TensorliftError):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message[:_MOST_CHARACTERS])
        self.status, self.param, self.code = status, param and param[:_MOST_CHARACTERS], code
        self.headers = _HEADERS.get(status, {})

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def failure(error: Exception) -> ApiError:
    """Of a reply that had begun."""
    if is_out_of_memory(error):
        return ApiError(503, "the server could not get memory")
    if isinstance(error, BadValueError):  # such as a grammar that no token fits
        return ApiError(400, str(error))
    if isinstance(error, TensorliftError):
        return ApiError(500, str(error))
    return ApiError(500, f"the model failed: {error}")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")
