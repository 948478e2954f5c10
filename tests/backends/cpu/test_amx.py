"""What is particular to AMX. The other kernel tests run on it too: on hardware, an emulator or the portable form."""

import multiprocessing
import signal

import numpy as np
import pytest

from tensorlift import Mask
from tensorlift.backends.cpu import ceilings
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Avx2
from tensorlift.plan.statics import widened
from tests import tiles
from tests.backends.cpu.test_kernels import attention, gated_mlp
from tests.sketch import Sketch, stored
from tests.targets import TARGETS

AMX = next((target for name, target in TARGETS.items() if name.startswith("amx")), None)
pytestmark = pytest.mark.skipif(AMX is None, reason="needs AVX2")


def tile_product(target, dtype, total, left, right):
    def emit(k, total, left, right):
        sums = target.unit(dtype).sums(k)
        sums.load(Matrix(total, 32))
        sums.add(Matrix(left, 32), Matrix(right, 32), 32)
        sums.store(Matrix(total, 32))

    Standalone(target, 1, emit)(total=(total := total.copy()), left=left, right=right)
    return total


def flushed(x):
    x = np.asarray(x).astype(np.float32)
    return np.where(abs(x) < 2.0**-126, np.copysign(np.float32(0), x), x).astype(np.float64)


@pytest.mark.parametrize("scale", [1, 2.0**-64, 2.0**-127])
def test_bfloat16_tiles_have_the_hardwares_bits(scale):
    """Even and odd elements are summed apart in each 32, and subnormal numbers count as zero."""
    random = np.random.default_rng(0)
    left = stored(random.standard_normal((32, 64)) * scale * 2.0 ** random.integers(-4, 5, (32, 64)), "bfloat16")
    right = stored(random.standard_normal((32, 32, 2)) * (scale if scale > 1e-30 else 2.0**10), "bfloat16")
    total = (random.standard_normal((32, 32)) * max(scale**2, 2.0**-126)).astype(np.float32)
    x, weights, expected = flushed(widened(left)).reshape(32, 32, 2), flushed(widened(right)), total
    for first in 0, 16:
        halves = np.zeros((32, 32, 2))
        for step in range(first, first + 16):
            halves = flushed(halves + x[:, step, None] * weights[step])
        expected = flushed(flushed(expected) + flushed(halves.sum(-1)))
    for target in {AMX, tiles.portable_amx(Avx2(Avx2.needs))}:
        actual = tile_product(target, "bfloat16", total, left, right)
        np.testing.assert_array_equal(actual.view(np.uint32), expected.astype(np.float32).view(np.uint32))


def test_byte_tiles_take_signed_rows_and_unsigned_codes():
    random = np.random.default_rng(0)
    left, right = random.integers(-128, 128, (32, 32, 4), np.int8), random.integers(0, 256, (32, 32, 4), np.uint8)
    total = random.integers(-1000, 1000, (32, 32), np.int32)
    expected = total + np.einsum("rsb,scb->rc", left.astype(np.int64), right)
    np.testing.assert_array_equal(tile_product(AMX, "int8", total, left, right), expected)


def test_values_that_a_rewind_left_in_a_page_do_no_harm():
    sketch = attention(60, "bfloat16", 1, 2, 8, 40, Mask(True), None, False)
    next(iter(sketch._weights.values()))[40:] = stored(np.nan, "bfloat16")
    model = sketch.compile(AMX)
    expected, sequence = model.sequence().commit(sketch.ids[:37], all_logits=True), model.sequence()
    assert np.isnan(sequence.commit(sketch.ids)).all() and np.isfinite(expected).all()
    sequence.rewind(33)
    np.testing.assert_array_equal([sequence.commit([token]) for token in range(33, 37)], expected[33:])


def test_a_forked_process_and_an_interrupted_one_go_on_with_the_same_bits():
    sketch, (receiver, sender) = gated_mlp("bfloat16"), multiprocessing.Pipe()
    model = sketch.compile(AMX)
    del model.engine.executable.launch  # Guards have a signal handler of their own.

    def logits():
        return model.sequence().commit(sketch.ids)

    expected = logits()
    child = multiprocessing.get_context("fork").Process(target=lambda: sender.send(logits()))
    child.start()
    child.join()
    assert child.exitcode == 0
    np.testing.assert_array_equal(receiver.recv(), expected)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.geomspace(1e-4, 3e-3, 10):
            with pytest.raises(KeyboardInterrupt):
                # Python drops an interrupt that lands in a finaliser, so the timer repeats.
                signal.setitimer(signal.ITIMER_REAL, delay, 1.0)
                while True:
                    logits()
            signal.setitimer(signal.ITIMER_REAL, 0)
            np.testing.assert_array_equal(logits(), expected)
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_meter_runs(monkeypatch, target, dtype):
    monkeypatch.setattr(ceilings, "ARITHMETIC_CYCLES", 1 << 13)
    assert 0 < ceilings.unit_rate(target, 2, dtype)() < np.inf


@pytest.mark.skipif("amx-emulated" not in TARGETS, reason="needs the emulator's counters")
@pytest.mark.parametrize(("weights", "depth"), [("auto", 576), ("auto", 8192), ("int8", 2048), ("int4", 2048)])
def test_a_prefill_matmul_loads_about_one_tile_for_each_product(weights, depth):
    sketch = Sketch(512, weights=weights)
    sketch.linear(sketch.linear(sketch.rows(depth, dtype="bfloat16"), 64, "bfloat16"), 1, "bfloat16")
    model, counts = sketch.compile(AMX, threads=2), tiles.install_emulator()
    del model.engine.executable.launch
    counts[:] = [0] * 4
    model.sequence().commit(sketch.ids, all_logits=True)
    _, loads, _, products = counts
    print(f"{loads / products:.3f} loads for each of {products} products")
    assert products and loads <= 1.1 * products
