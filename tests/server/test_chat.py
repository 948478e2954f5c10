"""Chat completions and text completions, through OpenAI's SDK."""

import json

import openai
import pytest

from benchmarks.servers import CHAT, TEXT, chunks
from tests.server import dialogue
from tests.server.dialogue import (
    ADA,
    ADA_TEXT,
    ARGUMENTS,
    CALLING,
    CALLS,
    QUESTION,
    UNENFORCEABLE,
    Person,
    streaming_and_not,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

TOOLS = [{"type": "function", "function": dialogue.FUNCTION}]


@pytest.fixture
def ask(openai_sdk):
    def ask(streams=False, messages=(QUESTION,), **options):
        options |= {"model": "actor", "messages": messages}
        if not streams:
            return openai_sdk.chat.completions.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in openai_sdk.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    return ask


@streaming_and_not
def test_a_tool_loop(actor, ask, streams):
    actor.will_say(CALLING, "Wet.")
    choice = ask(streams, tools=TOOLS)
    message, calls = choice.message, choice.message.tool_calls
    assert (choice.finish_reason, message.reasoning_content, message.content) == (
        "tool_calls",
        "Two cities.",
        "Looking.",
    )
    assert [(x.function.name, json.loads(x.function.arguments)) for x in calls] == [("weather", x) for x in ARGUMENTS]
    assert len({x.id for x in calls}) == 2
    results = [
        {"role": "tool", "tool_call_id": x.id, "content": y} for x, y in zip(calls, dialogue.RESULTS, strict=True)
    ]
    last = ask(streams, [QUESTION, message, *results], tools=TOOLS)
    assert (last.finish_reason, last.message.content, last.message.tool_calls) == ("stop", "Wet.", None)
    dialogue.check_the_loop(actor)


def test_a_call_alone_has_no_content_and_can_be_the_only_one(actor, ask):
    actor.will_say("".join(CALLS))
    message = ask(tools=TOOLS, parallel_tool_calls=False, tool_choice=TOOLS[0], temperature=0).message
    assert (message.content, [json.loads(x.function.arguments) for x in message.tool_calls]) == (None, ARGUMENTS[:1])


def test_a_typed_extraction(actor, openai_sdk):
    actor.will_say(ADA_TEXT + " and more", ADA_TEXT + " and more")
    options = {"model": "actor", "messages": [QUESTION], "response_format": Person}
    assert openai_sdk.chat.completions.parse(**options).choices[0].message.parsed == ADA
    with openai_sdk.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == ADA


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": 1}'),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"structured_outputs": {"json": {"const": 7}}}, "7"),
        ({"structured_outputs": {"choice": ['é "\n|']}}, 'é "\n|'),
        ({"structured_outputs": {"regex": "a{3}"}}, "aaa"),
        ({"regex": "a{3}", "grammar": ""}, "aaa"),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"logit_bias": {"504": 100}, "max_tokens": 2}, "TheThe"),
    ],
)
def test_each_way_to_steer_a_reply(actor, stage, fields, expected):
    actor.will_say('{"a": 1} and more', '{"a": 1} and more')
    chat = {"messages": [QUESTION], "reasoning_effort": "none", "temperature": 0}
    assert stage.call(CHAT, chat | fields)[1]["choices"][0]["message"]["content"] == expected
    assert stage.call(TEXT, {"prompt": "x", "temperature": 0} | fields)[1]["choices"][0]["text"] == expected


def test_template_arguments(actor, ask):
    actor.will_say()
    ask(reasoning_effort="low", extra_body={"documents": [{"text": "A fact."}]})
    ask(reasoning_effort="none")
    ask(reasoning_effort="low", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert "document\nA fact." in actor.prompts[0] and "effort\nlow" in actor.prompts[0]
    assert [x.endswith("<think></think>") for x in actor.prompts] == [False, True, True]


def test_a_final_message_is_continued(actor, ask):
    actor.will_say(" raining.")
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    choice = ask(messages=[QUESTION, {"role": "assistant", "content": "It is"}], extra_body=fields)
    assert choice.message.content == " raining." and actor.prompts[0].endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": UNENFORCEABLE}}, "response_format", "uniqueItems"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema", "missing"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs.regex", "cannot be enforced"),
        ({"regex": "a", "grammar": "start: /a/"}, "grammar", "only one of `regex` and `grammar`"),
        ({"guided_json": {}}, "guided_json", "structured_outputs.json"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "continue_final_message"),
        ({"tool_choice": "required"}, "tool_choice", "tool"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "messages"),
    ],
)
def test_a_refusal_names_the_requests_own_field(stage, fields, param, cause):
    status, answer = stage.call(CHAT, {"messages": [QUESTION]} | fields)
    assert (status, answer["error"]["param"]) == (400, param) and cause in answer["error"]["message"]


def test_an_echo_has_an_entry_for_a_stop_token(actor, stage):
    """lm-eval reads a continuation's logprobs as [context:-1]."""
    actor.will_say("", "!")
    body = {"prompt": "Is é here", "echo": True, "logprobs": 1, "max_tokens": 1}
    stopped, cut = (stage.call(TEXT, body)[1]["choices"][0] for _ in range(2))
    assert (stopped["text"], cut["text"]) == ("Is é here", "Is é here!")
    assert stopped["logprobs"]["token_logprobs"] == [*cut["logprobs"]["token_logprobs"][:-1], None]
    assert stopped["logprobs"]["text_offset"] == cut["logprobs"]["text_offset"]


def test_an_echo_needs_no_pass_and_no_reply(stage):
    for prompt, logprobs in ("Once upon", None), ("Once", 0):
        body = {"prompt": prompt, "echo": True, "max_tokens": 0, "logprobs": logprobs, "stream": True}
        with stage.open(TEXT, body) as response:
            choices = [chunk["choices"][0] for chunk in chunks(response)]
        assert [(x["text"], x["finish_reason"]) for x in choices] == [(prompt, None), ("", "length")]
