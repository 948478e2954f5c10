"""What all dialects share: tokenising, defaults, keep-alives, the log and the limits."""

import json
import re
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.servers import CHAT, MESSAGES, RESPONSES, TEXT, chunks
from tensorlift.server import settings
from tensorlift.server.dialects.chat import ChatRequest
from tensorlift.server.errors import ApiError
from tests.server.dialogue import FUNCTION, QUESTION

BODIES = {CHAT: {"messages": [QUESTION]}, RESPONSES: {"input": "Hi"}, MESSAGES: {"messages": [QUESTION]}}


def test_tokens_and_back(actor, stage):
    text = "naïve " * 3000
    ids = actor.encode(text)
    assert stage.call("/tokenize", {"prompt": text})[1] == {"tokens": ids, "count": len(ids), "max_model_len": 2000}
    assert stage.call("/tokenize", {"content": text})[1]["tokens"] == ids
    assert stage.call("/tokenize", {"messages": [QUESTION]})[1]["tokens"] == actor.encode([QUESTION])
    assert stage.call("/detokenize", {"tokens": ids})[1] == {"prompt": text, "content": text}
    bad = [("/tokenize", {}), ("/tokenize", {"prompt": "a " * 400_000}), ("/detokenize", {"tokens": [49152]})]
    assert [stage.call(*request)[0] for request in bad] == [400] * 3


def test_the_models_card_has_its_context(openai_sdk):
    assert openai_sdk.models.retrieve("actor").max_model_len == 2000


def test_the_checkpoints_sampling_is_only_a_default(actor, stage, staging):
    actor.will_say()
    stage.call(TEXT, {"prompt": "x"})
    with staging(sampling="checkpoint", generic_tools=True) as server:
        server.call(TEXT, {"prompt": "x"})
        server.call(MESSAGES, BODIES[MESSAGES] | {"temperature": 0, "top_k": -1})
    found = [(x.temperature, x.top_k, x.generic_tools) for x in actor.options]
    assert found == [(1, 0, False), (0.3, 7, True), (0, 0, True)]


@pytest.mark.parametrize(("path", "line"), [(CHAT, b": keep-alive\n"), (MESSAGES, b"event: ping\n")])
def test_a_stream_that_waits_is_kept_alive(actor, stage, monkeypatch, path, line):
    monkeypatch.setattr(settings, "KEEP_ALIVE_SECONDS", 0.02)
    actor.will_say("Late")
    actor.engine.may_run.clear()
    try:
        with stage.open(path, BODIES[path] | {"stream": True}) as response:
            assert line in response and line in response
            actor.engine.may_run.set()
            assert b'"Late"' in response.read()
    finally:
        actor.engine.may_run.set()


def test_a_grammar_that_no_token_fits_is_the_callers_error(actor, stage, monkeypatch):
    monkeypatch.setattr(actor, "suppress_tokens", actor.encode("0123456789"))
    status, answer = stage.call(TEXT, body := {"prompt": "x", "regex": r"\d"})
    assert status == 400 and "no token is left" in answer["error"]["message"]
    with stage.open(TEXT, body | {"stream": True}) as response:
        assert list(chunks(response)) == [answer]


def test_the_log_has_a_line_for_each_request_and_none_of_its_text(actor, staging, capsys):
    actor.will_say("A secret")
    with staging(request_log=True) as server:
        server.call(TEXT + "?key=secret", {"prompt": "Another secret"})
        server.call("/health")
        server.call("/a%0Aforged%20line%1B", **{"X-Forwarded-For": "10.0.0.1 GET /"})
        server.call(TEXT, {"prompt": "x", "secret\n": 1})
    assert [re.sub(r"^\S+ | [\d.]+s", "", x) for x in capsys.readouterr().err.splitlines()] == [
        "127.0.0.1 POST /v1/completions 200 prompt=2 cached=0 reply=2 finish=stop",
        "10.0.0.1%20GET%20/ GET /a%0Aforged%20line%1B 404",
        "127.0.0.1 POST /v1/completions 400 error=unsupported_parameter",
    ]


def nested(depth):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(70), "more than 64 levels"),
        (nested(500), "more than 128 levels"),
        ({"enum": list(range(60_000))}, "more than 50,000 values"),
        ({"enum": [[]] * 500_000}, "more than 200,000 objects"),
        ({"description": "x" * (2 << 20)}, "characters"),
    ],
    ids=range(5),
)
def test_a_huge_schema_is_refused_wherever_it_stands(stage, schema, cause):
    described = {"type": "json_schema", "schema": schema}
    for path, fields in [
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": described}}),
        (CHAT, {"tools": [{"type": "function", "function": FUNCTION | {"parameters": schema}}]}),
        (RESPONSES, {"text": {"format": described}}),
        (RESPONSES, {"tools": [FUNCTION | {"type": "function", "parameters": schema}]}),
        (MESSAGES, {"output_config": {"format": described}}),
        (MESSAGES, {"tools": [{"name": "f", "input_schema": schema}]}),
    ]:
        status, answer = stage.call(path, BODIES[path] | fields)
        assert status == 400 and cause in answer["error"]["message"]


@pytest.mark.parametrize("path", BODIES)
def test_too_many_tools_are_refused(stage, path):
    status, answer = stage.call(path, BODIES[path] | {"tools": [{}] * 513})
    assert status == 400 and "512 - at `tools`" in answer["error"]["message"]


def test_too_many_logprobs_of_prompts_are_refused(stage):
    status, answer = stage.call(TEXT, {"prompt": [1] * 1999, "echo": True, "logprobs": 20, "n": 30})
    assert (status, answer["error"]["param"]) == (400, "echo")


@given(st.text('[{:"\\é'), st.integers(125, 130))
def test_brackets_in_strings_are_no_nesting(text, depth):
    value = reduce(lambda inner, _: [text, inner], range(depth - 1), text)
    body = json.dumps({"messages": [QUESTION], "user": value}).encode()
    if depth <= settings.MAX_BODY_DEPTH:
        assert ChatRequest.parse(body).messages
    else:
        with pytest.raises(ApiError, match="nested"):
            ChatRequest.parse(body)
