"""Messages in OpenAI's chat form, from a dialect that gives a turn as several items or blocks."""

from collections.abc import Sequence

from tensorlift.server.dialects.writer import Json
from tensorlift.server.errors import ApiError


class Conversation:
    """Items of one role that follow each other make one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self._messages: list[Json] = []  # with texts as lists of their pieces

    def say(self, role: str, texts: Sequence[str]) -> None:
        self._turn(role)["content"] += texts

    def think(self, texts: Sequence[str]) -> None:
        if any(texts):
            self._turn("assistant").setdefault("reasoning_content", []).extend(texts)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        self._turn("assistant").setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))

    def result(self, call_id: str, texts: Sequence[str]) -> None:
        self._messages.append({"role": "tool", "content": list(texts), "tool_call_id": call_id})

    def messages(self, field: str) -> list[Json]:
        if not self._messages:
            raise ApiError(400, f"`{field}` has no content", field)
        return [_joined(message) for message in self._messages]

    def _turn(self, role: str) -> Json:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _joined(message: Json) -> Json:
    """A reply is joined as it was generated. The template decides how to join the parts of others."""
    texts = message["content"]
    is_string = message["role"] == "assistant" or len(texts) < 2
    content = "".join(texts) if is_string else [{"type": "text", "text": text} for text in texts]
    return message | {"content": content, "reasoning_content": "".join(message.get("reasoning_content", ())) or None}
