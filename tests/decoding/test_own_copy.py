"""A model that drafts for itself gives the causal reply, and its drafts leave no trace in the state."""

import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift import Model, TensorliftError
from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu import system
from tensorlift.backends.image import FREE_REWIND, SHORTLIST_CHUNK
from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.drafting import advice
from tensorlift.decoding.drafting.own_copy import OwnCopy
from tensorlift.decoding.drafting.pacer import Pacer
from tensorlift.decoding.drafting.shortlist import Shortlist
from tensorlift.decoding.drafting.source import Price
from tensorlift.decoding.options import Options
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.runtime.engine import Work
from tests.decoding.test_drafting import CONTEXT, PROMPT, SAMPLINGS, TWO_LAYERS, same_reply
from tests.previews import small_previewer
from tests.support import random_ids, small_model

VOCABULARY = 1500


@pytest.fixture(scope="module")
def models():
    modules = {"dense": small_model(vocab_size=VOCABULARY).bfloat16(), "hybrid": small_previewer(**TWO_LAYERS)}
    return {name: tensorlift.load(x, threads=1, context=CONTEXT, draft="self") for name, x in modules.items()}


@pytest.fixture(params=["dense", "hybrid"])
def model(request, models):
    return models[request.param]


def copy_of(model):
    return model._copier.copy_of(model.engine)


@settings(max_examples=40)
@given(data=st.data(), sampling=st.sampled_from(SAMPLINGS), width=st.none() | st.integers(1, 32))
def test_any_prompt_budget_and_width(models, data, sampling, width):
    model = data.draw(st.sampled_from(list(models.values())))
    prompt = random_ids(data.draw(st.integers(1, 140)), vocabulary=data.draw(st.sampled_from([3, 200]))).tolist()
    decode = data.draw(st.sampled_from(["auto", "draft"]))
    same_reply(model, prompt, data.draw(st.integers(0, 60)), sampling, decode, draft="self", draft_width=width)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.02, "seed": 1}])
def test_most_drafts_stand_though_the_copy_reads_no_prompt(model, sampling, monkeypatch):
    copy, rows = copy_of(model), []
    monkeypatch.setattr(copy, "run", lambda batch, run=copy.run: rows.append(len(batch[0].ids)) or run(batch))
    timings = same_reply(model, random_ids(90).tolist(), 50, sampling, draft_width=2).timings
    assert set(rows) == {1} and timings.accepted_tokens > 0.5 * timings.drafted_tokens > 5


def drafts_when_always_wrong(model, cost, rounds):
    """For each round, if a draft costs this share of a step."""
    (sequence := model.sequence()).commit(PROMPT)
    source = OwnCopy([*PROMPT, 1], Sampler(Sampling()), sequence, copy_of(model))
    source.price = Price(per_draft=cost)
    for _ in range(rounds):
        yield (drafts := len(Pacer(1).allot({source: 8}, always=False).sources))
        source.learn(hits=0, trials=min(drafts, 1))


def test_one_miss_leaves_the_copy_drafting_where_rows_are_as_costly_as_an_experts(models):
    assert all(drafts_when_always_wrong(models["dense"], cost=0.6, rounds=2))


def test_a_copy_that_is_always_wrong_costs_little(models):
    assert 0.3 * sum(drafts_when_always_wrong(models["dense"], cost=0.3, rounds=1000)) < 0.03 * 1000


@pytest.mark.parametrize("length", [5, 110])
def test_draft_passes_read_each_other_and_leave_no_trace(model, length):
    engine, drafted, plain = model.engine, model.sequence(), model.sequence()
    for sequence in drafted, plain:
        sequence.commit(random_ids(length), rewindable=3)
    assert drafted.state.draft_room == FREE_REWIND - 3 * bool(engine.image.recurrent_bytes)
    ids = random_ids(drafted.state.draft_room - 2, seed=1).tolist()
    rows = [engine.run([Work(drafted.state, [x], 1, drafted=n)])[0] for n, x in enumerate(ids)]
    np.testing.assert_array_equal(rows, plain.fork().commit(ids, all_logits=True))
    copy_of(model).run([Work(drafted.state, [1, 2], 1, drafted=len(ids))])
    with pytest.raises(TensorliftError, match="no room to draft"):
        copy_of(model).run([Work(drafted.state, [1, 2, 3], 1, drafted=len(ids))])
    with pytest.raises(TensorliftError, match="belongs to another model"):
        copy_of(model).run([Work(drafted.state, [1], 1)])
    for sequence in drafted, plain:
        sequence.rewind(length - 3)
    np.testing.assert_array_equal(drafted.commit([7]), plain.commit([7]))


def test_a_served_batch_is_preempted_in_the_middle_of_its_drafts(model):
    calls = [(random_ids(100 + n, seed=n).tolist(), 30, 0.05, n) for n in range(4)]
    decoders = [model.stream(*call, draft_width=5)._decoder for call in calls]
    scheduler = Scheduler(model.engine, model.modes.pacers, 4, Budget(model.engine.image, 1 << 30, 1 << 30))
    scheduler.add(*decoders)
    while scheduler.running or scheduler.waiting:
        assert not any(isinstance(event, Exception) for _, event in scheduler.step())
        if scheduler.running and scheduler.running[-1].feed.drafted == 2 and scheduler.counts["passes"] % 3 == 0:
            scheduler._preempt()
    assert scheduler.counts["preempted"] and scheduler.counts["accepted_tokens"]
    assert [x.transcript.token_ids for x in decoders] == [model.generate(*x, "causal").token_ids for x in calls]


