import sys
import weakref
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift.backends.cpu import executable, system
from tensorlift.backends.cpu.memory import HostMemory
from tensorlift.backends.gpu.memory import DeviceMemory
from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.decoder import Reply
from tensorlift.decoding.drafting.pacer import Pacer
from tensorlift.decoding.sampling import Sampler, Sampling
from tensorlift.decoding.scheduler import Scheduler
from tensorlift.decoding.transcript import Transcript
from tensorlift.errors import TensorliftError
from tensorlift.runtime.state import peak_bytes
from tensorlift.server.errors import failure
from tests.support import random_ids, small_model

LONG = {"max_position_embeddings": 4096}
MODELS = {
    "full": lambda: small_model(**LONG),
    "windowed": lambda: small_model("mistral", sliding_window=50, **LONG),
    "hybrid": lambda: small_model(
        "qwen3_5_text", head_dim=24, layer_types=["linear_attention", "full_attention"], **LONG
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return tensorlift.load(MODELS[request.param](), threads=1, stop_ids=[])


def ids(count, seed=0):
    return random_ids(count, seed=seed).tolist()


def batch_of(model, slots, prefix_bytes, memory_bytes=sys.maxsize):
    return Scheduler(model.engine, cache(Pacer), slots, Budget(model.engine.image, memory_bytes, prefix_bytes))


def job_of(model, prompt, tokens=4, seed=0, leader=None, decode="causal"):
    sampler = Sampler(Sampling(temperature=1.0, frequency_penalty=0.5, seed=seed))
    transcript = Transcript(None, prompt, tokens, (), ())
    return model.modes.decoder(Reply(model.sequence(), prompt, sampler, transcript, leader), decode)


def alone(model, prompt, tokens=4, seed=0):
    return model.generate(prompt, tokens, 1.0, seed, "causal", frequency_penalty=0.5).token_ids


def finish(batch, *jobs):
    """Returns how many tokens of prompts that took."""
    before = batch.counts["computed_prompt_tokens"]
    batch.add(*jobs)
    while batch.running or batch.waiting:
        batch.step()
    return batch.counts["computed_prompt_tokens"] - before


REQUESTS = st.tuples(
    st.integers(0, 9),  # an earlier job, whose tokens this one starts with
    st.sampled_from([0, 1, 5, 33, 140, 9999]),  # but for so many
    st.sampled_from([0, 1, 30, 255, 300]),  # new tokens
    st.integers(0, 6),  # passes before the next arrives
    st.booleans(),  # and whether it is then cancelled
)


@settings(max_examples=15)
@given(st.lists(REQUESTS, min_size=3, max_size=8), st.sampled_from([0, 400_000, 1 << 30]))
def test_a_reply_is_the_same_alone_in_a_batch_and_from_a_prefix(model, requests, budget):
    batch, jobs = batch_of(model, 3, budget), []
    for seed, (earlier, dropped, new, passes, cancels) in enumerate(requests):
        start = jobs[earlier % len(jobs)].ids if jobs else []
        jobs.append(
            job := job_of(model, start[: max(len(start) - dropped, 0)] + ids(new, seed) or [1], 9, seed, decode="draft")
        )
        batch.add(job)
        for _ in range(passes):
            batch.step()
            assert batch.prefixes.bytes <= budget and len(batch.running) <= 3
        job.is_cancelled = cancels
    finish(batch)
    for seed, job in enumerate(jobs):
        reply = job.transcript.token_ids
        assert reply == alone(model, job.prompt, len(reply) if job.is_cancelled else 9, seed)


def test_a_chat_computes_its_new_tokens_and_an_edit_at_most_256_more(model):
    batch, first = batch_of(model, 4, 1 << 30), job_of(model, ids(1700), tokens=300)
    assert finish(batch, first) == 1700
    # The reply's last token was never run.
    second = job_of(model, first.ids + ids(20, 1))
    assert finish(batch, second) == 21
    assert second.reused == 1999
    assert finish(batch, job_of(model, first.prompt)) == 1
    for place in (2010, 1999, 1791, 1699, 1660, 1024, 1023, 255, 3):
        edited = job_of(model, [*second.prompt[:place], (second.prompt[place] + 1) % 211, *ids(9, 2)])
        assert finish(batch, edited) <= 256 + 10
        assert edited.transcript.token_ids == alone(model, edited.prompt)


def test_choices_share_their_prompt(model):
    first = job_of(model, ids(700))
    others = [job_of(model, first.prompt, seed=seed, leader=first) for seed in (1, 2)]
    assert finish(batch_of(model, 4, 1 << 30), first, *others) == 702


def test_a_tight_budget_thins_a_chats_states_and_keeps_some_from_its_middle(model):
    ample, prompt = batch_of(model, 1, 1 << 30), ids(3000)
    finish(ample, job_of(model, prompt))
    tight = batch_of(model, 1, ample.prefixes.bytes * 9 // 10 if model.engine.new_state().forgets else 1 << 30)
    finish(tight, job_of(model, prompt))
    for place in (1100, 2100, 2900):
        assert tight.prefixes.longest(prompt[:place]).length > place - 256


def test_the_least_recently_used_prefix_goes_first(model):
    batch, prompts = batch_of(model, 1, 1 << 30), [[seed, *ids(99, seed)] for seed in range(3)]
    finish(batch, job_of(model, prompts[0], 1))
    batch = batch_of(model, 1, 2 * batch.prefixes.bytes)
    assert [finish(batch, job_of(model, prompts[x], 1)) for x in (0, 1, 0, 2, 0, 1)] == [100, 100, 1, 100, 1, 100]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(model, monkeypatch):
    monkeypatch.setattr(executable, "PASS_CYCLES_PER_THREAD", 1)
    batch, stream, long, short = (
        batch_of(model, 4, 0),
        job_of(model, ids(5), 100),
        job_of(model, ids(2000)),
        job_of(model, ids(30), 1),
    )
    batch.add(stream)
    batch.step()
    batch.add(long, short)
    for _ in range(10):
        before = batch.counts["computed_prompt_tokens"]
        assert stream in dict(batch.step())
        assert 0 < batch.counts["computed_prompt_tokens"] - before <= executable.MIN_PASS_ROWS
    assert short.transcript.finish_reason and 0 < long.sequence.state.length < 2000


def test_a_failure_ends_only_the_jobs_that_it_touched(model, monkeypatch):
    batch, jobs, run = batch_of(model, 2, 1 << 30), [job_of(model, ids(9, seed)) for seed in range(4)], model.engine.run

    def first_row_is_nan(work):
        logits = run(work)
        logits[0] = np.nan
        return logits

    def out_of_memory(work):
        raise MemoryError

    batch.add(*jobs)
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "run", first_row_is_nan)
        (_, error), _ = batch.step()
        assert failure(error).status == 500 and "NaN" in str(error)
        patch.setattr(model.engine, "run", out_of_memory)
        events = batch.step() + batch.step()
        assert [(job, failure(error).status) for job, error in events] == [(jobs[1], 503), (jobs[2], 503)]
    finish(batch)
    assert jobs[3].transcript.token_ids == alone(model, jobs[3].prompt)


@pytest.mark.parametrize("error", [RuntimeError("broken"), TensorliftError("broken")])
def test_a_failed_pass_is_logged_once(model, monkeypatch, caplog, error):
    def fail(work):
        raise error

    batch, jobs = batch_of(model, 2, 0), [job_of(model, ids(9, seed)) for seed in range(3)]
    batch.add(*jobs)
    monkeypatch.setattr(model.engine, "run", fail)
    assert batch.step() == [(jobs[0], error), (jobs[1], error)] and list(batch.waiting) == jobs[2:]
    assert [record.exc_info[1] for record in caplog.records] == [error]


class CappedMemory(HostMemory):
    """Counts the blocks that are alive, and refuses one past its cap."""

    def __init__(self, cap=1 << 40, error=None):
        self.cap, self.error, self.held, self.peak = cap, error or (lambda: OSError("Cannot allocate memory")), 0, 0

    def block(self, size):
        if self.held + size > self.cap:
            raise self.error()
        self._add(size)
        weakref.finalize(block := super().block(size), self._add, -size)
        return block

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def wrapped_gpu_error():
    error = TensorliftError("the GPU has no room for a sequence's state")
    error.__cause__ = torch.OutOfMemoryError()
    return error


def finish_in(memory, model, batch, jobs):
    """Returns the errors, and the most jobs that ran at once."""
    errors, most = [], 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.engine, "memory", memory)
        batch.add(*jobs)
        while batch.running or batch.waiting:
            errors += [(job, failure(x).status) for job, x in batch.step() if isinstance(x, Exception)]
            most = max(most, len(batch.running))
    return errors, most


def test_long_requests_wait_for_memory_and_the_prefix_cache_gives_way(model):
    budget, memory = 3 * peak_bytes(model.engine.image, 1004), CappedMemory()
    batch, jobs = batch_of(model, 16, 1 << 30, budget), [job_of(model, ids(1000, seed)) for seed in range(8)]
    errors, most = finish_in(memory, model, batch, jobs)
    assert not errors and 2 <= most <= 3 and memory.peak <= budget and not batch.counts["preempted"]
    assert [job.transcript.token_ids for job in jobs] == [alone(model, job.prompt) for job in jobs]


@pytest.mark.parametrize("prefix_bytes", [0, 1 << 30])
def test_replies_that_each_could_fill_the_memory_start_together_and_all_finish(model, prefix_bytes):
    budget, memory = 2 * peak_bytes(model.engine.image, 300), CappedMemory()
    batch = batch_of(model, 16, prefix_bytes, budget)
    jobs = [job_of(model, ids(9, seed), 500, seed) for seed in range(2)]
    assert finish_in(memory, model, batch, jobs) == ([], 2)
    assert memory.peak <= budget and batch.counts["preempted"] == 1
    for seed, job in enumerate(jobs):
        assert job.transcript.token_ids == alone(model, job.prompt, 500, seed) and job.reused == 0


def test_a_chat_that_fills_the_memory_still_reuses_its_last_turn(model):
    batch, first = batch_of(model, 4, 1 << 30, peak_bytes(model.engine.image, 2100)), job_of(model, ids(2000))
    finish(batch, first)
    assert finish(batch, job_of(model, first.ids + ids(20, 1))) == 21


@pytest.mark.parametrize("error", [None, wrapped_gpu_error])
def test_a_failed_allocation_ends_no_request_that_can_run_alone(model, error):
    memory = CappedMemory(peak_bytes(model.engine.image, 500), error)
    batch = batch_of(model, 16, 1 << 30)
    jobs = [
        job_of(model, ids(5), 60),
        job_of(model, ids(4000, 9)),
        *(job_of(model, ids(400, seed), 30) for seed in range(6)),
    ]
    errors, _ = finish_in(memory, model, batch, jobs)
    # A windowed state does not grow for ever, so there even the longest may fit.
    assert errors == [(jobs[1], 503)] or (not errors and model.engine.image.pools[0].reach)
    assert batch.counts["preempted"]
    for job in jobs[:1] + jobs[2:]:
        assert job.transcript.token_ids == alone(model, job.prompt, job.transcript.budget)
    lowered = batch.budget.bytes
    assert finish_in(memory, model, batch, [job_of(model, [1], 1)])[0] == [] and batch.budget.bytes > lowered


def test_a_pass_that_fails_half_way_for_memory_changes_no_reply(model, monkeypatch):
    batch, jobs = batch_of(model, 4, 0), [job_of(model, ids(9, seed), 9) for seed in range(3)]
    batch.add(*jobs)
    batch.step()

    def fail_once(*_):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(model.engine.executable, "run", fail_once)
    finish(batch)
    assert [job.transcript.token_ids for job in jobs] == [alone(model, job.prompt, 9) for job in jobs]


def test_the_default_budget_follows_the_free_memory_of_the_host_or_the_device(model, monkeypatch):
    monkeypatch.setattr(system, "available_memory", lambda: 2 << 30)
    assert 1 << 30 < default_bytes(model.engine) < (2 << 30) - model.engine.weight_bytes
    monkeypatch.setattr("tensorlift.backends.gpu.device.free_bytes", lambda device: 1000)
    assert default_bytes(SimpleNamespace(memory=DeviceMemory(torch.device("cpu")))) == 800
    with pytest.raises(TensorliftError, match="one reply needs"):
        batch_of(model, 1, 0, 800)


def copying(model, seed, tokens, decode="draft"):
    """Greedy, so the reply soon repeats itself and drafts stand."""
    prompt = ids(9, seed) * 2
    reply = Reply(model.sequence(), prompt, Sampler(Sampling()), Transcript(None, prompt, tokens, (), ()))
    return model.modes.decoder(reply, decode)


def test_a_batch_that_drafts_changes_no_reply_and_keeps_the_same_prefixes(model):
    found = {}
    for decode in "causal", "draft":
        batch, jobs = batch_of(model, 3, 1 << 30), [copying(model, seed, 280, decode) for seed in range(3)]
        finish(batch, *jobs)
        found[decode] = [(job.ids, batch.prefixes.longest(job.ids[:258]).length) for job in jobs]
    assert found["draft"] == found["causal"]
    assert batch.counts["drafted_tokens"] == sum(job.drafted for job in jobs) > batch.counts["accepted_tokens"]
    assert batch.counts["accepted_tokens"] == sum(job.accepted for job in jobs) > 0


def test_replies_that_draft_stay_within_the_memory_and_survive_preemption(model):
    budget, memory = 2 * peak_bytes(model.engine.image, 300), CappedMemory()
    batch, jobs = batch_of(model, 16, 0, budget), [copying(model, seed, 400) for seed in range(2)]
    assert finish_in(memory, model, batch, jobs) == ([], 2)
    assert memory.peak <= budget and batch.counts["preempted"] and batch.counts["accepted_tokens"]
    assert all(job.transcript.token_ids == model.generate(job.prompt, 400, decode="causal").token_ids for job in jobs)
