"""A spelling is text that a template writes around what the model says, with holes: `<function=⟨name⟩>`."""

import re
from itertools import takewhile

NAME, ID, INDEX, KEY = HOLES = "⟨name⟩", "⟨id⟩", "⟨index⟩", "⟨key⟩"
HOLE = re.compile(f"({'|'.join(HOLES)})")
MARKER = re.compile(r"<[^<>\s⟨]{1,60}>|\[/?[A-Z][A-Z_ ]{2,40}\]")
_WORD = re.compile(rf"{HOLE.pattern}|{MARKER.pattern}|\w+|.", re.DOTALL)


def words(spelling: str) -> list[str]:
    """Holes, markers, runs of letters, and single characters."""
    return [word[0] for word in _WORD.finditer(spelling)]


def common_start(first: str, second: str) -> str:
    """In whole words."""
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(words(first), words(second), strict=False))
    return "".join(word for word, _ in pairs)


def trigger(spelling: str) -> str:
    """What announces a spelling in free text: its start, up to a space, a hole or the end of a marker."""
    found = ""
    for word in words(spelling.lstrip()):
        if word.isspace() or word in HOLES:
            break
        found += word
        if MARKER.fullmatch(word):
            break
    return found


def stands_out(spelling: str) -> bool:
    """Whether it can be told from prose and JSON in the middle of a reply."""
    start = trigger(spelling)
    return len(start) >= 3 and not start.lstrip("[").startswith(("{", '"', "`")) and not start.isalnum()


def margins(spelling: str) -> tuple[str, str, str]:
    """The white space before, the rest, and the white space after."""
    before, core, after = spelling.partition(spelling.strip()) if spelling.strip() else ("", "", spelling)
    return before, core, after


def squeezed(spelling: str) -> str:
    return "".join(spelling.split())
