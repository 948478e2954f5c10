"""Prediction heads, from a checkpoint's tensors to replies."""

import json
import re
import shutil
from functools import cache

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import tensorlift
from benchmarks import small_models
from benchmarks.hybrid import head_tensors
from tensorlift.backends.image import MAX_HIDDEN_ROWS
from tensorlift.compiler import head as head_compiler
from tensorlift.decoding.drafting.prediction_head import PredictionHead
from tensorlift.decoding.feed import Feed
from tensorlift.decoding.options import Options
from tensorlift.errors import BadValueError
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.runtime.engine import Work
from tensorlift.runtime.hidden import HiddenStates
from tensorlift.runtime.state import peak_bytes
from tests.decoding.test_scheduler import alone, batch_of, finish, ids, job_of
from tests.frontend.quantised_files import METHODS, quantise, save_plain
from tests.support import small_model

HYBRID = {"head_dim": 24, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3_5_text": HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
    "glm4_moe": {"head_dim": 24},
    "deepseek_v3": None,
}
# Qwen's names, and those of the families that store their head as one more layer.
AS_A_LAYER = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
AS_A_LAYER |= {"norm": "shared_head.norm", "layers.0": ""}


def save_with_head(folder, model):
    tensors = {name: x + 0.1 * torch.randn_like(x) for name, x in head_tensors(model).items()}
    if not model.config.model_type.startswith(("qwen", "llama")):
        for old, new in AS_A_LAYER.items():
            renamed = f"model.layers.2.{new}".rstrip(".")
            tensors = {name.replace(f"mtp.{old}.", f"{renamed}."): x for name, x in tensors.items()}
    model.generation_config.eos_token_id = model.config.eos_token_id = None
    model.save_pretrained(folder, state_dict=model.state_dict() | tensors)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(kind):
        sizes = FAMILIES[kind]
        model = small_model(kind, **sizes) if sizes else small_models.small_model(kind, num_hidden_layers=2)
        return save_with_head(tmp_path_factory.mktemp(kind), model)

    return save


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def model(saved, request):
    return tensorlift.load(saved(request.param), threads=2)


@torch.no_grad()
def expected_logits(folder, text):
    """By transformers' own loader and loop, for each token but the first."""
    main = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    main.config.num_mtp_layers, main.config.mtp_layer_types = 1, ["full_attention"]
    main._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2\."]
    head, text = MtpModel.from_pretrained(main).eval(), torch.tensor([text])
    hidden = main(text, output_hidden_states=True).hidden_states[-1][:, :-1]
    rows = head.forward_layer(0, hidden, torch.arange(1, text.shape[1])[None], None, input_ids=text[:, 1:])
    return head.shared_head(rows)[0].float().numpy()


def head_logits(model, text):
    engine, hidden = model.engine, HiddenStates(0, reach=0)
    engine.run([Work(engine.new_state(), text[:-1], 0, hidden_out=hidden)])
    work = Work(engine.head.new_state(), text[1:], len(text) - 1, hidden_in=hidden.take(len(text) - 1))
    return engine.head.run([work])


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_heads_logits_are_those_of_transformers(saved, kind):
    found = head_logits(tensorlift.load(saved(kind), threads=1), ids(150))
    assert relative_rms_error(found, expected_logits(saved(kind), ids(150))) <= FLOAT32_LIMIT


