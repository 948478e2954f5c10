import copy
import gc
import itertools
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorlift
from tensorlift import TensorliftError
from tensorlift.backends.cpu import jit
from tensorlift.runtime.engine import Work
from tensorlift.runtime.state import State
from tests.support import logits_in_chunks, random_ids, small_model

MODELS = {
    "full": lambda: small_model().bfloat16(),
    "windowed": lambda: small_model("mistral", sliding_window=50),
    "hybrid with experts": lambda: small_model(
        "qwen3_next", head_dim=24, layer_types=["linear_attention", "full_attention"]
    ).bfloat16(),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return tensorlift.load(MODELS[request.param](), threads=2)


@pytest.mark.parametrize("sizes", [[63, 2], [129], [1] * 130])
def test_chunks_do_not_change_a_bit(model, sizes):
    ids = random_ids(130)
    whole = model.sequence().commit(ids, all_logits=True)
    np.testing.assert_array_equal(logits_in_chunks(model, ids, sizes), whole)
    np.testing.assert_array_equal(model.sequence().commit(ids), whole[-1])
    assert whole.dtype == np.float32 and whole.shape == (130, 211)


ACTIONS = st.tuples(
    st.sampled_from(["commit", "commit", "rewind", "fork"]),
    st.integers(0, 3),
    st.sampled_from([1, 2, 5, 31, 40, 127, 290]),
)


@settings(max_examples=25)
@given(st.lists(ACTIONS, min_size=4, max_size=14))
def test_any_history_gives_the_logits_of_its_tokens(model, actions):
    sequences = [model.sequence()]
    for number, (action, which, count) in enumerate(actions):
        sequence = sequences[which % len(sequences)]
        if action == "fork":
            sequences.append(sequence.fork())
        elif action == "rewind":
            sequence.rewind(max(0, len(sequence) - count))
        elif len(sequence) < 1500:
            sequence.commit(random_ids(count, seed=number))
    for sequence in sequences:
        np.testing.assert_array_equal(sequence.commit([7]), model.sequence().commit(sequence.token_ids))


@pytest.mark.parametrize("accepted", range(5))
def test_rejected_drafts_leave_no_trace_and_cost_nothing(model, accepted):
    ids, sequence = random_ids(204), model.sequence()
    sequence.commit(ids[:200])
    sequence.commit(ids[200:], all_logits=True)
    sequence.rewind(200 + accepted)
    np.testing.assert_array_equal(sequence.commit([3]), model.sequence().commit([*ids[: 200 + accepted], 3]))
    assert sequence.computed_tokens == 205


def test_changing_the_last_tokens_recomputes_only_those(model):
    sequence = model.sequence()
    sequence.commit(random_ids(200))
    sequence.rewind(195)
    sequence.commit(random_ids(5, seed=1))
    assert sequence.computed_tokens == 205


def test_every_length_runs_on_the_kernels_of_the_one_compilation(model, monkeypatch):
    monkeypatch.setattr(jit, "optimised", None)
    ids = random_ids(1024)
    whole = model.sequence().commit(ids, all_logits=True)
    for length in (64, 256):
        np.testing.assert_array_equal(model.sequence().commit(ids[:length]), whole[length - 1])


def test_a_windows_memory_stops_growing():
    sequence, sizes = tensorlift.load(MODELS["windowed"]()).sequence(), []
    for chunk in random_ids(2000).reshape(20, -1):
        sequence.commit(chunk)
        sizes.append(sequence.state_bytes)
    assert max(sizes[10:]) <= max(sizes[:10])
    sequence.rewind(1700)
    sequence.commit([1])
    assert sequence.computed_tokens - 2001 <= 300


def test_one_pass_carries_several_sequences(model):
    texts = [random_ids(length, seed=length) for length in (140, 3, 71)]
    states = [State(model.engine.image) for _ in texts]
    model.engine.run([Work(state, ids[:2], 0) for state, ids in zip(states, texts, strict=True)])
    together = model.engine.run([Work(s, ids[2:], n) for s, ids, n in zip(states, texts, (3, 1, 69), strict=True)])
    alone = [model.sequence().commit(ids, all_logits=True)[-n:] for ids, n in zip(texts, (3, 1, 69), strict=True)]
    np.testing.assert_array_equal(together, np.vstack(alone))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 211], "211 is outside"),
        ([-1], "-1 is outside"),
        ([2**70], "integers"),
        ([1.0], "integers"),
        ([True], "integers"),
        ([], "at least one"),
        ([[1, 2]], "flat"),
        ([[1], [1, 2]], "flat"),
        ("text", "flat"),
        ([0] * 2048, "context of 2048"),
    ],
)
def test_bad_ids_raise_before_native_code_runs(model, monkeypatch, ids, message):
    sequence = model.sequence()
    sequence.commit([5])
    monkeypatch.setattr(model.engine.executable, "run", None)
    with pytest.raises(TensorliftError, match=message):
        sequence.commit(ids)
    assert sequence.token_ids == (5,)


