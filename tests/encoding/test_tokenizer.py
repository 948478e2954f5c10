"""An encoder's tokens are those that transformers gives, though no long text is tokenised whole."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import processors
from transformers import AutoTokenizer, BertTokenizer

from tensorlift.checkpoint.encoder import EncoderSettings
from tensorlift.checkpoint.text import TextSettings
from tensorlift.encoding import inputs, windows
from tensorlift.encoding.tokenizer import EncoderTokenizer
from tensorlift.errors import PromptTooLongError
from tensorlift.frontend.text import write_text
from tests.encoders import VOCABULARY, WORDS


def words(count):
    return " ".join(np.random.default_rng(count).choice(WORDS, count))


def bert():
    return BertTokenizer({token: number for number, token in enumerate(VOCABULARY)})


def ours_for(theirs, folder, context):
    write_text(theirs, TextSettings(frozenset(), has_tokenizer=True), folder)
    settings = EncoderSettings(task="classify", cuts_start=theirs.truncation_side == "left")
    image = SimpleNamespace(context=context, id_limit=len(theirs), encoding=SimpleNamespace(marks={"token_types": 3}))
    return EncoderTokenizer(folder, settings, image)


def assert_same(ours, theirs, given, context):
    (tokens,) = ours.tokenize([given])
    expected = theirs([given], truncation=True, max_length=context, return_token_type_ids=True)
    assert tokens.ids.tolist() == expected["input_ids"][0]
    assert tokens.marks["token_types"].tolist() == expected["token_type_ids"][0]
    assert tokens.cut == (len(theirs([given])["input_ids"][0]) > context)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("context", [15, 16])
def test_texts_and_pairs_are_cut_as_in_transformers(tmp_path, side, context):
    theirs = bert()
    theirs.truncation_side = side
    ours, texts = ours_for(theirs, tmp_path, context), [words(x) for x in (0, 5, 6, 7, 8, 13, 14, 15, 300, 400)]
    for given in *texts, *product(texts, texts):
        assert_same(ours, theirs, given, context)


def test_any_frame_of_special_tokens(tmp_path, smollm_tokenizer_folder):
    theirs = AutoTokenizer.from_pretrained(smollm_tokenizer_folder)
    frames = "$A <s>:2", "<s> $B:1 <s>:1 <s> $A <s>:2"
    for processor in None, processors.TemplateProcessing(*frames, special_tokens=[("<s>", 1)]):
        theirs.backend_tokenizer.post_processor = processor or processors.ByteLevel()
        ours = ours_for(theirs, tmp_path, 32)
        for given in "café 日本", words(500), ("why", words(500)), "a" * 5000:
            assert_same(ours, theirs, given, 32)


@pytest.mark.parametrize("text", ["sky " * 250_000, " " * 9000 + words(99), "x" * 9000 + " sky"], ids=len)
def test_a_long_text_is_read_only_as_far_as_it_is_needed(tmp_path, monkeypatch, text):
    ours, sizes, encoded = ours_for(theirs := bert(), tmp_path, 16), [], windows.Windows._encoded
    monkeypatch.setattr(windows.Windows, "_encoded", lambda self, x: sizes.extend(map(len, x)) or encoded(self, x))
    assert next(ours.tokenize([text])).ids.tolist() == theirs(text[:20_000], truncation=True, max_length=16).input_ids
    assert max(sizes) < 20_000


def test_a_text_with_too_few_tokens_for_its_size_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_CHARACTERS", 5000)
    with pytest.raises(PromptTooLongError, match="has 5,001 characters"):
        next(ours_for(bert(), tmp_path, 16).tokenize([" " * 5001]))


def test_an_endless_input_is_read_a_slice_at_a_time(tmp_path):
    ours = ours_for(bert(), tmp_path, 16)
    assert len(next(ours.tokenize(iter(lambda: "sky", None))).lengths) == inputs.SLICE_INPUTS
    assert len(next(ours.tokenize(iter(lambda: "sky " * 200, None))).lengths) <= inputs.SLICE_CHARACTERS // 800 + 1
