"""Loops over experts, in the spellings that people write, become ExpertLinear specs or say why not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from tensorlift import RefusedError, reference
from tensorlift.frontend.branches import lower_longest
from tensorlift.frontend.graph import ancestors
from tensorlift.frontend.integers import counted_length
from tensorlift.frontend.lift import lift_model
from tensorlift.specs import Symbol
from tests.support import assert_matches_eager, checked_lift, eager_logits, randn, random_ids, titled

E, K, H = 3, 2, 8


class Mixture(nn.Module):
    def __init__(self, spelling):
        super().__init__()
        torch.manual_seed(0)
        self.spelling, self.calls = spelling, 0
        self.embed, self.router = nn.Embedding(211, H), nn.Linear(H, E, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(H, 5), nn.Tanh(), nn.Linear(5, H)) for _ in range(E))
        self.up, self.down = nn.Parameter(torch.randn(E, 10, H)), nn.Parameter(torch.randn(E, 5, H))
        self.wider = nn.Sequential(nn.Linear(H, 7), nn.Linear(7, H))

    def cube(self, x, e):
        gate, up = F.linear(x, self.up[e]).chunk(2, -1)
        return (F.silu(gate) * up) @ self.down[e]

    def mix(self, x):
        weights, ids = self.router(x).softmax(-1).topk(K)
        return self.spelling(self, x, ids, weights)

    def forward(self, tokens):
        return self.mix(self.embed(tokens)[0])[None]


def where_and_index_add(m, x, ids, weights):
    y = torch.zeros_like(x)
    for e in range(E):
        token, slot = torch.where(ids == e)
        if len(token) == 0:
            continue
        y = y.index_add(0, token, m.cube(x[token], e) * weights[token, slot, None])
    return y


def masks_and_add_at(m, x, ids, weights):
    y = x.clone()
    for mask, expert in zip((ids[..., None] == torch.arange(E)).permute(2, 0, 1), m.experts, strict=True):
        token, slot = torch.where(mask)
        y[token] += weights[token, slot, None] * expert(x[token])
    return y


def hits_of_one_hot(m, x, ids, weights):
    y, masks = torch.zeros_like(x), F.one_hot(ids, E + 1).permute(2, 1, 0)
    for e in torch.greater(masks.sum((-1, -2)), 0).nonzero():
        slot, token = torch.where(masks[e].squeeze(0))
        y.index_add_(0, token, m.experts[e](x[None, token].reshape(-1, H)) * weights[token, slot, None])
    return y


def mask_over_tokens(m, x, ids, weights):
    y = torch.zeros_like(x)
    for e, expert in enumerate(m.experts):
        mask = (ids == e).any(-1)
        if mask.any():
            y[mask] += expert(x[mask]) * weights[ids == e].unsqueeze(1)
    return y


def mask_over_a_batch(m, x, ids, weights):
    y, gates = torch.zeros_like(x[None]), x.new_zeros(x.shape[0], E).scatter(1, ids, weights)
    for e in range(E):
        mask = (ids[None] == e).any(-1)
        flat = mask.view(-1)
        if flat.any():
            normed = F.layer_norm(x[flat], (H,), m.up[e, 0], m.up[e, 1])
            y[mask] += torch.einsum("td,hd->th", normed, m.up[e, :5]).matmul(m.down[e]) * gates[flat, e].unsqueeze(1)
    return y[0]


def mask_for_each_slot(m, x, ids, weights):
    y = torch.zeros_like(x)
    for slot in range(K):
        for e in reversed(range(E)):
            mask = ids[:, slot] == e
            if mask.sum() > 0:
                y[mask] += weights[mask, slot : slot + 1] * m.cube(x[mask], e)
    return y


def repeated_rows(m, x, ids, weights):
    x, flat = x.repeat_interleave(K, 0), ids.view(-1)
    y = torch.empty_like(x)
    for e, expert in enumerate(m.experts):
        y[flat == e] = expert(x[flat == e])
    return (y.view(-1, K, H) * weights[..., None]).sum(1)


def argmax_and_unique(m, x, ids, weights):
    y, best = x.clone(), m.router(x).argmax(-1)
    for e in best.unique():
        rows = (best == e).nonzero().squeeze(-1)
        y[rows] = m.experts[e.item()](x.index_select(0, rows))
    return y


def counts_as_a_test(m, x, ids, weights):
    y, counts = torch.zeros_like(x), torch.bincount(ids.flatten(), minlength=E).tolist()
    for e in range(E):
        if counts[e] == 0:
            continue
        token, slot = torch.where(ids == e)
        y[token] += m.experts[e](x[token]) * weights[token, slot, None]
    return y


def sorted_and_cut(m, x, ids, weights):
    y, order = torch.zeros_like(x), ids.view(-1).argsort()
    ends, tokens = ids.view(-1).bincount().cpu().numpy().cumsum(0), order // K
    for e, end in enumerate(ends):
        start = 0 if e == 0 else ends[e - 1]
        if start == end:
            continue
        own = tokens[start:end]
        out = m.experts[e](x[own])
        out.mul_(weights.view(-1, 1)[order[start:end]])
        y.scatter_reduce_(0, own.view(-1, 1).repeat(1, H), out, reduce="sum")
    return y


def sorted_and_collected(m, x, ids, weights):
    counts = ids.new_zeros((ids.shape[0], E)).scatter_(1, ids, 1).sum(0).cpu().numpy()
    order = ids.view(-1).argsort()
    rows, start = x[order // K], 0
    outputs = []
    for e, count in enumerate(counts):
        end = start + count
        if count == 0:
            continue
        outputs.append(m.experts[e](rows[start:end]))
        start = end
    joined = torch.cat(outputs, dim=0) if len(outputs) else rows.new_empty(0)
    y = torch.empty_like(joined)
    y[order] = joined
    return y.view(*ids.shape, -1).mul_(weights.unsqueeze(-1)).sum(1)


def sorted_and_filled(m, x, ids, weights):
    flat, order = ids.flatten().sort()
    bounds = F.pad(torch.bincount(flat, minlength=E).cumsum(0), (1, 0))
    rows = x.repeat_interleave(K, 0)[order]
    out = torch.zeros_like(rows)
    for e in range(E):
        out[bounds[e] : bounds[e + 1]] = m.cube(rows[bounds[e] : bounds[e + 1]], e)
    return (out[order.argsort()].view(-1, K, H) * weights[..., None]).sum(1)


def sorted_and_split(m, x, ids, weights):
    order, counts = ids.flatten().argsort(), F.one_hot(ids, E).sum((0, 1)).tolist()
    tokens = order.div(K, rounding_mode="trunc")
    results = torch.cat([m.cube(rows, e) for e, rows in enumerate(x[tokens].split(counts))])
    return x.index_add(0, tokens, results * weights.flatten()[order][:, None])


def weighted_densely(m, x, ids, weights):
    gates = x.new_zeros(x.shape[0], E).scatter(1, ids, weights)
    return sum(gates[:, e, None] * expert(x) for e, expert in enumerate(m.experts))


def stacked_and_weighted(m, x, ids, weights):
    gates = (F.one_hot(ids, E) * weights[..., None]).sum(1)
    return (gates[:, None] @ torch.stack([expert(x) for expert in m.experts], 1))[:, 0]


def stacked_and_gathered(m, x, ids, weights):
    results = torch.einsum("teh,ehd->ted", torch.einsum("td,ehd->teh", x, m.up)[..., :5].relu(), m.down)
    return (results.gather(1, ids[..., None].expand(-1, -1, H)) * weights[..., None]).sum(1)


def scaled_before_a_bmm(m, x, ids, weights):
    gates = torch.full_like(m.router(x), -torch.inf).scatter(1, ids, weights).sigmoid()
    rows = (x.repeat(E, 1) * gates.T.reshape(-1, 1)).view(E, -1, H)
    gate, up = torch.bmm(rows, m.up.mT).chunk(2, -1)
    return torch.bmm(F.silu(gate) * up, m.down).sum(0)


def repeating_ids_and_some_experts(m, x, ids, weights):
    ids = torch.cat([ids, m.router(x).argmin(-1, keepdim=True), ids[:, :1]], -1)
    return sum((ids == e).sum(-1, keepdim=True) * m.experts[e](x) for e in (1, 2))


SPELLINGS = [
    where_and_index_add,
    masks_and_add_at,
    hits_of_one_hot,
    mask_over_tokens,
    mask_over_a_batch,
    mask_for_each_slot,
    repeated_rows,
    argmax_and_unique,
    counts_as_a_test,
    sorted_and_cut,
    sorted_and_collected,
    sorted_and_filled,
    sorted_and_split,
    weighted_densely,
    stacked_and_weighted,
    stacked_and_gathered,
    scaled_before_a_bmm,
    repeating_ids_and_some_experts,
]


def checked_program(module):
    """With a single token, some experts are skipped in PyTorch."""
    program, constants, _ = lift_model(module, 64)
    given = {Symbol(name): x.detach().numpy() for name, x in module.named_parameters()}
    for ids in random_ids(1), random_ids(40):
        given |= {symbol: x.at(len(ids)) for symbol, x in constants.items()} | {program.inputs[0]: ids[None]}
        (actual,) = reference.evaluate(program, given, len(ids))
        np.testing.assert_allclose(actual[0], eager_logits(module, ids), atol=2e-5, rtol=1e-5)
    return program


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_the_chosen_experts_run(spelling):
    program = checked_program(Mixture(spelling))
    assert len(titled(program, "Linear")) == 1 and not program.refusals
    products = titled(program, "ExpertLinear")
    assert len(products) == (2 * K if spelling is mask_for_each_slot else 2)
    slots = {mask_for_each_slot: 1, argmax_and_unique: 1, repeating_ids_and_some_experts: 4}.get(spelling, K)
    assert {np.prod(tensorlift.specs.shape_at(program.shape(x.ids), 1)) for x in products} == {slots}


def test_a_loop_runs_natively():
    module = Mixture(masks_and_add_at)
    assert_matches_eager(tensorlift.load(module), module, random_ids(70))


def test_all_that_is_added_to_rows_is_written_back():
    def spelling(m, x, ids, weights):
        y, mask = x.clone(), ids[:, 0] == 1
        y[mask] = y[mask] + 1 + x[mask]
        return y

    checked_program(Mixture(spelling))


def test_rows_pass_for_tensors_and_lend_their_type():
    def spelling(m, x, ids, weights):
        y = torch.zeros_like(x)
        for e in range(E):
            token, slot = torch.where(ids == e)
            rows, gates = x[token], weights[token, slot, None]
            rows = rows * m.up[e, 0].type_as(rows) if isinstance(rows, torch.Tensor) else rows
            y.index_add_(0, token, m.cube(rows, e) * (gates if torch.is_tensor(gates) else 1))
        return y

    assert len(titled(checked_program(Mixture(spelling)), "ExpertLinear")) == 2


def test_a_loop_is_lifted_with_a_fixed_number_of_rows():
    module = Mixture(where_and_index_add)
    module.forward = module.mix
    assert len(titled(checked_lift(module, randn(6, H)), "ExpertLinear")) == 2


def unlike_experts(m, x, ids, weights):
    return sum((ids == e).any(-1, keepdim=True) * expert(x) for e, expert in enumerate([*m.experts[:2], m.wider]))


def bias_after_the_scale(m, x, ids, weights):
    gates = x.new_zeros(x.shape[0], E).scatter(1, ids, weights)
    return (torch.bmm(x * gates.T[..., None], m.up.mT) + 1).tanh().sum(0)


def over_a_threshold(m, x, ids, weights):
    mask = weights[:, 0] > 0.5
    return x.index_put((torch.where(mask)[0],), m.wider(x[mask]))


@pytest.mark.parametrize(
    ("spelling", "reason"),
    [(unlike_experts, "not all alike"), (bias_after_the_scale, "not provably"), (over_a_threshold, "not provably")],
)
def test_experts_that_run_on_every_token_say_so(spelling, reason):
    refusals = checked_program(Mixture(spelling)).refusals
    assert refusals and all("run on every token" in x.reason and reason in x.reason for x in refusals)
    assert all(x.location.startswith("test_expert_loops.py:") for x in refusals)


LOOP = """
def spelling(m, x, ids, weights):
    y, scale, used = torch.zeros_like(x), 1, []
    for e in {experts}:
        token, slot = torch.where(ids == e)
        if {test}:
            {skip}
        {also}
        y = y.index_add(0, token, {rows})
    return y * scale * len(used) + y
