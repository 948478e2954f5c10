"""What many tests share: small models, and comparisons with eager PyTorch."""

import numpy as np
import torch

from benchmarks import small_models
from tensorlift import reference
from tensorlift.frontend.language_model import Logits
from tensorlift.frontend.lift import lift_function
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = {
    "vocab_size": 211,
    "hidden_size": 54,
    "intermediate_size": 101,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def small_model(model_type="llama", seed=0, **overrides):
    return small_models.small_model(model_type, seed, **(AWKWARD | overrides))


def random_ids(count, vocabulary=211, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count)


@torch.no_grad()
def eager_logits(module, ids):
    return Logits(module)(torch.as_tensor(ids)[None]).reshape(len(ids), -1).float().numpy()


def logits_in_chunks(model, ids, sizes):
    """Commits chunks of the given sizes, then the rest."""
    sequence = model.sequence()
    return np.vstack(
        [sequence.commit(chunk, all_logits=True) for chunk in np.split(ids, np.cumsum(sizes)) if len(chunk)]
    )


def assert_matches_eager(model, module, ids):
    whole = model.sequence().commit(ids, all_logits=True)
    assert relative_rms_error(whole, eager_logits(module, ids)) <= FLOAT32_LIMIT
    np.testing.assert_array_equal(logits_in_chunks(model, ids, [len(ids) // 3, 2, 1, 1, 1]), whole)


def checked_lift(function, *inputs, tolerance=1e-5):
    """Lifts the function, and checks that the Program's reference computes what eager PyTorch does."""
    originals = [x.clone() for x in inputs]
    program, constants, _ = lift_function(function, *inputs)
    assert all(map(torch.equal, inputs, originals)), "lift changed an input"
    given = {symbol: constant.at(0) for symbol, constant in constants.items()}
    given |= {symbol: x.double().numpy() for symbol, x in zip(program.inputs, inputs, strict=True)}
    for tensor in program.tensors:
        if tensor.role == "parameter":
            given[tensor.symbol] = function.get_parameter(tensor.symbol.name).detach().double().numpy()
    with torch.no_grad():
        expected = function(*originals)
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(reference.evaluate(program, given), expected, strict=True):
        wanted = wanted.double().numpy()
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance * np.nanmax(abs(wanted), initial=0))
    assert type(program).from_json(program.to_json()) == program
    return program


def titled(program, title):
    return [spec for spec in program.specs if spec.title == title]


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))
