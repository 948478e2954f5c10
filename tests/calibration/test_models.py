"""Calibration of whole models."""

import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import tensorlift
from benchmarks import small_models
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.cpu.targets import select_target
from tensorlift.calibration import rounding, sensitivity, stages
from tensorlift.calibration.network import Network
from tensorlift.compiler import cache
from tensorlift.compiler.build import _trace
from tensorlift.compiler.generate import plan_weights
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import map_trace, read_trace
from tensorlift.errors import BadValueError
from tensorlift.frontend.parameters import parameter_reader
from tensorlift.reference.contract import FLOAT32_LIMIT, kl_divergences, relative_rms_error
from tensorlift.specs import LinearSpec
from tensorlift.weights.store import MATRICES
from tests.support import eager_logits, random_ids, small_model
from tests.test_architectures import TYPES

IDS = random_ids(200)
WIDE = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, head_dim=32, tie_word_embeddings=True)


def divergence(model, module):
    return kl_divergences(model.sequence().commit(IDS, all_logits=True), eager_logits(module, IDS)).mean()


def network_of(module, folder):
    _trace(module, Settings(CpuBackend(select_target()), context=64), folder, has_weights=True)
    trace = read_trace(map_trace(folder))
    planned = plan_weights(trace, parameter_reader(module, module.get_parameter, finite=False), "auto")
    return Network(trace, folder, planned.statics)


def positions(network, kind):
    return {position for position, spec in network.specs.items() if isinstance(spec, kind)}


@pytest.mark.parametrize(
    "model_type", ["gpt_oss", "qwen3_5_text", "mamba", "gemma2", "bloom", "gpt2", "cohere", "deepseek_v3", "roberta"]
)
@torch.no_grad()
def test_the_network_gives_eagers_logits_and_every_matrix_a_gradient(model_type, tmp_path):
    module = small_models.small_model(model_type, **TYPES[model_type][1])
    network, ids = network_of(module, tmp_path), 3 + random_ids(60, 200).reshape(2, 30)
    values = network.inputs(ids)
    for position in network.specs:
        network.run(position, [values], 30)
        network.forget(position, [values])
    (logits,) = values.values()
    for ours, text in zip(logits.reshape(2, 30, -1).numpy(), ids, strict=True):
        assert relative_rms_error(ours, eager_logits(module, text)) <= FLOAT32_LIMIT
    found = sensitivity.measure(network, [ids], positions(network, LinearSpec), tmp_path, lambda: None)
    assert found and all(0 < x.effect(64) < np.inf for x in found.values())


@torch.no_grad()
def test_sensitivities_foretell_the_divergence_that_noise_causes(tmp_path):
    module = small_model()
    network, ids = network_of(module, tmp_path), random_ids(512).reshape(8, 64)
    exact = module(torch.from_numpy(ids)).logits.flatten(0, 1).numpy()
    torch.manual_seed(0)
    for position, found in sensitivity.measure(network, [ids], positions(network, LinearSpec), tmp_path, list).items():
        name = network.specs[position].weight.name.removeprefix("model.").removesuffix(".weight")
        with module.get_submodule(name).register_forward_hook(with_noisy_weights):
            noisy = module(torch.from_numpy(ids)).logits.flatten(0, 1).numpy()
        assert kl_divergences(noisy, exact).sum() == pytest.approx(0.02**2 * float(found.by_column.sum()), rel=0.35)


def with_noisy_weights(layer, inputs, y):
    """As if each token met noise of its own, which is what the measure assumes."""
    sizes = layer.weight.square().mean(1).sqrt() * inputs[0].norm(dim=-1, keepdim=True)
    return y + 0.02 * sizes * torch.randn_like(y)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    (module := small_model(**WIDE)).save_pretrained(folder := tmp_path_factory.mktemp("model"))
    reports = []
    model = tensorlift.load(folder, "int4", threads=1, calibrate=True, progress=lambda *x: reports.append(x))
    return folder, module, model, reports


