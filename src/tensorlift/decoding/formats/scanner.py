"""Reads text that is still arriving. A reader is a generator, which yields when it needs more.

Nothing is decided while more text could change it, so a parse does not depend on how the text was split. Every
pattern has a bounded length, so what is held back and scanned again is bounded too.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from tensorlift.decoding.formats.spellings import HOLES, ID, INDEX, KEY, NAME, margins, trigger, words

T = TypeVar("T")
Reader = Generator[None, None, T]

MAX_GAP = 32  # characters of white space between two words of a spelling
MAX_HOLE = 256
BARE_KEY = r"""[^\s<>"'=:,(){}\[\]]"""
_GAP = rf"\s{{0,{MAX_GAP}}}+"
_LETTERS = {NAME: r"[\w.\-]", ID: r"[\w.:\-]", INDEX: r"\d", KEY: BARE_KEY}


class Pattern(NamedTuple):
    whole: re.Pattern[str]
    unfinished: re.Pattern[str]  # matches if the text ends inside it, or just at its end


class Found(NamedTuple):
    which: int
    match: re.Match[str]

    def hole(self, hole: str) -> str:
        return self.match.groupdict().get(hole[1:-1]) or ""


@lru_cache(1024)
def pattern(
    spelling: str, names: tuple[str, ...] = (), keys: tuple[str, ...] = (), ends_text: bool = False, ahead: str = ""
) -> Pattern:
    """Matches a spelling with any white space between its words, if the character `ahead` follows.

    Text keeps its own white space: after the spelling, and before one that `ends_text`, only the template's is taken.
    A name is one of `names`. A key is bare, or one of `keys`.
    """
    before, core, after = margins(spelling)
    start = trigger(core)
    steps = [(_optional(before) if ends_text else _GAP,) * 2, *map(_character, start)]
    seen: set[str] = set()
    for word in words(core[len(start) :]):
        if word.isspace():
            continue
        if start or len(steps) > 1:
            steps.append((_GAP, _GAP))
        steps += [_hole(word, {NAME: names, KEY: keys}.get(word, ()), seen)] if word in HOLES else map(_character, word)
    steps.append((f"{_GAP}(?={re.escape(ahead)})", _GAP) if ahead else (_optional(after),) * 2)
    whole, unfinished = map("".join, zip(*steps, strict=True))
    return Pattern(re.compile(whole), re.compile(unfinished + r"\Z"))


def _optional(space: str) -> str:
    return "".join(f"{re.escape(character)}?" for character in space)


def _character(character: str) -> tuple[str, str]:
    return re.escape(character), rf"(?:{re.escape(character)}|\Z)"


def _hole(hole: str, known: tuple[str, ...], seen: set[str]) -> tuple[str, str]:
    letter = _LETTERS[hole]
    choices = [re.escape(text) for text in sorted(known, key=len, reverse=True)]
    whole = (
        rf"(?:{'|'.join(choices)})(?!{letter})" if hole == NAME else "|".join([*choices, f"{letter}{{1,{MAX_HOLE}}}"])
    )
    group = "?:" if hole in seen else f"?P<{hole[1:-1]}>"
    seen.add(hole)
    others = sorted({re.escape(x) for x in set("".join(known)) if not re.match(letter, x)})
    longest = max([MAX_HOLE, *map(len, known)])
    return f"({group}{whole})", rf"(?:(?:{'|'.join([letter, *others])}){{1,{longest}}}|\Z)"


class Scanner:
    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self._text, self._at, self.has_ended = text, 0, has_ended

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def peek(self) -> Reader[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reader[str]:
        character = yield from self.peek()
        self._at += len(character)
        return character

    def run(self, characters: re.Pattern[str], emit: Callable[[str], object]) -> Reader[None]:
        """Reads the longest run of a class of `characters`, given as `[...]+`."""
        while (yield from self.peek()) and (match := characters.match(self._text, self._at)):
            self._at = match.end()
            emit(match[0])

    def match(self, patterns: Sequence[Pattern]) -> Reader[Found | None]:
        """Reads the longest that stands here."""
        while not self.has_ended and any(x.unfinished.match(self._text, self._at) for x in patterns):
            yield
        if found := _first([x.whole.match(self._text, self._at) for x in patterns]):
            self._at = found.match.end()
        return found

    def until(self, patterns: Sequence[Pattern], emit: Callable[[str], object]) -> Reader[Found | None]:
        """Emits the text before the first to occur, and reads that. None if the text ends first."""
        while True:
            text, at = self._text, self._at
            found = _first([x.whole.search(text, at) for x in patterns])
            unfinished = [] if self.has_ended else [x.unfinished.search(text, at) for x in patterns]
            certain = min((match.start() for match in unfinished if match), default=len(text))
            if found and found.match.start() < certain:
                emit(text[at : found.match.start()])
                self._at = found.match.end()
                return found
            emit(text[at:certain])
            self._at = certain
            if self.has_ended:
                return None
            yield


def _first(matches: list[re.Match[str] | None]) -> Found | None:
    found = [Found(which, match) for which, match in enumerate(matches) if match]
    return min(found, key=lambda x: (x.match.start(), -x.match.end()), default=None)
