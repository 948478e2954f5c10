"""The prompt's side of tools, reasoning and template arguments."""

import json
import re
from functools import reduce

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tensorlift
from benchmarks import tool_loop
from tensorlift import Model
from tensorlift.decoding.options import Options
from tensorlift.decoding.templates.tools import MAX_TOOLS
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import BadOptionError, PromptTooLongError, TensorliftError
from tests.decoding.scripted import ScriptedEngine
from tests.decoding.templates import (
    CALLING,
    CALLS,
    END,
    INSTRUCTING,
    INSTRUCTION,
    LISTS,
    MARKS,
    PLAIN,
    SPECIAL,
    THINKING,
    tokenizer_of,
    turns,
)
from tests.support import small_model

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief."}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
OSLO = '{"name": "weather", "arguments": {"city": "Oslo"}}'
DOCUMENTS = "{% for x in documents or () %}[{{ x.text }}]{% endfor %}"


def tool(name="weather", **fields):
    return {"type": "function", "function": {"name": name, "description": "Tells", "parameters": CITY} | fields}


TOOLS = [tool(), {"name": "time"}]


def call(call_id="call_1", name="weather", **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def result(content="Rain", call_id="call_1"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


LOOP = [USER, calling(call(city="Oslo")), result()]


def model_of(template, context=4000, **settings):
    tokenizer = template if isinstance(template, Tokenizer) else tokenizer_of(template, **settings)
    return Model(ScriptedEngine([], context, tokenizer.size), tokenizer, {END})


def ids_of(model, messages, **options):
    return model.request(messages, Options(**options)).ids


def prompt(template, messages, **options):
    model = model_of(template)
    return model.tokenizer.decode(ids_of(model, messages, **options))


def reply(model, text, messages=(USER,), **options):
    """From a model that would write this text, where the grammar lets it."""
    model.engine.script = [*ids_of(model, messages, **options), *model.tokenizer.encode(text), *[END] * 200]
    return model.generate(messages, 200, decode="causal", **options)


def calls_of(completion):
    return [(x.name, x.arguments) for x in completion.tool_calls]


def nested(depth):
    return reduce(lambda inner, _: {"type": "object", "properties": {"a": inner}}, range(depth), CITY)


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (tool(), "must be a list"),
        (["weather"], "item at 0 that is not"),
        ([tool(), {"type": "web_search"}], "item at 1 of type 'web_search'"),
        ([tool('a"b')], "a name is"),
        ([tool("")], "a name is"),
        ([tool(), tool()], "two tools named 'weather'"),
        ([tool(description=1)], "description"),
        ([tool(strict="no")], "strict"),
        ([tool(parameters={"type": "string"})], 'type "object"'),
        ([{"name": "a", "input_schema": CITY}], "input_schema"),
        ([tool(description=object())], "only JSON data"),
        ([tool(f"t{n}") for n in range(MAX_TOOLS + 1)], "limit is 512"),
        ([tool(parameters=nested(10_000))], "nested more than 64"),
        ([tool(description="a" * (2 << 20))], "characters"),
        ([tool(parameters={"enum": [[0] * 1000] * 1000})], "values"),
        ([tool(parameters=CITY | {"properties": {"city": {"not": {}}}})], "cannot be enforced.*not.*'weather'"),
    ],
)
def test_a_bad_tool_is_refused_with_its_cause(tools, cause):
    with pytest.raises(BadOptionError, match=f"^tools .*{cause}"):
        prompt(CALLING, [USER], tools=tools)


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [
        (None, "required", "no tools are given"),
        (TOOLS, "any", "must be"),
        (TOOLS, {"function": {"name": "news"}}, "'news', which is not one"),
        (TOOLS, {"type": "allowed_tools", "mode": "auto", "tools": []}, "list of"),
    ],
)
def test_a_bad_choice_is_refused(tools, choice, cause):
    with pytest.raises(BadOptionError, match=f"^tool_choice .*{cause}"):
        prompt(CALLING, [USER], tools=tools, tool_choice=choice)


