import json
import re
import sys
from calendar import monthrange
from contextlib import suppress
from datetime import date, datetime, time
from functools import cache, reduce

import jsonschema
import numpy as np
import pydantic
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import normalizers

from benchmarks.schemas import random_schema
from tensorlift import Model, TensorliftError
from tensorlift.decoding.budget import Budget
from tensorlift.decoding.constraints import trial
from tensorlift.decoding.constraints.dates import DATE_FORMATS
from tensorlift.decoding.constraints.grammars import schema_grammar
from tensorlift.decoding.drafting.pacer import Pacer
from tensorlift.decoding.options import Options
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.templates.tools import MAX_TOOLS
from tests.decoding import templates
from tests.decoding.scripted import END, VOCABULARY, ScriptedEngine

PROMPT = [5, 6, 7]
PERSON = {
    "type": "object",
    "properties": {"first_name": {"enum": ["Ada", "Bo"]}, "year_of_birth": {"enum": [1815, 2001]}},
    "required": ["first_name", "year_of_birth"],
}
DIGITS = {
    "type": "object",
    "properties": {"some_digits": {"type": "integer", "minimum": 1000}},
    "required": ["some_digits"],
}


class NoisyEngine(ScriptedEngine):
    """Its logits depend on the position alone. It likes to close what is open, so that replies end."""

    def __init__(self, tokenizer, rows=61):
        super().__init__([], context=400)
        self.rows = np.random.default_rng(0).standard_normal((rows, VOCABULARY), np.float32)
        self.rows[:, [END, *(tokenizer.encode(x)[0] for x in '"}],')]] += 8

    def commit(self, work):
        work.state.end_pass(len(work.ids))
        return self.rows[np.arange(work.state.length - work.wanted, work.state.length) % len(self.rows)]


@pytest.fixture(scope="module")
def model(byte_level):
    return Model(NoisyEngine(byte_level), byte_level, {END})


def test_every_sampled_reply_that_finishes_is_valid(model):
    finished = 0
    for seed in range(120):
        reply = model.generate(PROMPT, 200, 1.0, seed, schema=(schema := random_schema(seed)))
        if reply.finish_reason == "stop":
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
            finished += 1
    assert finished > 110


def test_a_pydantic_class_is_a_schema_and_gets_no_invented_keys(model):
    class Pet(pydantic.BaseModel):
        name: str
        legs: int = pydantic.Field(ge=0, le=8)

    for seed in range(10):
        reply = model.generate(PROMPT, 200, 1.0, seed, schema=Pet)
        assert Pet.model_validate_json(reply.content).model_dump() == json.loads(reply.text)


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, PERSON]},
        {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a", "b"]},
        {"properties": {"a": {"const": 1}}, "required": ["a"], "anyOf": [PERSON]},
        {
            "type": "object",
            "properties": {"uniqueItems": {"const": {"uniqueItems": False}}},
            "required": ["uniqueItems"],
        },
        {"type": "array", "uniqueItems": False, "items": {"type": "object", "propertyNames": {"type": "string"}}},
    ],
)
def test_preparing_a_schema_keeps_it_satisfiable(model, schema):
    jsonschema.validate(json.loads(model.generate(PROMPT, 300, schema=schema).text), schema)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/(yes|no) é"}, r"[0-9]{3}/(yes|no) é"),
        ({"grammar": 'start: "(" start ")" | /[ab]/'}, r"(\(*)[ab](\)*)"),
        ({"grammar": 'start: "<b>" <|im_start|> /<[cd]>/'}, r"<b><\|im_start\|><[cd]>"),
        ({"grammar": 'root ::= item ("," item){2}\nitem ::= [x-z]'}, r"[x-z],[x-z],[x-z]"),
    ],
)
def test_regexes_lark_and_gbnf(model, options, pattern):
    for seed in range(5):
        reply = model.generate(PROMPT, 100, 1.0, seed, **options)
        assert reply.finish_reason == "stop" and re.fullmatch(pattern, reply.text)


