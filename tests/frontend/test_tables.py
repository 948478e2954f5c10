"""Tables over positions: computed in blocks, stored once, and as long as the code allows."""

import functools
import gc
import math
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig

import tensorlift
from tensorlift import RefusedError
from tensorlift.backends.cpu import system
from tensorlift.cli import explain
from tensorlift.frontend import constants, lengths
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.lowering import lower
from tensorlift.frontend.recipes import computed_whole
from tensorlift.frontend.trace import trace
from tests.support import assert_matches_eager, random_ids, small_model

pytestmark = pytest.mark.filterwarnings("ignore:The context is")

WIDTH = 8


def angles(tokens, base=100.0, width=WIDTH):
    return torch.outer(torch.arange(tokens).float(), base ** -(torch.arange(width) / width))


class Decoder(nn.Module):
    """Each layer multiplies by the table that its `positions` module gives for so many tokens."""

    def __init__(self, *positions, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(211, width), nn.Linear(width, 211)
        self.positions = nn.ModuleList(positions)

    def forward(self, ids):
        x = self.embed(ids)
        for table in self.positions:
            q = (x * table(ids.shape[1]))[:, None]
            x = x + F.scaled_dot_product_attention(q, q, x[:, None], is_causal=True)[:, 0]
        return self.head(x)


class Computed(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("scale", torch.ones(()))

    def forward(self, tokens):
        return self.function(tokens) * self.scale


def sinusoids(tokens):
    table = torch.zeros(tokens, 2 * WIDTH)
    table[:, 0::2], table[:, 1::2] = angles(tokens).sin(), angles(tokens).cos()
    return table


def with_first_row_set(tokens):
    table = angles(tokens)
    table[0] = 5.0
    return table


POSITIONWISE = [
    sinusoids,
    lambda t: torch.cat([angles(t)] * 2, -1).cos()[None].bfloat16(),
    lambda t: (torch.ones(1, 4, 1) @ torch.arange(3, t + 3)[None, None].float()).transpose(1, 2),
    lambda t: torch.view_as_real(torch.polar(torch.ones_like(angles(t)), angles(t))).flatten(1),
    lambda t: torch.stack(angles(t).chunk(2, -1), -1).view(1, t, -1).squeeze().repeat_interleave(2, -1),
    lambda t: angles(300)[torch.arange(t) // 2] + angles(t).sum(1, keepdim=True),
    lambda t: angles(t)[:t] / t,
]
MIXING = [
    with_first_row_set,
    lambda t: angles(t).cumsum(0),
    lambda t: angles(t).roll(1, 0),
    lambda t: angles(t).T.reshape(t, WIDTH),
    lambda t: angles(t)[t - 1 - torch.arange(t)],
    lambda t: torch.einsum("ic,jc->ic", angles(t), angles(t)),
    lambda t: torch.cat([angles(1), angles(t)[:-1]]),
    lambda t: angles(t) * torch.ones_like(angles(t)[::2]).sum(),
]


def test_any_positions_of_a_table_are_those_of_the_whole():
    def tables(ids):
        return [function(ids.shape[1]) for function in POSITIONWISE + MIXING]

    outputs = lower(trace(tables, [torch.zeros(1, 7, dtype=torch.int64)], token_axis=1)).outputs
    for number, (node, whole) in enumerate(zip(outputs, tables(torch.zeros(1, 40)), strict=True)):
        assert ancestors([node]) == [node]
        for positions in (np.array([17]), np.array([0, 5, 6, 39]), np.arange(40)):
            expected = whole.float().numpy().take(positions, whole.shape.index(40))
            np.testing.assert_allclose(node.attr.at_positions(positions, 40), expected, 1e-6, err_msg=str(number))
        assert bool(computed_whole(node.attr.recipe)) == (number >= len(POSITIONWISE)), number


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if type(result) is torch.Tensor:
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


def test_a_million_positions_are_never_in_memory_at_once():
    context, module, largest = 1 << 20, Decoder(Computed(lambda t: angles(t).cos())), LargestTensor()

    def progress(stage, done, total):
        if stage == "Tracing":
            tracemalloc.start()

    tensorlift.load(module, context=9)  # Imports would count.
    try:
        with largest:
            model = tensorlift.load(module, context=context, progress=progress)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    table_bytes = 4 * WIDTH * context
    assert model.context == context and model.engine.weight_bytes > table_bytes
    assert 0 < largest.size <= table_bytes / 8 and peak < table_bytes


def test_blocks_are_joined_without_a_seam(monkeypatch):
    monkeypatch.setattr(constants, "BLOCK_VALUES", 1024)
    monkeypatch.setattr("tensorlift.weights.packing._PIECE_BYTES", 1024)
    module = Decoder(Computed(lambda t: angles(t).cos()))
    assert_matches_eager(tensorlift.load(module, context=300), module, random_ids(300))
    late = Decoder(Computed(lambda t: angles(t).cos() + (torch.arange(t)[:, None] == 2 * t - 300)))
    assert "changes for the earlier positions" in tensorlift.load(late, context=300).engine.image.context_note


def test_layers_that_each_compute_one_table_store_it_once():
    def table(last):
        return Computed(lambda t: torch.where(torch.arange(t)[:, None] == 4095, last, angles(t).cos()))

    module = Decoder(table(0.0), table(0.0), table(0.0), table(1.0))
    model = tensorlift.load(module, context=4096)
    assert model.engine.weight_bytes // (4 * WIDTH * 4096) == 2
    assert_matches_eager(model, module, random_ids(50))


def test_a_table_that_is_computed_whole_limits_the_context(monkeypatch):
    monkeypatch.setattr(lengths, "WHOLE_VALUES", 10_000 * WIDTH)
    model = tensorlift.load(Decoder(Computed(lambda t: angles(t).cumsum(0).cos())), context=20_000)
    assert model.context == 10_000 and "all positions at once" in model.engine.image.context_note


def test_a_load_keeps_nothing_of_the_module():
    module = small_model(num_hidden_layers=1)
    weights = [weakref.ref(x) for x in (*module.parameters(), *module.buffers())]
    gc.collect()
    nodes = sum(type(x) is Node for x in gc.get_objects())
    gc.disable()
    try:
        model = tensorlift.load(module)
        del module
        assert not [x for x in weights if x() is not None]
        assert sum(type(x) is Node for x in gc.get_objects()) == nodes
    finally:
        gc.enable()
    assert model.context == 2048


class Lazy(nn.Module):
    """Keeps its table in an attribute or a buffer, and builds another when `is_stale(tokens, kept)`."""

    def __init__(self, is_stale, in_buffer=False, build=angles):
        super().__init__()
        self.is_stale, self.build, self.kept, self.builds = is_stale, build, 0, []
        if in_buffer:
            self.register_buffer("table", None, persistent=False)

    def forward(self, tokens):
        if not self.kept or self.is_stale(tokens, self.kept):
            self.kept, self.table = tokens, self.build(tokens).cos()
            self.builds.append("built")
        return self.table[:tokens]


def longer(tokens, kept):
    return tokens > kept


def other(tokens, kept):
    return tokens != kept


@pytest.mark.parametrize(
    ("is_stale", "in_buffer", "run_on"),
    [
        (longer, False, 0),
        (longer, False, 64),
        (longer, True, 64),
        (longer, True, 3),
        (other, False, 64),
        (other, True, 7),
    ],
)
def test_a_lazy_table_has_the_full_context_and_stays_as_it_was(is_stale, in_buffer, run_on):
    lazy = Lazy(is_stale, in_buffer)
    module = Decoder(lazy, lazy)
    if run_on:
        module(torch.zeros(1, run_on, dtype=torch.int64))
    before, buffers, builds = dict(vars(lazy)), dict(lazy.named_buffers()), list(lazy.builds)
    model = tensorlift.load(module, context=500)
    assert model.context == 500 and model.engine.image.context_note is None
    for now, then in ((vars(lazy), before), (dict(lazy.named_buffers()), buffers)):
        assert now.keys() == then.keys() and all(now[name] is then[name] for name in now)
    assert lazy.builds == builds
    assert_matches_eager(model, module, random_ids(200))


@pytest.mark.parametrize(("is_stale", "context"), [(longer, 64), (other, 63)])
def test_a_kept_table_that_differs_from_a_new_one_ends_the_context(is_stale, context):
    module = Decoder(Lazy(is_stale))
    module(torch.zeros(1, 64, dtype=torch.int64))
    module.positions[0].table[63] += 0.01
    model = tensorlift.load(module, context=500)
    assert model.context == context
    assert f"{context} tokens, not the 500 that were asked for: test_tables.py:" in model.engine.image.context_note


def test_a_buffer_that_the_code_writes_keeps_its_values():
    class Scribbling(Computed):
        def forward(self, tokens):
            self.scale.copy_(torch.full((), 2.0))
            return super().forward(tokens)

    module = Decoder(Scribbling(angles))
    tensorlift.load(module, context=9)
    assert module.positions[0].scale == 1


def test_a_buffer_that_carries_over_between_calls_is_refused():
    class Drifting(Computed):
        def forward(self, tokens):
            self.scale = self.scale * 2
            return super().forward(tokens)

    module = Decoder(Drifting(angles))
    with pytest.raises(RefusedError, match="scale and replaces it"):
        tensorlift.load(module)
    assert module.positions[0].scale == 1


def test_explain_says_why_the_default_limit_applies(monkeypatch, capsys):
    module = Decoder()
    module.config = LlamaConfig(max_position_embeddings=200_000)
    monkeypatch.setattr(explain, "load_either", lambda *options: tensorlift.load(module))
    explain.explain("")
    note = capsys.readouterr().out
    assert "131,072 tokens, not the 200,000 of the model's config" in note and "--context 200000" in note


def test_a_build_takes_no_more_threads_than_the_quota(monkeypatch):
    monkeypatch.setattr(system, "default_threads", lambda: 1)
    own, seen = torch.get_num_threads(), set()
    module = Decoder(Computed(lambda t: seen.add(torch.get_num_threads()) or angles(t)))
    torch.set_num_threads(3)
    try:
        tensorlift.load(module, threads=4, context=9)
        assert seen == {1} and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(own)


class Tabled(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table
        self.register_buffer("narrow", angles(500).cos().half())

    def forward(self, tokens):
        return self.table(self, tokens)[:tokens]


def growing(size, build=lambda tokens: angles(tokens).cos()):
    table = angles(64).cos()

    def read(_, tokens):
        nonlocal table
        if tokens > table.shape[0]:
            table = build(size(tokens))
        return table

    return read


def cast(module, _):
    module.narrow = module.narrow.float()
    return module.narrow


def memoised(module, _):
    return memoised_table(500)


@functools.cache
def memoised_table(rows):
    return angles(rows).cos()


@pytest.mark.parametrize(
    ("table", "context"),
    [
        (growing(lambda tokens: math.ceil(tokens / 64) * 64), 64),
        (growing(lambda tokens: tokens, lambda n: angles(n).cos() * (2 * n / 64 - 1) ** 1.3), 64),
        (cast, 500),
        (memoised, 500),
    ],
    ids=["rounded up in a closure", "rescaled", "cast", "memoised"],
)
def test_a_table_kept_in_other_ways_loads_and_leaves_the_module_working(table, context):
    tabled = Tabled(table)
    module = Decoder(tabled, tabled)
    model = tensorlift.load(module, context=500)
    assert model.context >= context
    assert_matches_eager(model, module, random_ids(min(model.context, 200)))
