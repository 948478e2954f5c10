"""Keeps a special token's spelling as text when a message holds it, and not the chat template.

Spellings in messages are hidden while the template runs. Any that it then writes are its own, and become stand-in
tokens. The whole text goes through a tokenizer that knows the stand-ins and no special token, so everything else
splits as it would in any other text.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from tensorlift.errors import BadValueError


class Quoting:
    def __init__(self, backend: tokenizers.Tokenizer, stop_ids: Collection[int], turns: str) -> None:
        """`turns` is what the template writes for a conversation in plain words."""
        self._backend = backend
        self._tokens = {id_: token for id_, token in backend.get_added_tokens_decoder().items() if token.special}
        self._ids = {token.content: id_ for id_, token in self._tokens.items()}
        self._any = _one_of(self._ids)
        # A reply may hold special tokens that the model wrote, such as the marks around its reasoning. If it spells
        # one that makes turns, it is quoting the user.
        self._turns = _one_of([spelling for spelling, id_ in self._ids.items() if id_ in stop_ids or spelling in turns])
        # Digits survive every filter of a template, and these cannot be guessed.
        self._hidden, self._stand_in = (f"{secrets.randbits(96):030}" for _ in range(2))

    def hide(self, messages: Sequence[Any]) -> list[Any]:
        """Equal to `messages` if they spell no special token."""
        return [self._hide(x, self._turns if x["role"] == "assistant" else self._any) for x in messages]

    def encode(self, rendered: str) -> list[int]:
        """The ids of what the template wrote for hidden messages."""
        text = self._any.sub(lambda match: f"{self._stand_in}{self._ids[match[0]]}.", rendered)
        text = re.sub(rf"{self._hidden}(\d*)\.", lambda x: self._tokens[int(x[1])].content if x[1] else "", text)
        backend, real_ids = self._literal
        ids = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        # A vocabulary may reach a special token through its ordinary pieces.
        for id_ in self._tokens.keys() & set(ids):
            if (spelling := self._tokens[id_].content) in text:
                raise BadValueError(f"a message holds {spelling!r}, which this tokenizer cannot write as plain text")
        return [real_ids.get(id_, id_) for id_ in ids]

    def _hide(self, value: Any, spellings: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return spellings.sub(lambda match: f"{self._hidden}{self._ids[match[0]]}.", value)
        if isinstance(value, Mapping):
            return {self._hide(key, spellings): self._hide(item, spellings) for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        items = [self._hide(item, spellings) for item in value]
        # Templates join a message's parts, which could complete a spelling.
        parts = [item for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
        if spellings.search("".join(part["text"].strip() for part in parts)):
            for part in parts:
                part["text"] += f"{self._hidden}."
        return items if isinstance(value, list) else tuple(items)

    @cached_property
    def _literal(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The tokenizer with stand-ins, and each one's special token. Copying takes a moment, and is rarely needed."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.encode_special_tokens = True
        names = {id_: f"{self._stand_in}{id_}." for id_ in self._tokens}
        backend.add_tokens(
            [
                tokenizers.AddedToken(names[id_], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in self._tokens.items()
            ]
        )
        return backend, {backend.token_to_id(name): id_ for id_, name in names.items()}


def _one_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
