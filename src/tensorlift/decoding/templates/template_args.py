"""A caller's own variables for a chat template, such as `enable_thinking`."""

from collections.abc import Collection, Mapping
from typing import Any

from tensorlift.decoding.constraints.schemas import plain_json
from tensorlift.errors import BadOptionError

# The names that the sandbox and the chat itself give to a template.
_TAKEN = {"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}
_TAKEN |= {"raise_exception", "strftime_now", "namespace", "dict", "range", "cycler", "joiner"}
_TAKEN |= {f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")}


def checked_args(given: object, special_tokens: Collection[str]) -> dict[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise BadOptionError("template_args", f"must be a dict, not {type(given).__name__}")
    arguments = plain_json(dict(given), "template_args")
    for name in arguments:
        if name in _TAKEN or name in special_tokens:
            raise BadOptionError("template_args", f"may not replace {name!r}")
    documents = arguments.get("documents") or []
    if not isinstance(documents, list) or not all(isinstance(x, dict) for x in documents):
        raise BadOptionError("template_args", 'needs a list of "documents", such as [{"title": ..., "text": ...}]')
    return arguments
