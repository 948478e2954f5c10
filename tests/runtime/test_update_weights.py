"""New weights give the bits of a fresh load, and nothing that the old ones computed is used again."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorlift
from benchmarks.small_models import perturbed
from tensorlift import TensorliftError
from tensorlift.backends.cpu import builder, jit
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tests.decoding.test_scheduler import alone, batch_of, finish, job_of
from tests.support import eager_logits, random_ids, small_model

IDS = random_ids(20)


class Mixed(nn.Module):
    """Tied, fused and derived weights, a state that forgets, and a buffer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(211, 16), nn.Linear(16, 211)
        self.head.weight = self.embed.weight
        self.conv, self.log_scale = nn.Conv1d(16, 16, 3, groups=16), nn.Parameter(torch.randn(16))
        self.register_buffer("shift", torch.arange(16.0))

    def forward(self, ids):
        return self.head(self.conv(F.pad(self.embed(ids).mT, (2, 0))).mT * self.log_scale.exp() + self.shift)


def logits(model):
    return model.sequence().commit(IDS, all_logits=True)


def weights(seed):
    return Mixed(seed).state_dict()


@pytest.fixture(scope="module")
def model():
    return tensorlift.load(Mixed(), threads=2, context=64)


def test_an_update_has_the_bits_of_a_fresh_load_and_compiles_nothing(model, monkeypatch):
    before, fresh = logits(model), logits(tensorlift.load(Mixed(1), context=64))
    for owner, name in (torch.export, "export"), (jit, "object_code"), (jit, "Library"), (builder.Module, "kernel"):
        monkeypatch.setattr(owner, name, None)
    model.update_weights(state := weights(1))
    for tensor in state.values():
        tensor.zero_()  # Training goes on, and the model has a copy.
    assert not np.array_equal(before, fresh)
    np.testing.assert_array_equal(logits(model), fresh)


def test_parameters_alone_in_a_wider_type_will_do(model):
    model.update_weights(weights(2))
    expected = logits(model)
    model.update_weights(weights(3))
    model.update_weights(dict(Mixed(2).double().named_parameters()))
    np.testing.assert_array_equal(logits(model), expected)


def test_whatever_is_from_before_is_refused(model):
    old, stream = model.sequence(), model.stream([1, 2], 8, decode="causal")
    old.commit(random_ids(60))
    empty, rewound = model.sequence(), old.fork()
    model.update_weights(weights(4))
    rewound.rewind(1)  # So far back that it starts from a new state.
    for use in (
        *(lambda x=x: x.commit([1]) for x in (old, old.fork(), empty, rewound)),
        lambda: model.generate([5], sequence=old),
        stream.result,
    ):
        with pytest.raises(TensorliftError, match="from before update_weights"):
            use()
    assert old.token_ids == tuple(random_ids(60))


def test_a_prefix_cache_from_before_is_dropped(model):
    batch, prompt = batch_of(model, 1, 1 << 20), IDS.tolist()
    finish(batch, job_of(model, prompt), reusing := job_of(model, [*prompt, 7]))
    model.update_weights(weights(5))
    finish(batch, later := job_of(model, [*prompt, 8]))
    assert (reusing.reused, later.reused) == (len(prompt), 0)
    assert later.transcript.token_ids == alone(model, [*prompt, 8])


