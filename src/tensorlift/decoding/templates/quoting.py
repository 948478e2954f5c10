"""Keeps a control token's spelling as text when a message holds it, and not the chat template.

Control tokens are the special tokens, and any other added tokens that make turns. Their spellings in messages are
hidden while the template runs. Any that it then writes are its own, and become stand-in tokens. The whole text goes
through a tokenizer that knows the stand-ins and no control token, so everything else splits as in any other text.

Data, such as a tool's result, comes from neither the user nor the model. In it, the marks of reasoning and of calls
stay text too, even where they are not control tokens.
"""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.templates.markers import reply_marks, turn_markers
from tensorlift.decoding.templates.message_forms import Message
from tensorlift.errors import BadValueError

ROLES = ("system", "developer", "user", "assistant", "tool")
_CUTS = re.compile(r"(?=[^\w ])|(?<=[^\w ])|\Z")  # around each sign, and at the end


class Encoded(NamedTuple):
    ids: list[int]
    offsets: np.ndarray  # [tokens, 2], where each starts and ends in the text; empty unless they were asked for

    @staticmethod
    def of(
        text: str, backend: tokenizers.Tokenizer, *, with_offsets: bool, add_special_tokens: bool = False
    ) -> "Encoded":
        # Unlike `encode`, these let other threads run meanwhile.
        encode = backend.encode_batch if with_offsets else backend.encode_batch_fast
        (encoding,) = encode([text], add_special_tokens=add_special_tokens)
        return Encoded(encoding.ids, np.array(encoding.offsets if with_offsets else (), np.int64).reshape(-1, 2))


class _Quotable:
    """Added tokens whose spellings can be kept as text."""

    def __init__(self, backend: tokenizers.Tokenizer, tokens: dict[int, tokenizers.AddedToken], stand_in: str) -> None:
        self._backend, self._stand_in = backend, stand_in
        self.tokens = tokens
        self.any = _one_of([token.content for token in tokens.values()])

    @cached_property
    def literal(self) -> tuple[tokenizers.Tokenizer, dict[int | None, int]]:
        """The tokenizer with stand-ins, and each one's real token. Copying takes a moment, and is rarely needed."""
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_special_tokens([token.content for token in self.tokens.values() if not token.special])
        backend.encode_special_tokens = True
        names = {id_: f"{self._stand_in}{id_}." for id_ in self.tokens}
        backend.add_tokens(
            [
                tokenizers.AddedToken(names[id_], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in self.tokens.items()
            ]
        )
        return backend, {backend.token_to_id(name): id_ for id_, name in names.items()}


class Quoting:
    def __init__(self, backend: tokenizers.Tokenizer, settings: TextSettings) -> None:
        self._backend = backend
        self._template = settings.chat_template or ""
        added = backend.get_added_tokens_decoder()
        if settings.split_special_tokens:  # They are text wherever they are.
            added = {id_: token for id_, token in added.items() if not token.special}
        markers = turn_markers(settings, [token.content for token in added.values()])
        stops = {added[id_].content for id_ in added.keys() & settings.stop_ids}
        controls = stops | (markers if settings.control_tokens is None else set(settings.control_tokens))
        self._ids = {token.content: id_ for id_, token in added.items()}
        controls = self._ids.keys() & controls | {token.content for token in added.values() if token.special}
        # Digits survive every filter of a template, and these cannot be guessed.
        self._hidden, self._stand_in = (f"{secrets.randbits(96):030}" for _ in range(2))
        self._controls, self._with_marks = (
            _Quotable(backend, {id_: x for id_, x in added.items() if x.content in spellings}, self._stand_in)
            for spellings in (controls, controls | reply_marks(self._template, self._ids))
        )
        # A reply may hold control tokens that the model wrote, such as the marks around its reasoning. If it spells
        # one that makes turns, it is quoting the user.
        self._turns = _one_of(controls & (markers | stops))
        self.stops = _one_of(stops)

    def hide(self, messages: Sequence[Message]) -> list[Message]:
        """Takes plain messages. Equal to them if they spell no control token and have roles that the template knows."""
        return list(map(self._hide_message, messages))

    def hide_tools(self, tools: object) -> object:
        return self._hide(tools, self._controls.any)

    def hide_data(self, value: object) -> Any:
        return self._hide(value, self._with_marks.any)

    def encode(self, rendered: str, with_offsets: bool = False) -> Encoded:
        """The tokens of what the template wrote for hidden messages."""
        if self._hidden not in rendered:
            encoded = Encoded.of(rendered, self._backend, with_offsets=with_offsets)
            if not self._has_disguised(rendered, encoded.ids):
                return encoded
        hidden = {int(x) for x in re.findall(rf"{self._hidden}(\d+)\.", rendered)}
        quotable = self._controls if hidden <= self._controls.tokens.keys() else self._with_marks
        text, places = self._with_stand_ins(rendered, quotable)
        backend, real_ids = quotable.literal
        ids, offsets = Encoded.of(text, backend, with_offsets=with_offsets)
        # A vocabulary may reach a control token through its ordinary pieces.
        for id_ in self._controls.tokens.keys() & set(ids):
            if (spelling := quotable.tokens[id_].content) in text:
                raise BadValueError(f"a message holds {spelling!r}, which this tokenizer cannot write as plain text")
        in_text, in_rendered = np.transpose(places)
        return Encoded([real_ids.get(id_, id_) for id_ in ids], np.interp(offsets, in_text, in_rendered))

    def _hide_message(self, message: Message) -> Message:
        spellings = self._turns if message["role"] == "assistant" else self._controls.any
        return self._hide(message, spellings) | {"role": self._hide_role(message["role"])}

    def _hide(self, value: object, spellings: re.Pattern[str]) -> Any:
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

    def _hide_role(self, role: str) -> str:
        """A template that writes '<|' + role + '|>' would make any token from a role, so an unknown one is cut up."""
        is_named = role.isidentifier() and any(f"{quote}{role}{quote}" in self._template for quote in "'\"")
        return role if role in ROLES or is_named else _CUTS.sub(f"{self._hidden}.", role)

    def _has_disguised(self, rendered: str, ids: list[int]) -> bool:
        """Some tokens are matched after normalising, which can turn other characters into their spelling."""
        controls = self._controls.tokens
        present = {id_: controls[id_] for id_ in controls.keys() & set(ids)}
        return any(x.normalized and ids.count(id_) > rendered.count(x.content) for id_, x in present.items())

    def _with_stand_ins(self, rendered: str, quotable: _Quotable) -> tuple[str, list[tuple[int, int]]]:
        """The text for the literal tokenizer, and pairs of the same place in it and in `rendered`."""
        places = [(0, 0)]

        def replaced(match: re.Match[str]) -> str:
            if match[1] is None:
                new = f"{self._stand_in}{self._ids[match[0]]}."
            else:
                new = quotable.tokens[int(match[1])].content if match[1] else ""
            start = match.start() + places[-1][0] - places[-1][1]
            places.extend([(start, match.start()), (start + len(new), match.end())])
            return new

        text = re.sub(rf"{self._hidden}(\d*)\.|{quotable.any.pattern}", replaced, rendered)
        return text, [*places, (len(text), len(rendered))]


def _one_of(spellings: Collection[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
