from enum import Enum

import pytest

from tensorlift import Model, Sequence
from tensorlift.errors import TensorliftError
from tests.decoding.scripted import END, ScriptedEngine, generation


def saying(tokenizer, text, **options):
    script = [*tokenizer.encode("Say"), *tokenizer.encode(text), END]
    return generation(ScriptedEngine(script), tokenizer.encode("Say"), tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("max_tokens", "context", "token_ids", "reason", "passes"),
    [
        (50, 100, [7, 8, 9], "stop", [[5, 6], [7], [8], [9]]),
        (2, 100, [7, 8], "length", [[5, 6], [7]]),
        (50, 4, [7, 8], "length", [[5, 6], [7]]),
        (0, 100, [], "length", []),
        (50, 2, [], "length", []),
    ],
)
def test_endings_waste_no_pass(max_tokens, context, token_ids, reason, passes):
    engine = ScriptedEngine([5, 6, 7, 8, 9, END], context)
    result = generation(engine, [5, 6], max_tokens=max_tokens).result()
    assert (result.text, result.token_ids, result.finish_reason, engine.passes) == ("", token_ids, reason, passes)
    assert (result.timings.generated_tokens, result.timings.decode_steps) == (len(token_ids), len(passes[1:]))


@pytest.mark.parametrize(
    ("stop", "text", "reason"),
    [([], "one 🦩 two", "stop"), (["🦩 t"], "one ", "stop"), (["two!"], "one 🦩 two", "stop"), ("on", "", "stop")],
)
def test_pieces_join_to_the_text(byte_level, stop, text, reason):
    reply = saying(byte_level, "one 🦩 two", stop=stop)
    pieces = list(reply)
    assert all(pieces)
    assert ("".join(pieces), reply.result().text, reply.result().finish_reason) == (text, text, reason)


def test_a_budget_that_ends_inside_a_character_drops_it(byte_level):
    text = "a 🦩鬱"
    for budget in range(len(byte_level.encode(text)) + 1):
        reply = saying(byte_level, text, max_tokens=budget)
        assert "".join(reply) == reply.result().text == byte_level.decode(reply.result().token_ids).rstrip("\ufffd")


def test_result_finishes_a_stream_that_was_left(byte_level):
    reply = saying(byte_level, "one two three")
    assert next(iter(reply)) == "one"
    assert reply.result().text == "one two three"


@pytest.mark.parametrize(("prompt", "reused"), [([5, 6, 7, 8, 9], 4), ([5, 6, 3, 3], 2), ([5, 6], 1), ([3], 0)])
def test_the_common_prefix_is_reused(prompt, reused):
    sequence, reports = Sequence(engine := ScriptedEngine([9] * 10)), []
    sequence.commit([5, 6, 7, 8])
    result = generation(engine, prompt, 1, sequence=sequence, progress=lambda *report: reports.append(report)).result()
    assert (sequence.token_ids, engine.passes[1:]) == (tuple(prompt), [prompt[reused:]])
    assert (result.timings.prompt_tokens, result.timings.reused_tokens) == (len(prompt), reused)
    assert reports == [(len(prompt) - reused,) * 2]


def test_a_seeded_reply_can_be_resumed_from_its_middle():
    options = {"temperature": 1.0, "seed": 4}
    whole = generation(ScriptedEngine([9] * 10), [5], max_tokens=8, **options).result().token_ids
    rest = generation(ScriptedEngine([9] * 10), [5, *whole[:3]], max_tokens=5, **options).result().token_ids
    assert rest == whole[3:]


def test_penalties_count_the_reply_but_not_the_prompt():
    reply = generation(ScriptedEngine([9] * 5), [9], max_tokens=2, presence_penalty=2.0)
    assert reply.result().token_ids == [9, 0]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([], {}, "at least one"),
        ([1] * 101, {}, "101 tokens.*100"),
        ([1.5], {}, "integers"),
        ([1], {"max_tokens": -1}, "max_tokens"),
        ([1], {"stop": [""]}, "non-empty string"),
        ([1], {"stop": ["x"]}, "need a tokenizer"),
    ],
)
def test_arguments_are_checked_at_once(prompt, options, cause):
    with pytest.raises(TensorliftError, match=cause):
        generation(ScriptedEngine([]), prompt, **options)


def test_an_empty_text_is_refused(byte_level):
    with pytest.raises(TensorliftError, match=r"0 tokens.*100"):
        generation(ScriptedEngine([]), "", tokenizer=byte_level)
    with pytest.raises(TensorliftError, match="the prompt is empty"):
        Model(ScriptedEngine([]), byte_level).hidden_states("")


def test_a_subclass_of_str_is_its_text(byte_level):
    prompts = Enum("Prompts", {"GREETING": "Hello"}, type=str)
    assert Model(ScriptedEngine([]), byte_level).encode(prompts.GREETING) == byte_level.encode("Hello")


@pytest.mark.parametrize("error", [MemoryError(), OSError("no pages"), ZeroDivisionError(), KeyboardInterrupt()])
def test_a_failed_pass_reaches_the_caller_as_itself(error, caplog):
    sequence = Sequence(engine := ScriptedEngine([9] * 10))
    sequence.commit([5, 6])

    def fail(work):
        raise error

    engine.commit = fail
    with pytest.raises(type(error)) as caught:
        generation(engine, [5, 6, 7], sequence=sequence).result()
    assert caught.value is error and sequence.token_ids == (5, 6) and not caplog.records


def test_an_interrupted_prompt_leaves_the_common_prefix():
    sequence, reports = Sequence(engine := ScriptedEngine([9] * 2000, context=2000)), []
    sequence.commit([5, 6, 7])

    def progress(*report):
        reports.append(report)
        if len(reports) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generation(engine, [5, 6] * 600, sequence=sequence, progress=progress).result()
    assert (reports, sequence.token_ids) == ([(512, 1198), (1024, 1198)], (5, 6))


def test_a_sequence_changed_midway_is_noticed(byte_level):
    sequence = Sequence(engine := ScriptedEngine(byte_level.encode("one two three four")))
    reply = generation(engine, engine.script[:1], tokenizer=byte_level, sequence=sequence)
    next(reply)
    sequence.rewind(0)
    with pytest.raises(TensorliftError, match="changed in the middle"):
        next(reply)
    with pytest.raises(TensorliftError, match="no result"):
        reply.result()
