"""A recurrence in chunks is found by what it computes, and a loop over blocks by what their size does not change."""

import builtins
import functools
import inspect
import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from tensorlift import RefusedError
from tensorlift.frontend.holding.recurrences.interception import intercepting
from tensorlift.frontend.lift import lift_model
from tensorlift.frontend.trace import trace
from tests.frontend import chunked_code
from tests.frontend.chunked_code import CHUNK, HEADS, WIDTH, Mixed, chunk_of, in_chunks
from tests.support import assert_matches_eager, checked_lift, randn, random_ids, titled


def mixers(program):
    return [spec.title for spec in program.specs if spec.title in ("GatedDelta", "Scan")]


def state_space(x, dt, a_log, b, c, skip, bias, limits):
    dt = F.softplus(dt + bias).clamp(*limits)[..., None]
    return in_chunks(c, b, x * dt, -a_log.exp()[:, None] * dt)[0] + skip[:, None] * x


def lightning(q, k, v, slopes):
    return in_chunks(q, k, v, -slopes[:, None].expand(*v.shape[:3], 1))[0]


def all_pairs(q, k, v, forget):
    total = F.logsigmoid(forget).cumsum(1).mT[..., None]
    weights = torch.einsum("bthk,bshk->bhts", q, k) * (total - total.mT).tril().exp().tril()
    return torch.einsum("bhts,bshv->bthv", weights, v), weights


def heads_first_delta(model, q, k, v, gate, g, beta):
    return chunked_code.shuffled_delta(beta.mT, v.transpose(1, 2), -g.mT, k.transpose(1, 2), question=q.transpose(1, 2))


MIXES = {
    "delta": heads_first_delta,
    "state_space": lambda m, q, k, v, gate, g, beta: state_space(
        v, g + 1, m.per_head[0], k[:, :, :2], q[:, :, :2], m.per_head[1], m.per_head[2], (0.05, 1.5)
    ),
    "kda": lambda m, q, k, v, gate, g, beta: in_chunks(q, k, v, gate, beta)[0],
    "gated_linear": lambda m, q, k, v, gate, g, beta: in_chunks(q, k, v, gate, state=m.state)[0],
    "lightning": lambda m, q, k, v, gate, g, beta: lightning(q, k, v, m.per_head[0]),
    "all_pairs": lambda m, q, k, v, gate, g, beta: all_pairs(q, k, v, 3 + g)[0],
}


@pytest.mark.parametrize("kind", MIXES)
def test_a_chunked_recurrence_runs(kind):
    model = tensorlift.load(module := Mixed(MIXES[kind]), context=4096)
    assert mixers(model.program) == ["GatedDelta" if kind == "delta" else "Scan"] and model.context == 4096
    assert_matches_eager(model, module, random_ids(70))


def test_a_method_is_held_and_keeps_the_type_of_its_result():
    class Layer(Mixed):
        def rule(self, q, k, v, gate):
            return self.scale * in_chunks(q.float(), k.float(), v.float(), gate.float())[0]

    module = Layer(lambda m, q, k, v, gate, g, beta: m.rule(q, k, v, gate))
    module.scale = 0.7
    traced = trace(module.bfloat16(), [torch.zeros(1, 7, dtype=torch.int64)], token_axis=1)
    ((output,),) = traced.graph.output_node().args
    assert traced.has_token_axis and output.meta["val"].dtype == torch.float32


def test_lift_holds_a_delta_rule_for_a_whole_batch():
    q, k, v = 0.3 * randn(3, 2, 9, HEADS, WIDTH)
    g, beta = randn(2, 2, 9, HEADS, seed=1).sigmoid()
    program = checked_lift(lambda *x: in_chunks(*x)[0], q, k, v, -g[..., None], beta)
    assert mixers(program) == ["GatedDelta"]


def delta_but(change):
    def rule(q, k, v, g, beta):
        return in_chunks(*change(q, k, v, g[..., None], beta))[0]

    return Mixed(lambda m, q, k, v, gate, g, beta: rule(q, k, v, g, beta))


def chunked_and(fault, position=-1):
    """The fault lies inside the loop, so that no inner function is a recurrence."""

    def rule(q, k, v, g):
        state, outputs = v.new_zeros(1, v.shape[2], WIDTH, WIDTH), []
        for number in range((v.shape[1] + CHUNK - 1) // CHUNK):
            queries, keys, values, logs = (chunk_of(x, number * CHUNK) for x in (q, k, v, g[..., None]))
            total = (logs.clamp(min=-5) if fault == "steep" else logs).cumsum(2)
            weights = (queries @ keys.mT) * (total - total.mT).tril().exp().tril()
            state = state * (number * CHUNK != position)
            outputs.append(queries * total.exp() @ state + (weights.tanh() if fault == "tanh" else weights) @ values)
            state = state * total[:, :, -1:].exp() + (keys * (total[:, :, -1:] - total).exp()).mT @ values
            state = state.clamp(-1000, 1000) if fault == "bounded" else state
        return torch.cat(outputs, 2).transpose(1, 2)

    return Mixed(lambda m, q, k, v, gate, g, beta: rule(q, k, v, g))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (chunked_and("steep"), "differs from one on steeply decaying inputs"),
        (chunked_and("bounded"), "differs from one on large inputs"),
        (chunked_and("forgets", position=2048), "differs from one on long inputs"),
        (chunked_and("tanh"), "none of the recurrences that are known"),
    ],
    ids=["steep", "bounded", "forgets", "tanh"],
)
def test_a_near_miss_is_refused_at_its_own_line(module, reason):
    line = chunked_and.__code__.co_firstlineno + 3
    with pytest.raises(RefusedError, match=rf"test_chunked\.py:{line}.*{reason}.*plain loop over the tokens"):
        lift_model(module, 128)


