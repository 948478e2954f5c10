"""A grammar over a model's tokens, and where one reply stands in it."""

import json
import re
from collections import deque
from collections.abc import Callable, Collection
from functools import lru_cache
from itertools import islice, takewhile
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tensorlift.decoding.constraints.grammars import LIMITS, Grammars, joined, one_line
from tensorlift.decoding.drafting.pacer import MAX_WIDTH
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import BadValueError, reporting

T = TypeVar("T")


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
        # These would pass for text in the middle of a reply, and end it there.
        self.plain_stops = [x for x in self.stop_ids if not self.tokens.is_special_token(x)]
        longest_first = sorted(self.special, key=len, reverse=True)
        self._any_special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._compiled = lru_cache(8)(self._compile)

    def literal(self, text: str) -> str:
        """Lark for the text, with a special token wherever it spells one."""
        pieces = filter(None, self._any_special.split(text))
        return " ".join(f"<[{self.special[x]}]>" if x in self.special else json.dumps(x) for x in pieces)

    def constraint(self, grammars: Grammars) -> "Constraint":
        """At the start of a reply."""
        text = joined(grammars)
        return Constraint(self._compiled(text), self, text)

    def compiled_again(self, text: str) -> LLMatcher:
        """For one reply, after the cached matcher has failed. Later replies do not get that one either."""
        self._compiled.cache_clear()
        return self._compile(text)

    def _compile(self, text: str) -> LLMatcher:
        if (matcher := LLMatcher(self.tokens, text, log_level=0, limits=LIMITS)).is_error():
            raise BadValueError(f"the reply's grammar cannot be enforced: {one_line(matcher.get_error())}")
        return matcher


class Constraint:
    """Advance only a `copy`, since replies share the one that `Vocabulary` gives."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, text: str) -> None:
        self._matcher, self._vocabulary, self._text = matcher, vocabulary, text
        self._consumed: list[int] = []
        self._shares_lexer = True
        self._forced: deque[int] | None = None  # None until it is asked for at this position

    def copy(self) -> "Constraint":
        """Of one that has not advanced."""
        return Constraint(self._matcher.deep_copy(), self._vocabulary, self._text)

    def forced(self) -> list[int]:
        """The next tokens, up to a pass's worth, if their text is the only choice."""
        if self._forced is None:
            is_whole = self._ask(LLMatcher.is_stopped)
            self._forced = deque(self._vocabulary.stop_ids[:1] if is_whole else self._spelt())
        return list(islice(self._forced, MAX_WIDTH))

    def _spelt(self) -> list[int]:
        """The forced text as the tokenizer spells it, as far as that is still the text.

        A tokenizer would normalise it, and would make a special token of that token's spelling. From there on
        each token is the longest that fits.
        """
        if not (tokens := self._ask(LLMatcher.compute_ff_tokens)):
            return []
        if not (count := self.allowed(tokens)):
            text = self._ask(LLMatcher.compute_ff_bytes).decode(errors="ignore")
            tokens = self._vocabulary.tokens.greedy_tokenize(text)
            count = self.allowed(tokens)
        return list(takewhile(lambda x: x < self._vocabulary.size, tokens[:count]))

    def masked(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint8)
        is_allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        if (plain_stops := self._vocabulary.plain_stops) and not self._ask(LLMatcher.is_accepting):
            is_allowed[plain_stops] = False
        return np.where(is_allowed, logits, -np.inf)

    def allowed(self, tokens: list[int]) -> int:
        """How many of them could come next. Only the mask can tell of a stop token that is text too."""
        tokens = list(takewhile(lambda x: x not in self._vocabulary.plain_stops, tokens))
        return self._ask(LLMatcher.validate_tokens, tokens)

    def advance(self, token_id: int) -> None:
        if self._forced:
            self._forced.popleft()
        self._forced = self._forced or None
        if token_id not in self._vocabulary.stop_ids:
            self._ask(LLMatcher.consume_token, token_id)
            self._consumed.append(token_id)

    def _ask(self, method: Callable[..., T], *arguments: object) -> T:
        """Even deep copies share a lexer, and its failure in one reply would end all the others."""
        answer = method(self._matcher, *arguments)
        if not self._matcher.is_error():
            return answer
        if not self._shares_lexer:
            raise BadValueError(f"the reply's grammar cannot be followed: {one_line(self._matcher.get_error())}")
        self._matcher, self._shares_lexer = self._vocabulary.compiled_again(self._text), False
        self._matcher.consume_tokens(self._consumed)
        return self._ask(method, *arguments)
