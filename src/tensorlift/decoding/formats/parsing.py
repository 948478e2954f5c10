"""Parses a reply as it comes. Whatever does not fit the format is content, so nothing is lost."""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from tensorlift.decoding.formats.kinds import Schema, branches, kind_of, properties_of
from tensorlift.decoding.formats.literals import SPACE, escaped, json_object, literal, whole_literal
from tensorlift.decoding.formats.scanner import BARE_KEY, Found, Pattern, Reader, Scanner, pattern
from tensorlift.decoding.formats.spellings import ID, KEY, NAME
from tensorlift.decoding.formats.syntax import Calls, JsonArguments, Place, Syntax, Tag, TaggedArguments, Tool
from tensorlift.decoding.parts import Parser, Part

_CHUNK = 256  # a search runs to the end of the scanner's text, so it is given little at a time
_LONGEST_CONSTANT = len("false")


class ReplyParser(Parser):
    def __init__(self, syntax: Syntax, place: Place, tools: Sequence[Tool], has_answer: bool) -> None:
        self._syntax, self._has_answer = syntax, has_answer
        self._calls = syntax.calls if tools else None
        self._tools = {tool.name: tool.parameters for tool in tools}
        self._names = tuple(self._tools)
        self._scanner = Scanner()
        self._parts: list[Part] = []
        self._awaits_id: int | None = None  # the place in `_parts` of a call whose id follows its arguments
        self._reader = self._reply(place)

    def push(self, text: str) -> list[Part]:
        for start in range(0, len(text), _CHUNK):
            self._scanner.add(text[start : start + _CHUNK])
            next(self._reader, None)
        return self._certain_parts()

    def finish(self, is_cut: bool) -> list[Part]:
        self._scanner.has_ended = True
        next(self._reader, None)
        return self._certain_parts()

    def _certain_parts(self) -> list[Part]:
        certain = self._parts[: self._awaits_id]
        del self._parts[: len(certain)]
        self._awaits_id = None if self._awaits_id is None else 0
        joined: list[Part] = []
        for kind, run in groupby(certain, key=lambda part: part.kind):
            parts = list(run)
            joined += parts if kind == "call" else [Part(kind, "".join(part.text for part in parts))]
        return joined

    def _emitter(self, kind: str) -> Callable[[str], None]:
        def emit(text: str) -> None:
            if text:
                self._parts.append(Part(kind, text))  # type: ignore[arg-type]

        return emit

    def _reply(self, place: Place) -> Reader[None]:
        head = None if place == "content" else (yield from self._opening(place))
        while head := head or (yield from self._content()):
            head = yield from self._all_calls(head)

    def _opening(self, place: Place) -> Reader[Found | None]:
        """Reads up to the content, or through the head of a call that comes in its place."""
        reasoning, content = self._syntax.reasoning, self._syntax.content
        heads = [
            x for head in (self._calls.heads if self._calls else ()) for x in (head.at_start, head.after_reasoning)
        ]
        starts = [*map(self._head, dict.fromkeys(heads))]
        head_count = len(starts)
        starts += [pattern(x) for x in (content.open, content.preamble) if x]
        while True:
            if reasoning and place == "reasoning":
                yield from self._scanner.until([pattern(reasoning.close, ends_text=True)], self._emitter("reasoning"))
                place = "start" if reasoning.reopens else "reasoned"
            thinks = [pattern(reasoning.open)] if reasoning and place == "start" else []
            found = yield from self._scanner.match(starts + thinks)
            if found is None or found.which < len(starts):
                return found if found and found.which < head_count else None
            place = "reasoning"

    def _content(self) -> Reader[Found | None]:
        """Reads through the next call's head, if there is one."""
        heads = self._calls.heads if self._calls and not self._has_answer else ()
        ends = [self._head(head.after_content, ends_text=True) for head in heads if head.after_content]
        closes = [pattern(close, ends_text=True)] if (close := self._syntax.content.close) else []
        emit = self._emitter("content")
        while found := (yield from self._scanner.until(ends + closes, emit)):
            if found.which < len(ends):
                return found
            if (yield from self._scanner.peek()):  # only the reply's last words close its content
                emit(found.match[0])
        return None

    def _head(self, spelling: str, ends_text: bool = False) -> Pattern:
        is_json = self._calls is not None and isinstance(self._calls.arguments, JsonArguments)
        return pattern(spelling, self._names, ends_text=ends_text, ahead="{" if is_json else "")

    def _all_calls(self, head: Found) -> Reader[Found | None]:
        """Reads one list of calls, and through the head of another if it follows at once."""
        assert self._calls is not None
        calls, scanner = self._calls, self._scanner
        nexts = [self._head(calls.next)] if calls.next else []
        while (yield from self._call(calls, head)):
            if not (found := (yield from scanner.match(nexts))):
                yield from scanner.match([pattern(calls.end)])
                yield from scanner.run(SPACE, lambda space: None)
                heads = [self._head(x.after_content or x.at_start) for x in calls.heads]
                return (yield from scanner.match(heads + nexts))
            head = found
        return None

    def _call(self, calls: Calls, head: Found) -> Reader[bool]:
        """False if its arguments break off."""
        if ID in calls.close and not head.hole(ID):
            self._awaits_id = len(self._parts)
        self._parts.append(Part("call", head.hole(NAME), head.hole(ID)))
        emit, close = self._emitter("arguments"), None
        if isinstance(calls.arguments, JsonArguments):
            if is_whole := (yield from json_object(self._scanner, emit)):
                close = yield from self._scanner.match([pattern(calls.close, self._names)])
        else:
            reader = _TaggedReader(self._scanner, emit, calls.arguments, calls.close, head.hole(NAME), self._tools)
            close = yield from reader.arguments()
            is_whole = close is not None
        if self._awaits_id is not None and close:
            self._parts[self._awaits_id] = self._parts[self._awaits_id]._replace(call_id=close.hole(ID))
        self._awaits_id = None
        return is_whole


