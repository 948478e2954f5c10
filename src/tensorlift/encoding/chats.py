"""Puts an encoder's texts through its chat template, in the roles that sentence-transformers gives them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.errors import TensorliftError

_ROLES = {1: ("user",), 2: ("query", "document")}
# They end differently, so the tokens in which their chats end alike are the template's.
_FILLERS = ("7", "3 5 8")
_PAIR = ("qqzqq", "ddzdd")


class Chats:
    """For one prompt, and for texts that come alone or in pairs."""

    def __init__(self, text: TextSettings, arguments: Mapping[str, object], prompt: str, texts: int) -> None:
        self._text, self._roles, self._arguments = text, _ROLES[texts], dict(arguments)
        self._asks = bool(self._arguments.pop("add_generation_prompt", False))
        self._system = [{"role": "system", "content": prompt}] if prompt else []
        if texts == 2 and not all(x in self.render(_PAIR) for x in _PAIR):
            raise TensorliftError("the model's chat template leaves out the roles 'query' and 'document' of a pair")

    def render(self, texts: Sequence[str]) -> str:
        messages = self._system + [{"role": role, "content": x} for role, x in zip(self._roles, texts, strict=True)]
        source, variables = self._text.chat_template or "", self._text.special_tokens
        return render_chat(source, messages, variables, self._asks, arguments=self._arguments)

    def ending(self, encode: Callable[[str], list[int]]) -> list[int]:
        """The tokens after the last text. Pooling may read the last of them, so a chat that is cut keeps them."""
        backwards = [encode(self.render([filler] * len(self._roles)))[::-1] for filler in _FILLERS]
        shared = [x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*backwards, strict=False))]
        return shared[::-1] if len(shared) < min(map(len, backwards)) else []
