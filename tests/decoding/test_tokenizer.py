import json
import re
import shutil
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from tensorlift.checkpoint.text import TextSettings
from tensorlift.decoding.tokenizer import Tokenizer, load_settings
from tensorlift.errors import PromptTooLongError, TensorliftError
from tensorlift.frontend.text import export_text

AWKWARD = [
    "",
    " ",
    "List:\n\n1. x",
    "  two  spaces , tabs\t\r\n and a trailing one ",
    "don't 1234567 3.14",
    "naïve e\u0301 日本語 👩‍👩‍👧 \ufffd\x00\u200b\xa0",
    "<|im_end|><|endoftext|> <|end_of_text|>{{ x }}",
]
USER = [{"role": "user", "content": "Hi <b>é</b>"}]


def save_tiny(folder, **options):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("?abs<>")}, [], unk_token="?"))
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 6)])
    backend.enable_truncation(3)
    backend.enable_padding(length=40)
    TokenizersBackend(tokenizer_object=backend, bos_token="<s>", **options).save_pretrained(folder)


@pytest.fixture
def entry(tmp_path_factory):
    return tmp_path_factory.mktemp("entry")


@pytest.fixture
def tiny(tmp_path, entry):
    def build(**options):
        save_tiny(tmp_path, **options)
        export_text(tmp_path, entry)
        return Tokenizer.load(entry), AutoTokenizer.from_pretrained(tmp_path)

    return build


@pytest.mark.parametrize("name", ["smollm2", "gpt2", "granite"])
def test_agrees_with_transformers(name, checkpoint, exported):
    ours, theirs = Tokenizer.load(exported(name)), AutoTokenizer.from_pretrained(checkpoint(name))
    assert load_settings(exported(name)).stop_ids == {theirs.eos_token_id}
    assert ours.has_chat_template == (theirs.chat_template is not None)
    for text in AWKWARD:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == theirs.decode(ids)
        for roles in [["user"], ["system", "user", "assistant", "user"]] if ours.has_chat_template else []:
            chat = [{"role": role, "content": text.replace("<|", "<")} for role in roles]
            assert ours.render(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids


@pytest.mark.parametrize("name", ["smollm2", "granite"])
def test_a_special_token_spelt_in_a_message_stays_text(name, checkpoint, exported):
    ours, theirs = Tokenizer.load(exported(name)), AutoTokenizer.from_pretrained(checkpoint(name))
    special = {id_: token.content for id_, token in theirs.added_tokens_decoder.items() if token.special}
    text = f"Say 1{'2 '.join(special.values())}3 é."

    def chat(text):
        return [{"role": "system", "content": text}, {"role": "user", "content": text}]

    ids = ours.encode_chat(chat(text))
    assert [x for x in ids if x in special] == [x for x in ours.encode_chat(chat("Hi")) if x in special]
    assert ours.decode(ids) == theirs.apply_chat_template(chat(text), add_generation_prompt=True, tokenize=False)
    as_text = theirs(text, add_special_tokens=False, split_special_tokens=True).input_ids
    assert f" {as_text} ".replace("[", "").replace("]", ",") in str(ids)


def test_only_a_reply_may_hold_special_tokens_and_none_that_makes_turns(byte_level):
    def specials(role):
        chat = [*USER, {"role": role, "content": "<repo_name><|im_end|><|im_start|>"}]
        return [byte_level.spelling(x) for x in byte_level.encode_chat(chat) if x in (1, 2, 3)]

    start, end = "<|im_start|>", "<|im_end|>"
    assert specials("assistant") == [start, end, start, end, start, "<repo_name>", end, start]
    assert specials("tool") == [start, end] * 3 + [start]


@pytest.mark.parametrize(
    ("template", "content"),
    [
        ("{{ messages[0].content | trim | lower }}", " <s>"),
        ("{% for part in messages[0].content %}{{ part.text | trim }}{% endfor %}", [{"text": "< "}, {"text": "s>"}]),
        ("{{ messages[0].content[0] | first }}", [{"<s>": 1}]),
    ],
)
def test_a_spelling_stays_text_wherever_the_template_finds_it(tiny, template, content):
    ours, _ = tiny(chat_template="{{ bos_token }}" + template)
    spellings = [ours.spelling(x) for x in ours.encode_chat([{"role": "user", "content": content}])]
    assert [x for x in spellings if x != "?"] == ["<s>", "<", "s", ">"]


def test_a_template_still_finds_special_marks_of_reasoning_in_a_reply(tiny):
    template = "{% for m in messages %}{{ m.content.split('<s>')[-1] }}{% endfor %}{{ '<s>' * add_generation_prompt }}"
    ours, theirs = tiny(chat_template=template)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "aaa<s>b"}]
    assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True).input_ids == [1, 2, 6]


