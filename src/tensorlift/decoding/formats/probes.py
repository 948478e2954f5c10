"""Has a chat template write replies whose every word is known, and cuts each out of its conversation."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from tensorlift.decoding.formats.kinds import kind_of
from tensorlift.decoding.formats.spellings import MARKER, common_start
from tensorlift.decoding.formats.syntax import Tool
from tensorlift.decoding.templates.metering import TemplateLimitError
from tensorlift.errors import TensorliftError

Message = dict[str, Any]
# Takes messages, tools, and whether to end by asking for a reply.
Render = Callable[[list[Message], list[Message] | None, bool], str]

# No template has these words, and its filters leave them alone.
QUESTION, THOUGHT, ANSWER = "Zqquestion", "Zqthought", "Zqanswer"
NAMES = "zqfirst", "zqsecond", "zqthird"
IDS = "zqcallone", "zqcalltwo", "zqcallsix"  # some templates insist on nine characters
_USER = {"role": "user", "content": QUESTION}
MAX_WRITTEN = 10_000
_POSTSCRIPT = 200  # characters, which is more than any run of markers has

Arguments = dict[str, Any]


class UnlearnableError(Exception):
    """Its message completes "the template ..."."""


class Reply(NamedTuple):
    before: str  # from the question to where this rendering and the prompt part ways
    text: str  # from there to the stop token
    rest: str  # what the prompt has in its place
    beyond: str  # from the stop token on


def tools_for(calls: Sequence[Arguments]) -> list[Tool]:
    """A tool for each call, whose schema its arguments fit."""
    return [Tool(name, _schema(arguments)) for name, arguments in zip(NAMES, calls, strict=False)]


def _schema(value: object) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": kind_of(value), "description": "Any"}
    if isinstance(value, dict):
        properties = {key: _schema(x) for key, x in value.items()}
        return schema | {"properties": properties, "required": list(value)}
    return schema | {"items": {"type": "string"}} if isinstance(value, list) else schema


class Probes:
    def __init__(self, render: Render, stops: Collection[str]) -> None:
        self._render, self._stops = render, [stop for stop in stops if stop]
        self.failure_on_tools: UnlearnableError | None = None
        functions = [{"name": name, "description": "Any", "parameters": _schema({"any": ""})} for name in NAMES]
        self._tools: list[Message] | None = [{"type": "function", "function": function} for function in functions]
        try:
            self.prompt = self._after_question([], asks=True)
        except UnlearnableError as error:
            self._tools, self.failure_on_tools = None, error
            self.prompt = self._after_question([], asks=True)

    def reply(self, thought: str = "", answer: str = "", calls: Sequence[Arguments] = ()) -> Reply:
        message: Message = {"role": "assistant", "content": answer}
        if thought:
            message |= {"reasoning_content": thought, "reasoning": thought}
        if calls:
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                for call_id, name, arguments in zip(IDS, NAMES, calls, strict=False)
            ]
        try:
            written = self._after_question([message], asks=False)
        except UnlearnableError:  # some templates insist on a thought, if only an empty one
            written = self._after_question([{"reasoning_content": ""} | message], asks=False)
        prompt, written = self._without_postscript(written)
        before = common_start(prompt, written)
        text = written[len(before) :]
        end = min((text.index(stop) for stop in self._stops if stop in text), default=len(text))
        return Reply(before, text[:end], prompt[len(before) :], text[end:])

    def _without_postscript(self, written: str) -> tuple[str, str]:
        """The prompt and a conversation, less the instructions that some templates put after the last message."""
        for marker in MARKER.finditer(self.prompt):
            postscript = written[written.rfind(self.prompt[marker.start() :][:_POSTSCRIPT]) :]
            if len(postscript) >= _POSTSCRIPT and postscript in self.prompt:
                return self.prompt.replace(postscript, ""), written.removesuffix(postscript)
        return self.prompt, written

    def _after_question(self, replies: list[Message], asks: bool) -> str:
        try:
            written = self._render([_USER, *replies], self._tools, asks)
        except TemplateLimitError:
            raise
        except TensorliftError as error:
            raise UnlearnableError(f"fails on a trial conversation ({error})") from error
        if QUESTION not in written:
            raise UnlearnableError("leaves the user's message out")
        if len(rest := written.rpartition(QUESTION)[2]) > MAX_WRITTEN:
            raise UnlearnableError(f"writes more than {MAX_WRITTEN:,} characters for a short reply")
        return rest