def test_qwen3_5_has_its_head_in_the_published_multimodal_layout(saved, tmp_path):
    text = saved("qwen3_5_text")
    config = {"model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"]}
    config["tie_word_embeddings"] = True
    config["text_config"] = json.loads((text / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tensors = load_file(text / "model.safetensors")
    tensors = {re.sub(r"^model\.(language_model\.)?", "model.language_model.", key): x for key, x in tensors.items()}
    save_file(tensors | {"model.visual.merger.norm.weight": torch.ones(8)}, tmp_path / "model.safetensors")
    found = head_logits(tensorlift.load(tmp_path, threads=1), ids(60))
    assert relative_rms_error(found, expected_logits(text, ids(60))) <= FLOAT32_LIMIT


def test_the_head_stores_no_matrix_of_the_models(model):
    def files(engine, is_wide):
        calls = [x for x in engine.image.calls if bool(x.arguments.get("shortlist")) == is_wide]
        return {x.arguments.get("weights") or x.arguments.get("table") for x in calls} - {None}

    (tied,) = files(model.engine, True)
    assert files(model.engine.head, True) == {tied}
    assert {x for x in files(model.engine.head, False) if x.kind == "matrices"} == {tied}


def test_one_pass_gives_the_same_logits_and_hidden_states_as_two(model):
    engine, texts, wanted = model.engine, [ids(40, seed) for seed in range(4)], [0, 3, 9, 1]
    kept = [HiddenStates(40, 40), None, HiddenStates(40, 4), HiddenStates(40, 20)]
    batch = [Work(engine.new_state(), x, n, hidden_out=h) for x, n, h in zip(texts, wanted, kept, strict=True)]
    logits = engine.run(batch)
    plain = engine.run([work._replace(state=engine.new_state(), hidden_out=None) for work in batch])
    np.testing.assert_array_equal(logits, plain)
    for text, hidden in zip(texts, kept, strict=True):
        if hidden:
            np.testing.assert_array_equal(model.hidden_states(text)[hidden.first :], hidden.take(40))


def test_hidden_states_are_bounded_and_begin_again_after_a_gap():
    hidden, rows = HiddenStates(0, 0), np.arange(3000.0)[:, None]
    for start in range(0, 3000, 500):
        hidden.put(start, rows[start : start + 500])
    assert (hidden.first, hidden.end) == (3000 - MAX_HIDDEN_ROWS, 3000)
    hidden.put(2990, -rows[:2])
    assert hidden.take(hidden.end)[-3:, 0].tolist() == [2989, 0, -1]
    hidden.put(4000, rows[:3])
    assert (hidden.first, hidden.end) == (4000, 4003)


@pytest.mark.parametrize("rows", [None, np.zeros((2, 54)), np.zeros((3, 53))])
def test_hidden_states_of_another_shape_never_reach_the_kernels(model, rows):
    with pytest.raises(BadValueError, match="a hidden state with each token"):
        model.engine.head.run([Work(model.engine.head.new_state(), [1, 2, 3], 1, hidden_in=rows)])


@pytest.fixture
def first_drafts(monkeypatch):
    """The text and the head's logits, for the first draft of each round."""
    found, propose = [], PredictionHead.propose

    def recording(self, grant):
        rounds = propose(self, grant._replace(is_greedy=True))
        logits = yield next(rounds)
        found.append((list(self._ids), logits[0].copy()))
        try:
            while True:
                logits = yield rounds.send(logits)
        except StopIteration as end:
            return end.value

    monkeypatch.setattr(PredictionHead, "propose", recording)
    return found


def test_rounds_leave_the_head_with_the_texts_own_rows(saved, first_drafts):
    model = tensorlift.load(saved("llama"), threads=1)
    model.generate(ids(600), 20, 1.0, 0, "draft", draft_width=4)
    assert len(first_drafts) > 4
    for text, logits in first_drafts:
        hidden, head = model.hidden_states(text[:-1]), model.engine.head
        state = head.new_state()
        head.run([Work(state, text[1:401], 0, hidden_in=hidden[:400])])
        np.testing.assert_array_equal(head.run([Work(state, text[401:], 1, hidden_in=hidden[400:])])[0], logits)


@pytest.mark.parametrize("options", [{}, {"temperature": 4.0, "seed": 1, "frequency_penalty": 0.5, "top_p": 0.95}])
def test_replies_are_those_of_causal_decoding_through_forks_and_rewinds(model, options):
    def chat(**how):
        sequence = model.sequence()
        first = model.generate(ids(70), 40, sequence=sequence, **options, **how)
        fork = sequence.fork()
        second = model.generate(ids(70) + first.token_ids + [5], 40, sequence=sequence, **options, **how)
        edited = model.generate(ids(70) + first.token_ids[:3], 40, sequence=fork, **options, **how)
        return [x.token_ids for x in (first, second, edited)], first.timings

    expected, _ = chat(decode="causal")
    assert chat(decode="auto")[0] == chat(decode="draft")[0] == expected
    replies, timings = chat(decode="draft", draft_width=5)
    assert replies == expected and timings.drafted_tokens > 40
    assert timings.accepted_tokens > 5 or not options


@pytest.mark.parametrize("prefix_bytes", [0, 1 << 30])
def test_a_servers_replies_survive_batches_prefixes_and_preemption(model, prefix_bytes, first_drafts):
    batch = batch_of(model, 3, prefix_bytes, 2 * peak_bytes(model.engine.image, 300))
    jobs = [job_of(model, ids(20) + ids(seed + 1, seed), 330, seed, decode="draft") for seed in range(2)]
    finish(batch, *jobs)
    jobs.append(job_of(model, [*jobs[0].ids, 1], 20, 2, decode="draft"))
    first_drafts.clear()
    finish(batch, jobs[2])
    assert batch.counts["preempted"] and bool(jobs[2].reused) == bool(prefix_bytes) and first_drafts
    for seed, job in enumerate(jobs):
        assert job.transcript.token_ids == alone(model, job.prompt, job.transcript.budget, seed)


@pytest.mark.parametrize("passes", range(1, 7))
def test_a_reply_may_be_preempted_between_any_two_passes(model, passes):
    batch, job = batch_of(model, 1, 0), job_of(model, ids(40), 12, decode="draft")
    batch.add(job)
    for _ in range(passes):
        batch.step()
    batch._preempt()
    finish(batch)
    assert job.transcript.token_ids == alone(model, job.prompt, 12)


def test_a_head_that_does_not_pay_gets_only_the_end_of_a_prompt(saved, monkeypatch):
    model, firsts, work = tensorlift.load(saved("llama"), threads=1), [], Feed.work
    monkeypatch.setattr(Feed, "work", lambda feed, rows: firsts.append(feed.hidden_out.first) or work(feed, rows))
    for expected in 0, 84:
        firsts.clear()
        model.generate(ids(100), 12, decode="draft", draft_width=2)
        assert firsts[0] == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop("mtp.fc.weight"), "lacks the tensor layers.0.eh_proj.weight"),
        (lambda tensors: tensors.update({"mtp.norm.weight": torch.ones(3)}), "post_norm.weight has the shape [3]"),
    ],
    ids=["missing", "misshapen"],
)
def test_a_broken_head_is_a_notice(saved, tmp_path, change, cause):
    model = tensorlift.load(saved("llama"), threads=1)
    folder = shutil.copytree(saved("llama"), tmp_path / "model")
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")
    for _ in "compiled", "cached":
        with pytest.warns(match=f"has a prediction head, which makes no drafts: .*{re.escape(cause)}"):
            bare = tensorlift.load(folder, threads=1)
    assert bare.engine.head is None and bare.generate(ids(9), 9).token_ids == model.generate(ids(9), 9).token_ids