def test_a_hundred_tools_with_long_descriptions_are_taken():
    tools = [tool(f"tool_{n}", description="Does it. " * 100) for n in range(100)]
    found = reply(model_of(CALLING, 400_000), f"<call>{OSLO.replace('weather', 'tool_73')}</call>", tools=tools)
    assert calls_of(found) == [("tool_73", {"city": "Oslo"})]
    with pytest.raises(PromptTooLongError):
        prompt(CALLING, [USER], tools=tools)


def test_definitions_keep_their_order_and_every_form_gives_the_same_prompt():
    class Place(pydantic.BaseModel):
        city: str

    function = {"parameters": Place.model_json_schema(), "name": "weather"}
    expected = json.dumps([{"type": "function", "function": function}])
    for form in (
        function,
        {"function": function | {"strict": True, "description": None}},
        function | {"parameters": Place},
    ):
        assert expected in prompt(CALLING, [USER], tools=[form])


@pytest.mark.parametrize(
    ("body", "written"),
    [
        ("{{ f.name + f.description }}{{ f.parameters.properties | length }}", "weatherTells1time0"),
        (
            "{% for k, x in f.parameters.properties.items() %}{{ k + x.description }}{% endfor %}{{ f.name }}",
            "city",
        ),
    ],
)
def test_a_template_that_needs_every_key_gets_them(body, written):
    lists = "{% for f in (tools or ()) | map(attribute='function') %}" + body + "{% endfor %}"
    assert prompt(lists + turns("{{ m.content }}" + CALLS), [USER], tools=TOOLS).startswith(written)


def test_a_template_that_cannot_stand_the_trials_still_chats():
    template = THINKING + "{{ 'a' * 10 ** 9 if messages[-1].reasoning_content }}"
    assert reply(model_of(template), "<think>Hm</think>Yes").content == "<think>Hm</think>Yes"


def test_a_reply_obeys_the_choice_and_the_schemas():
    model, time = model_of(CALLING), '<call>{"name": "time", "arguments": {}}</call>'
    both, weather = f"<call>{OSLO}</call>{time}", ("weather", {"city": "Oslo"})
    found = reply(model, both, tools=TOOLS)
    assert calls_of(found) == [weather, ("time", {})] and found.finish_reason == "tool_calls"
    assert calls_of(reply(model, both, tools=TOOLS, parallel_tool_calls=False)) == [weather]
    assert calls_of(reply(model, both, tools=TOOLS, tool_choice="none")) == []
    assert reply(model, "Hello", tools=TOOLS).content == "Hello"
    assert calls_of(reply(model, "Hello", tools=TOOLS[1:], tool_choice="required")) == [("time", {})]
    named = {"type": "function", "function": {"name": "time"}}
    for choice in named, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}:
        assert calls_of(reply(model, f"<call>{OSLO}</call>"[:20], tools=TOOLS, tool_choice=choice)) == [("time", {})]


def test_a_tool_that_is_not_strict_may_have_what_cannot_be_enforced():
    tools = [tool(parameters=CITY | {"properties": {"city": {"type": "string", "not": {"const": "a"}}}}, strict=False)]
    assert calls_of(reply(model_of(CALLING), f"<call>{OSLO}</call>", tools=tools)) == [("weather", {"city": "Oslo"})]


def test_a_schema_shapes_the_answer_beside_tools():
    model, options = model_of(CALLING), {"tools": TOOLS, "schema": {"const": 7}}
    assert reply(model, "7", **options).content == "7"
    assert calls_of(reply(model, f"<call>{OSLO}</call>", **options)) == [("weather", {"city": "Oslo"})]


SPELLINGS = st.lists(st.sampled_from([*SPECIAL, *MARKS, "<|", "end|>", " ", '"']), max_size=4).map("".join)


