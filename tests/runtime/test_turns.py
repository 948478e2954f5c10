"""Models that share a team of threads, and the order in which they get it."""

import gc
import itertools
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlift
from tensorlift.decoding.options import Options
from tensorlift.runtime.loaded import share_threads
from tensorlift.runtime.turns import Turns
from tests.decoding.test_prediction_heads import save_with_head
from tests.support import small_model
from tests.test_forks import assert_a_child_can


def queued(turns, work):
    """A thread that does the work in a turn. It has joined the queue by the time this returns."""

    def run():
        with turns:
            work()

    before, thread = turns._last_place, threading.Thread(target=run, daemon=True)
    thread.start()
    while turns._last_place is before:
        time.sleep(0.001)
    return thread


def is_free(turns):
    thread = queued(turns, lambda: None)
    thread.join(30)
    return not thread.is_alive()


def test_a_thread_that_asks_again_goes_behind_those_that_wait():
    turns, order = Turns(), []
    with turns:
        assert turns.waited_seconds == 0
        for number in range(8):
            queued(turns, lambda number=number: order.append((number, turns.waited_seconds > 0)))
        with turns:
            order.append("nested")
    with turns:
        assert order == ["nested", *((number, True) for number in range(8))]


def test_an_interrupt_anywhere_leaves_the_turn_to_others():
    turns = Turns()
    for place in itertools.count():
        events = itertools.count()

        # Signals are handled as a Python function starts, and as a call returns to one.
        def interrupt(frame, event, _, events=events, place=place):
            if frame.f_globals["__name__"] == Turns.__module__ and event in ("call", "c_return"):  # noqa: SIM102
                if next(events) == place:
                    raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            with turns:
                break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert is_free(turns)
    assert place > 4 and is_free(turns)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_does_not_wait_for_its_parents_queue():
    turns, holds, may_end = Turns(), threading.Event(), threading.Event()
    queued(turns, lambda: (holds.set(), may_end.wait()))
    holds.wait()
    queued(turns, lambda: None)
    assert_a_child_can(lambda: sys.exit(not is_free(turns)))
    may_end.set()


def test_models_share_one_team_with_their_heads_and_copies(tmp_path):
    first = tensorlift.load(small_model(num_hidden_layers=1), threads=2)
    second = tensorlift.load(save_with_head(tmp_path, small_model()), threads=3, draft="self")
    models, ids = [first, second] * 2, list(range(1, 30))
    expected = [model.generate(ids, 20).token_ids for model in models]
    dismissed = second.engine.executable.team._crew._workers

    share_threads([first.engine, second.engine])
    gc.collect()
    engines = first.engine, second.engine, second.engine.head, second.drafting_engine(Options())
    assert len({(x.executable.team, x.turns, x.threads) for x in engines}) == 1
    assert not any(worker.is_alive() for worker in dismissed)
    assert np.shares_memory(*(x.executable.stored["matrices"] for x in engines[1:3]))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda model: model.generate(ids, 20).token_ids, models)) == expected
