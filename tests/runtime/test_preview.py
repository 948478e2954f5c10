"""Whole models preview blocks, from checkpoints in the Clover layout."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorlift
from examples import tiny_diffusion
from tensorlift import Program, RefusedError, TensorliftError
from tensorlift.frontend.checkpoint import clover
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.runtime.engine import Work
from tensorlift.runtime.state import State
from tests.previews import plain_preview, small_previewer
from tests.support import assert_matches_eager, random_ids, small_model


@pytest.fixture(scope="module")
def module():
    return small_previewer()


@pytest.fixture(scope="module")
def model(module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clover")
    remote = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model", "AutoModel": "remote.Model"}
    tiny_diffusion.save(module, folder, auto_map=remote, architectures=["CloverMoeForCausalLM"])
    tiny_diffusion.save_tokenizer(folder)
    (folder / "remote.py").write_text("raise SystemExit('a checkpoint\\'s code was run')")
    return tensorlift.load(folder, threads=3)


def committed(model, ids, **options):
    sequence = model.sequence()
    if len(ids):
        sequence.commit(ids, **options)
    return sequence


def test_causal_logits_are_the_trunks(model, module):
    assert_matches_eager(model, module, random_ids(40))
    assert model.encode("ab=") == [0, 1, 26]
    assert Program.from_json(model.program.to_json()) == model.program


@pytest.mark.parametrize(("length", "blocks"), [(0, [1, 5, 32]), (2, range(1, 33)), (120, [8, 9, 128])])
def test_a_preview_matches_plain_pytorch(model, module, length, blocks):
    prefix = random_ids(length)
    sequence = committed(model, prefix)
    for rows in blocks:
        block = random_ids(rows, seed=rows)
        assert relative_rms_error(sequence.preview(block), plain_preview(module, prefix, block)) <= FLOAT32_LIMIT


def memory_of(sequence):
    state = sequence.state
    pages = [page.tobytes() for pool in state._pools for page in pool.memory.values()]
    return sequence.token_ids, state.length, state._state_pos, state._recurrent.tobytes(), pages


@pytest.mark.parametrize("length", [2, 120, 128])
def test_a_preview_leaves_no_trace_however_its_prefix_was_committed(model, length):
    prefix, block = random_ids(length), random_ids(17, seed=1)
    rewound = committed(model, [*prefix, 1, 2, 3])
    rewound.rewind(length)
    previews = []
    for sequence in committed(model, prefix), committed(model, prefix, rewindable=0), rewound, rewound.fork():
        before = memory_of(sequence)
        previews.append(sequence.preview(block))
        assert memory_of(sequence) == before
        np.testing.assert_array_equal(sequence.commit(block), model.sequence().commit([*prefix, *block]))
    np.testing.assert_array_equal(previews, [previews[0]] * 4)


def test_previews_and_commits_share_a_pass(model):
    blocks = [random_ids(rows, seed=rows).tolist() for rows in (5, 7, 3)]
    batch = [Work(State(model.engine.image), ids, len(ids), previews=len(ids) != 7) for ids in blocks]
    fresh = model.sequence
    alone = fresh().preview(blocks[0]), fresh().commit(blocks[1], all_logits=True), fresh().preview(blocks[2])
    np.testing.assert_array_equal(model.engine.run(batch), np.vstack(alone))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"moe_block_coreset_enabled": False, "decay_history": False}, {"top_p": None, "decay_history": False}),
        ({"moe_block_coreset_top_p": 0.0}, {"top_p": 0.0}),
    ],
)
def test_the_config_chooses_the_coreset_and_the_history(config, options):
    module = small_previewer(num_hidden_layers=1, layer_types=["linear_attention"])
    module.config.update(config)
    prefix, block = random_ids(9), random_ids(6, seed=1)
    logits = committed(tensorlift.load(module), prefix).preview(block)
    assert relative_rms_error(logits, plain_preview(module, prefix, block, **options)) <= FLOAT32_LIMIT
    assert relative_rms_error(logits, plain_preview(module, prefix, block)) > 10 * FLOAT32_LIMIT


def test_blocks_are_checked(model):
    for ids, cause in ([], "at least one"), ([211], "vocabulary"), ([1] * 129, "at most 128 rows"):
        with pytest.raises(TensorliftError, match=cause):
            model.sequence().preview(ids)
    with pytest.raises(TensorliftError, match="context of 2048"):
        committed(model, [1] * 2040).preview([1] * 9)
    with pytest.raises(TensorliftError, match="no preview weights"):
        tensorlift.load(small_model(num_hidden_layers=1)).sequence().preview([1])


@pytest.mark.parametrize("replacement", [None, torch.ones(5)])
def test_a_missing_or_misshapen_preview_tensor_is_named(tmp_path, replacement):
    tiny_diffusion.save(small_previewer(num_hidden_layers=1, layer_types=["linear_attention"]), tmp_path)
    name = "model.layers.0.linear_attn.bd_softmax_history_c"
    tensors = load_file(tmp_path / "model.safetensors") | {name: replacement}
    save_file({key: x for key, x in tensors.items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(TensorliftError, match=name):
        tensorlift.load(tmp_path)


def test_what_has_no_defined_preview_is_refused():
    module = small_model("mistral", num_hidden_layers=1)
    module.register_parameter(clover.TENSORS[0], torch.nn.Parameter(torch.ones(3)))
    with pytest.raises(RefusedError, match=r"\.py:\d+ .*windows"):
        tensorlift.load(module)