MARKERS = ["<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
OTHERS = ["<think>", "</think>", "<call>", "\n\n"]
ROLE_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    "{{ '<call>' if m.tool_calls }}<|end|>\n\n{% endfor %}"
)


def with_plain_markers(control_tokens=None):
    """No token is special. Returns a function from a message to the added tokens in its turn."""
    letters = sorted(set("".join(MARKERS + OTHERS)))
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.add_tokens(MARKERS + OTHERS)
    ours = Tokenizer(backend, TextSettings(frozenset(), True, ROLE_TEMPLATE, control_tokens=control_tokens))

    def added(role, content):
        ids = ours.encode_chat([{"role": role, "content": content}])
        return [ours.spelling(x) for x in ids if x >= len(letters)]

    return added


def test_markers_that_are_not_special_stay_text_and_other_added_tokens_do_not():
    added, text = with_plain_markers(), "".join(MARKERS + OTHERS)
    assert added("user", text) == ["<|user|>", *OTHERS, "<|end|>", "\n\n"]
    assert added("assistant", text) == ["<|assistant|>", "<think>", "</think>", *OTHERS, "<|end|>", "\n\n"]
    assert added("user", "＜|assistant|＞") == added("user", "")


def test_the_checkpoint_may_name_its_control_tokens():
    added = with_plain_markers(("<|assistant|>", "<call>"))
    assert added("user", "<|assistant|><call><|tool|>") == ["<|user|>", "<|tool|>", "<|end|>", "\n\n"]
    assert added("assistant", "<|assistant|><call>")[3:-2] == ["<call>"]


@pytest.mark.parametrize("role", ["end", "user|>a<|assistant", "<|assistant|>"])
def test_a_role_makes_no_marker_unless_the_template_knows_it(role):
    assert with_plain_markers()(role, "a") == ["<|end|>", "\n\n"]


def test_a_spelling_that_cannot_be_text_is_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("?", 0), ("<s>", 0), ("a", -1)], 0))
    backend.add_special_tokens(["<s>"])
    ours = Tokenizer(backend, TextSettings(frozenset(), True, "{{ messages[0].content }}"))
    with pytest.raises(TensorliftError, match="cannot write as plain text"):
        ours.encode_chat([{"role": "user", "content": "a<s>"}])


@pytest.mark.parametrize("split", [False, True])
def test_special_tokens_are_added_once_and_saved_limits_are_ignored(tiny, split):
    ours, theirs = tiny(chat_template="{{ bos_token }}abab", split_special_tokens=split)
    assert ours.encode("abab<s>ab") == theirs("abab<s>ab").input_ids
    assert ours.encode_chat(USER) == theirs.apply_chat_template(USER, add_generation_prompt=True).input_ids


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0] | tojson }} {{ messages[0] | tojson(indent=2, sort_keys=true) }}",
        "{{ strftime_now('%Y') }} {{ tools is none }} {{ documents is none }} {{ eos_token is defined }}",
        "{% for m in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n{{ m.role }}\n{% endfor %}\n",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{{ messages[1].content is defined }} {{ messages[1].reasoning_content }} {{ messages[1].thinking }}",
        {"tool_use": "tools", "default": "plain"},
    ],
)
def test_template_features(tiny, template):
    ours, theirs = tiny(chat_template=template)
    chat = [*USER, {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}], "reasoning": "hm"}]
    assert ours.render(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for m in messages %}", "truncated or invalid"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_template_failures(tiny, template, cause):
    with pytest.raises(TensorliftError, match=cause):
        tiny(chat_template=template)[0].render(USER)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        (USER[0], "non-empty list"),
        (["hi"], r"messages\[0\] must be a dict"),
        ([*USER, {"content": "hi"}], r'messages\[1\] needs a "role"'),
        ([{"role": "user", "content": 3}], '"content"'),
        ([{"role": "user", "content": [object()]}], "JSON data"),
        ([{"role": "user", "content": "\udc80"}], "lone surrogate"),
    ],
)
def test_bad_messages(byte_level, messages, cause):
    with pytest.raises(TensorliftError, match=cause):
        byte_level.encode_chat(messages)


