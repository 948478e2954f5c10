"""A process forks while another thread is inside tensorlift."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from llvmlite.binding import ffi

from tensorlift import Program
from tensorlift.backends.cpu.targets import select_target
from tests.backends.cpu.test_recurrent import delta_rule

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]
IDS = list(range(12))


@pytest.fixture(scope="module")
def model():
    return delta_rule(len(IDS), 1, 1, 4, 4, decay=0.9).compile(select_target(), threads=2)


def assert_a_child_can(check):
    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


@contextmanager
def stopped_after(owner, name, call):
    """Runs `call` in another thread, which stands still as the named method returns to it."""
    stopped, resumed, method = threading.Event(), threading.Event(), getattr(owner, name)

    def stopping(*arguments):
        result = method(*arguments)
        stopped.set()
        resumed.wait()
        return result

    with ThreadPoolExecutor(1) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, stopping)
            future = pool.submit(call)
            assert stopped.wait(60)
        try:
            yield future
        finally:
            resumed.set()


def test_a_child_goes_on_with_the_sequence_that_was_in_a_pass(model):
    expected, sequence = model.sequence().commit(IDS, all_logits=True), model.sequence()
    sequence.commit(IDS[:4])

    def check():
        np.testing.assert_array_equal(model.sequence().commit(IDS), expected[-1])
        np.testing.assert_array_equal(sequence.commit(IDS[len(sequence) :]), expected[-1])

    with stopped_after(model.engine.executable, "run", lambda: sequence.commit(IDS[4:8])) as logits:
        assert_a_child_can(check)
    np.testing.assert_array_equal(logits.result(), expected[7])


def test_a_child_computes_the_property_that_another_thread_was_computing(model):
    with stopped_after(Program, "from_json", lambda: model.engine.program):
        assert_a_child_can(lambda: model.engine.program)


def test_a_child_keeps_the_lock_of_the_thread_that_forked(model):
    sequence = model.sequence()

    def check():
        assert len(sequence.fork()) == len(IDS)
        sequence.lock.release()

    sequence.commit(IDS, progress=lambda *_: assert_a_child_can(check))


def test_a_fork_waits_for_llvm():
    inside = threading.Event()

    def compile_slowly():
        with ffi.lib._lock:
            inside.set()
            time.sleep(0.3)

    threading.Thread(target=compile_slowly).start()
    inside.wait()
    assert_a_child_can(select_target)