def test_a_shortlist_gives_its_chunks_logits_and_skips_most_others(models):
    engine = models["dense"].engine
    listed = np.isin(np.arange(-(-VOCABULARY // SHORTLIST_CHUNK)), [0, 9, 23])
    whole, short = (engine.run([Work(engine.new_state(), PROMPT, 2, shortlist=x)]) for x in (None, listed))
    is_given = np.isfinite(short)
    assert is_given[:, listed.repeat(SHORTLIST_CHUNK)[:VOCABULARY]].all() and is_given.mean() < 0.4
    np.testing.assert_array_equal(short[is_given], whole[is_given])
    assert (short[~is_given] == -np.inf).all()


def test_a_shortlist_follows_the_text(models):
    image = SimpleNamespace(calls=models["dense"].engine.image.calls, vocabulary=1024 * SHORTLIST_CHUNK)
    chunks = Shortlist(image, [*range(100)] * 19 + [900 * SHORTLIST_CHUNK]).chunks()
    assert np.flatnonzero(chunks).tolist() == [*range(128), 900]
    assert Shortlist(image, list(range(0, image.vocabulary, 400))).chunks() is None


def test_a_guess_draws_with_the_randomness_of_its_token():
    random, sampler = np.random.default_rng(0), Sampler(Sampling(temperature=0.7, seed=5))
    exact = random.standard_normal((200, 8), np.float32)
    near = exact + 0.05 * random.standard_normal(exact.shape, np.float32)

    def agreement(is_greedy):
        return np.mean([sampler.guess(near[n], n, is_greedy)[0] == sampler.pick(exact[n], n) for n in range(200)])

    assert agreement(is_greedy=False) > 0.85 > 0.6 > agreement(is_greedy=True)
    assert sampler.guess(np.full(8, np.nan, np.float32), 0) == (0, 0.0)


def test_it_is_suggested_for_large_models_whose_rows_are_cheap(models, monkeypatch):
    engine = models["dense"].engine
    assert advice.self_draft_advice(engine) is None
    monkeypatch.setattr(advice, "_LEAST_STEP_BYTES", 0)
    for verification, is_suggested in (1.1, True), (3.0, False):
        monkeypatch.setattr(advice, "perf_counter", iter([0, 9, 0, 1, 0, verification]).__next__)
        assert ("--draft self" in (advice.self_draft_advice(engine) or "")) == is_suggested


def test_the_copy_follows_new_weights():
    model, other = tensorlift.load(small_model(), threads=1, context=CONTEXT), small_model(seed=1)
    first = copy_of(model)
    with torch.no_grad():
        model.update_weights(other.state_dict())
    timings = same_reply(model, random_ids(30).tolist(), 30, {}, draft="self", draft_width=2).timings
    assert copy_of(model) is not first and timings.accepted_tokens > 0.5 * timings.drafted_tokens


def test_a_model_in_int8_keeps_its_copy_after_new_weights(tmp_path):
    small_model(num_hidden_layers=1).save_pretrained(tmp_path)
    model = tensorlift.load(tmp_path, "int8", threads=1, context=CONTEXT, draft="self")
    model.update_weights(small_model(seed=1, num_hidden_layers=1).state_dict())
    assert same_reply(model, PROMPT, 9, {}, draft_width=2).timings.drafted_tokens


def test_a_cancelled_reply_frees_its_draft_models_state_at_once(models):
    model = models["dense"]
    decoder = model.request(PROMPT, Options(draft=model, draft_width=5)).decoder()
    scheduler = Scheduler(model.engine, model.modes.pacers, 4, Budget(model.engine.image, 1 << 30, 0))
    scheduler.add(decoder)
    while not decoder.feed.is_draft:
        scheduler.step()
    state, decoder.is_cancelled = weakref.ref(decoder.feed.sequence.state), True
    with collector_paused():
        scheduler.step()
        del decoder
        assert state() is None


def test_a_draft_models_pass_that_fails_for_memory_changes_no_reply(models, monkeypatch):
    model = models["hybrid"]
    decoders = [model.stream(PROMPT[n:], 20, draft=model, draft_width=5)._decoder for n in range(2)]
    scheduler = Scheduler(model.engine, model.modes.pacers, 4, Budget(model.engine.image, 1 << 30, 0))
    scheduler.add(*decoders)
    while not decoders[0].feed.is_draft:
        scheduler.step()

    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(model.engine.executable, "run", fail_once)
    while scheduler.running or scheduler.waiting:
        assert not any(isinstance(event, Exception) for _, event in scheduler.step())
    for decoder in decoders:
        assert decoder.transcript.token_ids == model.generate(decoder.prompt, 20, decode="causal").token_ids


def test_the_default_budget_leaves_room_for_the_copy(model, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2 << 30)
    copy = copy_of(model)
    assert default_bytes(model.engine, copy) < default_bytes(model.engine) - 0.8 * copy.weight_bytes


def test_what_cannot_draft_for_itself_says_why(models):
    for options, cause in [
        ({"draft": "self", "weights": "int4"}, "int4 already"),
        ({"draft": "self", "device": "cuda"}, "only on the CPU"),
        ({"draft": "other"}, "draft must be 'self'"),
        ({"calibrate": True}, "calibrate needs weights"),
    ]:
        with pytest.raises(TensorliftError, match=cause):
            tensorlift.load("unread", **options)
    with pytest.raises(TensorliftError, match="needs a model that"):
        Model(models["dense"].engine).stream([1], draft="self")