def test_an_export_leaves_the_head_out_and_says_so(model, tmp_path):
    with pytest.warns(match="leaves out the prediction head"):
        model.save(tmp_path / "export")
    exported = tensorlift.load(tmp_path / "export", threads=1)
    assert exported.engine.head is None
    assert exported.generate(ids(9), 9).token_ids == model.generate(ids(9), 9).token_ids


def test_new_weights_reach_the_matrices_that_the_head_shares(saved):
    model, new = tensorlift.load(saved("llama"), threads=1), small_model(seed=1, **FAMILIES["llama"])
    model.update_weights(new.state_dict())
    head, hidden = model.engine.head, HiddenStates(0, 0)
    logits = head.run([Work(head.new_state(), [3], 1, hidden_in=np.ones((1, 54)), hidden_out=hidden)])
    assert relative_rms_error(logits, hidden.take(1) @ new.lm_head.weight.detach().numpy().T) <= FLOAT32_LIMIT
    assert model.generate(ids(9), 20, decode="draft").token_ids == model.generate(ids(9), 20, decode="causal").token_ids


def test_an_adapter_leaves_the_head_to_draft_for_the_merged_model(saved, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False, target_modules=["up_proj", "lm_head"])
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved("llama")), config)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    head, hidden = tensorlift.load(saved("llama"), adapter=tmp_path, threads=1).engine.head, HiddenStates(0, 0)
    logits = head.run([Work(head.new_state(), [3], 1, hidden_in=np.ones((1, 54)), hidden_out=hidden)])
    expected = tuned.lm_head(torch.from_numpy(hidden.take(1))).detach().numpy()
    assert relative_rms_error(logits, expected) <= FLOAT32_LIMIT


def test_a_head_drafts_beside_the_models_own_copy_and_an_8_bit_cache(saved, first_drafts):
    model = tensorlift.load(saved("llama"), threads=1, kv="int8")
    for options in {"decode": "draft"}, {"draft": "self"}, {"decode": "draft", "draft": "self"}:
        reply = model.generate(ids(40), 60, 1.0, 0, frequency_penalty=0.5, **options)
        assert reply.token_ids == alone(model, ids(40), 60)
    assert first_drafts
    assert model.drafting_engine(Options(draft="self")).head is None


def test_a_gpu_says_that_it_runs_no_head(saved):
    pytest.importorskip("triton")
    with pytest.warns(match="makes no drafts: heads run only on a CPU"):
        assert tensorlift.load(saved("llama"), device="cuda").engine.head is None


