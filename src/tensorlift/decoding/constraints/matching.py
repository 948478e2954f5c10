"""A grammar over a model's tokens, and where one reply stands in it."""

import json
import re
from collections import deque
from collections.abc import Collection
from functools import lru_cache
from itertools import islice, takewhile

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tensorlift.decoding.constraints.grammars import LIMITS, Grammars, joined, one_line
from tensorlift.decoding.drafting.pacer import MAX_WIDTH
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import BadValueError, reporting


class Vocabulary:
    """A model's tokens as llguidance knows them. Building one takes most of a second."""

    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        """`size` counts the ids that the model can write."""
        self.size, self.stop_ids = size, sorted(x for x in stop_ids if 0 <= x < min(size, tokenizer.size))
        if not self.stop_ids:
            raise BadValueError("a grammar needs a stop token to end the reply with, and this model has none")
        with reporting("this model's tokenizer cannot follow a grammar", ValueError, kind=BadValueError):
            self.tokens = LLTokenizer(tokenizer.to_json(), max(size, tokenizer.size), self.stop_ids)
        # Text in a grammar never matches one of these, so they must be named by their ids.
        self.special = {text: x for x, text in tokenizer.added_tokens.items() if self.tokens.is_special_token(x)}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._compiled = lru_cache(8)(self._compile)

    def literal(self, text: str) -> str:
        """Lark for the text, with a special token wherever it spells one."""
        pieces = filter(None, self._any_special.split(text))
        return " ".join(f"<[{self.special[x]}]>" if x in self.special else json.dumps(x) for x in pieces)

    def constraint(self, grammars: Grammars) -> "Constraint":
        """At the start of a reply."""
        return Constraint(self._compiled(joined(grammars)), self)

    def _compile(self, text: str) -> LLMatcher:
        if (matcher := LLMatcher(self.tokens, text, log_level=0, limits=LIMITS)).is_error():
            raise BadValueError(f"the reply's grammar cannot be enforced: {one_line(matcher.get_error())}")
        return matcher


class Constraint:
    """Advance only a `copy`, since replies share the one that `Vocabulary` gives."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self._forced: deque[int] | None = None  # None until it is asked for at this position

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self._vocabulary)

    def forced(self) -> list[int]:
        """The next tokens, up to a pass's worth, if their text is the only choice. The tokenizer spells it."""
        if self._forced is None:
            matcher, vocabulary = self._matcher, self._vocabulary
            tokens = vocabulary.stop_ids[:1] if matcher.is_stopped() else matcher.compute_ff_tokens()
            self._check()
            self._forced = deque(takewhile(lambda x: x < vocabulary.size, tokens))
        return list(islice(self._forced, MAX_WIDTH))

    def masked(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def allowed(self, tokens: list[int]) -> int:
        """How many of them could come next."""
        return self._matcher.validate_tokens(tokens)

    def advance(self, token_id: int) -> None:
        if self._forced:
            self._forced.popleft()
        self._forced = self._forced or None
        if token_id not in self._vocabulary.stop_ids:
            self._matcher.consume_token(token_id)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise BadValueError(f"the reply's grammar cannot be followed: {one_line(self._matcher.get_error())}")
