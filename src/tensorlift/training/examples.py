"""From rows to tokens, and which of them the loss falls on."""

from collections.abc import Callable, Iterator
from datetime import datetime
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorlift.decoding.chat_template import render_chat
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.frontend.checkpoint.config import context_length, read_config
from tensorlift.frontend.tokenizer import read_tokenizer
from tensorlift.training.rows import COLUMNS, read_rows

# Each reply renders the conversation up to it.
MOST_MESSAGES = 1000
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Example(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray  # for each token


class _Text(NamedTuple):
    text: str
    replies: list[tuple[int, int]]  # spans of characters
    is_chat: bool = False


class Reader:
    def __init__(self, model: Path, max_length: int, now: datetime) -> None:
        self.tokenizer = read_tokenizer(model)
        if self.tokenizer is None:
            raise BadValueError(f"{model} has no tokenizer, which finetune needs")
        config, template = read_config(model), self.tokenizer.chat_template
        self._template: Any = template.get("default") if isinstance(template, dict) else template
        self._variables = self.tokenizer.special_tokens_map | {"strftime_now": now.strftime}
        self._vocabulary = config.get_text_config(decoder=True).vocab_size
        self._max_length = min(max_length, context_length(config) or max_length)

    def examples(self, path: Path, note: Callable[[str], None]) -> list[Example]:
        found, cut, dropped = [], [], []
        for place, row in read_rows(path):
            try:
                examples = [self._tokenised(text) for text in self._texts(row)]
            except TensorliftError as error:
                raise BadValueError(f"{path}, {place}: {error}") from error
            for ids, learnt in examples:
                if len(ids) > self._max_length:
                    cut.append(place)
                if learnt[1 : self._max_length].any():
                    found.append(Example(ids[: self._max_length].copy(), learnt[: self._max_length].copy()))
                else:
                    dropped.append(place)
        if cut:
            note(f"{len(cut)} examples are truncated to {self._max_length} tokens, first at {cut[0]}; see --max-length")
        if dropped:
            note(f"{len(dropped)} examples have no token of a reply left and are dropped, first at {dropped[0]}")
        if not found:
            raise BadValueError(f"{path} holds no example to learn from")
        return found

    def _texts(self, row: Any) -> Iterator[_Text]:
        if not isinstance(row, dict):
            raise BadValueError(f"a row must be an object, not {type(row).__name__}")
        given = {name: row[name] for name in COLUMNS if row.get(name) is not None}
        # Data sets often repeat a conversation's first message as `prompt`.
        if "messages" in given and "completion" not in given:
            yield from self._conversation(_messages("messages", given["messages"]), 0, row.get("tools"))
        elif given.keys() == {"prompt", "completion"}:
            yield from self._pair(given["prompt"], given["completion"], row.get("tools"))
        elif given.keys() == {"text"}:
            yield _Text(_filled("text", given["text"]), [(0, len(given["text"]))])
        else:
            names = ", ".join(name for name, value in row.items() if value is not None) or "nothing"
            raise BadValueError(f"a row holds either messages, or prompt and completion, or text; this one has {names}")

    def _pair(self, prompt: Any, completion: Any, tools: Any) -> Iterator[_Text]:
        if self._template is None and isinstance(prompt, str):
            text = prompt + _filled("completion", completion)
            yield _Text(text, [(len(prompt), len(text))])
            return
        before, after = (
            _messages(name, x if isinstance(x, list) else [{"role": role, "content": _filled(name, x)}])
            for name, role, x in (("prompt", "user", prompt), ("completion", "assistant", completion))
        )
        yield from self._conversation(before + after, len(before), tools)

    def _conversation(self, messages: list[Any], first: int, tools: Any) -> Iterator[_Text]:
        """A reply stands alone if the template rewrites it once more follows, as when it drops reasoning."""
        if self._template is None:
            raise BadValueError("this model has no chat template, so it needs prompt and completion, or text")
        replies = [n for n, message in enumerate(messages) if n >= first and message["role"] == "assistant"]
        if not replies or not replies[0]:
            raise BadValueError("a conversation needs a reply from the assistant, after some other message")

        def rendered(count: int, asks: bool = False) -> str:
            return render_chat(self._template, messages[:count], self._variables, asks, tools)

        whole, spans = rendered(replies[-1] + 1), []
        for reply in replies:
            text = rendered(reply + 1)
            span = len(commonprefix([rendered(reply, asks=True), text])), len(text.rstrip("\n"))  # noqa: RUF071
            if whole.startswith(text[: span[1]]):
                spans.append(span)
            else:
                yield _Text(text, [span], True)
        yield _Text(whole, spans, True)

    def _tokenised(self, text: _Text) -> Example:
        try:
            text.text.encode()
        except UnicodeEncodeError as error:
            raise BadValueError("the text holds half of a surrogate pair") from error
        # A chat template writes its own special tokens.
        encoded = self.tokenizer.backend_tokenizer.encode(text.text, add_special_tokens=not text.is_chat)
        starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        ids, learnt = np.array(encoded.ids, np.int32), np.zeros(len(encoded.ids), bool)
        for first, last in text.replies:
            learnt |= (ends > first) & (starts < last)
        if not text.is_chat and (end := self.tokenizer.eos_token_id) is not None:
            if end not in ids[-1:]:
                ids, learnt = np.append(ids, np.int32(end)), np.append(learnt, True)
            learnt[-1] = True
        if ids.max(initial=0) >= self._vocabulary:
            raise BadValueError(f"the token {ids.max()} is outside the model's vocabulary of {self._vocabulary}")
        return Example(ids, learnt)


def _filled(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadValueError(f"{name} must be text that is not empty, and is {value!r:.40}")
    return value


def _messages(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list) or not 1 <= len(value) <= MOST_MESSAGES:
        raise BadValueError(f"{name} must be a list of 1 to {MOST_MESSAGES} messages")
    for place, message in enumerate(value):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise BadValueError(f'{name}[{place}] needs a "role" among {", ".join(_ROLES)}')
        if message["role"] == "assistant" and not (message.get("content") or message.get("tool_calls")):
            raise BadValueError(f'{name}[{place}] is a reply with no "content"')
    return value