def test_a_draft_model_may_be_updated_in_the_middle_of_a_chat(model):
    larger = tensorlift.Model(copy.copy(model.engine))
    sequence = larger.sequence()
    options = dict(max_tokens=4, decode="draft", draft=model, draft_width=2, sequence=sequence)
    larger.generate([1, 2], **options)
    model.engine.weights_version += 1  # The two share their executable, so only the count may differ.
    assert larger.generate([1, 2, 3], **options).token_ids == larger.generate([1, 2, 3], 4, decode="causal").token_ids


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: Mixed(), "takes a state dict, not Mixed"),
        (lambda state: {k: x for k, x in state.items() if k != "log_scale"}, "lacks log_scale"),
        (lambda state: state | {"other": state["shift"]}, "has other, which the model lacks"),
        (lambda state: {f"_orig_mod.{k}": x for k, x in state.items()}, "Remove the prefix '_orig_mod.'"),
        (lambda state: state | {"head.bias": torch.zeros(210)}, r"shape \[210\], and the model's is \[211\]"),
        (lambda state: state | {"head.bias": torch.zeros(211, dtype=torch.int8)}, "is int8"),
        (lambda state: state | {"head.bias": torch.zeros(211, device="meta")}, "with values"),
        (lambda state: state | {"head.bias": [0.0] * 211}, "must be a tensor"),
        (lambda state: state | {"head.weight": state["head.weight"] + 1}, "compiled with them tied"),
        (lambda state: state | {"shift": state["shift"] + 1}, "buffer shift has changed"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(model, spoil, message):
    before, sequence = logits(model), model.sequence()
    sequence.commit(IDS[:-1])
    with pytest.raises(TensorliftError, match=message):
        model.update_weights(spoil(weights(6)))
    np.testing.assert_array_equal(sequence.commit(IDS[-1:]), before[-1])


def test_an_interrupted_swap_runs_nothing_until_the_next_update(model, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(model.engine.executable, "replace_stored", None)
        model.update_weights(weights(7))
    with pytest.raises(TensorliftError, match="was interrupted"):
        logits(model)
    model.update_weights(weights(7))
    assert relative_rms_error(logits(model), eager_logits(Mixed(7), IDS)) <= FLOAT32_LIMIT


@pytest.mark.parametrize(("model_type", "kind"), [("llama", "auto"), ("qwen3_moe", "int4")])
def test_a_cached_checkpoint_takes_a_trainers_float32_weights(model_type, kind, tmp_path):
    module = small_model(model_type, num_hidden_layers=1)
    copy.deepcopy(module).bfloat16().save_pretrained(tmp_path / "old")
    copy.deepcopy(perturbed(module)).bfloat16().save_pretrained(tmp_path / "new")
    fresh = logits(tensorlift.load(tmp_path / "new", kind))
    before, model = (tensorlift.load(tmp_path / "old", kind) for _ in range(2))
    model.update_weights(module.state_dict())
    np.testing.assert_array_equal(logits(model), fresh)
    assert not np.array_equal(logits(before), fresh)
    np.testing.assert_array_equal(logits(tensorlift.load(tmp_path / "old", kind)), logits(before))


def test_a_nan_is_not_quantised():
    model, state = tensorlift.load(Mixed(), "int8", context=64), weights(1)
    before = logits(model)
    state["head.weight"][3, 3] = torch.nan
    with pytest.raises(TensorliftError, match="holds a NaN"):
        model.update_weights(state)
    np.testing.assert_array_equal(logits(model), before)


def test_an_update_on_a_gpu():
    pytest.importorskip("triton")
    model, fresh = (tensorlift.load(Mixed(seed), device="cuda", context=64) for seed in (0, 1))
    model.sequence().commit(IDS[:2])
    model.update_weights(weights(1))
    np.testing.assert_array_equal(model.sequence().commit(IDS[:2]), fresh.sequence().commit(IDS[:2]))


def test_an_update_reaches_what_a_recurrence_reads():
    class Recurrent(nn.Module):
        def __init__(self, seed):
            super().__init__()
            torch.manual_seed(seed)
            self.embed, self.cell = nn.Embedding(211, 8), nn.GRU(8, 8, batch_first=True)
            self.start, self.scale = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(()))

        def forward(self, ids):
            return self.scale * self.cell(self.embed(ids), self.start)[0]

    model = tensorlift.load(Recurrent(0), context=64)
    model.update_weights(Recurrent(1).state_dict())
    assert relative_rms_error(logits(model), eager_logits(Recurrent(1), IDS)) <= FLOAT32_LIMIT