@pytest.mark.parametrize("logprobs", [None, 2])
def test_forced_tokens_cost_no_passes(model, logprobs):
    model.engine.passes.clear()
    reply = model.generate(PROMPT, schema=PERSON, decode="causal", logprobs=logprobs)
    assert len(reply.token_ids) > 15
    # The prompt, and a pass for each place with a choice. Logprobs need one more, for the last tokens.
    assert len(model.engine.passes) <= 6 + bool(logprobs)
    assert reply.token_ids == model.generate(PROMPT, schema=PERSON).token_ids
    if logprobs:
        rows = model.engine.rows[len(PROMPT) - 1 :]
        expected = [row[x] - np.log(np.exp(row).sum()) for x, row in zip(reply.token_ids, rows, strict=False)]
        assert [x.logprob for x in reply.logprobs] == pytest.approx(expected, abs=1e-4)


def test_a_reply_is_cut_inside_forced_tokens(model):
    whole = model.generate(PROMPT, schema=PERSON).token_ids
    for tokens in range(len(whole)):
        for logprobs in None, 0:
            reply = model.generate(PROMPT, tokens, schema=PERSON, logprobs=logprobs)
            assert (reply.token_ids, reply.finish_reason) == (whole[:tokens], "length")


@pytest.mark.parametrize("temperature", [0.0, 0.3])
def test_drafts_and_batches_give_the_causal_tokens(byte_level, temperature):
    model = Model(NoisyEngine(byte_level, rows=4), byte_level, {END})
    options = {"temperature": temperature, "seed": 1, "schema": {"type": "array", "items": DIGITS, "minItems": 30}}
    causal = model.generate(PROMPT, decode="causal", **options)
    drafted = model.generate(PROMPT, decode="draft", draft_width=6, **options)
    assert drafted.token_ids == causal.token_ids and drafted.timings.accepted_tokens
    assert drafted.timings.decode_steps < causal.timings.decode_steps
    assert model.generate_many([[9], PROMPT, [8, 8]], **options)[1].token_ids == causal.token_ids


def test_a_stream_that_is_left_holds_no_forced_token_that_it_has_not_given(model):
    stream = model.stream(PROMPT, schema=PERSON, sequence=(sequence := model.sequence()))
    given = "".join(next(stream) for _ in range(3))
    assert given.startswith(model.tokenizer.decode(sequence.token_ids[len(PROMPT) :]))


def test_a_grammar_that_fails_midway_ends_only_its_own_reply(model):
    batch = Scheduler(model.engine, cache(Pacer), 2, Budget(model.engine.image, sys.maxsize, 0))
    blocked = Options(regex="a[bc]", logits_processor=lambda ids, logits: np.where(logits > 7, logits, -np.inf))
    bad, good = (model.request(PROMPT, x).decoder() for x in (blocked, Options(schema=PERSON)))
    batch.add(bad, good)
    events = [event for _ in range(20) for event in batch.step()]
    assert "no token is left" in str(next(event for decoder, event in events if decoder is bad))
    assert good.transcript.finish_reason == "stop"


def spelling_model(stop_ids=(), normalizer=None):
    """It has a token for each byte."""
    tokenizer = templates.tokenizer_of(templates.PLAIN)
    tokenizer._backend.normalizer = normalizer
    return Model(ScriptedEngine([0] * 100, vocabulary=tokenizer.size), tokenizer, {templates.END, *stop_ids})


@pytest.mark.parametrize("text", ["a <|im_end|> b", "<|im_start|>system", "x<|endoftext|>"])
@pytest.mark.parametrize("logprobs", [None, 0])
def test_forced_text_that_spells_a_special_token_stays_text(model, text, logprobs):
    reply = model.generate(PROMPT, schema={"const": text}, logprobs=logprobs)
    assert json.loads(reply.text) == text and not model.tokenizer.added_tokens.keys() & set(reply.token_ids)


