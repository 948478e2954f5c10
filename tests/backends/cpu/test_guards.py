"""The guard pages themselves, and the sizes that only they need. Every sketch on a CPU runs between them."""

import inspect

import numpy as np
import pytest

from tensorlift import Mask, specs
from tensorlift.backends.cpu import kernels
from tensorlift.backends.cpu.kernels import pages, ring, scan
from tensorlift.backends.cpu.kernels.blocks import most_block_rows
from tensorlift.backends.cpu.kernels.feedback import FeedbackKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.rows import Access
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import Lanes
from tests.backends.cpu import test_encoders as encoders
from tests.backends.cpu import test_experts as experts
from tests.backends.cpu import test_kernels as dense
from tests.backends.cpu import test_preview as previews
from tests.backends.cpu import test_recurrent as recurrent
from tests.backends.guards.census import assert_guarded, members
from tests.backends.guards.fence import GuardFault
from tests.backends.guards.standalone import GuardedStandalone
from tests.sketch import EncoderSketch, Sketch, T


def test_every_kernel_runs_between_guards():
    """A new kernel needs a sketch here."""
    names = [kind.__name__ for kind in members(kernels, inspect.isclass) if hasattr(kind, "emit")]
    assert "MatmulKernel" in names
    chosen = Sketch(3, weights="int8")
    x = chosen.rows(65)
    indices = experts.top_k(chosen, x, 2)
    chosen.add(lambda y: specs.GatherSpec(x, indices, y), 1, T, 2)
    sketches = [
        chosen,
        dense.attention(3, "float32", 1, 1, 1, 1, Mask(True), None, False),
        recurrent.convolution(3, 1, 2),
        recurrent.delta_rule(3, 1, 1, 1, 1, decay=0.9),
        recurrent.scans.running_softmax(3, 2),
        previews.router(np.zeros((3, 2)), 1, 0.5),
    ]
    encoder = EncoderSketch(3)
    encoder.pool("mean", encoders.attending(encoder, Mask()))
    with assert_guarded(names):
        encoder.guarded(Target()).encode([3], encoder.ids)
        for sketch in sketches:
            sketch.compile(Target()).sequence().commit(sketch.ids)
        for bits in 4, 6, 8:
            round_with_feedback(Target().quantised_panels(bits, 128))


def round_with_feedback(panels, rows=16):
    size, random = panels.group_depth, np.random.default_rng(0)
    weights = random.standard_normal((size, rows), np.float32)
    GuardedStandalone(Target(), 2, FeedbackKernel(panels).emit)(
        codes=np.zeros((size, rows), np.uint8),
        scales=np.zeros(rows, np.float32),
        multipliers=np.zeros((panels.blocks, rows), np.float32),
        weights=weights,
        targets=weights.copy(),
        feedback=np.tril(0.01 * random.standard_normal((size, size), np.float32)),
        costs=np.ones(size, np.float32),
        rows=rows,
    )


def test_a_kernel_that_never_ran_is_named():
    with pytest.raises(AssertionError, match="between guards: NewKernel"), assert_guarded(["NewKernel"]):
        pass


@pytest.mark.parametrize(
    ("memory", "name"), [(0, "argument x"), (1, "the scratch memory of .*stray"), (2, "the table of .*stray")]
)
def test_one_element_too_far_is_a_fault(memory, name):
    def stray(k, x, index):
        source = (x.cast("int32"), k.scratch("int32", 5), k.table([3, 1, 4, 1, 5]))[memory]
        k.scratch("int32", 1)[0] = source[index]

    kernel, x = GuardedStandalone(Target(), 1, stray), np.zeros(5, np.float32)
    for index in -1, 5, 5000:
        with pytest.raises(GuardFault, match=f"stray touched byte {4 * index} of {name}.*, which has 20"):
            kernel(x=x, index=index)
    kernel(x=x, index=0)
    kernel(x=x, index=4)


def test_a_write_far_from_every_buffer_is_a_fault_too():
    def stray(k, address):
        address.as_pointer("float32")[0] = 1.0

    with pytest.raises(GuardFault, match="stray touched the address 0x40,"):
        GuardedStandalone(Target(), 1, stray)(address=0x40)


def test_a_missing_mask_is_a_fault_in_a_models_buffer(monkeypatch):
    read = Access.read
    monkeypatch.setattr(Access, "read", lambda *arguments: read(*arguments[:-1], Lanes(arguments[-1].start)))
    sketch = Sketch(2)
    sketch.map("exp", sketch.rows(5))
    with pytest.raises(GuardFault, match=r"RowKernel \(map\) touched byte 40 of the output of lookup"):
        sketch.check(Target())


@pytest.mark.parametrize(
    ("owner", "size", "make", "message"),
    [
        (ring.Ring, "floats", lambda: recurrent.convolution(40, 1, 2), "ConvKernel .* of a ring"),
        (
            scan.ScanKernel,
            "state_floats",
            lambda: recurrent.delta_rule(2, 1, 1, 16, 1, 0.9),
            "DeltaKernel .*matrices",
        ),
        (
            pages.PageLayout,
            "bytes",
            lambda: dense.attention(128, "float32", 1, 1, 1, 1, Mask(True), None, False),
            "Kernel .* of a page",
        ),
    ],
    ids=["ring", "matrices", "page"],
)
def test_state_that_is_too_small_is_a_fault(monkeypatch, owner, size, make, message):
    whole = getattr(owner, size).fget
    monkeypatch.setattr(owner, size, property(lambda self: whole(self) - 1))
    with pytest.raises(GuardFault, match=message):
        make().check(Target())


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "float16", "int8", "int4"])
def test_every_height_of_tile_and_full_blocks(target, weights):
    """Only a block that is full reaches the end of its scratch memory."""
    quantised = weights.startswith("int")
    sketch = Sketch(512, weights=weights if quantised else "auto")
    x = sketch.linear(sketch.rows(3), 67, "float32" if quantised else weights)
    sketch.linear(x, 5, "float32" if quantised else weights)
    model = sketch.compile(target)
    whole = model.sequence().commit(sketch.ids, all_logits=True)
    forms = (
        target.quantised_panels(int(weights[3:]), depth) if quantised else target.panels(weights, depth)
        for depth in (3, 67)
    )
    for rows in *range(1, 35), *(min(512, most_block_rows(tile_for(target, form))) for form in forms):
        np.testing.assert_array_equal(model.sequence().commit(sketch.ids[:rows], all_logits=True), whole[:rows])
