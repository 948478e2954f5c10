"""Infers how a template writes calls, from the text between the words that it was given."""

import json
import re
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from tensorlift.decoding.formats.probes import ANSWER, IDS, NAMES, THOUGHT, Arguments, Probes, UnlearnableError
from tensorlift.decoding.formats.reply_format import ReplyFormat
from tensorlift.decoding.formats.spellings import ID, INDEX, NAME, common_start, stands_out, trigger, words
from tensorlift.decoding.formats.syntax import Calls, Head, JsonArguments, Tag, TaggedArguments

_KEY, _NUMBER, _TEXT = "zqkey", 70913, "Zqtext"
SIMPLE: Arguments = {_KEY: _NUMBER}
_SIMPLE_JSON = re.compile(rf'\{{\s*"{_KEY}"\s*:\s*{_NUMBER}\s*\}}')
# A value of each kind, and a regex for the ways to write it. Some templates wrap a string that has awkward characters.
_VALUES: list[tuple[str, object, str]] = [
    ("integer", _NUMBER, str(_NUMBER)),
    ("number", 0.25, r"0\.25"),
    ("boolean", True, r"[Tt]rue(?!\")"),
    ("null", None, r"(?:null|None)(?!\")"),
    ("array", [_NUMBER], rf"\[{_NUMBER}\]"),
    ("object", {"zqinner": _NUMBER}, rf"\{{\W?zqinner\W+{_NUMBER}\}}"),
    ("string", _TEXT, _TEXT),
    ("string", f"{_TEXT}<\n{_TEXT}", f"{_TEXT}<\n{_TEXT}"),
]
# In the Harmony format a recipient may also follow the channel, and that is where its models put it.
_HARMONY = re.compile(rf"( to=\S*{NAME})(<\|channel\|>\w+) .*(<\|message\|>)")


def learn_calls(probes: Probes, learnt: ReplyFormat) -> ReplyFormat | None:
    """None if the template writes no calls."""
    reply = probes.reply(calls=[SIMPLE])
    if NAMES[0] not in reply.text:
        if NAMES[0] in reply.beyond or _KEY in reply.text + reply.beyond:
            raise UnlearnableError("writes a call without its name, or only after a stop token")
        return None
    if probes.failure_on_tools:
        raise probes.failure_on_tools
    return _CallLearner(probes, learnt, reply.text).format()