@pytest.mark.parametrize("length", [-1, 2, 0.5, None])
def test_a_bad_rewind_is_an_error(model, length):
    sequence = model.sequence()
    sequence.commit([5])
    with pytest.raises(TensorliftError, match="cannot rewind"):
        sequence.rewind(length)


def test_an_interrupt_just_after_a_pass_loses_nothing(model, monkeypatch):
    ids, sequence, run = random_ids(700), model.sequence(), model.engine.executable.run
    sequence.commit(ids[:101])

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model.engine.executable, "run", interrupted)
        sequence.commit(ids[::-1])
    assert len(sequence) == 101
    np.testing.assert_array_equal(sequence.commit(ids[101:]), model.sequence().commit(ids))


def test_python_threads_share_a_model(model):
    texts = [random_ids(40, seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda ids: logits_in_chunks(model, ids, [1] * 40), texts))
    np.testing.assert_array_equal(results, [model.sequence().commit(ids, all_logits=True) for ids in texts])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_starts_its_own_team(model):
    expected, fork = model.sequence().commit([1, 2]), multiprocessing.get_context("fork")
    child = fork.Process(
        target=lambda: np.testing.assert_array_equal(model.sequence().commit([1, 2]), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_workers_park_when_idle_and_end_with_their_model():
    before = set(threading.enumerate())
    model = tensorlift.load(small_model(num_hidden_layers=1), threads=3)
    model.sequence().commit([1])
    workers = model.engine.executable.team._crew._workers
    clocks = [time.pthread_getcpuclockid(worker.ident) for worker in workers]

    def still():
        used = list(map(time.clock_gettime_ns, clocks))
        time.sleep(0.2)
        return used == list(map(time.clock_gettime_ns, clocks))

    assert len(workers) == 2 and not before & set(workers)
    assert any(still() for _ in range(50))
    del model
    gc.collect()
    assert not any(worker.is_alive() for worker in workers)


def interrupted(call, line):
    """Raises KeyboardInterrupt at the call's nth line in a sequence or its state. False if it has fewer lines."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("sequence.py", "state.py")):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


CALLS = {
    "short rewind": lambda x: x.rewind(190),
    "long rewind": lambda x: x.rewind(131),
    "commit": lambda x: x.commit([4, 5, 6]),
    "fork": lambda x: x.fork(),
    "withhold and release": lambda x: (x.withhold(192), x.release(int(random_ids(195)[192])), x.release(9)),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_interrupt_at_any_line_leaves_the_logits_of_the_tokens(model, call):
    ids, start = random_ids(195), model.sequence()
    start.commit(ids[:130])
    start.commit(ids[130:185])
    fresh = {}
    for line in itertools.count():
        sequence = start.fork()
        sequence.commit(ids[185:])
        if not interrupted(lambda: CALLS[call](sequence), line):  # noqa: B023
            break
        tokens = (*sequence.token_ids, 7, 8, 9)
        if tokens not in fresh:
            fresh[tokens] = model.sequence().commit(tokens)
        np.testing.assert_array_equal(sequence.commit([7, 8, 9]), fresh[tokens], f"line {line}")
    assert line > 10


def test_another_models_sequence_is_an_error(model):
    other = tensorlift.Model(copy.copy(model.engine))
    for wrong in other.sequence(), [1, 2]:
        with pytest.raises(TensorliftError, match="this model's own"):
            model.generate([1, 2], sequence=wrong)


def test_advance_gives_a_commits_logits_as_rows(model):
    np.testing.assert_array_equal(model.sequence().advance([5, 6]), model.sequence().commit([5, 6])[None])
