"""Where a model's tokenizer, template and endings come from."""

import io
import json
import shutil

import numpy as np
import peft
import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

import tensorlift
from tensorlift import TensorliftError
from tensorlift.decoding.tokenizer import Tokenizer, load_settings
from tensorlift.frontend.text import export_text
from tests.support import small_model

USER = [{"role": "user", "content": "a"}]


def letters(**options):
    vocabulary = {chr(33 + n): n for n in range(209)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = tokenizers.decoders.Fuse()
    backend.add_special_tokens(["</s>", "<end>"])
    return TokenizersBackend(tokenizer_object=backend, **{"eos_token": "</s>"} | options)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


@pytest.fixture
def exported(tmp_path_factory):
    def export(folder, adapter=None):
        export_text(folder, entry := tmp_path_factory.mktemp("entry"), adapter)
        return Tokenizer.load(entry), load_settings(entry)

    return export


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "found"},
        {"additional_chat_templates/default.jinja": "found"},
        {"chat_template.json": {"chat_template": "found"}},
        {"processor_config.json": {"chat_template": "found"}, "chat_template.json": {"chat_template": "older"}},
    ],
)
def test_a_template_is_found_where_tokenizers_and_processors_keep_it(tmp_path, exported, files):
    letters().save_pretrained(tmp_path)
    assert exported(write(tmp_path, files))[0].render(USER) == "found"


@pytest.mark.parametrize(
    ("generation", "expected"),
    [
        ({}, {209, 210}),
        ({"eos_token_id": [2, 5], "_from_model_config": True}, {5, 209, 210}),
        ({"eos_token_id": 2}, {2, 209, 210}),
    ],
)
def test_an_ordinary_token_from_the_config_is_no_stop_token(tmp_path, exported, generation, expected):
    letters().save_pretrained(tmp_path)
    write(
        tmp_path,
        {"config.json": {"model_type": "llama", "eos_token_id": [2, 210]}, "generation_config.json": generation},
    )
    assert exported(tmp_path)[1].stop_ids == expected


def test_stop_strings_and_suppressed_tokens_shape_a_reply(tmp_path):
    module, tokenizer = small_model(num_hidden_layers=1), letters()
    plain = tensorlift.load(module, tokenizer=tokenizer, stop_ids=[]).generate("abc", 12)
    module.generation_config.update(suppress_tokens=[plain.token_ids[0], 10**6], eos_token_id=209)
    expected = module.generate(**tokenizer("abc", return_tensors="pt"), max_new_tokens=12)[0, 3:].tolist()
    text = tokenizer.decode(expected)
    module.generation_config.stop_strings = text[6:8]
    module.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    reply = tensorlift.load(tmp_path).generate("abc", 12, stop="never")
    assert (reply.text, reply.finish_reason) == (text.partition(text[6:8])[0], "stop")
    assert reply.token_ids[0] == expected[0] != plain.token_ids[0]


def test_a_transformers_object_brings_its_stop_ids():
    module = small_model(num_hidden_layers=1)
    module.generation_config.eos_token_id = [7, None, np.int64(8)]
    assert tensorlift.load(module).stop_ids == {2, 7, 8}
    for options, message in [({"stop_ids": "ab"}, "list of token ids"), ({"tokenizer": "gpt2"}, "AutoTokenizer")]:
        with pytest.raises(TensorliftError, match=message):
            tensorlift.load(module, **options)
    with pytest.raises(TensorliftError, match="go with a module"):
        tensorlift.load("anywhere", stop_ids=[1])


def test_an_adapters_tokenizer_and_template_are_used(tmp_path, exported):
    base, adapter, module = tmp_path / "base", tmp_path / "adapter", small_model(num_hidden_layers=1)
    module.save_pretrained(base)
    letters(chat_template="base").save_pretrained(base)
    peft.get_peft_model(module, peft.LoraConfig()).save_pretrained(adapter)
    assert tensorlift.load(base, adapter=adapter).tokenizer.render(USER) == "base"
    letters(chat_template="own{{ eos_token }}", eos_token="<end>").save_pretrained(adapter)
    model = tensorlift.load(base, adapter=adapter)
    assert model.tokenizer.render(USER) == "own<end>" and 210 in model.stop_ids
    without_vocabulary = shutil.copytree(adapter, tmp_path / "bare", ignore=lambda *_: ["tokenizer.json"])
    assert exported(base, without_vocabulary)[0].render(USER) == "own<end>"
    write(without_vocabulary, {"tokenizer_config.json": {"extra_special_tokens": ["<turn>"]}})
    with pytest.raises(TensorliftError, match="has '<turn>', and that is missing"):
        exported(base, without_vocabulary)
    (adapter / "tokenizer_config.json").unlink()
    assert exported(base, adapter)[0].render(USER) == "own</s>"
    (adapter / "chat_template.jinja").unlink()
    assert exported(base, adapter)[0].render(USER) == "base"


@pytest.mark.parametrize(("first", "is_fixed"), [("<s>", True), ("<|begin_of_text|>", False)])
def test_only_mistrals_own_tokenizer_gets_the_regex_fix(tmp_path, exported, first, is_fixed):
    pieces = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), "aB", *(f"x{n}" for n in range(100_000))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(pieces)}, [("a", "B")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"\p{L}+"), "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    TokenizersBackend(tokenizer_object=backend, bos_token=first).save_pretrained(tmp_path)
    write(tmp_path, {"config.json": {"model_type": "mistral", "transformers_version": "4.50.0"}})
    assert len(exported(tmp_path)[0].encode("aB")) == (2 if is_fixed else 1)


def test_a_sentencepiece_model_alone_is_enough(tmp_path, exported):
    saved, text = io.BytesIO(), "the quick brown fox jumps over the lazy dog"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text] * 20), model_writer=saved, vocab_size=40, model_type="bpe", minloglevel=2
    )
    (tmp_path / "tokenizer.model").write_bytes(saved.getvalue())
    tokenizer, _ = exported(write(tmp_path, {"config.json": {"model_type": "llama"}}))
    assert tokenizer.encode(text) == AutoTokenizer.from_pretrained(tmp_path)(text).input_ids
    pieces = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue()).encode(text)
    assert tokenizer.encode(text)[-len(pieces) :] == pieces


def test_the_tool_template_and_the_response_template_are_kept(tmp_path, exported):
    declared = {"start_anchor": "a", "fields": {"thinking": {"open": "<think>", "close": "</think>"}}}
    templates = {"default": "plain", "tool_use": "tools"}
    letters(chat_template=templates, response_template=declared).save_pretrained(tmp_path)
    _, settings = exported(tmp_path)
    assert (settings.chat_template, settings.tool_template, settings.response_template) == ("plain", "tools", declared)