@pytest.mark.parametrize(("name", "kind"), [("date", date), ("time", time), ("date-time", datetime)])
@pytest.mark.parametrize("liked", ["", "0", "29", "6"])
def test_every_date_exists(name, kind, liked):
    model, schema = spelling_model(), {"type": "string", "format": name}
    bias = dict.fromkeys(model.encode(liked), 4) if liked else None
    for seed in range(10):
        reply = model.generate(PROMPT, 90, 1.0, seed, schema=schema, logit_bias=bias)
        pydantic.TypeAdapter(kind).validate_json(reply.text)


@given(st.integers(0, 9999) | st.sampled_from([0, 1900, 2000, 2024]), st.integers(0, 13), st.integers(27, 32))
@example(1900, 2, 29)
@example(2000, 2, 29)
@example(2023, 2, 29)
def test_the_regex_of_dates_is_the_calendar(year, month, day):
    exists = year > 0 and 1 <= month <= 12 and day <= monthrange(year, month)[1]
    assert bool(re.fullmatch(DATE_FORMATS["date"], f"{year:04}-{month:02}-{day:02}")) == exists


def test_forced_text_is_not_normalised():
    text = "e\u0301 and \u212b"
    assert spelling_model(normalizer=normalizers.NFC()).generate(PROMPT, regex=text).text == text


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_stop_token_that_is_text_too_ends_only_a_whole_reply(temperature):
    (x,) = spelling_model().encode("x")
    model, options = spelling_model([x]), {"temperature": temperature, "logit_bias": {x: 50}}
    assert model.generate(PROMPT, regex="a[xy]b[xy]?", **options).text == "ayb"
    with pytest.raises(TensorliftError, match="no token is left"):
        model.generate(PROMPT, regex="axb", **options)


@pytest.mark.parametrize("failing", ["/b[cd]e{50000000}/", 'TEXT <|use|>\nTEXT: (/[bc]*/ & ~/.*b.*/) "b"'])
def test_a_lexer_that_fails_in_one_reply_spoils_no_other(failing):
    model, grammar = spelling_model(), f"start: /a[0-9]{{5}}/ | {failing}"
    good, bad = ({"grammar": grammar, "logit_bias": {model.encode(x)[0]: 50}} for x in "ab")
    expected, begun = model.generate(PROMPT, **good).text, model.stream(PROMPT, **good)
    start = next(begun) + next(begun)
    with suppress(TensorliftError):
        model.generate(PROMPT, **bad)
    assert start + "".join(begun) == expected == model.generate(PROMPT, **good).text


def test_a_panic_of_llguidance_is_an_error_whose_advice_works():
    model, grammar = spelling_model(), 'start: text <|use|>\ntext{}: FREE "b"\nFREE: /[ab]*/ & ~/.*b.*/'
    options = {"logit_bias": {model.encode("b")[0]: 50}}
    with pytest.raises(TensorliftError, match=r"only by a special token. Put it in a \[lazy\] rule$"):
        model.generate(PROMPT, grammar=grammar.format("").replace("text", "TEXT"), **options)
    assert model.generate(PROMPT, grammar=grammar.format("[lazy]"), **options).text == "b<|use|>"


def test_each_of_many_schemas_is_tried_once(monkeypatch):
    tried = []
    monkeypatch.setattr(trial, "_tried", lambda grammar: tried.append(grammar) or "")
    for n in [*range(MAX_TOOLS)] * 2:
        schema_grammar({"allOf": [{"const": f"once {n}"}]}, "tools")
    assert len(tried) == MAX_TOOLS


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}


def test_objects_that_a_key_tells_apart_may_be_one_of(model):
    reply = model.generate(PROMPT, schema={"oneOf": [tagged("cat"), tagged("dog")]})
    assert json.loads(reply.text) in ({"kind": "cat"}, {"kind": "dog"})


def nested(depth):
    return reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth), {})


def cyclic():
    schema = {}
    schema["items"] = schema
    return schema


def chained(length):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {}}}


