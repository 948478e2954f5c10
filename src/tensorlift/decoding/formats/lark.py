"""Writes a grammar in llguidance's Lark.

Its lexer is greedy and never backs up. So free text and the marker that ends it are one lexeme, and a run of fixed
text is one lexeme too.
"""

import json
import re
from collections.abc import Iterable

from tensorlift.decoding.constraints.grammars import Grammar, Grammars
from tensorlift.decoding.constraints.matching import Vocabulary
from tensorlift.decoding.formats.spellings import HOLE, ID, INDEX, trigger
from tensorlift.errors import BadOptionError

MAX_SIZE = 1 << 22
ANY = "(?s:.*)"
# The ids that templates insist on have nine letters and digits.
_HOLES = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/"}
_FIRST_LEXEME = re.compile(r'"(?:[^"\\]|\\.)*"')


def regex_of(text: str) -> str:
    return "".join(x if x.isalnum() or not x.isascii() else f"\\x{ord(x):02x}" for x in text)


def either(choices: Iterable[str]) -> str:
    return "(" + " | ".join(choice.strip() or '""' for choice in dict.fromkeys(choices)) + ")"


class Lark:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._names: dict[tuple[str, str], str] = {}
        self._inner: Grammars = {}
        self._size = 0

    def grammars(self, start: str) -> Grammars:
        lines = [f"start: {start}"]
        lines += [f"{name}{'[lazy]' * (kind == 'until')}: {body}" for (kind, body), name in self._names.items()]
        return {"reply": {"lark_grammar": "\n".join(lines)}, **self._inner}

    def rule(self, body: str) -> str:
        return self._named("rule", body.strip() or '""')

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def _named(self, prefix: str, body: str) -> str:
        self._grow(len(body))
        return self._names.setdefault((prefix, body), f"{prefix}_{len(self._names)}")

    def _grow(self, characters: int) -> None:
        self._size += characters
        if self._size > MAX_SIZE:
            raise BadOptionError("tools", f"need a grammar of more than {MAX_SIZE:,} characters")

    def embedded(self, grammar: Grammar) -> str:
        self._grow(len(json.dumps(grammar)))
        self._inner[name := f"inner_{len(self._inner)}"] = grammar
        return self.rule(f"@{name}")

    def spelt(self, spelling: str) -> str:
        return " ".join(_HOLES.get(piece) or self._vocabulary.literal(piece) for piece in HOLE.split(spelling) if piece)

    def around(self, before: str, text: str, after: str) -> str:
        """Two spellings with a caller's text between them, which makes no hole or special token."""
        return self.spelt(f"{before}\0{after}").replace(r"\u0000", json.dumps(text)[1:-1])

    def free_text(self, without: Iterable[str], not_starting: Iterable[str] = (), matching: Iterable[str] = ()) -> str:
        """A terminal for text that holds none of `without`. The other two are regexes."""
        terms = [f"/{regex}/" for regex in matching] or [f"/{ANY}/"]
        if banned := sorted({regex_of(text) for text in without if text}):
            terms.append(f"~/{ANY}({'|'.join(banned)}){ANY}/")
        if starts := sorted(set(not_starting)):
            terms.append(f"~/({'|'.join(starts)}){ANY}/")
        return self.terminal(" & ".join(terms))

    def then(self, text: str, spelling: str, is_last: bool = False) -> str:
        """The terminal `text`, which does not hold the spelling's trigger, and then the spelling.

        llguidance fails if only a special token may follow a lexeme that it has not ended, and it ends a lazy one at
        once. That would also cut short a longer spelling with the same start, so one that `is_last` stays greedy.
        """
        rest = self.spelt(spelling)
        if not (first := _FIRST_LEXEME.match(rest)):
            return f"{text} {rest}"
        is_lazy = trigger(spelling) in json.loads(first[0]) and not (is_last and first[0] == rest)
        return self._named("until" if is_lazy else "TEXT", f"{text} {first[0]}") + rest[first.end() :]

    def one_of(self, texts: Iterable[str]) -> str:
        return self.terminal(" | ".join(json.dumps(text, ensure_ascii=False) for text in texts))