"""
HARMLESS = dict(experts="range(3)", test="not len(token)", skip="continue", also="pass", rows="m.cube(x[token], e)")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (dict(skip="break"), "do not go on at the same place"),
        (dict(skip="y = y * 2; continue"), "do not go on at the same place"),
        (dict(test="len(token) < 2"), "`y` may change"),
        (dict(test="not (ids[:, 0] == e).any()"), "`y` may change"),
        (dict(test="not (ids == 0).any()"), "`y` may change"),
        (dict(also="y = y + 1"), "`y` may change"),
        (dict(also="x.mul_(2)"), "written in place may change"),
        (dict(also="scale += 1"), "`scale` may change"),
        (dict(also="used.append(e)"), "changes a list"),
        (dict(also="m.calls += 1"), "changes a list, a dict or an attribute"),
        (dict(experts="[e for _, e in enumerate(ids.unique())]"), "plain `for`"),
        (dict(rows="x[token].cumsum(0)"), "`cumsum` is not supported here"),
        (dict(rows="x[token] - x[token].mean(0)"), "`mean` is not supported here"),
        (dict(rows="x[token] / len(token)"), "not supported here"),
        (dict(rows="x[token][:4]"), "not supported here"),
        (dict(rows="x[torch.where(ids == 2 - e)[0]]"), "not provably the same"),
        (dict(test="False", also="y[torch.where(ids >= e)[0]] += 1"), "may repeat"),
    ],
)
def test_a_loop_that_may_differ_is_refused(change, reason):
    namespace = {"torch": torch}
    exec(compile(LOOP.format(**HARMLESS | change), "loop.py", "exec"), namespace)
    with pytest.raises(RefusedError, match=reason) as raised:
        lift_model(Mixture(namespace["spelling"]), 64)
    assert raised.value.refusals[-1].location.startswith("loop.py:") and "len" not in namespace


def test_counts_of_other_ids_are_refused():
    def spelling(m, x, ids, weights):
        order, counts = ids.flatten().argsort(), torch.bincount(ids[:, 0], minlength=E)
        return x.index_add(0, (order // K)[: counts[0]], x[order // K][: counts[0]])

    with pytest.raises(RefusedError, match="not provably the sorted ids' counts"):
        lift_model(Mixture(spelling), 64)


def test_products_within_a_token():
    def spelling(m, x, ids, weights):
        blocks = torch.baddbmm(m.down[:2, :1, :3], x.view(-1, 2, 4).transpose(0, 1), m.up[:2, :4, :3]).transpose(0, 1)
        return torch.cat([(blocks @ blocks.mT).flatten(1), (m.up[0] @ x.T).T], -1)

    module = Mixture(spelling)
    model = tensorlift.load(module)
    assert len(titled(model.program, "ExpertLinear")) == 1
    assert_matches_eager(model, module, random_ids(40))


def test_positions_that_skip_padding_must_fit_their_table():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.places = nn.Embedding(211, H), nn.Embedding(30, H)

        def forward(self, ids):
            mask = ids.ne(1).int()
            return self.embed(ids) + self.places((mask.cumsum(1).type_as(mask) * mask).long() + 1)

    module = Padded()
    lowered, limit = lower_longest(module, 64)
    assert counted_length(ancestors(lowered.outputs), limit).tokens == 28
    assert_matches_eager(tensorlift.load(module, context=28), module, random_ids(28, vocabulary=4))