class _CallLearner:
    def __init__(self, probes: Probes, learnt: ReplyFormat, one: str) -> None:
        self._probes, self._learnt = probes, learnt
        self._body = _SIMPLE_JSON if _SIMPLE_JSON.search(one) else re.compile(f"{_KEY}.*?{_NUMBER}", re.DOTALL)
        if len(pieces := self._body.split(_with_holes(one))) != 2 or NAME not in pieces[0]:
            raise UnlearnableError(f"does not write a call as its name and then its arguments: {one!r:.200}")
        self._lead, self._tail = pieces
        self._unsaid = ""  # the end of each lead, which belongs to the first argument

    def format(self) -> ReplyFormat:
        close, following, end = self._joints()
        arguments: JsonArguments | TaggedArguments
        if self._body is _SIMPLE_JSON:
            arguments = JsonArguments(self._separators(), is_ascii="é" not in self._written({_KEY: "é"}))
        else:
            arguments, close = self._tagged(close, end)
        head, preamble, content_follows = self._head()
        heads: tuple[Head, ...] = (head,)
        if following is not None:
            following = following.removesuffix(self._unsaid)
            heads, following = _with_index(head, following)
        if harmony := _HARMONY.fullmatch(head.at_start):
            recipient, channel, message = harmony.groups()
            usual, preamble = f"{channel}{recipient} <|constrain|>json{message}", channel + message
            joint = self._learnt.reasoning.close if self._learnt.reasoning else None
            heads = tuple(Head(x, x, joint and joint + x) for x in (head.at_start, usual))
        calls = Calls(heads, arguments, close, following, end, content_follows)
        return replace(self._learnt, calls=calls, content=replace(self._learnt.content, preamble=preamble))

    def _written(self, *calls: Arguments, thought: str = "", answer: str = "") -> str:
        return _with_holes(self._probes.reply(thought, answer, calls).text)

    def _joints(self) -> tuple[str, str | None, str]:
        """What closes each call, what then leads to another, and what follows the last."""
        with suppress(UnlearnableError):
            if len(pieces := self._body.split(self._written(SIMPLE, SIMPLE))) == 3:
                _, between, tail = pieces
                close = common_start(between, tail).removesuffix("<")
                return close, between[len(close) :], tail[len(close) :]
        return self._tail, None, ""

    def _lead_of(self, thought: str = "", answer: str = "") -> tuple[str, str]:
        """What stands before a call's arguments and after them. Both are empty if the template refuses."""
        with suppress(UnlearnableError):
            if len(pieces := self._body.split(self._written(SIMPLE, thought=thought, answer=answer))) == 2:
                return pieces[0].removesuffix(self._unsaid), pieces[1]
        return "", ""

    def _head(self) -> tuple[Head, str | None, bool]:
        """With the content's preamble, and whether content follows the calls."""
        reasoning, content = self._learnt.reasoning, self._learnt.content
        at_start = after_reasoning = self._past_thought(self._lead.removesuffix(self._unsaid))
        if reasoning and THOUGHT in (lead := self._lead_of(thought=THOUGHT)[0]):
            after_reasoning = self._past_thought(lead)
        lead, tail = self._lead_of(answer=ANSWER)
        opening, _, after_content = self._past_thought(lead).partition(ANSWER)
        is_preamble = after_content and opening.strip() not in ("", content.open.strip())
        if not after_content and not content.open:
            after_content = at_start
        head = Head(at_start, after_reasoning, after_content if stands_out(after_content) else None)
        return head, opening if is_preamble else None, ANSWER in tail

    def _past_thought(self, lead: str) -> str:
        reasoning = self._learnt.reasoning
        if not reasoning or trigger(reasoning.close) not in lead:
            return lead
        _, core, space = reasoning.close.lstrip().partition(reasoning.close.strip())
        before, found, after = lead.partition(core)
        if not found or (ANSWER in before and reasoning.open.strip() not in before + self._probes.prompt[-100:]):
            return lead  # the same words close the content
        return after.removeprefix(common_start(space, after))

    def _separators(self) -> tuple[str, str] | None:
        """Those of JSON on one line."""
        written = self._written({_KEY: {"a": _NUMBER, "b": _NUMBER}})
        found = re.search(rf"""\{{["']?a["']?(: ?){_NUMBER}(, ?)["']?b""", written)
        return (found[2], found[1]) if found else None

    def _tagged(self, close: str, end: str) -> tuple[TaggedArguments, str]:
        """With what remains of the call's `close` after the last value's."""
        bare = self._written({})
        head = common_start(self._lead, bare)
        self._unsaid = first = self._lead[len(head) :]
        second = "zqafter"  # it sorts before the first
        pair = self._written({_KEY: _NUMBER, second: _NUMBER})
        sorts_keys = 0 <= pair.find(second) < pair.find(_KEY)
        between = pair.partition(str(_NUMBER))[2].partition(_KEY if sorts_keys else second)[0]
        shared = common_start(between, close)
        close = close[len(shared) :]

        def around(value: object, regex: str) -> re.Match[str] | None:
            shape = f"{re.escape(self._lead + _KEY)}(.*)({regex})(.*){re.escape(close + end)}"
            return re.fullmatch(shape, self._written({_KEY: value}), re.DOTALL)

        kinds: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        spelt = {}
        for kind, value, regex in _VALUES:
            if found := around(value, regex):
                kinds[found[1], found[3]].add(kind)
                spelt[kind] = found[2]
            elif kind != "null":
                raise UnlearnableError(f"writes an argument such as {json.dumps(value)} in a notation of its own")
        for tag in [tag for tag in kinds if tag[1] in ("'", '"')]:  # in one kind of quotes, a string can hold the other
            for quote in "'\"":
                kinds[tag[0][:-1] + quote, quote].add("string")
        nested = re.search(rf"\[(.+?){_TEXT}\1\]", self._written({_KEY: [_TEXT]}))
        is_capital = spelt["boolean"] == "True"
        arguments = TaggedArguments(
            first=first,
            next=between[len(shared) :],
            tags=tuple(Tag(frozenset(x), *tag) for tag, x in kinds.items()),
            empty=bare[len(head) :].removesuffix(end),
            constants=(spelt["boolean"], "False" if is_capital else "false", spelt.get("null", "null")),
            separators=self._separators() or (", ", ": "),
            quote=nested[1] if nested and len(nested[1]) > 1 else "",
            sorts_keys=sorts_keys,
        )
        return arguments, close


def _with_holes(text: str) -> str:
    return re.sub("|".join(IDS), ID, re.sub("|".join(NAMES), NAME, text))


def _with_index(head: Head, following: str) -> tuple[tuple[Head], str]:
    """A number that is one more in the second call's head than in the first's is the call's index."""
    first, second = words(head.at_start), words(following)
    for back, (one, two) in enumerate(zip(reversed(first), reversed(second), strict=False), 1):
        if one.isdecimal() and two == str(int(one) + 1):
            old, new = "".join(first[-back:]), INDEX + "".join(first[len(first) - back + 1 :])
            leads = head.at_start, head.after_reasoning, head.after_content
            at_start, after_reasoning, after_content = ((x.removesuffix(old) + new if x else "") for x in leads)
            return (Head(at_start, after_reasoning, after_content or None),), "".join(second[:-back]) + new
    return (head,), following
