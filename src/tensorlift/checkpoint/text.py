"""What a cache entry holds about text, written by the frontend and read when decoding."""

from typing import Any

import msgspec

SETTINGS_FILE = "text.json"
TOKENIZER_FILE = "tokenizer.json"


class TextSettings(msgspec.Struct, frozen=True):
    """Everything about a checkpoint's text that the serialised backend tokenizer does not hold."""

    stop_ids: frozenset[int]
    has_tokenizer: bool = False
    chat_template: str | None = None
    special_tokens: dict[str, str] = {}  # the template's variables, such as bos_token
    split_special_tokens: bool = False
    control_tokens: tuple[str, ...] | None = None  # the checkpoint's `chat_control_tokens`, if it names them
    stop_strings: tuple[str, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    sampling: dict[str, int | float] = {}  # what generation_config.json suggests, by our options' names
    tool_template: str | None = None  # the one named "tool_use", for chats with tools
    response_template: dict[str, Any] | None = None  # transformers' description of a reply's format
