"""Steps share a kernel only if its code is the same for both."""

import pytest

from tensorlift import Mask, specs
from tests.sketch import Sketch, T


@pytest.mark.parametrize("has_sinks", [(False, True), (True, False)])
def test_attention_with_sinks_shares_no_kernel_with_attention_without(target, has_sinks):
    sketch = Sketch(3)
    x, sinks = sketch.reshape(sketch.rows(4), 1, 1, T, 4), sketch.weight(1)
    for own in (sinks if has else None for has in has_sinks):
        x = sketch.add(
            lambda y, x=x, own=own: specs.AttentionSpec(x, x, x, y, 0.5, 1, Mask(True), None, own), 1, 1, T, 4
        )
    sketch.check(target)
