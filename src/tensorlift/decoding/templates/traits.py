"""What a chat template does with tools and reasoning. Each trait is found once, by rendering a small conversation."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.formats import ReplyFormat, learn
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.decoding.templates.conventions import GENERIC, Convention, instructed_call
from tensorlift.decoding.templates.history import Chat, first_dropped, linked, uses_tools
from tensorlift.decoding.templates.message_forms import USER, Message, calling, result
from tensorlift.decoding.templates.metering import TemplateLimitError
from tensorlift.decoding.templates.tools import Detail, Tool
from tensorlift.errors import BadOptionError, BadValueError, TensorliftError

_MARK = "70913"  # digits survive every filter
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
_TOOLS = [Tool({"name": "look", "description": f"Looks {_MARK}", "parameters": _SCHEMA}).definition()]
_REPLY = {"role": "assistant", "content": "Hi"}
_USE_GENERIC = "With generic_tools=True (--generic-tools), tensorlift writes tools and calls as text of its own"


class Traits:
    def __init__(
        self,
        settings: TextSettings,  # with the template that is meant as its `chat_template`
        arguments: dict[str, Any],  # the caller's, for the probes
        signs: Collection[str],  # the added tokens that look like markup
        stops: Collection[str],  # the stop tokens
        allows_generic: bool,
    ) -> None:
        self._source, self._special_tokens = settings.chat_template or "", settings.special_tokens
        self._response_template, self._arguments = settings.response_template, arguments
        self._signs, self._stops, self._allows_generic = signs, stops, allows_generic

    def chat(self, messages: list[Message], tools: list[Tool], arguments: dict[str, Any]) -> Chat:
        """Plain messages and tools, with what the template needs and clients leave out. Refuses what would be lost."""
        if tools:
            self._check_support()
        if uses_tools(messages):
            messages = linked(messages, self._needs_short_ids)
        definitions = [tool.definition(self._tool_detail) for tool in tools]
        chat = Chat(list(map(self._completed, messages)), definitions or None, arguments)
        if dropped := first_dropped(chat, self.render):
            if dropped.kind == "document":
                raise BadOptionError("template_args", f"has {dropped.place}, whose text the chat template leaves out")
            advice = "" if self._has_own_calls or self.convention else f". {_USE_GENERIC}"
            raise BadValueError(f"{dropped.place} has a {dropped.kind} that the chat template leaves out{advice}")
        return chat

    def render(self, chat: Chat, asks: bool = True) -> str:
        """If it `asks`, the text ends with the start of the assistant's next reply."""
        if (chat.tools or uses_tools(chat.messages)) and self.convention:
            chat = self.convention.applied(chat)
        return render_chat(self._source, chat.messages, self._special_tokens, asks, chat.tools, chat.arguments)

    def reply_format(self, has_tools: bool) -> ReplyFormat:
        return self.convention.added_to(self._learnt) if has_tools and self.convention else self._learnt

    @cached_property
    def _learnt(self) -> ReplyFormat:
        def write(messages: list[Message], tools: list[Message] | None, asks: bool) -> str:
            return self._write(list(map(self._completed, messages)), tools, asks)

        try:
            return learn(write, self._stops, self._source, self._response_template)
        except Exception as error:  # Whatever a template makes of the trials, it may still serve for a plain chat.
            return ReplyFormat(refusal=str(error))

    @cached_property
    def convention(self) -> Convention | None:
        """How calls are written, if not by the template."""
        if self._has_own_calls:
            return None
        instructed = instructed_call(self._probe([USER]), self._probe([USER], None), self._signs)
        if self._lists_tools and instructed:
            token, instruction = instructed
            system = {"role": "system", "content": "Answer"}
            keeps_instruction = token in self._probe([system, USER])
            has_results = self._writes([USER, _REPLY, result(_MARK)])
            return Convention(token, "", "" if keeps_instruction else instruction, has_results=has_results)
        if self._allows_generic:
            return GENERIC._replace(has_system=self._writes([{"role": "system", "content": _MARK}, USER], None))
        return None

    def _check_support(self) -> None:
        if self.convention or (self._has_own_calls and self._learnt.calls):
            return
        if self._has_own_calls:
            reason = f"this model's format for calls cannot be learnt: {self._learnt.refusal}"
        else:
            self._write([USER], _TOOLS, asks=True)  # whose error would say more
            lacks = "writes no tool calls" if self._lists_tools else "ignores them"
            reason = f"this model's chat template {lacks}. {_USE_GENERIC}"
        raise BadOptionError("tools", f"cannot be used, since {reason}")

    def _completed(self, message: Message) -> Message:
        # Templates test for the key, and then expect a call.
        message = {key: value for key, value in message.items() if value or key != "tool_calls"}
        if "tool_calls" not in message:
            message.setdefault("content", "")
        if "reasoning_content" in message:
            message.setdefault("reasoning", message["reasoning_content"])  # as a few templates call it
        elif message["role"] == "assistant" and self._needs_reasoning:
            message["reasoning_content"] = ""
        return message

    @cached_property
    def _lists_tools(self) -> bool:
        text = self._probe([USER])
        return _MARK in text or text.count("look") > self._probe([USER], None).count("look")

    @cached_property
    def _has_own_calls(self) -> bool:
        call = self._completed(calling({"city": _MARK}))
        return self._lists_tools and (self._writes([USER, call]) or self._writes([USER, call, result("Found")]))

    @cached_property
    def _tool_detail(self) -> Detail:
        """The least at which it takes tools that leave out all they may."""
        undescribed = {"properties": {"city": {"type": "string"}}}
        terse = Tool({"name": "look"}), Tool({"name": "find", "parameters": undescribed})
        return next((x for x in Detail if self._probe([USER], [tool.definition(x) for tool in terse])), Detail.AS_GIVEN)

    @cached_property
    def _needs_short_ids(self) -> bool:
        call, long_id = self._completed(calling({})), "call_" + 4 * _MARK
        long_call = call | {"tool_calls": [call["tool_calls"][0] | {"id": long_id}]}
        takes_long = self._probe([USER, long_call, result("Found") | {"tool_call_id": long_id}])
        return not takes_long and bool(self._probe([USER, call, result("Found")]))

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether it rejects a reply that has none, not even an empty one."""
        return not self._probe([USER, _REPLY, USER], None) and bool(
            self._probe([USER, _REPLY | {"reasoning_content": ""}, USER], None)
        )

    def _writes(self, messages: list[Message], tools: list[Message] | None = _TOOLS) -> bool:
        """Whether the mark in the messages comes out."""
        return self._probe(messages, tools).count(_MARK) > self._probe([USER], tools).count(_MARK)

    def _write(self, messages: list[Message], tools: list[Message] | None, asks: bool) -> str:
        return render_chat(self._source, messages, self._special_tokens, asks, tools, self._arguments)

    def _probe(self, messages: list[Message], tools: list[Message] | None = _TOOLS) -> str:
        """Empty if the template rejects them."""
        try:
            return self._write(messages, tools, asks=False)
        except TemplateLimitError:
            raise  # or each probe would take as long again
        except TensorliftError:
            return ""
