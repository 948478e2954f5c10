"""Batches, scores, logprobs and a caller's own steering, on a small hybrid."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import tensorlift
from tensorlift.decoding.batch import as_finished, batch_scheduler
from tensorlift.decoding.options import Options
from tensorlift.decoding.scoring import Scorer
from tests.support import eager_logits, random_ids, small_model


@pytest.fixture(scope="module")
def module():
    layers = ["linear_attention", "full_attention"]
    return small_model("qwen3_5_text", head_dim=24, layer_types=layers, vocab_size=49152)


@pytest.fixture(scope="module")
def model(module, smollm_tokenizer_folder):
    return tensorlift.load(module, threads=1, tokenizer=AutoTokenizer.from_pretrained(smollm_tokenizer_folder))


def ids(count, seed=0):
    return random_ids(count, seed=seed).tolist()


def eager_logprobs(module, tokens):
    """Of each token but the first."""
    rows = torch.tensor(eager_logits(module, tokens)).log_softmax(-1)
    return rows[range(len(tokens) - 1), tokens[1:]].numpy()


def test_generate_many_gives_the_replies_of_generate_in_order(model):
    prompts = ["One", [{"role": "user", "content": "Two"}], ids(300), *(ids(1 + n % 7, n) for n in range(70))]
    options = {"max_tokens": 5, "temperature": 0.8, "seed": 3, "logprobs": 1, "stop": "e"}
    for many, prompt in zip(model.generate_many(iter(prompts), **options), prompts, strict=True):
        one = model.generate(prompt, **options)
        assert (many.text, many.finish_reason, many.logprobs) == (one.text, one.finish_reason, one.logprobs)
    assert model.generate_many([]) == []
    assert model.generate_many(["One"], max_tokens=0)[0].finish_reason == "length"


def test_forced_tokens_cross_the_lengths_at_which_a_state_is_kept(model):
    schema = {"type": "array", "items": {"enum": ["a rather long and dull value", "another one"]}, "minItems": 6}
    prompts, options = [ids(length) for length in range(244, 258, 3)], {"schema": schema | {"maxItems": 6}}
    for many, prompt in zip(model.generate_many(prompts, **options), prompts, strict=True):
        assert len(json.loads(many.text)) == 6 and many.token_ids == model.generate(prompt, **options).token_ids


def test_scores_are_those_of_transformers(model, module):
    prompt, continuations = ids(70), [ids(1, 1), ids(150, 2), *(ids(2, n) for n in range(20))]
    for scores, more in zip(model.score(prompt, continuations), continuations, strict=True):
        np.testing.assert_allclose(scores, eager_logprobs(module, prompt + more)[69:], atol=1e-4)
    assert model.score([5], []) == []
    np.testing.assert_allclose(model.score([5], [[6]])[0], eager_logprobs(module, [5, 6]), atol=1e-4)


def test_a_continuation_may_be_text(model):
    whole, prompt = model.encode("The sky is pale blue"), model.encode("The sky is")
    by_text, by_ids = model.score("The sky is", [" pale blue", whole[len(prompt) :]])
    np.testing.assert_array_equal(by_text, by_ids)
    # "bl" and "ue" would merge, and the prompt's tokens must stay as they are.
    np.testing.assert_array_equal(*model.score("The sky is bl", ["ue", model.encode("ue")]))


def test_a_prompt_is_scored_whole_though_the_prefix_cache_holds_it(model, module):
    scheduler, request = (
        batch_scheduler(model.engine, model.modes.pacers),
        model.request(ids(300), Options(max_tokens=3)),
    )
    ((_, plain),) = as_finished(scheduler, [(0, request.decoder())])
    ((_, scored),) = as_finished(scheduler, [(0, request.decoder(scorer=(scorer := Scorer(model.tokenizer, 1, 2))))])
    assert scored.token_ids == plain.token_ids
    np.testing.assert_allclose([x.logprob for x in scorer.scores], eager_logprobs(module, ids(300)), atol=1e-4)


def test_logprobs_are_the_models_own(model, module):
    reply = model.generate(ids(9), 6, temperature=2.0, seed=0, logprobs=3, logit_bias={7: 3.0})
    expected = eager_logprobs(module, ids(9) + reply.token_ids)[8:]
    np.testing.assert_allclose([x.logprob for x in reply.logprobs], expected, atol=1e-4)
    assert [x.token_id for x in reply.logprobs] == reply.token_ids
    assert [x.token_id for x in reply.logprobs[0].alternatives] == [*np.argsort(-eager_logits(module, ids(9))[-1])[:3]]
    assert model.generate(ids(9), 2).logprobs is None


def test_options_may_be_numpys_numbers(model):
    plain = model.generate(ids(4), 3, repetition_penalty=1.5, presence_penalty=0.5)
    reply = model.generate(ids(4), np.int64(3), repetition_penalty=np.float32(1.5), presence_penalty=np.float64(0.5))
    assert reply.token_ids == plain.token_ids


def test_a_bias_and_a_processor_steer_the_reply(model):
    best = model.generate(ids(4), 1).token_ids[0]
    assert model.generate(ids(4), 1, logit_bias={best: -np.inf}).token_ids != [best]
    assert model.generate(ids(4), 3, logit_bias={77: 100}).token_ids == [77] * 3
    seen = []

    def count_up(so_far, logits):
        seen.append(so_far)
        logits[100 + len(so_far) % 3] = 1e4
        return torch.from_numpy(logits)

    reply = model.generate(ids(4), 12, logits_processor=count_up, decode="draft", draft_width=4)
    assert reply.token_ids == [101, 102, 100] * 4 and reply.timings.accepted_tokens
    assert seen == [ids(4) + reply.token_ids[:n] for n in range(12)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.generate("a", max_new_tokens=3), "no option 'max_new_tokens'. Use max_tokens"),
        (lambda x: x.generate_many(["a"], temprature=1), "Use temperature"),
        (lambda x: x.stream("a", num_beams=3), "The options are max_tokens, "),
        (lambda x: x.generate_many("abc"), "prompts must be a list, not str"),
        (lambda x: x.generate_many(["a", ""]), r"prompts\[1\]: the prompt is empty"),
        (lambda x: x.generate_many(["a"], logits_processor=lambda ids, logits: logits * np.nan), r"prompts\[0\].*NaN"),
        (lambda x: x.generate_many([{"role": "user", "content": "a"}]), "is one chat"),
        (lambda x: x.score("a", "bc"), "continuations must be a list"),
        (lambda x: x.score("a", ["b", ""]), r"continuations\[1\]: it has no tokens"),
        (lambda x: x.score("a", [ids(2048)]), "context is 2048"),
        (lambda x: x.generate("a", logit_bias={49152: 1}), "0 to 49151"),
        (lambda x: x.generate("a", logit_bias={1: np.nan}), "finite number or -inf"),
        (lambda x: x.generate("a", logprobs=True), "counts alternatives"),
        (lambda x: x.generate("a", logits_processor=lambda ids, logits: None), "returned None"),
        (lambda x: x.generate("a", tool_choice="required"), "no tools are given"),
        (lambda x: x.generate("a", template_args={"a": 1}), "goes with chat messages"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(model, call, message):
    with pytest.raises(tensorlift.TensorliftError, match=message):
        call(model)
