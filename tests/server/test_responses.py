"""Responses, through OpenAI's SDK."""

import json

import openai
import pytest

from benchmarks.servers import RESPONSES
from tests.server import dialogue
from tests.server.dialogue import ADA, ADA_TEXT, ARGUMENTS, CALLING, QUESTION, UNENFORCEABLE, Person, streaming_and_not

TOOLS = [{"type": "function"} | dialogue.FUNCTION]


@pytest.fixture
def ask(openai_sdk):
    def ask(streams, **options):
        if not streams:
            return openai_sdk.responses.parse(model="actor", **options)
        with openai_sdk.responses.stream(model="actor", **options) as stream:
            return stream.get_final_response()

    return ask


@streaming_and_not
def test_a_tool_loop(actor, ask, streams):
    actor.will_say(CALLING, "Wet.")
    response = ask(streams, input=QUESTION["content"], instructions="Be brief.", tools=TOOLS)
    thought, _, *calls = response.output
    assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Two cities.", "Looking.")
    assert [(x.name, json.loads(x.arguments)) for x in calls] == [("weather", x) for x in ARGUMENTS]
    assert 3 <= response.usage.output_tokens_details.reasoning_tokens <= 9
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": y}
        for x, y in zip(calls, dialogue.RESULTS, strict=True)
    ]
    items = [{"role": "developer", "content": "Be brief."}, QUESTION, *response.output, *results]
    assert ask(streams, input=items, tools=TOOLS).output_text == "Wet."
    dialogue.check_the_loop(actor)


@streaming_and_not
def test_a_typed_extraction(actor, ask, streams):
    actor.will_say(ADA_TEXT + " and more")
    assert ask(streams, input=[QUESTION], text_format=Person).output_parsed == ADA


def test_the_events_are_numbered_and_add_up_to_the_response(actor, openai_sdk):
    actor.will_say(CALLING)
    events = list(openai_sdk.responses.create(model="actor", input="Hi", tools=TOOLS, stream=True))
    output = events[-1].response.output
    assert [x.sequence_number for x in events] == list(range(len(events)))
    assert [x.item for x in events if x.type == "response.output_item.done"] == output
    for item in output:
        text = "".join(x.delta for x in events if x.type.endswith(".delta") and x.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)


def test_a_reply_that_is_cut_is_incomplete(actor, openai_sdk):
    actor.will_say("one two three")
    *_, last = openai_sdk.responses.create(model="actor", input="Hi", max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output_text, last.response.output[0].status) == ("one two", "incomplete")
    assert openai_sdk.responses.input_tokens.count(input="Hi").input_tokens == last.response.usage.input_tokens


def test_a_failure_in_a_stream_is_raised(actor, openai_sdk, monkeypatch):
    monkeypatch.setattr(actor, "suppress_tokens", range(49152))
    with pytest.raises(openai.APIError, match="logits are infinite"):
        list(openai_sdk.responses.create(model="actor", input="Hi", stream=True))


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores nothing"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "web_search"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "missing"),
        ({"text": {"format": UNENFORCEABLE}}, "text.format.schema", "uniqueItems"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input", "no content"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
    ],
)
def test_a_refusal_names_the_requests_own_field(stage, fields, param, cause):
    status, answer = stage.call(RESPONSES, {"input": "Hi"} | fields)
    assert (status, answer["error"]["param"]) == (400, param) and cause in answer["error"]["message"]
