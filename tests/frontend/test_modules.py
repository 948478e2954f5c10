"""What a handwritten module may return, read and call."""

from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import tensorlift
from tensorlift import RefusedError, ops
from tensorlift.frontend.language_model import Logits, lift_language_model
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.specs import LayoutSpec
from tests.support import assert_matches_eager, eager_logits, randn, random_ids, small_model, titled


class Module(nn.Module):
    def __init__(self, body=lambda m, x: x, result=lambda logits, x: logits):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.result, self.embed, self.head = body, result, nn.Embedding(211, 16), nn.Linear(16, 211)
        self.weight, self.taps = nn.Parameter(torch.randn(16)), nn.Parameter(torch.randn(16, 3))
        self.register_buffer("flag", torch.tensor(True))
        self.register_buffer("sizes", torch.tensor([3, 0, 5]))

    def forward(self, ids):
        x = self.body(self, self.embed(ids))
        return self.result(self.head(x), x)


@dataclass
class Output:
    loss: torch.Tensor
    scores: torch.Tensor


@pytest.mark.parametrize(
    "result",
    [
        lambda y, x: (y, None),
        lambda y, x: [x.mean(), y],
        lambda y, x: (x, y, (x[:, -1], x[:, -1])),
        lambda y, x: {"next": 2 * y, "logits": y},
        lambda y, x: {"out": y, "hidden": x},
        lambda y, x: Output(x.mean(), y),
        lambda y, x: namedtuple("Named", "next logits")(2 * y, y),
    ],
)
def test_the_logits_are_found_in_a_result(result):
    ids = torch.tensor([[1, 2, 3]])
    assert torch.equal(Logits(Module(result=result))(ids), Module()(ids))


def test_what_is_beside_the_logits_is_not_compiled():
    module = Module(result=lambda y, x: Output(x.sort(1).values.mean(), y))
    assert_matches_eager(tensorlift.load(module, context=64), module, random_ids(9))


@pytest.mark.parametrize(
    ("result", "reason"), [(lambda y, x: (y, 2 * y), "2 tensors in it could be"), (lambda y, x: None, "nothing in it")]
)
def test_the_logits_are_never_guessed(result, reason):
    with pytest.raises(RefusedError, match=rf"test_modules.py:\d+ .*{reason}"):
        tensorlift.load(Module(result=result))


def on_constants(m, x):
    x = x.tanh() if m.flag else x.relu()
    x = -x if (m.sizes[1:] > 4).all() or torch.equal(m.sizes, m.sizes.flip(0)) else x
    for _ in range(m.sizes[0]):
        x = x * m.sizes.float().mean().item() + sum(m.sizes.tolist())
    return x.roll(int(m.sizes.max(0).values), -1)


def test_code_may_read_the_values_of_buffers():
    module = Module(on_constants)
    assert_matches_eager(tensorlift.load(module, context=64), module, random_ids(9))


def branch_then(change):
    def body(m, x):
        x = x if m.flag else -x
        change(m)
        return x

    return body


def written_through_a_view(m, x):
    copy = m.sizes.float()
    copy[:1].add_(x[0, 0, 0])
    return x if copy[0] > 3 else -x


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (branch_then(lambda m: m.flag.copy_(torch.tensor(False))), "reads flag and changes it"),
        (branch_then(lambda m: m.flag.data.fill_(False)), "reads flag and changes it"),
        (branch_then(lambda m: setattr(m, "flag", torch.tensor(False))), "reads flag and changes it"),
        (written_through_a_view, "values in a tensor"),
        (lambda m, x: x if torch.rand_like(m.sizes.float())[0] > 0.5 else -x, "values in a tensor"),
        (lambda m, x: x if m.weight[0] > 0 else -x, "values in a tensor"),
    ],
)
def test_a_value_that_may_change_is_no_constant(body, reason):
    with pytest.raises(RefusedError, match=rf"test_modules.py:\d+ .*{reason}"):
        lift_language_model(module := Module(body), 64, has_weights=True)
    assert module.flag


def with_our_ops(m, x):
    x = ops.causal_conv(ops.rms_norm(x, m.weight, offset=1.0).mT, m.taps, m.weight, "silu").mT
    x = ops.swiglu(ops.l2norm(x, heads=2), ops.softmax(x))
    keys, values, gates = x[..., :4].unflatten(-1, (1, 4)), x.unflatten(-1, (2, 8)), x[..., :2].sigmoid()
    y, _ = ops.gated_delta(
        keys.tanh(), keys, values, -gates, gates, output_final_state=True, use_qk_l2norm_in_kernel=True
    )
    return 100 * y.flatten(2)


def test_our_ops_become_their_specs():
    module = Module(with_our_ops)
    model = tensorlift.load(module, context=64)
    titles = {spec.title for spec in model.program.specs if not isinstance(spec, LayoutSpec)}
    assert titles >= {"RmsNorm", "CausalConv", "L2Norm", "Softmax", "SwiGlu", "GatedDelta"}
    assert {line.partition(":")[0] for line in model.program.locations} == {"test_modules.py"}
    assert_matches_eager(model, module, random_ids(40))


def test_received_experts_become_expert_layers():
    def body(m, x):
        chosen = x[0, :, :3].topk(1).indices[:, 0]
        return ops.received_experts(x[0], chosen, m.cubes[0], m.cubes[1], m.cubes[2])[None]

    module = Module(body)
    module.cubes = nn.ParameterList(randn(3, 16, 16, seed=n) for n in range(3))
    model = tensorlift.load(module, context=64)
    assert len(titled(model.program, "ExpertLinear")) == 3
    assert_matches_eager(model, module, random_ids(9))


def test_an_op_that_is_given_a_state_is_refused():
    def body(m, x):
        heads = x[:, :, None]
        return ops.gated_delta(heads, heads, heads, x[..., :1], x[..., :1], initial_state=x.new_ones(1, 1, 16, 16))[0][
            :, :, 0
        ]

    with pytest.raises(RefusedError, match=r"test_modules.py:\d+ .*`initial_state` and `cu_seqlens` must be None"):
        lift_language_model(Module(body), 64, has_weights=False)


def test_long_rope_turns_every_token_as_a_long_pass_does():
    factors = {"short_factor": [1.5] * 11, "long_factor": [4.0] * 11, "original_max_position_embeddings": 32}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    module, ids = small_model(num_hidden_layers=1, max_position_embeddings=64, rope_parameters=rope), random_ids(50)
    model = tensorlift.load(module, long_rope=True)
    assert model.context == 64
    assert_matches_eager(model, module, ids)
    short = model.sequence().commit(ids[:32], all_logits=True)
    assert relative_rms_error(short, eager_logits(module, ids[:32])) > 100 * FLOAT32_LIMIT


def test_long_rope_takes_only_a_table_that_changes_once():
    def scaled(scale):
        return Module(lambda m, x: x * scale(torch.arange(x.shape[1]).max()))

    once = lift_language_model(scaled(lambda last: 1 + (last >= 20)), 64, has_weights=False)
    assert once.program.context == 20 and "long_rope=True" in once.context_note
    growing = lift_language_model(scaled(lambda last: last.clamp(min=19)), 64, has_weights=False, long_rope=True)
    assert growing.program.context == 20 and "long_rope" not in growing.context_note
