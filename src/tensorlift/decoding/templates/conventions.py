"""Tool calls for a chat template that writes none. They become ordinary text in the messages that it does write."""

import json
import re
from collections.abc import Collection, Sequence
from itertools import count, groupby
from typing import NamedTuple

from tensorlift.decoding.formats import ReplyFormat, json_calls
from tensorlift.decoding.parts import Parser, Part, call_id
from tensorlift.decoding.templates.history import Chat, function_of
from tensorlift.decoding.templates.message_forms import Message, is_text

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
# Ends the id of a call that had the generic opening in place of the template's token. An id is all that clients keep.
_SPELT = "_text"
# Tuned on SmolLM2-1.7B. It copies any other tag that is named here, and without the reminder it repeats its call.
_GENERIC_INSTRUCTION = """\
You are a helpful assistant with access to the following tools:
<tools>{tools}</tools>

When a tool is needed, your reply must be exactly in this format, with no other text:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument1": "value1"}}}}]</tool_call>
When no tool is needed, answer from your own knowledge in plain words."""
_REMINDER = "Use this result to answer me in plain words, unless you still need a different call."


class Convention(NamedTuple):
    """A reply's calls are one JSON list between two marks."""

    opening: str
    closing: str
    # The template's own, if it lists the tools itself. It may leave this out beside a caller's system message.
    instruction: str | None = None
    has_system: bool = True  # whether the template writes that role
    has_results: bool = False  # and the role "tool"

    def added_to(self, learnt: ReplyFormat) -> ReplyFormat:
        """A model that is told to write a token may spell the generic opening instead, as Granite 3.1 does."""
        aliases = [] if self.opening == GENERIC.opening else [GENERIC.opening]
        calls = json_calls(self.opening, self.closing, listed=True)
        return learnt.with_calls(calls).with_aliases(self.opening, aliases)

    def noting(self, parser: Parser, prompt: Sequence[int]) -> Parser:
        """The parser, with ids that say which opening a call had. It is then written back as it was generated."""
        return parser if self.opening == GENERIC.opening else _OpeningNotes(parser, self.opening, prompt)

    def applied(self, chat: Chat) -> Chat:
        """The same chat with no tool calls, and only the roles that the template writes."""
        messages = list(map(self._without_calls, chat.messages))
        if not self.has_results:
            messages = _results_as_user(messages)
        if not chat.tools:
            return chat._replace(messages=messages)
        if self.instruction is None:
            listed = _json([tool["function"] for tool in chat.tools])
            return Chat(self._instructed(messages, _GENERIC_INSTRUCTION.format(tools=listed)), None, chat.arguments)
        if messages[0]["role"] == "system" and self.instruction:
            messages = self._instructed(messages, self.instruction)
        return chat._replace(messages=messages)

    def _without_calls(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        functions = map(function_of, message["tool_calls"])
        calls = _json([{"name": x["name"], "arguments": x["arguments"]} for x in functions])
        was_spelt = str(message["tool_calls"][0].get("id")).endswith(_SPELT)
        opening = GENERIC.opening if was_spelt else self.opening
        content = _joined(message.get("content", ""), opening + calls + self.closing, "")
        return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}

    def _instructed(self, messages: list[Message], instruction: str) -> list[Message]:
        first, *rest = messages
        if first["role"] in ("system", "developer"):
            return [first | {"content": _joined(first["content"], instruction, "\n\n")}, *rest]
        if self.has_system:
            return [{"role": "system", "content": instruction}, *messages]
        return [first | {"content": _joined(instruction, first["content"], "\n\n")}, *rest]


GENERIC = Convention("<tool_call>", "</tool_call>")


class _OpeningNotes(Parser):
    def __init__(self, parser: Parser, token: str, prompt: Sequence[int]) -> None:
        self._parser, self._token, self._prompt = parser, token.encode(), prompt
        self._reply, self._numbers = bytearray(), count()

    def push(self, text: str) -> list[Part]:
        self._reply += text.encode()
        return list(map(self._noted, self._parser.push(text)))

    def finish(self, is_cut: bool) -> list[Part]:
        return list(map(self._noted, self._parser.finish(is_cut)))

    def _noted(self, part: Part) -> Part:
        if part.kind != "call" or self._token in self._reply:
            return part
        return part._replace(call_id=call_id(self._prompt, self._reply, next(self._numbers)) + _SPELT)


def instructed_call(with_tools: str, without: str, signs: Collection[str]) -> tuple[str, str] | None:
    """The one token that a prompt tells the model to begin a JSON list of calls with, and the sentences that do so.

    The two prompts differ in having tools, and `signs` are the added tokens.
    """
    # Those that frame a list of tools or a turn stand in no sentence.
    named = [x for x in signs if x in with_tools and x not in without]
    named = [x for x in named if re.search(rf"\w [`'\"]?{re.escape(x)}[`'\"]?,? \w", with_tools)]
    if len(named) != 1:
        return None
    (token,) = named
    others = "|".join(re.escape(x) for x in signs if x != token and x in with_tools) or "(?!)"
    passage = next((text for text in re.split(others, with_tools) if token in text), "")
    sentences = [x for x in _SENTENCE_END.split(passage) if x not in without]
    if not any(token in x and re.search("json (list|array)", x, re.IGNORECASE) for x in sentences):
        return None
    return token, " ".join(sentences)


def _results_as_user(messages: list[Message]) -> list[Message]:
    """One turn for all the results of a reply, and for the user's next words, since roles may have to alternate."""
    turns: list[Message] = []
    follows_results = False
    for is_result, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        first, *rest = run
        if is_result:
            turns.append({"role": "user", "content": "\n".join([*map(_result, (first, *rest)), _REMINDER])})
        elif follows_results and first["role"] == "user":
            turns[-1:] = [first | {"content": _joined(turns[-1]["content"], first["content"], "\n\n")}, *rest]
        else:
            turns += [first, *rest]
        follows_results = is_result
    return turns


def _result(message: Message) -> str:
    return f"{message.get('name', 'The tool')} returned: {text_of(message['content'])}"


def _joined(first: str | list[Message], second: str | list[Message], separator: str) -> str | list[Message]:
    """Contents stay in parts only if one is not text, which the template then reads or refuses as usual."""
    if all(isinstance(x, str) or all(map(is_text, x)) for x in (first, second)):
        return separator.join(filter(None, (text_of(first), text_of(second))))
    return [part for x in (first, second) for part in ([{"type": "text", "text": x}] if isinstance(x, str) else x)]


def text_of(content: str | list[Message]) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content) if all(map(is_text, content)) else _json(content)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
