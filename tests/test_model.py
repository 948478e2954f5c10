"""Whole models against transformers and eager PyTorch."""

import numpy as np
import pytest
import torch

import tensorlift
from benchmarks import small_models
from examples.handwritten_decoder import Storyteller
from tensorlift import TensorliftError
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.compiler.settings import Settings
from tensorlift.loading import load_module
from tensorlift.reference.contract import FLOAT32_LIMIT, kl_divergences, relative_rms_error
from tests.support import assert_matches_eager, eager_logits, logits_in_chunks, random_ids, small_model
from tests.targets import TARGETS


def test_a_float32_llama_of_awkward_sizes(target):
    module, ids = small_model(attention_bias=True, mlp_bias=True), random_ids(700)
    model = load_module(module, Settings(CpuBackend(target, 2)))
    assert_matches_eager(model, module, ids)
    assert not model.program.refusals


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_are_no_further_from_float32_than_transformers(dtype):
    module, ids = small_model().to(dtype), random_ids(2048)
    models = {name: load_module(module, Settings(CpuBackend(target, 2))) for name, target in TARGETS.items()}
    theirs, exact = eager_logits(module, ids), eager_logits(module.float(), ids)
    for name, model in models.items():
        ours = model.sequence().commit(ids, all_logits=True)
        assert kl_divergences(ours, exact).mean() <= kl_divergences(theirs, exact).mean(), name


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama")
    small_model(tie_word_embeddings=True).bfloat16().save_pretrained(path)
    return path


@pytest.mark.parametrize("weights", ["auto", "int8", "int4"])
def test_thread_counts_and_chunks_do_not_change_a_bit(folder, weights):
    ids = random_ids(300)
    whole = tensorlift.load(folder, weights, threads=1).sequence().commit(ids, all_logits=True)
    for threads in (2, 3, 7, 64):
        model = tensorlift.load(folder, weights, threads=threads)
        np.testing.assert_array_equal(logits_in_chunks(model, ids, [280, 1, 1, 5]), whole)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_weight_that_cannot_be_quantised_is_named(value):
    module = small_model(num_hidden_layers=1).bfloat16()
    module.model.layers[0].mlp.up_proj.weight.data[3, 5] = value
    with pytest.raises(TensorliftError, match=r"model\.layers\.0\.mlp\.up_proj\.weight holds a NaN or infinite"):
        tensorlift.load(module, "int8")


def test_a_nan_in_a_buffer_is_named():
    module = small_models.small_model("deepseek_v3")
    name, bias = next(x for x in module.named_buffers() if x[0].endswith("correction_bias"))
    bias[1] = np.nan
    with pytest.raises(TensorliftError, match=f"{name} holds a NaN"):
        tensorlift.load(module, "int8")


def test_values_get_more_bits_and_a_narrow_table_stays_exact():
    def kernels(module):
        return [call.kernel.partition(".")[0] for call in tensorlift.load(module, "int4").engine.image.calls]

    wide, narrow = (kernels(small_model(num_hidden_layers=1, hidden_size=size)) for size in (72, 36))
    assert [name.removesuffix("_map")[-1] for name in wide if "matmul" in name] == list("64446")
    assert "lookup_int6" in wide and "lookup_int6" not in narrow


def test_a_folder_without_a_tokenizer_works_on_token_ids(folder):
    model = tensorlift.load(folder)
    reply = model.generate([5, 6, 7], max_tokens=4).token_ids
    assert reply == model.sequence().commit([5, 6, 7, *reply], all_logits=True).argmax(-1)[2:-1].tolist()
    with pytest.raises(TensorliftError, match="no tokenizer"):
        model.generate("text")


def test_a_changed_checkpoint_is_compiled_again(tmp_path):
    for seed in (1, 2):
        module = small_model(seed=seed, num_hidden_layers=1)
        module.save_pretrained(tmp_path)
        assert_matches_eager(tensorlift.load(tmp_path), module, random_ids(20))


def test_the_handwritten_decoder():
    torch.manual_seed(0)
    module = Storyteller()
    model = tensorlift.load(module)
    assert {spec.title for spec in model.program.specs} >= {
        "Embedding",
        "RmsNorm",
        "L2Norm",
        "Rope",
        "Attention",
        "SwiGlu",
    }
    assert model.context == 300 and not model.program.refusals
    assert_matches_eager(model, module, random_ids(300))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be"),
        ({"device": "tpu"}, "device must be"),
        ({"threads": 0}, "threads must be"),
        ({"threads": 2.0}, "threads must be"),
        ({"context": 4096}, "2048 positions"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load(folder, **options)


@pytest.mark.parametrize("model_type", ["gemma2", "qwen3_5_text"])
def test_hidden_states_are_what_the_head_reads(model_type):
    module, ids, read = small_model(model_type), random_ids(600), []
    model = tensorlift.load(module)
    module.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0].numpy()))
    with torch.no_grad():
        module(torch.tensor(np.array([ids])))
    logits = model.sequence().commit(ids)
    hidden = model.hidden_states(ids)
    assert hidden.dtype == np.float32 and hidden.shape == read[0].shape
    assert relative_rms_error(hidden, read[0]) < FLOAT32_LIMIT
    np.testing.assert_array_equal(model.hidden_states(ids[:7]), hidden[:7])
    np.testing.assert_array_equal(model.sequence().commit(ids), logits)
    for bad, message in ([], "at least one"), ([*ids, 1] * 9, "5409 tokens, but"), ("text", "no tokenizer"):
        with pytest.raises(TensorliftError, match=message):
            model.hidden_states(bad)