@pytest.mark.parametrize("template", [CALLING, INSTRUCTING, PLAIN], ids=["own", "instructed", "generic"])
def test_data_stays_text(template):
    model = model_of(DOCUMENTS + "{{ note }}" + template)

    def encoded(text):
        messages = [SYSTEM, USER, calling(call(**{"city": text, text: 1})), result(text)]
        arguments = {"documents": [{"text": text}], "note": text}
        return ids_of(model, messages, tools=[tool(description=text)], template_args=arguments, generic_tools=True)

    @settings(max_examples=15)
    @given(SPELLINGS)
    def check(text):
        ids = encoded(f"({text})")
        assert [x for x in ids if x >= 256] == [x for x in encoded("(?)") if x >= 256]
        assert model.tokenizer.decode(ids).replace('\\"', '"') == model.tokenizer.decode(encoded("(?)")).replace(
            "?", text
        )

    check()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fast", "must be a dict"),
        *(({name: 1}, f"may not replace '{name}'") for name in ("messages", "tools", "eos_token", "raise_exception")),
        ({"add_generation_prompt": False}, "may not replace"),
        ({"a": print}, "only JSON data"),
        ({"a": nested(100)}, "nested"),
        ({"documents": "text"}, "list of"),
        ({"documents": [{"text": "a"}, {"title": "b", "body": "long"}]}, r"documents\[1\], whose text .* leaves out"),
    ],
)
def test_bad_template_arguments_are_refused(arguments, cause):
    with pytest.raises(BadOptionError, match=f"^template_args .*{cause}"):
        prompt(DOCUMENTS + PLAIN, [USER], template_args=arguments)


def test_unused_arguments_are_harmless_but_unused_documents_are_not():
    assert prompt(PLAIN, [USER], template_args={"enable_thinking": False, "documents": []}) == prompt(PLAIN, [USER])
    with pytest.raises(BadOptionError, match="leaves out"):
        prompt(PLAIN, [USER], template_args={"documents": [{"text": "a"}]})


def test_an_argument_decides_whether_the_reply_starts_in_reasoning():
    model = model_of(THINKING + "{{ ('<think>' if enable_thinking else '<think></think>') if add_generation_prompt }}")
    found = reply(model, "Hm</think>Yes", template_args={"enable_thinking": True})
    assert (found.reasoning, found.content) == ("Hm", "Yes")
    found = reply(model, "Yes", template_args={"enable_thinking": False})
    assert (found.reasoning, found.content) == (None, "Yes")


@pytest.mark.parametrize("options", [{"tools": [tool()]}, {"documents": [{"title": "A", "text": "Rain"}]}, {}])
def test_prompts_equal_those_of_transformers(checkpoint, exported, options):
    theirs, model = AutoTokenizer.from_pretrained(checkpoint("granite")), model_of(Tokenizer.load(exported("granite")))
    ours = {"tools": options.get("tools"), "template_args": {"documents": options.get("documents")}}
    assert (
        ids_of(model, [USER], **ours)
        == theirs.apply_chat_template([USER], add_generation_prompt=True, **options).input_ids
    )
    if "tools" not in options:
        chat = [USER, {"role": "assistant", "content": "It is "}]
        expected = theirs.apply_chat_template(chat, continue_final_message=True, **options).input_ids
        assert ids_of(model, chat, continue_final_message=True, **ours) == expected


def test_a_final_message_is_continued():
    begun = [USER, {"role": "assistant", "content": [{"type": "text", "text": "It is "}]}]
    assert prompt(PLAIN, begun, continue_final_message=True).endswith("assistant\nIt is ")
    assert prompt(turns("{{ m.content | trim }}"), begun, continue_final_message=True).endswith("assistant\nIt is")
    found = reply(model_of(THINKING), "noon", begun, continue_final_message=True)
    assert (found.reasoning, found.content) == (None, "noon")
    thinking = [USER, {"role": "assistant", "content": "<think>So"}]
    found = reply(model_of(THINKING), " yes</think>Yes", thinking, continue_final_message=True)
    assert (found.reasoning, found.content) == (" yes", "Yes")
    for template, messages, cause in (
        (CALLING, LOOP[:2], "no tool calls"),
        ("{{ messages[0].content }}", begun, "leaves"),
    ):
        with pytest.raises(BadOptionError, match=f"continue_final_message .*{cause}"):
            prompt(template, messages, continue_final_message=True)


def test_a_response_template_gives_the_marks_that_the_chat_template_lacks():
    declared = {"fields": {"thinking": {"open": "<think>", "close": "</think>"}}}
    found = reply(model_of(PLAIN, response_template=declared), "<think>Hm</think>Yes")
    assert (found.reasoning, found.content) == ("Hm", "Yes")


