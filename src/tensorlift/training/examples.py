"""From rows to tokens, and which of them the loss falls on."""

from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorlift.decoding.chat_template import render_chat
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.frontend.checkpoint.config import context_length, read_config
from tensorlift.frontend.endings import read_endings
from tensorlift.frontend.tokenizer import chat_template, read_tokenizer
from tensorlift.training.conversations import Text, checked_messages, texts_of
from tensorlift.training.rows import COLUMNS, read_rows


class Example(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray  # for each token


class Reader:
    def __init__(self, model: Path, max_length: int, now: datetime) -> None:
        self.tokenizer = read_tokenizer(model)
        if self.tokenizer is None:
            raise BadValueError(f"{model} has no tokenizer, which finetune needs")
        config = read_config(model)
        self._template: Any = chat_template(self.tokenizer)
        self._variables = self.tokenizer.special_tokens_map | {"strftime_now": now.strftime}
        self._stop_ids = sorted(read_endings(model, self.tokenizer).stop_ids)
        self._vocabulary = config.get_text_config(decoder=True).vocab_size
        self._max_length = min(max_length, context_length(config) or max_length)

    def examples(self, path: Path, note: Callable[[str], None]) -> list[Example]:
        found, cut, dropped, shortened = [], [], [], []
        for place, row in read_rows(path):
            try:
                texts = list(self._texts(row))
                examples = list(map(self._tokenised, texts))
            except TensorliftError as error:
                raise BadValueError(f"{path}, {place}: {error}") from error
            shortened += [place for text in texts if not text.is_whole]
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
        if shortened:
            note(f"in {len(shortened)} rows the chat template leaves out a part of a reply, first at {shortened[0]}")
        if not found:
            raise BadValueError(f"{path} holds no example to learn from")
        return found

    def _texts(self, row: Any) -> Iterator[Text]:
        if not isinstance(row, dict):
            raise BadValueError(f"a row must be an object, not {type(row).__name__}")
        given = {name: row[name] for name in COLUMNS if row.get(name) is not None}
        # Data sets often repeat a conversation's first message as `prompt`.
        if "messages" in given and "completion" not in given:
            yield from self._conversation(checked_messages("messages", given["messages"]), 0, row.get("tools"))
        elif given.keys() == {"prompt", "completion"}:
            yield from self._pair(given["prompt"], given["completion"], row.get("tools"))
        elif given.keys() == {"text"}:
            yield Text(_filled("text", given["text"]), [(0, len(given["text"]))])
        else:
            names = ", ".join(name for name, value in row.items() if value is not None) or "nothing"
            raise BadValueError(f"a row holds either messages, or prompt and completion, or text; this one has {names}")

    def _pair(self, prompt: Any, completion: Any, tools: Any) -> Iterator[Text]:
        if self._template is None and isinstance(prompt, str):
            text = prompt + _filled("completion", completion)
            yield Text(text, [(len(prompt), len(text))])
            return
        before, after = (
            checked_messages(name, x if isinstance(x, list) else [{"role": role, "content": _filled(name, x)}])
            for name, role, x in (("prompt", "user", prompt), ("completion", "assistant", completion))
        )
        yield from self._conversation(before + after, len(before), tools)

    def _conversation(self, messages: list[Any], first: int, tools: Any) -> Iterator[Text]:
        if self._template is None:
            raise BadValueError("this model has no chat template, so it needs prompt and completion, or text")
        if tools is not None and not isinstance(tools, list):
            raise BadValueError(f"tools must be a list, not {type(tools).__name__}")
        return texts_of(
            messages, first, lambda some, asks: render_chat(self._template, some, self._variables, asks, tools)
        )

    def _tokenised(self, text: Text) -> Example:
        try:
            text.text.encode()
        except UnicodeEncodeError as error:
            raise BadValueError("the text holds half of a surrogate pair") from error
        # A chat template writes its own special tokens.
        encoded = self.tokenizer.backend_tokenizer.encode(text.text, add_special_tokens=not text.is_chat)
        starts, ends = np.array(encoded.offsets, np.int64).reshape(-1, 2).T
        ids, learnt = np.array(encoded.ids, np.int32), np.zeros(len(encoded.ids), bool)
        stops, ends_reply = np.isin(ids, self._stop_ids), False
        for first, last in text.replies:
            (places,) = ((ends > first) & (starts < last)).nonzero()
            # Some templates end a reply only with the token that opens the next turn.
            if len(places) and not stops[places].any() and stops[places[-1] + 1 :][:1].any():
                places = np.append(places, places[-1] + 1)
            learnt[places], ends_reply = True, bool(stops[places if text.is_chat else places[-1:]].any())
        if not ends_reply and learnt.any() and (end := self.tokenizer.eos_token_id) is not None:
            learnt[learnt.nonzero()[0][-1] :] = True
            if not stops[-1]:
                ids, learnt = np.append(ids, np.int32(end)), np.append(learnt, True)
        if ids.max(initial=0) >= self._vocabulary:
            raise BadValueError(f"the token {ids.max()} is outside the model's vocabulary of {self._vocabulary}")
        return Example(ids, learnt)


def _filled(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadValueError(f"{name} must be text that is not empty, and is {value!r:.40}")
    return value