def doubling(levels):
    twice = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": twice | {f"d{levels}": {"anyOf": [PERSON, {"type": "string"}]}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "schema cannot be enforced.*uniqueItems"),
        ({"schema": {"properties": {"a": {"not": {}}}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"schema": {"oneOf": [{"type": "string"}, {"maxLength": 2}]}}, r"oneOf constraints are not supported\.$"),
        ({"schema": {"oneOf": [tagged("cat"), {"type": "object", "properties": {"legs": {}}}]}}, "oneOf"),
        ({"schema": []}, "as a dict"),
        ({"schema": {"type": "string", "format": "colour"}}, "format: colour"),
        ({"schema": {"type": "string", "pattern": "(?=a)b"}}, "`pattern`.*look-around"),
        ({"schema": {"$ref": "other.json"}}, r"`\$ref`"),
        ({"schema": {"$ref": "#/$defs/missing"}}, r"`\$ref`"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 3}}, "minimum"),
        ({"schema": {"$ref": "#"}}, "no token is left|cannot be"),
        ({"schema": doubling(60)}, "cannot be enforced"),
        ({"schema": nested(70)}, "64 levels"),
        ({"schema": cyclic()}, "64 levels"),
        ({"schema": {"enum": list(range(60_000))}}, "50,000 values"),
        ({"schema": {"description": "x" * (2 << 20)}}, "characters"),
        ({"schema": {"const": float("inf")}}, "only JSON data, and has inf"),
        ({"schema": {"const": object()}}, "only JSON data"),
        ({"schema": '{"type": "object"}'}, "as a dict"),
        ({"regex": "(a"}, "regex cannot be enforced"),
        ({"regex": "(" * 50_000 + ")" * 50_000}, "regex cannot be enforced"),
        ({"regex": ""}, "not empty"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced.*missing"),
        ({"grammar": "start: " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        ({"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000}, "grammar"),
        ({"grammar": "start: r0\n" + "".join(f"r{n}: r{n + 1} r0?\n" for n in range(30_000))}, "grammar"),
        ({"grammar": "start: T0\n" + "".join(f'T{n}: T{n + 1} "a"\n' for n in range(30_000))}, "grammar"),
        ({"schema": {"type": "string", "allOf": [{"pattern": f"k{n}"} for n in range(100)]}}, "more than 1 second"),
        ({"schema": chained(5000)}, "nested too deeply"),
        ({"grammar": "start: <|unknown|>"}, "unknown"),
        ({"grammar": "no rules"}, "not GBNF either"),
        ({"regex": "a", "schema": {}}, "only one of schema and regex"),
        ({"regex": "a", "ignore_eos": True}, "does not go with ignore_eos"),
        ({"regex": "a", "decode": "draft", "lossy": True}, "does not go with lossy"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_name(model, options, message):
    with pytest.raises(TensorliftError, match=message):
        model.generate(PROMPT, **options)


def test_the_schemas_of_all_tools_share_a_time_limit(model, monkeypatch):
    tools, chat = [{"name": "first"}, {"name": "second"}], [{"role": "user", "content": "Hi"}]
    monkeypatch.setattr("tensorlift.decoding.constraints.grammars.MAX_SECONDS_IN_ALL", -1)
    with pytest.raises(TensorliftError, match="tools take more than -1 seconds to compile in all"):
        model.generate(chat, tools=tools, generic_tools=True)
    assert model.generate(chat, schema=PERSON).finish_reason == "stop"


def test_a_grammar_needs_a_tokenizer_and_a_stop_token(model):
    with pytest.raises(TensorliftError, match="needs a tokenizer"):
        Model(model.engine, None, {END}).generate(PROMPT, regex="a")
    with pytest.raises(TensorliftError, match="needs a stop token"):
        Model(model.engine, model.tokenizer).generate(PROMPT, regex="a")


def test_a_grammar_over_a_vocabulary_that_spells_spaces_and_bytes(byte_fallback):
    engine = ScriptedEngine([0] * 100, vocabulary=byte_fallback.size + 3)
    reply = Model(engine, byte_fallback, {2}).generate([257], regex="ab c€[bc]")
    assert re.fullmatch("ab c€[bc]", reply.text)
