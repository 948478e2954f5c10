"""How a team shares its work. Work is counted here, and never timed."""

import ctypes
import gc
import itertools
import threading
from collections import Counter

import numpy as np
import pytest

from tensorlift import Mask
from tensorlift.arithmetic import ceil_div
from tensorlift.backends.arguments import flattened, mapped
from tensorlift.backends.cpu import jit, system
from tensorlift.backends.cpu.builder import Module
from tensorlift.backends.cpu.kernels import page_softmax
from tensorlift.backends.cpu.kernels.attention import AttentionKernel
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.page_softmax import Splitting
from tensorlift.backends.cpu.kernels.pages import PageLayout
from tensorlift.backends.cpu.kernels.products import BlockProduct
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.cpu.team import Header
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.backends.segment import SLOTS
from tensorlift.runtime.engine import Work
from tests.backends.cpu.test_kernels import attention, gated_mlp

TEAMS = 2, 16, 64
# Llama 3 8B's, as depth, outputs and the number of matrices.
MATMULS = {
    "qkv": (4096, 6144, 1),
    "out": (4096, 4096, 1),
    "gate and up": (4096, 14336, 2),
    "down": (14336, 4096, 1),
    "head": (4096, 128256, 1),
}
HEADS, KEY_HEADS, HEAD_SIZE, CONTEXT = 32, 8, 128, 8192


class CountedKernel:
    """The real kernel, except that its products are counted and not computed. So it reads no weights."""

    def __init__(self, target, kernel, **arguments):
        self._counts, self._arguments = np.zeros(max(TEAMS), np.int64), arguments

        def count(product, staged, rows, weights, panels, steps=None):
            k = product._k
            counts = k.index(self._counts.ctypes.data).as_pointer("int64")
            counts[k.thread] += rows * panels * (product.tile.steps if steps is None else steps)
            return ()

        module = Module(target)
        types = mapped(arguments, lambda x: Int if isinstance(x, int) else Pointer)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(BlockProduct, "tiles", count)
            name = module.kernel("counted", kernel.emit, types)
        self._library, self._scratch_bytes = (
            jit.Library(jit.object_code(str(module.ir), target), [name]),
            module.scratch_bytes,
        )
        self._function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(self._library[name])

    def imbalance(self, threads, **arguments):
        """The busiest thread's work over the mean. Threads run in turn, so that none can help another."""
        values = flattened(self._arguments | arguments)
        slots = np.array([x if isinstance(x, int) else x.ctypes.data for x in values], np.int64)
        scratch = system.zeroed_memory(threads * self._scratch_bytes).view(np.int64).reshape(threads, -1)
        scratch[:, Header.STRIDE], self._counts[:] = self._scratch_bytes, 0
        for thread in range(threads):
            self._function(slots.ctypes.data, thread, threads, scratch[thread].ctypes.data)
        assert self._counts.sum()
        return self._counts.max() / self._counts[:threads].mean()


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_every_matmul_of_an_8b_model_goes_round_the_team(target, bits):
    unused, worst = np.zeros(1), Counter()
    for name, (depth, outputs, matrices) in MATMULS.items():
        panels = target.quantised_panels(bits, depth) if bits else target.panels("bfloat16", depth)
        kernel = MatmulKernel(panels, outputs, products=("x", "x1")[:matrices])
        counted = CountedKernel(target, kernel, tokens=0, y=unused, weights=unused, staged=unused, operands={})
        for threads in TEAMS:
            for phase, tokens in {"prefill": 512, "decode": 1, "batch": 16}.items():
                worst[name, phase, threads] = counted.imbalance(threads, tokens=tokens)
    assert max(worst.values()) <= 1.3, worst.most_common(3)


