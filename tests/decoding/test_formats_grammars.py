"""The grammar of a reply accepts what the template writes, and the parser reads all that it accepts."""

from collections import Counter

import jsonschema
import numpy as np
import pytest

from benchmarks.reply_formats import EMPTY, PLAIN, TOOLS, invalid_walk, parse, unspelt
from tensorlift.decoding.constraints.grammars import schema_grammar
from tensorlift.decoding.formats import Tool
from tensorlift.errors import BadOptionError
from tests.decoding.test_formats import TEMPLATES, bench

MARKERS = ["special", "added", "plain"]
ANSWER = schema_grammar({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}, "schema")
STRING = {"type": "string"}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
VARIED = [
    STRING | {"minLength": 1, "maxLength": 3},
    STRING | {"pattern": "^[a-c]{2}\\d$"},
    STRING | {"pattern": "7"},
    *(STRING | {"format": name} for name in ("date", "uuid", "ipv4")),
    {"anyOf": [STRING, {"type": "null"}]},
    {"type": ["integer", "boolean"], "minimum": 70},
    {"enum": ["1", 2, None, "a b", ""]},
    {"const": True},
    {"type": "array", "items": STRING | {"maxLength": 2}},
    {"type": "array", "items": {"type": "number"}, "minItems": 1},
    {"$ref": "#/$defs/node"},
    {},
]


def tool_with(schema, lenient=False):
    parameters = {"type": "object", "properties": {"x": schema}, "required": ["x"], "$defs": {"node": NODE}}
    return Tool("send", parameters, lenient)


def grammars(name, markers="special", tools=TOOLS, **more):
    one = bench(name, markers)
    return one.format.grammars(one.vocabulary, one.chat(), tools, **more)


def accepts(name, reply, markers="special", **more):
    one = bench(name, markers)
    return one.accepts(grammars(name, markers, **more), one.written("Hm", **reply)[1])


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_templates_spelling_is_accepted(name, markers):
    # Where a template prints Python's notation for nested values, the grammar has JSON.
    assert unspelt(bench(name, markers)) == (["nested"] if name == "tags" else [])
    assert accepts(name, {"answer": 'If a < b, {"name": 1}'}, markers)
    assert accepts(name, {"answer": "Well.", "calls": [PLAIN]}, markers)


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_random_replies_are_read_as_valid_calls(name, markers):
    count = Counter()
    assert not invalid_walk(bench(name, markers), range(8), count)
    assert count["calls"]


@pytest.mark.parametrize("schema", VARIED, ids=str)
@pytest.mark.parametrize("name", ["tags", "typed tags", "python", "own quotes"])
def test_random_tagged_values_fit_their_schema(name, schema):
    tools, finished = [tool_with(schema)], 0
    for seed, markers in enumerate(["special", "plain"] * 2):
        one = bench(name, markers)
        given = one.format.grammars(one.vocabulary, "</think>", tools, "required", parallel=False)
        if (text := one.walk(given, seed)) is not None:
            (call,) = parse(one.format.parser("</think>", tools), [text]).whole_calls()
            jsonschema.validate(call.arguments, tools[0].parameters, format_checker=jsonschema.FormatChecker())
            finished += 1
    assert finished


@pytest.mark.parametrize("name", ["tags", "typed tags"])
def test_a_key_that_spells_a_marker_stays_text(name):
    one = bench(name)
    keys = [one.stops[0], one.stops[0][:-1], "⟨id⟩", "😀"]
    tools = [Tool("send", {"properties": {key: {"const": 1} for key in keys}, "required": keys})]
    given = one.format.grammars(one.vocabulary, "</think>", tools, "required", parallel=False)
    constraint, ids = one.vocabulary.constraint(given).copy(), []
    while not ids or ids[-1] not in one.vocabulary.stop_ids:
        ids += constraint.forced()[:1] or [int(constraint.masked(np.zeros(one.vocabulary.size)).argmax())]
        constraint.advance(ids[-1])
    text = one.tokenizer.decode(ids[:-1], skip_special_tokens=False)
    (call,) = parse(one.format.parser("</think>", tools), [text]).whole_calls()
    assert call.arguments == dict.fromkeys(keys, 1)


@pytest.mark.parametrize("markers", ["special", "plain"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tool_choice_is_obeyed(name, markers):
    words, call = {"answer": "Hi"}, {"calls": [PLAIN]}
    for choice, allowed in {"auto": [True, True], "required": [False, True], "none": [True, False]}.items():
        assert [accepts(name, reply, markers, choice=choice) for reply in (words, call)] == allowed
    assert not accepts(name, call, markers, tools=TOOLS[1:], choice="required")
    assert not accepts(name, {"calls": [("send", {"body": "", "count": 100})]}, markers)
    assert not accepts(name, {"calls": [("send", {"count": 1})]}, markers)
    if bench(name).format.calls.next:
        assert not accepts(name, {"calls": [PLAIN, EMPTY]}, markers, parallel=False)


@pytest.mark.parametrize("markers", ["special", "plain"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_content_follows_the_answer_and_reasoning_stays_free(name, markers):
    for tools in TOOLS, []:
        assert accepts(name, {"answer": '{"name": "Bo"}'}, markers, answer=ANSWER, tools=tools)
        assert not accepts(name, {"answer": "Bo"}, markers, answer=ANSWER, tools=tools)
        assert accepts(name, {"calls": [PLAIN]}, markers, answer=ANSWER, tools=tools) == bool(tools)


def test_a_reply_with_nothing_to_obey_has_no_grammar():
    assert grammars("json", tools=[]) is None


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (STRING | {"format": "duration"}, "format"),
        (STRING | {"pattern": "^a|b"}, "pattern"),
        (STRING | {"not": {"const": "a"}}, "not"),
        ({"anyOf": [STRING, {"type": "integer", "minimum": 5}]}, "anyOf"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_tags_cannot_enforce_is_named_or_passed_over(schema, keyword):
    with pytest.raises(BadOptionError, match=f"^tools cannot be enforced.*{keyword}.*'send'"):
        grammars("tags", tools=[tool_with(schema)])
    assert bench("tags").vocabulary.constraint(grammars("tags", tools=[tool_with(schema, lenient=True)]))


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("date-time", "2024-02-29T23:59:01.5+01:00", "2023-02-29T23:59:01Z"),
        ("email", "a.b+c@example.org", "a@b@example.org"),
        ("uri", "https://example.org/a?b=%20#c", "example.org/a"),
    ],
)
def test_a_tagged_string_keeps_its_format(name, valid, invalid):
    tools = [tool_with(STRING | {"format": name})]
    assert [accepts("tags", {"calls": [("send", {"x": x})]}, tools=tools) for x in (valid, invalid)] == [True, False]


def test_too_many_tagged_parameters_are_refused():
    with pytest.raises(BadOptionError, match="more than 256 `properties`"):
        grammars("tags", tools=[Tool("send", {"properties": dict.fromkeys(map(str, range(257)), STRING)})])