class _TaggedReader:
    """Turns one call's tagged arguments into JSON text."""

    def __init__(
        self,
        scanner: Scanner,
        emit: Callable[[str], None],
        syntax: TaggedArguments,
        close: str,
        name: str,
        tools: dict[str, Schema],
    ) -> None:
        self._scanner, self._emit, self._syntax, self._close = scanner, emit, syntax, close
        self._root, self._properties = tools[name], properties_of(tools[name])
        odd_keys = tuple(key for key in self._properties if not re.fullmatch(f"{BARE_KEY}+", key))
        self._pattern = partial(pattern, names=(name,), keys=odd_keys)

    def arguments(self) -> Reader[Found | None]:
        """Returns the call's close, or None if they break off."""
        syntax, separator = self._syntax, ""
        self._emit("{")
        found = yield from self._scanner.match([*map(self._pattern, self._choices(syntax.first, syntax.empty))])
        while found and found.which < len(syntax.tags):
            self._emit(f'{separator}"{escaped(found.hole(KEY))}": ')
            found = yield from self._value(found.hole(KEY), syntax.tags[found.which])
            separator = ", "
        if found:
            self._emit("}")
        return found

    def _choices(self, lead: str, close: str) -> list[str]:
        return [*(lead + KEY + tag.open for tag in self._syntax.tags), close]

    def _value(self, key: str, tag: Tag) -> Reader[Found | None]:
        """Reads on through the next key or the call's close: a closing tag that neither follows is part of a string."""
        ends = [tag.close + choice for choice in self._choices(self._syntax.next, self._close)]
        allowed = branches(self._properties.get(key), self._root)
        kinds = {branch["type"] for branch in allowed}
        kinds = (kinds | {"integer"} if "number" in kinds else kinds) & tag.kinds or set(tag.kinds)
        if "string" not in kinds:
            if not (yield from literal(self._scanner, self._emit, self._syntax.quote)):
                return None
            return (yield from self._scanner.match([*map(self._pattern, ends)]))
        listed = [x for branch in allowed if branch["type"] == "string" for x in branch.get("enum", ())]
        text = _Text(self._emit, kinds - {"string"}, listed)
        found = yield from self._scanner.until([self._pattern(x, ends_text=True) for x in ends], text.add)
        text.end(is_whole=found is not None)
        return found


class _Text:
    """An unescaped value. It is held back while it could turn out to be of one of the `other_kinds`."""

    def __init__(self, emit: Callable[[str], None], other_kinds: set[str], listed: list[str]) -> None:
        self._emit, self._other_kinds, self._listed = emit, other_kinds, listed
        self._held: list[str] = []
        self._length, self._is_string = 0, False

    def add(self, text: str) -> None:
        self._held.append(text)
        self._length += len(text)
        is_too_long = self._other_kinds <= {"boolean", "null"} and self._length > _LONGEST_CONSTANT
        if not self._other_kinds or is_too_long:
            self._release()

    def end(self, is_whole: bool) -> None:
        text = "".join(self._held)
        could_be_other = is_whole and not self._is_string and text == text.strip() and text not in self._listed
        if could_be_other and (other := whole_literal(text)) and kind_of(json.loads(other)) in self._other_kinds:
            self._emit(other)
        else:
            self._release()
            self._emit('"' * is_whole)

    def _release(self) -> None:
        self._emit('"' * (not self._is_string) + escaped("".join(self._held)))
        self._held, self._is_string = [], True
