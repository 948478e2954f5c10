"""Sketches of latent attention, written as models write it: with the keys and values expanded."""

from functools import partial

from tensorlift import specs
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.specs import Mask
from tests.formats import CodedSketch, random_coded
from tests.sketch import T

CAUSAL = Mask(True)


def cut(sketch, x, start, size):
    *leading, _ = sketch.shape(x)
    return sketch.add(partial(specs.SliceSpec, x, axis=len(leading), start=start, step=1), *leading, size)


def in_heads(sketch, x, heads):
    return sketch.permute(sketch.reshape(x, 1, T, heads, sketch.shape(x)[-1] // heads), 0, 2, 1, 3)


def latent_attention(
    tokens, dtype, heads, group, latent, own, shared, value_size, mask=CAUSAL, *, form=None, up=None, **options
):
    """The shared part comes first, in the keys and beside the latent. `up` may replace the up-projection."""
    sketch, width = CodedSketch(tokens), own + shared
    x = sketch.rows(16, dtype=dtype)
    q, narrow = sketch.linear(x, heads * group * width, dtype), sketch.linear(x, shared + latent, dtype)
    row, outputs = cut(sketch, narrow, shared, latent), heads * (own + value_size)
    if form:
        wide = sketch.times(row, sketch.coded(random_coded(form, outputs, latent)))
    else:
        wide = up(sketch, row, outputs) if up else sketch.linear(row, outputs, dtype)
    wide, common = in_heads(sketch, wide, heads), in_heads(sketch, cut(sketch, narrow, 0, shared), 1)
    parts = sketch.add(partial(specs.ExpandSpec, common), 1, heads, T, shared), cut(sketch, wide, 0, own)
    k = sketch.add(partial(specs.ConcatSpec, parts, axis=3), 1, heads, T, width)
    q, v = in_heads(sketch, q, heads * group), cut(sketch, wide, own, value_size)
    options |= dict(sinks=sketch.weight(heads * group)) if options.get("sinks") else {}
    attend = partial(specs.AttentionSpec, q, k, v, scale=width**-0.5, group=group, mask=mask, **options)
    sketch.permute(sketch.add(attend, 1, heads * group, T, value_size), 0, 2, 1, 3)
    return sketch


def state_bytes(model):
    """For each token."""
    return sum(pool.page_bytes for pool in model.engine.image.pools) / PAGE_TOKENS
