"""Which of a row's columns hold what. Alpaca's and ShareGPT's rows become those of OpenAI's form."""

import json
from collections.abc import Mapping
from typing import Any

from tensorlift.errors import BadValueError, reporting

# The columns that may hold each field. The first that a row has is read.
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "input"),
    "completion": ("completion", "output", "response"),
    "text": ("text",),
    "input": ("input", "context"),
    "history": ("history",),
    "system": ("system", "system_prompt"),
    "tools": ("tools",),
}
# Each form's fields, and those that it may also have.
_FORMS = {
    ("messages",): ("system", "tools"),
    ("prompt", "completion"): ("input", "history", "system", "tools"),
    ("text",): (),
}
_REQUIRED = [field for form in _FORMS for field in form]
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
}


class Columns:
    def __init__(self, named: Mapping[str, str]) -> None:
        """`named` gives the column for some fields, or "" for none."""
        self._named = {field: column for field, column in named.items() if column}
        taken = {column.lower() for column in self._named.values()}
        self._names = {field: [x for x in usual if x not in taken] for field, usual in _USUAL.items()}
        self._names |= {field: [column] if column else [] for field, column in named.items()}
        self._forms = [form for form in _FORMS if self._named.keys() & set(form)]
        self._unseen = set(self._named)
        # A table has at least one of these.
        self.headers = {name.lower() for field in _REQUIRED for name in self._names[field]}

    def read(self, row: object) -> tuple[dict[str, Any], list[str]]:
        """The fields of the row's form, and the columns that are ignored."""
        if not isinstance(row, dict):
            raise BadValueError(f"a row must be an object, not {type(row).__name__}")
        present = [name for name, value in row.items() if value is not None]
        by_lower_case = {name.lower(): name for name in present}
        found = {}
        for field, names in self._names.items():
            matches = (x if x in present else by_lower_case.get(x.lower()) for x in names)
            if column := next(filter(None, matches), None):
                found[field] = column
        # Beside Alpaca's columns, `prompt` is their formatted text, which may hold the answer.
        instruction = by_lower_case.get("instruction")
        if instruction and "instruction" in self._names["prompt"] and "completion" not in by_lower_case:
            found["prompt"] = instruction
        self._unseen -= found.keys()
        if (form := self._form(found)) is None:
            held = ", ".join(present) or "nothing"
            raise BadValueError(
                f"a row holds either messages, or prompt and completion, or text; this one has {held}. "
                "Name other columns as in --columns prompt=question,completion=answer"
            )
        used = {field: found[field] for field in (*form, *_FORMS[form]) if field in found}
        # Unless they are named, these go only with Alpaca's instruction.
        is_instruction = used.get("prompt", "").lower() == "instruction"
        for field in () if is_instruction else {"input", "history"} - self._named.keys():
            used.pop(field, None)
        fields = {field: row[column] for field, column in used.items()}
        fields |= {x: _decoded(used[x], fields[x]) for x in ("messages", "history", "tools") if x in fields}
        if is_instruction or "input" in used:
            fields.setdefault("input", "")
        if isinstance(fields.get("messages"), list):
            fields["messages"] = list(map(_from_sharegpt, fields["messages"]))
        for field in fields.keys() & {"messages", "prompt", "completion"}:
            if isinstance(fields[field], list):
                fields[field] = list(map(_in_current_form, fields[field]))
        if isinstance(fields.get("tools"), list):
            fields["tools"] = [_decoded("a tool", tool) for tool in fields["tools"]]
        return fields, [name for name in present if name not in used.values() and row[name] not in ("", [])]

    def check_seen(self) -> None:
        """A misspelt name for an optional field would otherwise lose its column."""
        if field := min(self._unseen, default=None):
            raise BadValueError(f"--columns names {self._named[field]!r} for {field}, and no row has that column")

    def _form(self, found: Mapping[str, str]) -> tuple[str, ...] | None:
        """Columns with a field's own name come before the other usual ones."""
        own = {field for field in _REQUIRED if found.get(field) == field}
        if self._forms:
            forms = self._forms
        elif "messages" in own:
            # Data sets often repeat a conversation's first message as `prompt`.
            forms = [] if "completion" in own else [("messages",)]
        elif "text" in own:
            forms = [("text",)] if own == {"text"} else []
        else:
            forms = [("prompt", "completion")] if own == {"prompt", "completion"} else list(_FORMS)
        return next((form for form in forms if found.keys() >= set(form)), None)


def _decoded(name: str, value: object) -> object:
    """A table holds lists as JSON text, and so do many other files."""
    if not isinstance(value, str):
        return value
    with reporting(f"{name} is not JSON", ValueError, RecursionError, kind=BadValueError):
        return json.loads(value) if value.strip() else None


def _in_current_form(message: object) -> object:
    """OpenAI's older `function_call`, calls as JSON text, and ShareGPT's way to give a reply no weight."""
    if not isinstance(message, dict):
        return message
    message = dict(message)
    if call := message.pop("function_call", None):
        message["tool_calls"] = [{"type": "function", "function": _decoded("a function_call", call)}]
    if calls := _decoded("tool_calls", message.pop("tool_calls", None)):
        message["tool_calls"] = [_decoded("a tool call", x) for x in calls] if isinstance(calls, list) else calls
    if message.get("role") == "function":
        message["role"] = "tool"
    return message | {"weight": 0} if message.get("loss") is False else message


def _from_sharegpt(message: object) -> object:
    if not isinstance(message, dict) or "role" in message or not isinstance(message.get("from"), str):
        return message
    speaker, value = message["from"].lower(), message.get("value")
    converted = {key: x for key, x in message.items() if key not in ("from", "value")}
    converted |= {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    if speaker != "function_call":
        return converted
    calls = _decoded("a function_call", value)
    calls = calls if isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadValueError(f'a function_call needs a "name" and "arguments", and is {value!r:.60}')
    return converted | {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