def test_the_attention_of_an_8b_model_goes_round_the_team(target):
    keys, values = target.panels("bfloat16", HEAD_SIZE), target.panels("bfloat16", PAGE_TOKENS)
    splitting = Splitting(HEADS, HEAD_SIZE, Mask(True), CONTEXT)
    queries = Runs(HEADS * HEAD_SIZE, tuple(range(0, HEADS * HEAD_SIZE, HEAD_SIZE)), HEAD_SIZE)
    kernel = AttentionKernel(PageLayout(0, keys, values, KEY_HEADS, HEAD_SIZE), queries, 1.0, None, splitting)
    q, y = np.zeros((2, 512, HEADS * HEAD_SIZE), np.float32)
    pages = np.zeros(ceil_div(CONTEXT, PAGE_TOKENS), np.int64)
    pools, partials = np.array([pages.ctypes.data]), system.zeroed_memory(splitting.bytes)
    counted = CountedKernel(target, kernel, segments=pools, page_offset=0, y=y, partials=partials, q=q, sinks=None)
    # The rows of each sequence, and its position.
    passes = {"prefill": [(512, 4000)], "decode": [(1, 8000)], "batch": [(1, 200 + 30 * n * n) for n in range(16)]}
    worst = Counter()
    for phase, sequences in passes.items():
        segments = np.zeros((len(sequences), len(SLOTS)), np.int64)
        segments[:, [SLOTS["rows"], SLOTS["position"]]] = sequences
        segments[:, SLOTS["first_row"]], segments[:, SLOTS["pools"]] = range(len(sequences)), pools.ctypes.data
        for threads in TEAMS:
            worst[phase, threads] = counted.imbalance(threads, segments=np.append(len(sequences), segments))
    assert max(worst.values()) <= 1.3, worst.most_common(3)


def test_a_pass_does_not_wait_for_threads_that_are_not_running():
    sketch = gated_mlp("bfloat16")
    model = sketch.compile(select_target(), threads=5)
    expected = model.sequence().commit(sketch.ids, all_logits=True)
    model.engine.executable.team._crew.dismiss()
    np.testing.assert_array_equal(model.sequence().commit(sketch.ids, all_logits=True), expected)


def numbering_team(threads):
    def number(k, y):
        y.cast("int64")[k.thread] = k.thread + 1

    return Standalone(select_target(), threads, number)


def test_workers_that_wake_after_their_pass_stay_until_they_are_dismissed():
    kernel = numbering_team(4)
    for _ in range(200):
        kernel(y=(y := np.zeros(4, np.int64)))
        assert y.tolist() == [1, 2, 3, 4]
    workers = kernel._team._crew._workers
    assert all(worker.is_alive() for worker in workers)
    del kernel
    assert not any(worker.is_alive() for worker in workers)


def test_the_collector_may_dismiss_a_crew_at_any_line_of_a_worker():
    def dismiss(frame, event, _):
        if frame.f_code.co_name == "_work" and frame.f_locals["thread"] == 1:
            if event == "line" and next(lines) == line:
                started.wait()
                reached.set()
                frame.f_locals["self"].dismiss()
            return dismiss

    for line in range(5):
        kernel, lines = numbering_team(3), itertools.count()
        started, reached = threading.Event(), threading.Event()
        threading.settrace(dismiss)
        try:
            while not reached.wait(0.01):
                kernel(y=np.zeros(3, np.int64))
                started.set()
        finally:
            threading.settrace(None)
        for worker in kernel._team._crew._workers:
            worker.join(30)
            assert not worker.is_alive(), line


def test_a_team_that_cannot_start_all_its_threads_leaves_none(monkeypatch):
    start, started = threading.Thread.start, []

    def start_only_one(thread):
        if started:
            raise RuntimeError("can't start new thread")
        started.append(thread)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_only_one)
    with pytest.raises(RuntimeError, match="new thread"):
        numbering_team(3)(y=np.zeros(3, np.int64))
    gc.collect()
    assert not started[0].is_alive()


@pytest.mark.parametrize("room", [3, 8192])
def test_a_batch_gives_the_same_bits_whichever_of_its_sequences_are_split(target, monkeypatch, room):
    """With little room, only the first sequences are."""
    monkeypatch.setattr(page_softmax.Splitting, "token_pages", room)
    sketch = attention(400, "bfloat16", 2, 3, 20, 36, Mask(True, window=200), None, True)
    engine, ids = sketch.compile(target).engine, sketch.ids.tolist()
    whole = engine.run([Work(engine.new_state(), ids, len(ids))])
    spans = [(130, 131), (5, 7), (250, 258), (100, 140), (127, 129), (399, 400)]
    states = [engine.new_state() for _ in spans]
    for state, (start, _) in zip(states, spans, strict=True):
        engine.run([Work(state, ids[:start], 1)])
    together = engine.run([Work(state, ids[a:b], b - a) for state, (a, b) in zip(states, spans, strict=True)])
    np.testing.assert_array_equal(together, np.vstack([whole[a:b] for a, b in spans]))
