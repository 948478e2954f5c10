"""From the fields of a line to a request, and from a reply to the fields of a row."""

from typing import Any

import msgspec

from tensorlift.cli.asking import Asker
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.constraints.schemas import plain_json
from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.options import Options
from tensorlift.decoding.request import Request
from tensorlift.errors import BadOptionError, BadValueError, reporting
from tensorlift.model import Prompt

Row = dict[str, Any]

_SHAPES = {"schema", "regex", "grammar"}
_NOT_JSON = {"draft", "logits_processor", "on_block"}


def heading(fields: dict[str, Any]) -> Row:
    return {"id": plain_json(fields["id"], "id")} if "id" in fields else {}


def request_of(fields: dict[str, Any], asker: Asker) -> Request:
    prompt = _prompt(fields, asker)
    own = {name: _whole(value) for name, value in fields.items() if name not in ("id", "prompt", "messages")}
    for name in sorted(own.keys() & _NOT_JSON):
        raise BadOptionError(name, "cannot be set by a line")
    if "logit_bias" in own:  # JSON's keys are strings.
        with reporting("logit_bias must be an object from token ids to numbers", ValueError, kind=BadValueError):
            own["logit_bias"] = msgspec.convert(own["logit_bias"], dict[int, float], str_keys=True)
    # A reply has one shape, so the line's replaces that of the flags.
    replaced = _SHAPES if own.keys() & _SHAPES else ()
    defaults = {name: value for name, value in asker.options.items() if name not in replaced}
    return asker.model.request(prompt, Options.of(**defaults | own))


def _whole(value: object) -> object:
    """pandas writes 100.0 in a column of integers that has empty cells. From 2**53, digits would have been lost."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def _prompt(fields: dict[str, Any], asker: Asker) -> Prompt:
    match fields:
        case {"prompt": _, "messages": _}:
            raise BadValueError("the line has both prompt and messages")
        case {"prompt": str(text)} if text.strip():
            return asker.prompt(text)
        case {"prompt": _}:
            raise BadValueError("prompt must be a string that is not empty. A chat goes in messages")
        case {"messages": [{"role": "system" | "developer"}, *_] as messages}:
            return messages
        case {"messages": [dict(), *_] as messages}:
            return [*asker.opening, *messages]
        case {"messages": _}:
            raise BadValueError("messages must be a list of objects, each with a role and content")
    raise BadValueError("the line has neither prompt nor messages")


def reply_row(reply: Completion) -> Row:
    """Without the timings, which would differ from run to run."""
    row = {
        "text": reply.text,
        "content": reply.content,
        "reasoning": reply.reasoning,
        "tool_calls": [msgspec.structs.asdict(call) for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
        "prompt_tokens": reply.timings.prompt_tokens,
        "token_ids": reply.token_ids,
    }
    if reply.logprobs is not None:
        row["logprobs"] = [_logprob(x) | {"alternatives": [*map(_logprob, x.alternatives)]} for x in reply.logprobs]
    return row


def _logprob(token: Logprob) -> Row:
    return {"token_id": token.token_id, "text": token.text, "logprob": token.logprob}


def error_row(error: Exception) -> Row:
    return {"error": "there is not enough memory for this reply" if isinstance(error, MemoryError) else str(error)}
