"""A model's reply format, and the parser and the grammar that it gives one reply."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import astuple, replace

from tensorlift.decoding.formats.parsing import ReplyParser
from tensorlift.decoding.formats.syntax import Calls, Choice, Content, Head, Place, Syntax, Tool
from tensorlift.decoding.parts import Parser

if TYPE_CHECKING:
    from tensorlift.decoding.constraints.grammars import Grammar, Grammars
    from tensorlift.decoding.constraints.matching import Vocabulary


class ReplyFormat(Syntax, frozen=True):
    """With no `calls` and no `refusal`, the template writes no calls.

    A `prompt` is rendered text, of which only the end is read. `continued` is the message that the reply goes on with.
    """

    refusal: str = ""  # why the calls that the template writes cannot be learnt

    def with_calls(self, calls: Calls) -> "ReplyFormat":
        return replace(self, calls=calls, refusal="")

    def with_aliases(self, marker: str, aliases: Sequence[str]) -> "ReplyFormat":
        """Calls may also open with one of the `aliases` in place of the `marker`."""
        assert self.calls is not None
        head = self.calls.heads[0]
        others = [Head(*(x and x.replace(marker, alias, 1) for x in astuple(head))) for alias in aliases]
        return self.with_calls(replace(self.calls, heads=(*self.calls.heads, *others)))

    def parser(
        self, prompt: str, tools: Sequence[Tool] = (), continued: str | None = None, has_answer: bool = False
    ) -> Parser:
        """If it `has_answer`, the content follows a grammar, and no call is looked for inside it."""
        if not (self.reasoning or self.content != Content() or (self.calls and tools)):
            return Parser()
        return ReplyParser(self, self._place(prompt, continued), tools, has_answer)

    def grammars(
        self,
        vocabulary: "Vocabulary",
        prompt: str,
        tools: Sequence[Tool] = (),
        choice: Choice = "auto",
        parallel: bool = True,
        answer: "Grammar | None" = None,
        continued: str | None = None,
    ) -> "Grammars | None":
        """Of the whole reply, whose content follows `answer`. None if any reply will do."""
        from tensorlift.decoding.formats.reply_grammar import reply_grammars

        if not (self.calls and tools) and answer is None:
            return None
        return reply_grammars(self, self._place(prompt, continued), vocabulary, tools, choice, parallel, answer)

    def _place(self, prompt: str, continued: str | None) -> Place:
        said = (continued or "").strip()
        if self.reasoning is None:
            return "start" if continued is None else "content"
        opening, closing = self.reasoning.open.strip(), self.reasoning.close.strip()
        before = prompt.rstrip().removesuffix(said).rstrip()
        if (before.endswith(opening) or said.startswith(opening)) and closing not in said:
            return "reasoning"
        if continued is not None:
            return "content"
        return "reasoned" if before.endswith(closing) and not self.reasoning.reopens else "start"
