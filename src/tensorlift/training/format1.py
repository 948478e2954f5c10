"""The examples that a run of format 1 made of its data. Nothing is trained on them.

Such a run stored only a digest of its tokens, and today's reading gives others for some templates and tokenizers.
Repeating the old reading, with its faults, is the one way to tell the same data from other data.
"""

import json
from collections.abc import Iterator
from datetime import datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from tensorlift.decoding.templates.message_forms import Message
from tensorlift.decoding.templates.quoting import Encoded
from tensorlift.frontend.checkpoint.config import context_length, read_config
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.text import read_settings
from tensorlift.frontend.tokenizer import chat_template
from tensorlift.training.conversations import Render, Text
from tensorlift.training.examples import Example, example_of
from tensorlift.training.rows import read_rows

_COLUMNS = ("messages", "prompt", "completion", "text")


def examples(model: Path, data: Path, max_length: int, now: datetime) -> list[Example]:
    """There are none for data that format 1 could not have read."""
    with quietly(f"cannot load the tokenizer in {model}"):
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False, local_files_only=True)
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    # Without a tokenizer to check them against, all the configs' stop ids count, as they did then.
    stop_ids = [x for x in (*read_settings(model, None).stop_ids, tokenizer.eos_token_id) if x is not None]
    length = min(max_length, context_length(read_config(model)) or max_length)
    found = []
    try:
        for _, row in read_rows(data, _COLUMNS):
            for text in _texts(row, tokenizer, now):
                encoded = Encoded.of(text.text, backend, with_offsets=True, add_special_tokens=not text.is_chat)
                ids, learnt = example_of(text, encoded, stop_ids, tokenizer.eos_token_id)
                if learnt[1:length].any():
                    found.append(Example(ids[:length].copy(), learnt[:length].copy()))
    except Exception:  # rows of today's other forms fail anywhere above, and a template can raise anything
        return []
    return found


def _texts(row: dict[str, Any], tokenizer: TokenizersBackend, now: datetime) -> Iterator[Text]:
    messages, tools = (json.loads(x) if isinstance(x, str) else x for x in map(row.get, ("messages", "tools")))
    prompt, completion, template = row.get("prompt"), row.get("completion"), chat_template(tokenizer)

    def render(some: list[Message], asks: bool) -> str:
        options = {"tools": tools, "chat_template": template, "strftime_now": now.strftime}
        plain = list(map(_plain, some))
        return tokenizer.apply_chat_template(plain, add_generation_prompt=asks, tokenize=False, **options)

    if messages is not None:
        yield from _conversation(messages, 0, render)
    elif completion is None:
        yield Text(row["text"], [(0, len(row["text"]))])
    elif template is None and isinstance(prompt, str):
        yield Text(prompt + completion, [(len(prompt), len(prompt + completion))])
    else:
        before = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        after = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
        yield from _conversation(before + after, len(before), render)


def _plain(message: Message) -> Message:
    fields = {key: value for key, value in message.items() if value is not None}
    if reasonings := [fields[key] for key in ("reasoning_content", "thinking", "reasoning") if key in fields]:
        fields["reasoning_content"] = reasonings[0]
        fields.setdefault("thinking", reasonings[0])
    return fields


def _conversation(messages: list[Message], first: int, render: Render) -> Iterator[Text]:
    replies = [n for n, x in enumerate(messages) if n >= first and x["role"] == "assistant" and x.get("weight") != 0]
    whole, spans = render(messages[: replies[-1] + 1], False), []
    for reply in replies:
        text = render(messages[: reply + 1], False)
        span = len(commonprefix([render(messages[:reply], True), text])), len(text.rstrip("\n"))  # noqa: RUF071
        if whole.startswith(text[: span[1]]):
            spans.append(span)
        else:
            yield Text(text, [span], True)
    yield Text(whole, spans, True)