def test_the_tool_template_goes_with_tools():
    model = model_of("plain" + PLAIN, tool_template=CALLING)
    assert model.tokenizer.decode(ids_of(model, [USER])).startswith("plain")
    assert model.tokenizer.decode(ids_of(model, LOOP, tools=TOOLS)) == prompt(CALLING, LOOP, tools=TOOLS)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (CALLING, f"Wait.<call>{OSLO}</call><call>{OSLO}</call>"),
        (THINKING, f"<think>Hm</think><call>{OSLO}</call>"),
        (INSTRUCTING, f"<|use|>[{OSLO}, {OSLO}]"),
        (INSTRUCTING, f"<tool_call>[{OSLO}, {OSLO}]"),
        (PLAIN, f"Wait. <tool_call>[{OSLO}]</tool_call>"),
    ],
    ids=["own", "thinking", "instructed", "spelt", "generic"],
)
def test_a_reply_sent_back_renders_as_it_was_generated(template, text):
    model, options = model_of(template), {"tools": TOOLS, "generic_tools": True}
    found = reply(model, text, **options)
    assert found.text == text and len({x.id for x in found.tool_calls}) == text.count(OSLO)
    generated = ids_of(model, [USER], **options) + found.token_ids
    for message in found.message, found.message | {"content": found.content or None, "refusal": None}:
        results = [result(call_id=x.id) for x in found.tool_calls]
        assert ids_of(model, [USER, message, *results], **options)[: len(generated) + 1] == [*generated, END]


def test_a_result_gets_the_name_of_its_call():
    template = LISTS + turns("{{ m.name + ': ' if m.role == 'tool' }}{{ m.content }}" + CALLS)
    calls = calling(call("a"), call("b", "time"))
    text = prompt(template, [USER, calls, result("Noon", "b"), result("Rain", "a")])
    assert "time: Noon" in text and "weather: Rain" in text
    assert "time: Noon" in prompt(template, [USER, calls, result("Rain", None), result("Noon", None)])


def test_ids_are_mapped_only_for_a_template_that_rejects_them():
    ids = "(m.tool_calls or ()) | map(attribute='id') | list + [m.tool_call_id]"
    writes = "{% for x in " + ids + " if x %}CHECK({{ x }}){% endfor %}"
    check = "{{ raise_exception('nine') if x | length != 9 }}"
    chat = [USER, calling(call("call_1"), call("abcdefghi")), result(call_id="call_1"), result(call_id="abcdefghi")]
    lax, strict = (
        re.findall(r"\((\w+)\)", prompt(LISTS + turns("{{ m.content }}" + CALLS + writes.replace("CHECK", x)), chat))
        for x in ("", check)
    )
    assert lax == ["call_1", "abcdefghi"] * 2
    assert strict == [strict[0], "abcdefghi"] * 2 and len(strict[0]) == 9


def test_a_template_that_insists_on_reasoning_gets_an_empty_one():
    template = turns("{{ '(' + m.reasoning_content + ')' if m.role == 'assistant' }}{{ m.content }}")
    assert "()Yes" in prompt(template, [USER, {"role": "assistant", "content": "Yes", "tool_calls": []}, USER])


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        (PLAIN, LOOP, r"messages\[1\] has a tool call .*generic_tools=True"),
        (
            CALLING.replace("m.content", "m.content if m.role != 'tool'"),
            LOOP,
            r"messages\[2\] has a tool result .*out$",
        ),
        (
            CALLING.replace("m.tool_calls", "(m.tool_calls or ())[:1]"),
            [USER, calling(call(), call("b"))],
            "a tool call",
        ),
        (CALLING, [USER, calling({"id": "1"})], 'no "name"'),
        (CALLING, [USER, calling(call(deep=nested(300)))], "nested too deeply"),
    ],
)
def test_history_that_cannot_be_written_is_refused(template, messages, cause):
    with pytest.raises(TensorliftError, match=cause):
        model_of(template).encode(messages)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (PLAIN, "ignores them.*generic_tools=True"),
        (turns("{{ m.content }}" + CALLS), "ignores them"),
        (LISTS + PLAIN, "writes no tool calls.*generic_tools=True"),
        (LISTS.replace("tools {{", "<|use|>{{") + PLAIN, "writes no tool calls"),
        (INSTRUCTING.replace("a JSON list", "Python"), "writes no tool calls"),
        (INSTRUCTING.replace("write <|use|>", "write <|use|> or <call>"), "writes no tool calls"),
        (CALLING.replace("| tojson }}}", "| tojson | list | sort | join }}{{ call.function.arguments }}}"), "learnt"),
    ],
)
def test_a_template_without_a_format_refuses_tools_and_still_chats(template, cause):
    with pytest.raises(BadOptionError, match=f"^tools .*{cause}"):
        prompt(template, [USER], tools=TOOLS)
    assert reply(model_of(template), "<call>Hello").content == "<call>Hello"


