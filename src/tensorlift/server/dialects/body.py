"""A request's JSON, read into the fields of its route. A null is an absent field."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import ClassVar, Literal, Self

import msgspec
import numpy as np

from tensorlift.server import settings
from tensorlift.server.errors import ApiError

Task = Literal["generate", "embed", "rerank"]

_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[{:}]"))
_DEPTH_CHANGES = bytes.maketrans(b"[{:}]", np.array([1, 1, 0, -1, -1], np.int8).tobytes())


class Body(msgspec.Struct, kw_only=True):
    # What its model must do, unless any will serve.
    task: ClassVar[Task | None] = None
    most_bytes: ClassVar[int] = settings.MAX_BODY_BYTES
    # The fields that cannot change an answer.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Unsupported fields, each with the values that clients send when it is not in use.
    idle: ClassVar[Mapping[str, Sequence[object]]] = {}
    # What to send in place of an unsupported field.
    advice: ClassVar[Mapping[str, str]] = {}

    model: str = ""

    @property
    def needs(self) -> Task | None:
        return self.task

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        _check_structure(body)
        try:
            given = msgspec.json.decode(body.decode("utf-8-sig"), type=dict[str, object])
        except ValueError as error:
            raise ApiError(400, f"the body must be a JSON object in UTF-8: {error}", code="invalid_json") from error
        fields = {name: value for name, value in given.items() if value is not None and name not in cls.ignored}
        for name, value in fields.items():
            if name not in cls.__struct_fields__ and value not in cls.idle.get(name, []):
                raise unsupported(name, cls._advice_on(name))
            if isinstance(value, float) and value.is_integer():  # JSON does not tell 2.0 from 2.
                fields[name] = int(value)
        try:
            return msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            place = re.search(r"`\$\.([^`]+?)(?:\[\.\.\.\])?`$|field `(\w+)`$", str(error))
            message = re.sub(r"^Invalid (enum )?value", "This server does not support", str(error).replace("`$.", "`"))
            raise ApiError(400, message, place and (place[1] or place[2])) from error

    @classmethod
    def _advice_on(cls, name: str) -> str:
        similar = get_close_matches(name[:50], cls.__struct_fields__, 1, 0.85)
        return cls.advice.get(name) or "".join(f"Did you mean `{other}`?" for other in similar)


def unsupported(name: str, advice: str = "") -> ApiError:
    message = f"`{name}` is not supported, and ignoring it could change the answer"
    return ApiError(400, f"{message}. {advice}" if advice else message, name, "unsupported_parameter")


def missing(name: str) -> ApiError:
    return ApiError(400, f"`{name}` is missing", name)


def _check_structure(body: bytes | bytearray) -> None:
    """Before decoding, which holds the GIL: 4 MiB of nested arrays would stop every stream for a second."""
    unescaped = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    is_in_string = np.logical_xor.accumulate(unescaped == ord('"'))
    outside_strings = unescaped[~is_in_string].tobytes()
    if outside_strings.count(b",") > settings.MAX_BODY_ITEMS:
        message = f"the body's JSON has more than {settings.MAX_BODY_ITEMS:,} items"
        raise ApiError(400, message, code="body_too_complex")
    changes = np.frombuffer(outside_strings.translate(_DEPTH_CHANGES, _NOT_STRUCTURE), np.int8)
    if np.count_nonzero(changes >= 0) > settings.MAX_BODY_PARTS:
        message = f"the body's JSON has more than {settings.MAX_BODY_PARTS:,} objects, arrays and keys"
        raise ApiError(400, message, code="body_too_complex")
    if changes.cumsum(dtype=np.int32).max(initial=0) > settings.MAX_BODY_DEPTH:
        message = f"the body's JSON is nested more than {settings.MAX_BODY_DEPTH} levels deep"
        raise ApiError(400, message, code="body_too_complex")