def test_code_that_names_a_length_past_the_probes_runs_only_as_far_as_they_went():
    program, _, shortened_by = lift_model(chunked_and("forgets", position=3200), 4096)
    assert program.context == 2100 and "test_chunked.py" in shortened_by.location


def test_a_limit_that_only_long_keys_reach_is_kept():
    def rule(q, k, v, g, beta):
        return in_chunks(q, k.clamp(-0.95, 0.95), v, g[..., None], beta)[0]

    module = Mixed(lambda m, q, k, v, gate, g, beta: rule(q, 3 * k, v, g, beta / 9))
    assert_matches_eager(tensorlift.load(module, context=128), module, random_ids(12))


def test_what_surrounds_a_recurrence_is_traced_as_it_stands():
    module = delta_but(lambda q, k, v, g, beta: (q, k, v.tanh(), g.clamp(min=-0.5), beta))
    assert_matches_eager(tensorlift.load(module, context=128), module, random_ids(40))


def test_a_final_state_cannot_be_read():
    def mix(model, q, k, v, gate, g, beta):
        y, state = in_chunks(q, k, v, gate)
        return y + state.sum(-1)

    with pytest.raises(RefusedError, match="what its last token left"):
        lift_model(Mixed(mix), 128)


def test_a_function_that_keeps_a_result_elsewhere_is_not_held():
    kept = {}

    def rule(q, k, v, gate):
        y = in_chunks(q, k, v, gate)[0]
        kept["doubled"] = 2 * v
        return y

    module = Mixed(lambda m, q, k, v, gate, g, beta: rule(q, k, v, gate) + kept["doubled"])
    assert_matches_eager(tensorlift.load(module, context=128), module, random_ids(40))


class Blockwise(nn.Module):
    """A decaying sum of squares, which is none of the known recurrences."""

    def __init__(self, block, forgets_at=None):
        super().__init__()
        self.block, self.forgets_at, self.project = block, forgets_at, nn.Linear(8, 8)
        distances = torch.arange(block)[:, None] - torch.arange(block)
        self.weights = nn.Buffer((0.9**distances).tril())

    def forward(self, x):
        tokens, size = x.shape[1], self.block
        x, last, outputs = self.project(x), x.new_zeros(1, 1, 8), []
        for number in range((tokens + size - 1) // size):
            start = number * size
            end = min(start + size, tokens)
            weights = self.weights[: end - start, : end - start]
            last = last if self.forgets_at is None else last * (number != self.forgets_at)
            y = weights @ x[:, start:end].square() + 0.9 * weights[:, :1] * last
            outputs.append(y)
            last = y[:, -1:]
        return torch.cat(outputs, 1)


def blockwise(**options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(211, 8), Blockwise(5, **options), Blockwise(12))


def test_a_loop_over_blocks_is_read_with_blocks_of_one():
    model = tensorlift.load(module := blockwise(), context=128)
    assert len(titled(model.program, "Scan")) == 2 and module[1].block == 5
    assert_matches_eager(model, module, random_ids(40))


def test_a_block_size_that_matters_is_not_changed():
    with pytest.raises(RefusedError, match=r"test_chunked\.py"):
        lift_model(blockwise(forgets_at=500), 4096)


def test_blocks_that_may_change_past_the_probes_run_only_as_far_as_they_went():
    assert lift_model(blockwise(forgets_at=3000), 4096).program.context == 2100


def target(a, /, b, *more, c=3, **rest):
    return a, b, more, c, rest


@pytest.fixture
def late_module(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("def target(a, b):\n    return a, b, (), 3, {}\n", encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("late_module", None)


def by_import(*args):
    from late_module import target as imported

    return imported(*args)


def by_import_of_a_loaded_module(*args):
    import tests.frontend.test_chunked

    return tests.frontend.test_chunked.target(*args)


def by_attribute(*args):
    return NAMESPACE.target(*args)


def by_name(*args):
    return getattr(NAMESPACE, NAMESPACE.choice)(*args)


NAMESPACE = types.ModuleType("namespace")
NAMESPACE.target, NAMESPACE.other, NAMESPACE.choice = target, target, "other"
ROUTES = {
    "global": lambda *args: target(*args),
    "attribute": by_attribute,
    "getattr": by_name,
    "import": by_import,
    "loaded_import": by_import_of_a_loaded_module,
    "partial": functools.partial(target, c=3),
    "wrapper": functools.lru_cache(0)(target),
    "table": lambda *args, table={"f": [target]}: table["f"][0](*args),
}


@pytest.mark.usefixtures("late_module")
@pytest.mark.parametrize("route", ROUTES)
def test_a_function_is_intercepted_by_any_route_and_put_back(route):
    seen, code, signature, plain_import = [], target.__code__, inspect.signature(target), builtins.__import__

    def handler(function, args, kwargs):
        seen.append(args)
        return function(*args, **kwargs)

    with intercepting(ROUTES[route], lambda function: handler if function.__name__ == "target" else None):
        assert ROUTES[route](1, 2) == (1, 2, (), 3, {}) and seen == [(1, 2)]
        assert target(1, 2, 4, c=5, a=6) == (1, 2, (4,), 5, {"a": 6}) and inspect.signature(target) == signature
    assert target.__code__ is code and builtins.__import__ is plain_import
