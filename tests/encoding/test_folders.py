"""A folder means what it means to sentence-transformers, or else to transformers."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM, AutoModelForTokenClassification, AutoTokenizer

import tensorlift
from tensorlift import TensorliftError, TruncationWarning, load_encoder
from tensorlift.loading import is_encoder
from tests import encoders
from tests.encoders import CONTEXT, TEXTS, WIDTH, write_json

pytestmark = pytest.mark.filterwarnings("ignore::tensorlift.TruncationWarning")

LONG = "Why is the SKY blue, and the grass green? " * 30
SWITCHES = ["cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken"]
PROMPTS = {"query": "query: ", "passage": "the passage is: "}
TEMPLATE = "{% for x in messages %}[CLS] {{ x.role[0] }} {{ x.content }} [SEP] . {% endfor %}"


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def old_folder(tmp_path_factory):
    return encoders.write_embedder(
        tmp_path_factory.mktemp("old"),
        pooling={f"pooling_mode_{x}": True for x in SWITCHES},
        dense={"in_features": 6 * WIDTH, "out_features": 24, "use_residual": True},
        settings={"prompts": PROMPTS, "default_prompt_name": "passage", "truncate_dim": 20},
        transformer={"max_seq_length": 40, "do_lower_case": True},
    )


@pytest.fixture(scope="module")
def embedder(old_folder):
    return load_encoder(old_folder, threads=1)


@pytest.mark.parametrize("options", [{}, {"prompt_name": "query"}, {"prompt": "What "}, {"prompt": ""}], ids=str)
def test_an_old_folder(old_folder, embedder, options):
    expected = SentenceTransformer(str(old_folder)).encode([*TEXTS, LONG], **options)
    assert_close(embedder.embed([*TEXTS, LONG], **options), expected)


def test_a_new_folder_that_pools_no_prompt(tmp_path):
    transformer = modules.Transformer(str(encoders.write_checkpoint(tmp_path / "plain")), max_seq_length=33)
    pooling = modules.Pooling(WIDTH, modules.Pooling.POOLING_MODES[::-1], include_prompt=False)
    dense = modules.Dense(6 * WIDTH, 9, bias=False, activation_function=torch.nn.GELU())
    stages = [transformer, pooling, modules.Dropout(), dense, modules.LayerNorm(9)]
    SentenceTransformer(modules=stages, prompts=PROMPTS).save(str(tmp_path / "new"), create_model_card=False)
    theirs, ours = SentenceTransformer(str(tmp_path / "new")), load_encoder(tmp_path / "new", threads=1)
    assert (ours.context, ours.size, ours.prompts) == (33, 9, theirs.prompts)
    for name in None, *PROMPTS:
        assert_close(ours.embed([*TEXTS, LONG], prompt_name=name), theirs.encode([*TEXTS, LONG], prompt_name=name))


def test_the_earliest_folders_keep_the_model_in_a_subfolder(old_folder, embedder, tmp_path):
    trunk = shutil.copytree(old_folder, tmp_path / "0_Transformer")
    for name in "1_Pooling", "2_Dense", "modules.json", "config_sentence_transformers.json":
        (trunk / name).rename(tmp_path / name)
    first, *later = json.loads((tmp_path / "modules.json").read_text())
    write_json(tmp_path / "modules.json", [first | {"path": trunk.name}, *later])
    np.testing.assert_array_equal(load_encoder(tmp_path, threads=1).embed(TEXTS), embedder.embed(TEXTS))


def test_the_cache_notices_a_changed_module(old_folder, embedder, tmp_path):
    folder = shutil.copytree(old_folder, tmp_path / "copy")
    load_encoder(folder, threads=1)
    path = folder / "2_Dense/model.safetensors"
    save_file({name: -x for name, x in load_file(path).items()}, path)
    assert_close(load_encoder(folder, threads=1).embed(TEXTS), -embedder.embed(TEXTS))


def test_a_causal_model_pools_the_last_token_of_a_chat(tmp_path):
    folder = encoders.write_checkpoint(tmp_path, AutoModelForCausalLM, "llama", num_key_value_heads=1)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    theirs, ours = SentenceTransformer(str(folder)), load_encoder(folder, threads=1)
    assert not is_encoder(folder)
    for prompt in None, "the query":
        assert_close(ours.embed([*TEXTS, LONG], prompt=prompt), theirs.encode([*TEXTS, LONG], prompt=prompt))


def test_a_cross_encoder_and_its_activation(tmp_path):
    plain = encoders.write_cross_encoder(tmp_path / "plain")
    saved = CrossEncoder(str(plain), activation_fn=torch.nn.Tanh(), prompts=PROMPTS, default_prompt_name="query")
    saved.save(str(tmp_path / "saved"), create_model_card=False)
    for folder in plain, tmp_path / "saved":
        theirs, ours = CrossEncoder(str(folder)), load_encoder(folder, threads=1)
        assert ours.methods == ("rerank", "classify")
        for query in TEXTS[0], LONG:
            pairs = [(query, x) for x in [*TEXTS, LONG * 2]]
            assert_close(ours.rerank(query, [x for _, x in pairs]), theirs.predict(pairs))
            assert_close(ours.classify(pairs)[:, 0], theirs.predict(pairs, activation_fn=torch.nn.Identity()))
    assert ours.rerank("why", []).shape == (0,)
    with pytest.raises(TensorliftError, match=r"cannot embed: it scores pairs of texts\. Use rerank or classify"):
        ours.embed(TEXTS)
    with pytest.raises(TypeError, match=r"documents\[1\] must be a string"):
        ours.rerank("why", ["a", None])
    with pytest.raises(TypeError, match=r"documents\[0\] must be a pair"):
        ours.run("rerank", ("why", "a"))


def test_a_cross_encoder_of_modules_that_reads_a_pair_as_a_chat(tmp_path):
    (encoders.write_checkpoint(tmp_path / "plain") / "chat_template.jinja").write_text(TEMPLATE)
    score = modules.Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    theirs = CrossEncoder(modules=[modules.Transformer(str(tmp_path / "plain")), modules.Pooling(WIDTH, "cls"), score])
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    scores = load_encoder(tmp_path / "saved", threads=1).rerank("why", [*TEXTS, LONG])
    assert_close(scores, theirs.predict([("why", x) for x in [*TEXTS, LONG]]))


def test_a_tagger(tmp_path):
    folder = encoders.write_classifier(tmp_path, is_tagger=True)
    ours, tokenizer = load_encoder(folder, threads=1), AutoTokenizer.from_pretrained(folder)
    theirs, inputs = AutoModelForTokenClassification.from_pretrained(folder), [*TEXTS, LONG, ("why", LONG)]
    assert ours.labels == ["bad", "fine", "good"]
    for given, logits in zip(inputs, ours.classify(inputs), strict=True):
        tokens = tokenizer([given], truncation=True, return_tensors="pt", return_offsets_mapping=True)
        offsets = tokens.pop("offset_mapping")[0]
        assert_close(logits, theirs(**tokens).logits[0].detach())
        assert isinstance(given, tuple) or ours.offsets(given).tolist() == offsets.tolist()
    assert ours.classify([]) == []
    assert ours.classify("grass").shape == (3, 3)


def test_inputs_of_every_form(embedder):
    whole = embedder.embed(TEXTS)
    assert embedder.embed([]).shape == (0, 20)
    np.testing.assert_array_equal(embedder.embed(TEXTS[2]), whole[2])
    np.testing.assert_array_equal(embedder.embed(np.array(TEXTS)), whole)
    (tokens,) = embedder.tokenize("embed", TEXTS[:1])
    np.testing.assert_array_equal(embedder.embed([tokens.ids.tolist(), TEXTS[1], tokens.ids]), whole[[0, 1, 0]])
    many = embedder.embed(TEXTS[x % 3] for x in range(5000))
    np.testing.assert_array_equal(many, whole[np.arange(5000) % 3])
    assert many.flags.writeable
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(embedder)).embed(TEXTS), whole)


def test_texts_that_are_cut_are_counted(embedder):
    with pytest.warns(TruncationWarning, match="2 of 3 texts were cut to the model's context of 40 tokens") as caught:
        embedder.embed(["sky " * 38, "sky " * 39, "sky " * 250_000], prompt="")
    assert caught[0].filename == __file__
    _, lengths, cut = embedder.run("embed", ["sky", LONG], prompt="")
    assert (lengths.tolist(), cut) == ([3, 40], 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.rerank("a", ["b"]), r"cannot rerank: it gives embeddings\. Use embed"),
        (lambda x: x.classify(["b"]), r"cannot classify: it gives embeddings\. Use embed"),
        (lambda x: x.embed(None), "texts must be a list, not NoneType"),
        (lambda x: x.embed({"a", "b"}), "texts must be a list, not set"),
        (lambda x: x.embed(["a", float("nan")]), r"texts\[1\] must be a string, a pair of strings or a list of token"),
        (lambda x: x.embed(["a", b"b"]), r"texts\[1\] must be a string"),
        (lambda x: x.embed([("a", "b")]), r"texts\[0\] is a pair"),
        (lambda x: x.embed(["a", "b\udcff"]), r"texts\[1\] has a lone surrogate"),
        (lambda x: x.embed(["a", []]), r"texts\[1\] has no tokens"),
        (lambda x: x.embed([[1, 10**30]]), r"texts\[0\] has a token id outside the vocabulary"),
        (lambda x: x.embed([[1] * 41]), "has 41 token ids, but the model's context is 40"),
        (lambda x: x.embed([], prompt_name="doc"), "no prompt named 'doc'. It has 'query', 'document', 'passage'"),
        (lambda x: x.embed([], prompt="a", prompt_name="query"), "not both"),
    ],
)
def test_a_bad_call_names_its_cause(embedder, call, message):
    with pytest.raises(TensorliftError, match=message):
        call(embedder)


def test_bad_arguments_of_loading(old_folder):
    assert is_encoder(old_folder)
    with pytest.raises(TensorliftError, match=r"use tensorlift\.load_encoder"):
        tensorlift.load(old_folder)
    with pytest.raises(ValueError, match="weights must be 'auto' or 'bfloat16' or 'int8'"):
        load_encoder(old_folder, "int4")
    with pytest.raises(ValueError, match=f"the model has {CONTEXT} positions"):
        load_encoder(old_folder, context=CONTEXT + 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", lambda x: x[2].update(type="sentence_transformers.models.LSTM"), r"module '.*\.LSTM'"),
        ("modules.json", lambda x: x[0].update(type="custom_st.Transformer"), "module 'custom_st.Transformer'"),
        ("modules.json", lambda x: x[1].update(path="../1_Pooling"), "not a subfolder"),
        ("modules.json", lambda x: x.pop(1), "needs the value 'sentence_embedding'"),
        ("modules.json", list.clear, "modules.json is invalid"),
        ("1_Pooling/config.json", lambda x: x.update(pooling_mode="median"), "1_Pooling.config.json is.*'median'"),
        ("1_Pooling/config.json", None, "1_Pooling.config.json is missing"),
        ("2_Dense/model.safetensors", None, "2_Dense has no model.safetensors.*pickled"),
        ("2_Dense/config.json", lambda x: x.update(out_features=7), "does not fit its config.json"),
        ("2_Dense/config.json", lambda x: x.update(activation_function="os.abort"), "no class of torch.nn"),
        ("sentence_bert_config.json", lambda x: x.update(config_args={"is_decoder": 1}), "config_args.is_decoder"),
        ("config_sentence_transformers.json", lambda x: x.update(model_type="SparseEncoder"), "'SparseEncoder'"),
        ("config_sentence_transformers.json", lambda x: x.update(default_prompt_name="x"), "default_prompt_name"),
    ],
)
def test_a_folder_that_cannot_be_followed_is_refused(old_folder, tmp_path, name, change, message):
    path = shutil.copytree(old_folder, tmp_path / "copy") / name
    if change:
        change(fields := json.loads(path.read_text()))
        write_json(path, fields)
    else:
        path.unlink()
    with pytest.raises(TensorliftError, match=message):
        load_encoder(tmp_path / "copy", threads=1)
