"""Attention over a cache of latents, against the float64 reference of its expanded form, and between guard pages."""

import numpy as np
import pytest

from tensorlift import specs
from tensorlift.backends.cpu.targets import select_target
from tensorlift.specs import Mask
from tests.formats import FORMATS
from tests.latents import latent_attention, state_bytes
from tests.targets import ROUNDING

HOST = select_target()
CASES = {
    "odd": (dict(heads=3, group=1, latent=37, own=9, shared=5, value_size=13), {}),
    "tiny": (dict(heads=2, group=1, latent=1, own=1, shared=1, value_size=1), dict(mask=Mask(True, window=1))),
    "deep": (dict(heads=3, group=5, latent=290, own=70, shared=33, value_size=66), dict(softcap=3.0, sinks=True)),
    "window": (dict(heads=4, group=1, latent=64, own=16, shared=1, value_size=16), dict(mask=Mask(True, window=131))),
}


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("case", CASES)
def test_latent_attention(target, case, dtype):
    sizes, options = CASES[case]
    kernels = latent_attention(261, dtype, **sizes, **options).check(target, ROUNDING[dtype])
    assert f"attention_latent_{dtype}" in kernels


def test_a_nan_that_a_rewind_left_is_not_read(target):
    sketch = latent_attention(40, "bfloat16", **CASES["odd"][0])
    next(iter(sketch._weights.values()))[39] = 0x7FC0
    sequence = sketch.compile(target).sequence()
    clean = sequence.fork().commit(sketch.ids[:4], all_logits=True)
    sequence.commit([0, 1, *[39] * 30])
    sequence.rewind(2)
    np.testing.assert_array_equal([sequence.commit([token]) for token in (2, 3)], clean[2:])
    assert np.isfinite(clean).all()


def test_the_state_at_deepseeks_sizes_is_the_latent_whatever_the_weights():
    for weights in "auto", "int4":
        sketch = latent_attention(1, "bfloat16", heads=4, group=1, latent=512, own=128, shared=64, value_size=128)
        sketch.weights = weights
        assert state_bytes(sketch.compile(HOST)) == 2 * (512 + 64)


def test_a_coded_up_projection_keeps_the_codes_of_its_values():
    sketch = latent_attention(9, "bfloat16", 3, 1, 160, 40, 8, 24, form=FORMATS["fp8_block"])
    kernels = [name for name in sketch.check(HOST, ROUNDING["bfloat16"]) if name.startswith("expert")]
    assert kernels[0] == "expert_matmul_float32" and "float" not in kernels[1]


def with_bias(sketch, row, outputs):
    return sketch.linear(row, outputs, bias=True)


def with_adapter(sketch, row, outputs):
    low_rank = sketch.map("mul", sketch.linear(sketch.linear(row, 2), outputs), 0.5)
    return sketch.map("add", sketch.linear(row, outputs), low_rank)


def with_tanh(sketch, row, outputs):
    return sketch.map("tanh", sketch.linear(row, outputs))


@pytest.mark.parametrize(("up", "notices"), [(with_bias, 1), (with_adapter, 1), (with_tanh, 0)])
def test_other_projections_stay_expanded_and_say_so_if_they_are_affine(up, notices):
    sketch = latent_attention(5, "float32", **CASES["odd"][0], up=up)
    assert "store_keys_float32" in sketch.check(HOST)
    assert ["expanded keys and values" in notice for notice in sketch.notices] == [True] * notices


def test_a_row_as_wide_as_its_keys_and_values_is_no_latent():
    sketch = latent_attention(1, "float32", heads=2, group=1, latent=16, own=4, shared=1, value_size=4)
    assert not any(isinstance(spec, specs.ExpertLinearSpec) for spec in sketch.compile(HOST).program.specs)
    assert not sketch.notices