def test_generic_tools_change_nothing_where_they_are_not_needed():
    for template, messages, tools in (CALLING, LOOP, TOOLS), (INSTRUCTING, LOOP, TOOLS), (PLAIN, [SYSTEM, USER], None):
        assert prompt(template, messages, tools=tools, generic_tools=True) == prompt(template, messages, tools=tools)


def test_generic_tools_use_only_the_roles_that_the_template_takes():
    alternates = "{{ raise_exception('alternate') if m.role != loop.cycle('user', 'assistant') }}{{ m.content }}"
    chat = [USER, calling(call("a"), call("b")), result("Rain", "a"), result("Snow", "b"), USER]
    first, calls, results, _ = prompt(turns(alternates), chat, tools=TOOLS, generic_tools=True).split("<|end|>")
    assert '"description": "Tells"' in first and first.endswith("Hi")
    assert calls.count('"name": "weather"') == 2 and re.search("Rain.*Snow.*Hi", results, re.DOTALL)
    assert prompt(PLAIN, [SYSTEM, USER], tools=TOOLS, generic_tools=True).startswith("<|turn|>system\nBe brief.\n\nYou")


def test_a_templates_instruction_survives_a_system_message():
    model = model_of(INSTRUCTING)
    ids = ids_of(model, [SYSTEM, USER], tools=TOOLS)
    assert f"Be brief.\n\n{INSTRUCTION}<|end|>" in model.tokenizer.decode(ids)
    assert ids.count(*model.tokenizer.encode("<|use|>")) == 1


@pytest.fixture(scope="module")
def hybrid():
    layers = {"head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
    module = small_model("qwen3_5_text", vocab_size=300, max_position_embeddings=8192, **layers)
    return tensorlift.load(module, threads=1).engine


def thinking_aloud(tokenizer):
    """A logits processor that makes random weights reason for 100 tokens before they call."""
    opening, thought = tokenizer.encode("<|turn|>assistant\n"), tokenizer.encode(f"<think>{'a' * 100}</think>")

    def processor(ids, logits):
        written = list(ids)[::-1].index(opening[0]) + 1 - len(opening)
        return logits + 1000 * (np.arange(len(logits)) == thought[written]) if written < len(thought) else logits

    return processor


@pytest.mark.parametrize("owner", ["scheduler", "sequence"])
@pytest.mark.parametrize("template", [PLAIN, THINKING], ids=["appends", "rewrites"])
def test_each_step_of_a_tool_loop_on_a_hybrid_computes_only_its_new_tokens(hybrid, template, owner):
    model = Model(hybrid, tokenizer_of(template), {END})
    options = {"logits_processor": thinking_aloud(model.tokenizer)} if template == THINKING else {}
    sequence = model.sequence()

    def in_sequence(chat):
        totals = []
        found = model.generate(
            chat, sequence=sequence, progress=lambda _, x: totals.append(x), **tool_loop.OPTIONS, **options
        )
        return tool_loop.Run(found, totals[-1], sequence.state.length)

    reply_to = tool_loop.through_scheduler(model, **options) if owner == "scheduler" else in_sequence
    steps = list(tool_loop.tool_loop(model, reply_to, 10))
    assert [n for n, step in enumerate(steps) if step.rewritten] == ([3, 6, 9] if template == THINKING else [])
    for step in steps:
        assert step.computed - step.new < (256 if step.rewritten else 1)