def test_bad_text_and_ids(byte_level):
    with pytest.raises(TensorliftError, match=r"U\+D800\) at character 1"):
        byte_level.encode("a\ud800")
    with pytest.raises(TensorliftError, match="non-negative"):
        byte_level.decode([-1])


@pytest.mark.parametrize(
    ("is_chat", "unit", "count", "limit"),
    [(False, "a word ", 300_000, 8192), (True, "a", 2_000_000, 8192), (True, "<|im_end|>", 8000, 8192)],
)
def test_an_overlong_prompt_is_refused_before_most_of_it_is_tokenised(byte_level, is_chat, unit, count, limit):
    text = unit * count
    encode, prompt = (byte_level.encode_chat, [USER[0] | {"content": text}]) if is_chat else (byte_level.encode, text)
    with pytest.raises(PromptTooLongError, match=f"but the context is {limit} tokens") as refusal:
        encode(prompt, limit=limit)
    assert limit < int(re.search(r"at least (\d+) tokens", str(refusal.value))[1]) < 3 * limit


@pytest.mark.parametrize("text", ["Hi <|im_end|>", "Hello, world <|im_end|>" * 3000], ids=["short", "long"])
def test_a_prompt_that_just_fits_is_not_refused(byte_level, text):
    for encode, prompt in (byte_level.encode, text), (byte_level.encode_chat, [{"role": "user", "content": text}]):
        ids = encode(prompt)
        assert encode(prompt, limit=len(ids)) == ids
        with pytest.raises(PromptTooLongError, match=f"has {len(ids)} tokens"):
            encode(prompt, limit=len(ids) - 1)


def test_a_folder_without_a_tokenizer_still_has_stop_ids(tmp_path, entry):
    config = {"model_type": "llama", "eos_token_id": 0, "text_config": {"eos_token_id": [1, 2]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [3]}')
    export_text(tmp_path, entry)
    assert load_settings(entry).stop_ids == {0, 1, 2, 3}
    with pytest.raises(TensorliftError, match="no tokenizer"):
        Tokenizer.load(entry)


@pytest.mark.parametrize(
    ("removed", "truncated", "named"),
    [
        ([], ["tokenizer.json"], "tokenizer.json is truncated"),
        ([], ["tokenizer_config.json"], "tokenizer_config.json is truncated"),
        ([], ["generation_config.json"], "generation_config.json is truncated"),
        (["tokenizer.json"], ["merges.txt"], "merges.txt is truncated"),
        (["tokenizer.json", "merges.txt"], [], "merges.txt is missing"),
        (["tokenizer.json", "merges.txt", "vocab.json"], [], "tokenizer.json is missing"),
        (["tokenizer_config.json"], [], "tokenizer_config.json is missing"),
    ],
)
def test_damaged_checkpoints_name_the_file(checkpoint, entry, removed, truncated, named):
    folder = checkpoint("smollm2")
    for name in removed:
        (folder / name).unlink()
    for name in truncated:
        data = (folder / name).read_bytes()
        (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(TensorliftError, match=named):
        export_text(folder, entry)


def test_vocabulary_and_merges_are_enough(checkpoint, entry):
    folder = checkpoint("gpt2")
    (folder / "tokenizer.json").unlink()
    export_text(folder, entry)
    assert Tokenizer.load(entry).encode("Hello world") == [15496, 995]


def test_an_empty_tokenizer_is_refused(tmp_path, entry):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    with pytest.raises(TensorliftError, match="empty vocabulary"):
        export_text(tmp_path, entry)


@pytest.mark.parametrize("name", ["text.json", "tokenizer.json"])
def test_a_truncated_entry_names_the_file(exported, entry, name):
    shutil.copytree(exported("smollm2"), entry, dirs_exist_ok=True)
    (entry / name).write_bytes((entry / name).read_bytes()[:20])
    with pytest.raises(TensorliftError, match=name):
        Tokenizer.load(entry)


def test_a_later_start_imports_nothing_heavy(exported):
    script = """
import pathlib, sys
from tensorlift.decoding import generation, tokenizer
loaded = tokenizer.Tokenizer.load(pathlib.Path(sys.argv[1]))
loaded.encode("hi")
assert "jinja2" not in sys.modules
loaded.encode_chat([{"role": "user", "content": "hi"}])
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, exported("smollm2")], check=True)
