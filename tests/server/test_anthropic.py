"""Messages, through Anthropic's SDK."""

import anthropic
import pytest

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

CACHED = {"cache_control": {"type": "ephemeral"}}
TOOLS = [{"name": "weather", "description": "Looks outside", "input_schema": dialogue.PARAMETERS} | CACHED]


@pytest.fixture
def ask(anthropic_sdk):
    def ask(streams=False, **options):
        options = {"model": "actor", "max_tokens": 200, "messages": [QUESTION]} | options
        if not streams:
            return anthropic_sdk.messages.parse(**options)
        with anthropic_sdk.messages.stream(**options) as stream:
            return stream.get_final_message()

    return ask


@streaming_and_not
def test_a_tool_loop(actor, ask, streams):
    actor.will_say(CALLING, "Wet.")
    options = {"tools": TOOLS, "thinking": {"type": "adaptive"}, "system": [{"type": "text", "text": "Hm."} | CACHED]}
    message = ask(streams, **options)
    thought, text, *calls = message.content
    assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Two cities.", "Looking.")
    assert thought.signature and [(x.name, x.input) for x in calls] == [("weather", x) for x in ARGUMENTS]
    results = [
        {"type": "tool_result", "tool_use_id": x.id, "content": [{"type": "text", "text": y}]}
        for x, y in zip(calls, dialogue.RESULTS, strict=True)
    ]
    messages = [QUESTION, {"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    last = ask(streams, messages=messages, **options)
    assert (last.stop_reason, [x.text for x in last.content]) == ("end_turn", ["Wet."])
    dialogue.check_the_loop(actor)


@streaming_and_not
def test_a_typed_extraction(actor, ask, streams):
    actor.will_say(ADA_TEXT + " and more")
    assert ask(streams, output_format=Person).parsed_output == ADA
    assert actor.prompts[0].endswith("<think></think>")


@streaming_and_not
def test_a_prefilled_turn_goes_on_to_a_stop_sequence(actor, ask, streams):
    actor.will_say(" wet. Then dry.")
    message = ask(streams, messages=[QUESTION, {"role": "assistant", "content": "It is"}], stop_sequences=["x", ". T"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" wet", "stop_sequence", ". T")
    assert actor.prompts[0].endswith("assistant\nIt is")


def test_a_chosen_tool_is_called_once_and_a_cut_call_is_left_out(actor, ask):
    actor.will_say("".join(CALLS), CALLS[0])
    choice = {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}
    assert [x.input for x in ask(tools=TOOLS, tool_choice=choice).content] == ARGUMENTS[:1]
    cut = ask(tools=TOOLS, tool_choice={"type": "any"}, max_tokens=len(actor.encode(CALLS[0])) - 7)
    assert (cut.stop_reason, cut.content) == ("max_tokens", [])


def test_a_failed_tool_says_so(actor, ask):
    actor.will_say()
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": ARGUMENTS[1]}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no such city", "is_error": True}
    user = {"role": "user", "content": [result, {"type": "text", "text": "Try again."}]}
    ask(messages=[QUESTION, {"role": "assistant", "content": [call]}, user], tools=TOOLS)
    assert "tool\nError: no such city<|im_end|>\n<|im_start|>user\nTry again." in actor.prompts[0]


def test_tokens_are_counted_as_a_reply_would_count_them(actor, ask, anthropic_sdk):
    actor.will_say()
    counted = anthropic_sdk.messages.count_tokens(model="actor", messages=[QUESTION], tools=TOOLS, system="Hm.")
    assert counted.input_tokens == ask(tools=TOOLS, system="Hm.").usage.input_tokens > 50


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"model": "other"}, "not_found_error", "other"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "invalid_request_error", "web_search"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "invalid_request_error", "image"),
        ({"messages": [{"role": "user", "content": []}]}, "invalid_request_error", "no content"),
        ({"output_config": {"format": UNENFORCEABLE}}, "invalid_request_error", "`output_config.format.schema` cannot"),
    ],
)
def test_errors_have_anthropics_shape(ask, options, kind, cause):
    with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
        ask(**options)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_the_key_comes_in_its_own_header(staging):
    with staging(api_key="sesame") as server, anthropic.Anthropic(base_url=server.url, api_key="sesame") as client:
        assert client.messages.count_tokens(model="actor", messages=[QUESTION]).input_tokens
        with pytest.raises(anthropic.AuthenticationError):
            client.with_options(api_key="wrong").messages.count_tokens(model="actor", messages=[QUESTION])
