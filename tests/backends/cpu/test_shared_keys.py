"""Layers that read the same keys and values store them once."""

import pytest

from tensorlift import Mask, specs
from tensorlift.backends.cpu.targets import select_target
from tests.sketch import Sketch, T

SIZE = 6


def sharing(tokens, masks, own_values=False):
    """Each layer's result is the next one's query."""
    sketch = Sketch(tokens)

    def per_head(heads):
        return sketch.permute(sketch.reshape(sketch.rows(heads * SIZE), 1, T, heads, SIZE), 0, 2, 1, 3)

    x, k, v = per_head(4), per_head(2), per_head(2)
    for mask in masks:
        v = per_head(2) if own_values else v
        x = sketch.add(
            lambda y, x=x, v=v, mask=mask: specs.AttentionSpec(x, k, v, y, 0.4, 2, mask, None, None), 1, 4, T, SIZE
        )
    sketch.permute(x, 0, 2, 1, 3)
    return sketch


def stores(kernels):
    return sum(name.startswith("store_keys") for name in kernels)


@pytest.mark.parametrize(("kv", "tolerance"), [("auto", 2e-5), ("int8", 2**-6)])
def test_the_layer_that_looks_furthest_decides_what_is_kept(target, kv, tolerance):
    sketch = sharing(300, [Mask(True, window=3), Mask(True)])
    sketch.kv = kv
    assert stores(sketch.check(target, tolerance)) == 1


def test_shared_keys_take_one_layers_memory_and_other_values_do_not():
    masks = [Mask(True, window=200), Mask(True, window=3)]
    one, shared, apart = (
        sketch.compile(select_target()).engine.image.pools
        for sketch in (sharing(2, masks[:1]), sharing(2, masks), sharing(2, masks, own_values=True))
    )
    assert shared == one and [pool.page_bytes for pool in apart] == [one[0].page_bytes] * 2