def test_it_is_closer_than_plain_int4_in_fewer_bytes(checkpoint):
    folder, module, model, _ = checkpoint
    plain = tensorlift.load(folder, "int4", threads=1)
    wider = tensorlift.load(folder, "int4", threads=1, calibrate=True, bits=5)
    assert model.engine.weight_bytes < wider.engine.weight_bytes <= plain.engine.weight_bytes * 1.02
    assert divergence(wider, module) < min(divergence(model, module), 0.8 * divergence(plain, module))


def test_progress_rises_to_its_total(checkpoint):
    done = [done / total for stage, done, total in checkpoint[-1] if stage == "Calibrating"]
    assert done == sorted(done) and (done[0], done[-1]) == (0, 1) and max(np.diff(done)) < 0.15


def test_it_is_repeatable(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORLIFT_CACHE", str(tmp_path))
    tensorlift.load(checkpoint[0], "int4", threads=1, calibrate=True)
    (again,) = tmp_path.glob(f"*/{MATRICES}")
    assert again.read_bytes() == checkpoint[2].engine.executable.stored["matrices"].tobytes()
    assert not any(path.is_dir() for path in again.parent.iterdir())


def test_it_is_cached_for_any_context_and_needs_no_torch_then(checkpoint, monkeypatch):
    folder, _, model, _ = checkpoint
    monkeypatch.setattr(stages, "calibrate", None)
    for again in tensorlift.load(folder, "int4", calibrate=True, context=300), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(again.sequence().commit(IDS), model.sequence().commit(IDS))
    assert any(entry.options.get("calibrated") == "yes" for entry in cache.entries())
    code = "import sys, tensorlift; tensorlift.load(sys.argv[1], 'int4', calibrate=True); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, folder], check=True)


@pytest.mark.parametrize(("model_type", "weights"), [("granitemoe", "int4"), ("qwen3_5_moe_text", "int8")])
def test_a_module_with_experts(model_type, weights):
    module = small_models.small_model(model_type, **TYPES[model_type][1])
    plain = tensorlift.load(module, weights, threads=1, context=256)
    model = tensorlift.load(module, weights, threads=1, context=256, calibrate=True)
    assert divergence(model, module) < 3 * divergence(plain, module)


def test_a_matmul_that_adds_anothers_bias_meets_its_own_rows():
    module = small_models.small_model("gpt_neox", num_hidden_layers=1)
    plain, model = (tensorlift.load(module, "int8", threads=1, context=256, calibrate=x) for x in (False, True))
    assert divergence(model, module) < 3 * divergence(plain, module)


def test_no_layers_rows_outlive_it(monkeypatch):
    met, most, original = [], [], rounding.Rounder.__call__

    def watching(self, cubes, inputs, panels):
        met.append(weakref.ref(inputs.batches[0][0].untyped_storage()))
        most.append(sum(rows() is not None for rows in met))
        return original(self, cubes, inputs, panels)

    monkeypatch.setattr(rounding.Rounder, "__call__", watching)
    tensorlift.load(small_model(num_hidden_layers=4), "int4", threads=1, context=64, calibrate=True)
    assert len(met) == 17 and max(most) <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(calibrate=True), "needs weights to be 'int8' or 'int4', not 'auto'"),
        (dict(weights="int4", bits=5), "needs calibrate=True"),
        (dict(weights="int4", calibrate="no"), "must be True or False"),
        (dict(weights="int4", calibrate=True, device="cuda"), "only on the CPU"),
        (dict(weights="int4", calibrate=True, bits="5"), "bits must be a number"),
        (dict(weights="int4", calibrate=True, bits=float("nan")), "bits must be a number"),
        (dict(weights="int4", calibrate=True, bits=3), r"from 4\.\d+ to 8\.\d+ for this model, not 3"),
        (dict(weights="int8", calibrate=True, bits=16), r"from 4\.\d+ to 8\.\d+ for this model, not 16"),
    ],
)
def test_bad_options(checkpoint, options, message):
    with pytest.raises(BadValueError, match=message):
        tensorlift.load(checkpoint[0], **options)


def test_its_weights_cannot_be_updated(checkpoint):
    _, module, model, _ = checkpoint
    with pytest.raises(BadValueError, match="update_weights cannot calibrate"):
        model.update_weights(module.state_dict())
