"""Drafts never change a reply, whatever their source and width."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift import Model, TensorliftError
from tensorlift.decoding.scheduler import Scheduler
from tests.previews import small_previewer
from tests.support import random_ids, small_model

CONTEXT = 150
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
PROMPT = [*random_ids(9).tolist() * 2, 5]
SAMPLINGS = [
    {},
    {"repetition_penalty": 1.05, "frequency_penalty": 0.02, "presence_penalty": 0.05},
    {"temperature": 0.1, "seed": 3, "top_p": 0.9, "frequency_penalty": 0.02},
]


@pytest.fixture(scope="module")
def models():
    modules = {
        "dense": small_model().bfloat16(),
        "moe": small_model("qwen3_moe"),
        "hybrid": small_previewer(**TWO_LAYERS),
    }
    modules["hybrid"].config.mask_token_id = 210
    return {name: tensorlift.load(module, threads=1, context=CONTEXT) for name, module in modules.items()}


@pytest.fixture(params=["dense", "moe", "hybrid"])
def model(request, models):
    return models[request.param]


def same_reply(model, prompt, max_tokens, sampling, decode="draft", **drafting):
    plain, drafted = model.sequence(), model.sequence()
    expected = model.generate(prompt, max_tokens, decode="causal", sequence=plain, **sampling)
    reply = model.generate(prompt, max_tokens, decode=decode, sequence=drafted, **sampling, **drafting)
    assert (reply.token_ids, reply.finish_reason) == (expected.token_ids, expected.finish_reason)
    assert drafted.token_ids == plain.token_ids
    if len(plain) < CONTEXT:
        np.testing.assert_array_equal(drafted.commit([7]), plain.commit([7]))
    return reply


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_width_gives_the_causal_tokens(model, sampling):
    """As its own drafter a model is right until a penalty or a draw says otherwise."""
    drafted = accepted = 0
    expected = model.generate(PROMPT, 34, decode="causal", **sampling).token_ids
    for width, draft in product([None, *range(1, 33)], [None, model]):
        reply = model.generate(PROMPT, 34, decode="draft", draft=draft, draft_width=width, **sampling)
        assert reply.token_ids == expected
        drafted, accepted = drafted + reply.timings.drafted_tokens, accepted + reply.timings.accepted_tokens
    assert 0 < accepted < drafted


@settings(max_examples=25)
@given(data=st.data(), decode=st.sampled_from(["auto", "draft"]), sampling=st.sampled_from(SAMPLINGS))
def test_any_prompt_budget_and_drafter(models, data, decode, sampling):
    model, draft = (data.draw(st.sampled_from([*models.values(), *more])) for more in ([], [None]))
    prompt = data.draw(st.lists(st.integers(0, 4), min_size=1, max_size=140))
    same_reply(model, prompt, data.draw(st.integers(0, 60)), sampling, decode, draft=draft)


def test_drafts_end_with_a_stop_token_the_budget_or_the_context(model):
    sampling = {"draft": model, "draft_width": 8}
    reply = model.generate(PROMPT, 30, decode="causal").token_ids
    for stop_id in set(reply):
        stopped = same_reply(Model(model.engine, stop_ids=[stop_id]), PROMPT, 30, {}, **sampling)
        assert stopped.token_ids == reply[: reply.index(stop_id)]
    for budget in range(1, 11):
        timings = same_reply(model, PROMPT, budget, {}, **sampling).timings
        assert timings.drafted_tokens == timings.accepted_tokens == budget - 1 - timings.decode_steps
    assert len(same_reply(model, random_ids(CONTEXT - 5), 30, {}, **sampling).token_ids) == 5


def test_timings_count_tokens_per_pass(model):
    timings = model.generate(PROMPT, 13, draft=model, draft_width=4).timings
    assert (timings.decode_steps, timings.tokens_per_pass, timings.accepted_tokens) == (3, 4, 9)
    assert timings.decode_tokens_per_second == pytest.approx(12 / timings.decode_seconds)


def test_a_drafter_reads_only_the_new_part_of_a_chat(models):
    model, sequence, options = models["dense"], models["dense"].sequence(), {"draft": models["moe"], "draft_width": 2}
    prompt = random_ids(100).tolist()
    prompt += model.generate(prompt, 3, sequence=sequence, **options).token_ids
    model.generate([*prompt, 1, 2], 3, sequence=sequence, **options)
    assert 100 < model.modes._drafters[models["moe"].engine][sequence].computed_tokens < 110


def test_the_lossy_rule_takes_drafts_that_plain_decoding_would_not_and_repeats(models):
    model, options = models["dense"], {"temperature": 1.0, "seed": 1, "decode": "draft", "draft": models["dense"]}
    exact, lossy, again = (model.generate(PROMPT, 33, lossy=lossy, **options) for lossy in (False, True, True))
    assert exact.token_ids != lossy.token_ids == again.token_ids
    assert lossy.timings.tokens_per_pass == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"decode": "fast"}, "'draft' or 'denoise'"),
        ({"decode": "denoise"}, "no preview weights"),
        ({"draft_width": 33}, "1 to 32"),
        ({"decode": "causal", "draft_width": 2}, "makes no drafts"),
        ({"draft": "a/name"}, "tensorlift.load"),
        ({"decode": "draft", "lossy": "no"}, "True or False"),
        ({"lossy": True}, "only with decode='draft'"),
    ],
)
def test_options_are_checked_at_once(models, options, cause):
    with pytest.raises(TensorliftError, match=cause):
        models["dense"].stream([1], **options)


def test_a_drafter_must_share_the_vocabulary(models, byte_level, byte_fallback):
    model, other = (Model(models["dense"].engine, tokenizer) for tokenizer in (byte_level, byte_fallback))
    assert model.generate([1], 3, draft=model).token_ids == model.generate([1], 3).token_ids
    with pytest.raises(TensorliftError, match="another vocabulary"):
        model.stream([1], draft=other)


def test_a_paused_stream_shows_no_drafts_in_its_sequence(models, byte_level):
    model = Model(models["hybrid"].engine, byte_level)
    plain, drafted = model.sequence(), model.sequence()
    causal = model.stream(PROMPT, 20, decode="causal", sequence=plain)
    drafting = model.stream(PROMPT, 20, sequence=drafted, draft=model, draft_width=8)
    for step, (expected, piece) in enumerate(zip(causal, drafting, strict=True)):
        assert (piece, drafted.token_ids) == (expected, plain.token_ids)
        np.testing.assert_array_equal(drafted.fork().commit([7]), plain.fork().commit([7]))
        if step == 3:
            np.testing.assert_array_equal(drafted.preview([7]), plain.preview([7]))
    assert drafting.result().timings.accepted_tokens > 10


def test_the_next_source_drafts_when_the_drafter_cannot(models):
    short = tensorlift.load(small_model(), threads=1, context=8)
    assert same_reply(models["hybrid"], PROMPT, 20, {}, draft=short).timings.drafted_tokens > 0


def test_a_stop_string_inside_accepted_drafts(models, byte_level):
    model = Model(models["hybrid"].engine, byte_level)
    text = model.generate(PROMPT, 20, decode="causal").text
    assert same_reply(model, PROMPT, 20, {"stop": text[3:6]}, draft=model, draft_width=16).finish_reason == "stop"


def test_one_scheduler_batches_every_kind_of_decoder(models):
    model = models["hybrid"]
    kinds = [{"decode": x} for x in ("causal", "auto", "draft", "denoise")]
    kinds += [{"draft": draft, "draft_width": 4} for draft in (None, model, models["dense"])]
    calls = [(random_ids(5 + n, seed=n).tolist() * 2, 20, 0.1, n, options) for n, options in enumerate(kinds * 2)]
    decoders = [model.stream(*arguments, **options)._decoder for *arguments, options in calls]
    scheduler = Scheduler(model.engine, model.modes.pacers, slots=9)
    scheduler.add(*decoders)
    while scheduler.running or scheduler.waiting:
        scheduler.step()
    alone = [model.generate(*arguments, **options).token_ids for *arguments, options in calls]
    assert [decoder.transcript.token_ids for decoder in decoders] == alone
