"""Cut streamed text at a stop string without ever showing part of one."""

from collections.abc import Iterable, Sequence

from tensorlift.errors import TensorliftError


class StopStrings:
    """Passes text through, holding back any ending that could still grow into a stop string."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.strings = (stop,) if isinstance(stop, str) or not isinstance(stop, Iterable) else tuple(stop)
        for string in self.strings:
            if not isinstance(string, str) or not string:
                raise TensorliftError(f"each stop must be a non-empty string, not {string!r}")
        self.found: str | None = None
        self.held = ""

    def push(self, piece: str) -> str:
        """The text that is now safe to show."""
        text = self.held + piece
        matches = [(start + len(x), start, x) for x in self.strings if (start := text.find(x)) >= 0]
        if matches:
            # The first to be completed wins, so the cut does not depend on where tokens begin.
            _, start, self.found = min(matches)
            self.held = ""
            return text[:start]
        safe = next((start for start in range(len(text)) if self._could_begin(text[start:])), len(text))
        self.held = text[safe:]
        return text[:safe]

    def _could_begin(self, ending: str) -> bool:
        return any(string.startswith(ending) for string in self.strings)
