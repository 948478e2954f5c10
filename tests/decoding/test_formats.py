"""Reply formats: what is learnt from small templates of each family, and how replies are parsed."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.reply_formats import ANSWER, PLAIN, THOUGHT, TOOLS, Bench, call_replies, misreading, parse
from tensorlift.decoding.formats import ReplyFormat, Tool, json_calls, learn
from tensorlift.decoding.formats.response_templates import from_response_template
from tensorlift.decoding.parts import Parsed, Part

THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
CONTENT = "{{ m.content }}"
EACH = "{% for t in m.tool_calls or [] %}{% set c = t.function %}"
PAIRS = "{% for k, v in c.arguments.items() %}"
END, COMMA = "{% endfor %}", "{{ ', ' if not loop.last }}"
OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}'
VALUE = "{{ v if v is string else v | tojson }}"
GAP = "{{ '\\n' if m.content or not loop.first }}"
NOTATION = (
    "{% macro value(v) %}{% if v is string %}<qq>{{ v }}<qq>{% elif v is mapping %}{{ '{' }}"
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def if_calls(text, otherwise=""):
    return "{% if m.tool_calls %}" + text + "{% else %}" + otherwise + "{% endif %}"


def template(reply, prompt="", header="<|start|>assistant\n"):
    turns = "{% for m in messages %}{% if m.role == 'assistant' %}" + header + reply + "</s>{% else %}"
    turns += "<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endif %}{% endfor %}"
    source = NOTATION * ("value(" in reply) + turns + "{% if add_generation_prompt %}" + header + prompt + "{% endif %}"
    return source.replace("%}\n", "%}{{ '\\n' }}")  # or Jinja would trim it


TEMPLATES = {
    "json": template(THINK + CONTENT + EACH + GAP + "<call>\n" + OBJECT + "}\n</call>" + END),
    "list with ids": template(
        if_calls("[CALLS][" + EACH + OBJECT + ', "id": "{{ t.id }}"}' + COMMA + END + "]", CONTENT)
    ),
    "bare json": template(if_calls("{% set c = m.tool_calls[0].function %}" + OBJECT + "}", CONTENT)),
    "name then json": template(
        CONTENT + EACH + "<use>{{ c.name }}:{{ loop.index0 }}<with>{{ c.arguments | tojson }}</use>" + END
    ),
    "tags": template(
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n" + CONTENT + EACH + GAP + "<call>\n<tool={{ c.name }}>\n"
        + PAIRS + "<arg={{ k }}>\n{{ v }}\n</arg>\n" + END + "</tool>\n</call>" + END,
        prompt="<think>\n",
    ),
    "typed tags": template(
        CONTENT + EACH + "<call>{{ c.name }}" + PAIRS + '<key>{{ k }}</key><value text="{{ (v is string) | tojson }}">'
        + VALUE + "</value>" + END + "</call>" + END
    ),
    "python": template(
        CONTENT + if_calls(
            "<py>[" + EACH + "{{ c.name }}(" + PAIRS + "{{ k }}={% if v is string %}'{{ v }}'{% else %}{{ v | tojson }}"
            "{% endif %}" + COMMA + END + ")" + COMMA + END + "]</py>"
        )
    ),
    "own quotes": template(EACH + "<call>{{ c.name }}{{ value(c.arguments) }}</call>" + END + CONTENT),
    "channels": template(
        "{% if m.reasoning_content %}<|channel|>analysis<|message|>{{ m.reasoning_content }}<|end|><|start|>assistant"
        "{% endif %}" + if_calls(
            "{% set c = m.tool_calls[0].function %} to=functions.{{ c.name }}<|channel|>commentary json<|message|>"
            "{{ c.arguments | tojson }}",
            "<|channel|>final<|message|>" + CONTENT,
        ),
        header="<|start|>assistant",
    ),
}  # fmt: skip


@cache
def bench(name, markers="special"):
    return Bench(TEMPLATES[name], markers)


def read(name, text, prompt=None, tools=TOOLS, is_cut=False, **more):
    """Whole, which must be the same as a character at a time."""
    prompt = bench(name).chat() if prompt is None else prompt
    whole, streamed = (parse(bench(name).format.parser(prompt, tools, **more), x, is_cut) for x in ([text], text))
    assert whole == streamed
    return whole


def calls_of(parsed):
    return [(call.name, call.arguments) for call in parsed.whole_calls()]


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_read_back_at_every_split(name):
    assert bench(name).format.calls, bench(name).format.refusal
    for reply in [*call_replies(bench(name)), {"thought": THOUGHT, "answer": ANSWER}]:
        assert not misreading(bench(name), **reply)


KEYS = st.text("abc_", min_size=1, max_size=3)
TEXTS = st.text("ab \n\t\"'\\<>/{}[]:,é世🌍1", max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(list(TEMPLATES)), st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_arguments_round_trip(name, arguments):
    properties = {key: {"type": "string"} if isinstance(x, str) else {"not": {}} for key, x in arguments.items()}
    prompt, text = bench(name).written(calls=[("send", arguments)])
    assert calls_of(read(name, text, prompt, [Tool("send", {"properties": properties})])) == [("send", arguments)]


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(list(TEMPLATES)), st.data())
def test_a_damaged_reply_is_read_alike_whole_and_streamed(name, data):
    prompt, text = bench(name).written("Hm", calls=[PLAIN, PLAIN])
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    parsed = read(name, text[:start] + data.draw(TEXTS) + text[end:], prompt, is_cut=data.draw(st.booleans()))
    assert {call.text for call, _ in parsed.calls} <= {"send"}


@pytest.mark.parametrize("text", ["", "  Hi \n", "<thin", "a <think>b</think>", "x\n<call>\n", '<call>{"name": "no", '])
def test_a_reply_with_no_reasoning_and_no_calls_is_unchanged(text):
    assert read("json", text) == Parsed(text, None, [])


def test_only_the_templates_own_white_space_is_dropped():
    text = '<think>\n a\n\n</think>\n\n    code\n\n<call>\n{"name": "send_all", "arguments": {}}\n</call>'
    parsed = read("json", text)
    assert (parsed.reasoning, parsed.content) == (" a\n", "    code\n")
    assert bench("json").written(parsed.reasoning, parsed.content, calls_of(parsed))[1] == text


def test_other_white_space_inside_a_call_is_accepted():
    parsed = read("json", '<call>{ "name":"send" ,"arguments":{"body":"</call>"} }</call>\n')
    assert (parsed.content, calls_of(parsed)) == ("", [("send", {"body": "</call>"})])


def test_calls_are_content_without_tools_or_inside_an_answer():
    text = "See " + bench("json").written(calls=[PLAIN])[1]
    assert read("json", text, tools=[]).content == read("json", text, has_answer=True).content == text


def test_tagged_arguments_stream_as_json():
    parser = bench("tags").format.parser("</think>\n\n", TOOLS)
    assert parser.push('<call>\n<tool=send>\n<arg=body>\nSay "a') == [
        Part("call", "send"),
        Part("arguments", '{"body": "Say \\"a'),
    ]
    assert parser.push("\n</ar") == []
    assert parser.finish(is_cut=True) == [Part("arguments", "\\n</ar")]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "number"}, "12", 12),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"$ref": "#/$defs/flag"}, "True", True),
        ({}, "{'a': [None, '\\x07']}", {"a": [None, "\a"]}),
        ({}, "[word]", "[word]"),
    ],
)
def test_the_schema_types_a_tagged_value(schema, text, value):
    tool = Tool("f", {"properties": {"x": schema}, "$defs": {"flag": {"type": "boolean"}}})
    parsed = read("tags", f"</think><call>\n<tool=f>\n<arg=x>\n{text}\n</arg>\n</tool>\n</call>", tools=[tool])
    assert json.dumps(calls_of(parsed)) == json.dumps([("f", {"x": value})])


def test_an_id_that_follows_the_arguments_is_the_calls():
    parsed = read("list with ids", bench("list with ids").written(calls=[PLAIN, PLAIN])[1])
    assert [call.id for call in parsed.whole_calls()] == ["call00000", "call00001"]


def test_a_recipient_may_follow_the_channel():
    text = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    text += "<|channel|>commentary to=functions.send_all <|constrain|>json<|message|>{}"
    parsed = read("channels", text)
    assert (parsed.content, calls_of(parsed)) == ("Wait.", [("send_all", {})])


@pytest.mark.parametrize(
    ("prompt", "continued", "reasoning"),
    [
        ("<think>\n", None, "a"),
        ("<think>\n\n</think>\n\n", None, None),
        ("<think>\nSo", "So", "a"),
        ("<think>\nSo", "<think>\nSo", "a"),
        ("<think>\n\n</think>\n\nSo", "So", None),
    ],
)
def test_the_prompt_says_whether_reasoning_is_open(prompt, continued, reasoning):
    parsed = read("tags", "a\n</think>\n\nb", prompt, continued=continued)
    assert (parsed.reasoning, parsed.content) == (reasoning, "b" if reasoning else "a\n</think>\n\nb")


def test_think_tags_that_a_template_only_strips_are_parsed():
    stripping = Bench(template("{{ m.content.split('</think>')[-1] }}"))
    assert parse(stripping.format.parser("", []), ["<think>\na\n</think>\n\nb"]) == Parsed("b", "a", [])
    assert (stripping.format.calls, stripping.format.refusal) == (None, "")


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("<call>{{ c.arguments | tojson }}{{ c.name }}</call>", "its name and then its arguments"),
        ("<call>{{ c.name }}" + PAIRS + "<k>{{ k }}</k><v>{{ v | e }}</v>" + END + "</call>", "notation of its own"),
        ("<call>{{ c.name }}{{ c.arguments | tojson | replace('é', 'e') }}</call>", "cannot be read back"),
        ("</s><call>" + OBJECT + "}</call>", "after a stop token"),
        ("{{ raise_exception('No calls') }}", "No calls"),
    ],
)
def test_what_cannot_be_learnt_is_refused_with_the_reason(call, reason):
    learnt = Bench(template(THINK + CONTENT + EACH + call + END)).format
    assert learnt.calls is None
    assert reason in learnt.refusal
    assert learnt.reasoning


def test_a_json_format_can_be_given_directly_with_another_opening():
    given = ReplyFormat().with_calls(json_calls("<|call|>", listed=True)).with_aliases("<|call|>", ["<call>"])
    for opening in "<|call|>", "<call>":
        parsed = parse(given.parser("", TOOLS), f'So{opening}[{{"name": "send_all", "arguments": {{}}}}]')
        assert (parsed.content, calls_of(parsed)) == ("So", [("send_all", {})])


def declaring(**calls):
    reasoning = {"open": "<mull>", "close": "</mull>"}
    return {"start_anchor": "assistant\n", "fields": {"thinking": reasoning, "tool_calls": {"repeats": True} | calls}}


NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (
            {"open": "<do>", "content": "json", "transform": {"function": "{content}"}},
            '{"name": "send", "arguments": {"count": 1}}',
        ),
        (
            {"open": "<do>", "content": "json", "transform_each": True}
            | {"transform": {"function": {"name": "{tool}", "arguments": "{with}"}}},
            '[{"tool": "send", "with": {"count": 1}}]',
        ),
        ({"open_pattern": r"\s*<do>(?P<name>\w+)", "content": "json", "transform": NAMED}, 'send{"count": 1}'),
        (
            {"open_pattern": r"<do>\s*<f=(?P<name>[^>]+)>", "content": "xml-inline", "transform": NAMED}
            | {"content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"}},
            "\n<f=send>\n<p=count>\n1\n</p>\n",
        ),
    ],
)
def test_a_response_template_prevails(calls, text):
    declared = learn(bench("json").render, ["</s>"], response_template=declaring(close="</do>", **calls))
    parsed = parse(declared.parser("", TOOLS), f"<mull>a</mull>b<do>{text}</do>")
    assert (parsed.reasoning, parsed.content, calls_of(parsed)) == ("a", "b", [("send", {"count": 1})])


@pytest.mark.parametrize(
    "calls",
    [
        {"open": "<call>", "close": "</call>", "content": "json", "transform": {"function": "{content}"}},
        {"open_pattern": "<(do|go)>", "close": "</do>", "content": "json", "transform": {"function": "{content}"}},
        {"open": "<do>", "close": "</do>", "content": "kv-lines", "transform": NAMED},
        {"open": 7, "close": None},
    ],
)
def test_the_learnt_calls_stay_if_a_response_template_agrees_or_cannot_be_expressed(calls):
    assert (
        learn(bench("json").render, ["</s>"], response_template=declaring(**calls)).calls == bench("json").format.calls
    )


@pytest.mark.parametrize(
    "malformed", [7, {}, {"fields": []}, {"fields": {"thinking": 1}}, declaring() | {"version": 2}]
)
def test_a_malformed_response_template_declares_nothing(malformed):
    assert from_response_template(malformed) == ReplyFormat()


@pytest.mark.parametrize("filler", [" ", "<call>", "\n</arg>"])
def test_little_text_is_held_back(filler):
    """So that none is scanned again and again."""
    for opening in "", "<call>\n<tool=send>\n<arg=body>\n":
        parser = bench("tags").format.parser("</think>", TOOLS)
        assert sum(len(part.text) for part in parser.push(opening + filler * 2000)) > len(filler) * 2000 - 100