def test_a_head_starts_again_at_the_end_of_its_context(saved, monkeypatch, first_drafts):
    monkeypatch.setattr(head_compiler, "HEAD_CONTEXT", 50)
    model = tensorlift.load(saved("llama"), threads=1, context=300)
    reply = model.generate(ids(30), 270, 1.0, 0, "draft", frequency_penalty=0.5, draft_width=6)
    assert reply.token_ids == alone(model, ids(30), 270) and len(first_drafts[-1][0]) > 290


def test_a_schema_changes_nothing_between_the_modes(tmp_path, checkpoint, first_drafts):
    folder = shutil.copytree(checkpoint("smollm2"), tmp_path / "model")
    model = tensorlift.load(save_with_head(folder, small_model(vocab_size=49152)), threads=1)
    model.stop_ids = frozenset([2])
    fields = {"first name": {"type": "string", "maxLength": 20}, "age in years": {"enum": [1, 22]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for temperature in 0.0, 3.0:
        replies = [model.generate("Hi", 60, temperature, 0, how, schema=schema) for how in ("causal", "auto", "draft")]
        assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids
        assert "age in years" in replies[0].text
    assert first_drafts


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"weights": "int4", "calibrate": True}])
def test_a_quantised_model_has_a_quantised_head(tmp_path, options):
    folder = save_with_head(tmp_path, small_model(hidden_size=96, tie_word_embeddings=True))
    model = tensorlift.load(folder, threads=1, **options)
    assert not any("matmul_float32" in call.kernel for call in model.engine.head.image.calls)
    # Four bits miss these random weights by a tenth or more, and a wrong matrix would miss by all of them.
    limit = 0.05 if options["weights"] == "int8" else 0.5
    assert relative_rms_error(head_logits(model, ids(60)), expected_logits(folder, ids(60))) < limit


def test_a_head_is_read_in_its_checkpoints_published_format(tmp_path):
    plain = save_plain(tmp_path / "plain")
    save_with_head(plain, AutoModelForCausalLM.from_pretrained(plain))
    folder, twin = quantise(plain, tmp_path / "model", METHODS["fp8 block"])
    model = tensorlift.load(folder, threads=1)
    assert any("mtp." in key and "scale" in key for key in load_file(folder / "model.safetensors"))
    assert relative_rms_error(head_logits(model, ids(60)), expected_logits(twin, ids(60))) < 0.05


def walks(count, length, generator):
    """Each token is 7 more than the one before the last. So no token repeats soon, and the last one tells nothing."""
    starts, steps = torch.randint(61, (count, 2), generator=generator), torch.arange(length)
    return (starts[:, steps % 2] + 7 * (steps // 2)) % 61


def train_walker(folder):
    sizes = {"vocab_size": 61, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1}
    main = small_model(noise=0.0, initializer_range=0.1, pad_token_id=None, **sizes)
    main.config.num_mtp_layers, main.generation_config.eos_token_id, main.config.eos_token_id = 1, None, None
    head, generator = MtpModel(main, 1), torch.Generator().manual_seed(0)
    optimiser = torch.optim.AdamW([*head.parameters(), *main.model.layers.parameters()], 5e-3)
    for _ in range(250):
        text = walks(8, 32, generator)
        rows = [main.model(text).last_hidden_state]
        for depth in 1, 2:  # The second draft reads the head's own hidden state.
            rows.append(head.forward_layer(0, rows[-1][:, :-1], torch.arange(32 - depth)[None], None, text[:, depth:]))
        losses = (cross_entropy(main.lm_head(x[:, 1:-1]).mT, text[:, n + 2 :]) for n, x in enumerate(rows))
        optimiser.zero_grad()
        sum(losses).backward()
        optimiser.step()
    names = {
        f"model.{key}".replace("layers.0", "layers.1").replace("mtp_block.", ""): x
        for key, x in head.state_dict().items()
    }
    tensors = {key.replace("post_norm", "shared_head.norm"): x for key, x in names.items() if ".layers." in key}
    main.save_pretrained(folder, state_dict=main.state_dict() | tensors)
    return main


def test_a_trained_head_makes_several_tokens_a_pass(tmp_path):
    bare = tensorlift.load(train_walker(tmp_path).eval(), threads=1)
    model, texts = tensorlift.load(tmp_path, threads=1), walks(8, 30, torch.Generator().manual_seed(1)).tolist()

    def tokens_per_pass(model):
        replies = [model.generate(text[:5], 25, decode="draft", draft_width=4) for text in texts]
        assert [x.token_ids for x in replies] == [text[5:] for text in texts]
        return 8 * 24 / sum(x.timings.decode_steps for x in replies)

    assert tokens_per_pass(model) > 3.5 and tokens_per_pass(bare) < 1.2
