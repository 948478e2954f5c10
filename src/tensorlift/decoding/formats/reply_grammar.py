"""The grammar of a whole reply. It spells everything as the template would, and the parser reads all it accepts."""

import re
from collections.abc import Sequence
from functools import cached_property

from tensorlift.decoding.constraints.grammars import Grammar, Grammars
from tensorlift.decoding.constraints.matching import Vocabulary
from tensorlift.decoding.formats.argument_grammar import arguments_rule
from tensorlift.decoding.formats.lark import Lark, either, regex_of
from tensorlift.decoding.formats.spellings import HOLE, HOLES, NAME, margins, trigger, words
from tensorlift.decoding.formats.syntax import Choice, Content, Place, Syntax, Tool
from tensorlift.errors import BadOptionError

_SPACE = r"/[ \n]{0,2}/"
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|.', re.DOTALL)


def reply_grammars(
    syntax: Syntax,
    place: Place,
    vocabulary: Vocabulary,
    tools: Sequence[Tool],
    choice: Choice,
    parallel: bool,
    answer: Grammar | None,
) -> Grammars:
    may_call = syntax.calls and tools and choice != "none"
    may_think = syntax.reasoning and place in ("start", "reasoning")
    if answer and not may_call and not may_think and syntax.content == Content():
        return {"answer": answer}
    lark = Lark(vocabulary)
    return lark.grammars(_ReplyGrammar(lark, syntax, tools if syntax.calls else (), choice, parallel, answer).at(place))


class _ReplyGrammar:
    def __init__(
        self, lark: Lark, syntax: Syntax, tools: Sequence[Tool], choice: Choice, parallel: bool, answer: Grammar | None
    ) -> None:
        self._lark, self._syntax, self._choice, self._parallel = lark, syntax, choice, parallel
        self._tools = tools
        self._heads = syntax.calls.heads if syntax.calls and tools else ()
        self._may_call = bool(tools) and choice != "none"
        self._must_call = bool(tools) and choice == "required"
        self._answer = lark.embedded(answer) if answer and not self._must_call else None

    def at(self, place: Place) -> str:
        reasoning, lark = self._syntax.reasoning, self._lark
        if reasoning is None or place in ("reasoned", "content"):
            return self._body(place)
        thought = lark.free_text(without=[trigger(reasoning.close)])
        rest = f"{lark.then(thought, reasoning.close.strip())} {self._body('reasoning')}"
        if place == "reasoning":
            return rest
        opening = reasoning.open.rstrip()
        if self._answer or self._must_call or opening[0].isspace():
            return either([f"{lark.spelt(opening)} {rest}", self._body("start")])
        return either([f"{lark.then(lark.terminal(_SPACE), opening)} {rest}", self._body("start")])

    def _body(self, place: Place) -> str:
        """All that follows the reasoning. If the reply has just closed it, the white space after that is to come."""
        lark, reasoning, content = self._lark, self._syntax.reasoning, self._syntax.content
        space = margins(reasoning.close)[2] if reasoning and place == "reasoning" else ""
        opening = "" if place == "content" else content.open
        # Free text holds its own white space.
        lead = space + opening if opening else ""
        choices = []
        if self._may_call and place != "content":
            heads = [space + (head.at_start if place == "start" else head.after_reasoning) for head in self._heads]
            choices += [self._calls(head) for head in heads]
        if self._answer:
            choices.append(f"{lark.spelt(space + opening)} {self._answer} {lark.spelt(content.close)}")
            return either(choices)
        text = self._text(not_starting=[] if opening or place == "content" else self._other_starts(place))
        if not self._must_call:
            ends = [text, lark.then(text, content.close.strip(), is_last=True)] if content.close else [text]
            choices.append(f"{lark.spelt(lead)} {either(ends)}")
        # A model that must call does so at once, or it could talk until its budget is spent.
        if self._may_call and (not self._must_call or place == "content"):
            lead = space + content.preamble if content.preamble and place != "content" else lead
            heads = [head.after_content.lstrip() for head in self._heads if head.after_content]
            choices += [f"{lark.spelt(lead)} {self._calls(head, after=text)}" for head in heads]
        if not choices:
            raise BadOptionError("tool_choice", "cannot be met, as this model writes no call after a message has begun")
        return either(choices)

    def _text(self, not_starting: Sequence[str] = ()) -> str:
        markers = [self._syntax.content.close, *(head.after_content or "" for head in self._heads)]
        return self._lark.free_text(map(trigger, markers), not_starting)

    def _other_starts(self, place: Place) -> list[str]:
        """Regexes for what the parser would not take for the start of content."""
        reasoning = self._syntax.reasoning
        starts = [reasoning.open] if reasoning and (place == "start" or reasoning.reopens) else []
        for head in self._heads:
            banned = trigger(head.after_content or "")
            starts += [x for x in (head.at_start, head.after_reasoning) if not banned or banned not in x]
        names = "(" + "|".join(regex_of(tool.name) for tool in self._tools) + ")"

        def loosely(spelling: str) -> str:
            solid = [word for word in words(spelling) if not word.isspace()]
            return "".join(
                r"\s*" + (names if x == NAME else r"[\w.:\-]+" if x in HOLES else regex_of(x)) for x in solid
            )

        return [loosely(start) for start in starts]

    def _calls(self, head: str, after: str = "") -> str:
        """One call or more, perhaps `after` a terminal of free text."""
        if not after:
            return f"{self._one_call(head)} {self._more_calls}"
        # The text ends with what all the tools' heads share, so that it is one lexeme for all.
        shared, name, rest = head.partition(NAME)
        return f"{self._lark.then(after, shared)} {self._one_call(name + rest)} {self._more_calls}"

    def _one_call(self, head: str) -> str:
        choices = zip(self._tools, self._arguments, strict=True)
        return self._lark.rule(either(f"{self._head(head.replace(NAME, x.name))} {rule}" for x, rule in choices))

    def _head(self, head: str) -> str:
        """A call in bare JSON may begin as the answer does, so both must be cut into the same lexemes."""
        is_like_answer = self._answer and head.startswith(("{", "[{")) and not HOLE.search(head)
        return " ".join(map(self._lark.spelt, _JSON_LEXEME.findall(head) if is_like_answer else [head]))

    @cached_property
    def _arguments(self) -> list[str]:
        """For each tool, its arguments and the call's close."""
        assert self._syntax.calls is not None
        return [arguments_rule(self._lark, self._syntax.calls, tool) for tool in self._tools]

    @cached_property
    def _more_calls(self) -> str:
        """All that follows the first call."""
        calls = self._syntax.calls
        assert calls is not None
        more = f"{self._one_call(calls.next)}*" if calls.next and self._parallel else ""
        text = self._text() if calls.content_follows and not self._answer and not self._must_call else ""
        return self._lark.rule(f"{more} {self._lark.spelt(calls.end)} {text}")
