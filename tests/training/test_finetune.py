"""The command on one rank, against transformers and PEFT."""

import json
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorlift
from tensorlift import TensorliftError
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.training import export, loss, optimiser
from tensorlift.training.loop import clock
from tensorlift.training.network import Network
from tensorlift.training.ranks import Ranks
from tests.pytorch.naive import assert_near
from tests.support import eager_logits, random_ids
from tests.training.support import finetune, metrics, save_checkpoint

ALL = "gate,up,down,router,attention"
# Each step takes all twenty examples.
WHOLE = ("--batch-size", 20, "--held-out", 0, "--lr", 3e-3, "--pass-tokens", 300)


def stock_loss(model, folder, data):
    """The mean over the replies' tokens, one example at a time."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0, 0
    for row in map(json.loads, data.read_text().splitlines()):
        asked = tokenizer.encode(f"<user>{row['prompt']}</s>\n<assistant>")
        reply = tokenizer.encode(row["completion"] + "</s>")
        labels = torch.tensor([[-100] * len(asked) + reply])
        total, count = total + model(torch.tensor([asked + reply]), labels=labels).loss * len(reply), count + len(reply)
    return total / count


def stock(folder, adapter=None):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def gradient_norm(model, total):
    total.backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]).norm().item()


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "phi3", "granitemoe", "qwen3_next"])
def test_the_stock_libraries_go_on_where_a_run_ended(checkpoint, sums, tmp_path, model_type, full):
    folder = checkpoint(model_type)
    options = (*WHOLE, "--full") if full else (*WHOLE, "--train", ALL)
    finetune(folder, sums, tmp_path, *options, "--steps", 2)
    model = stock(tmp_path) if full else stock(folder, tmp_path)
    total = stock_loss(model, folder, sums)
    finetune(folder, sums, tmp_path, "--steps", 3, "--resume")
    first, _, third = metrics(tmp_path)
    assert first == pytest.approx(stock_loss(stock(folder), folder, sums).item(), rel=1e-5)
    assert third == pytest.approx(total.item(), rel=1e-5)
    assert metrics(tmp_path, "grad_norm")[2] == pytest.approx(gradient_norm(model, total), rel=1e-4)
    assert third < first
    assert metrics(tmp_path, "lr") == [3e-3] * 3
    if full:
        assert load_file(tmp_path / "model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


def test_full_weights_keep_the_tensors_that_the_text_model_does_not_read(sums, tmp_path):
    folder = save_checkpoint(tmp_path / "model", "mixtral")
    before = load_file(folder / "model.safetensors") | {"vision.weight": torch.ones(3)}
    save_file(before, folder / "model.safetensors")
    finetune(folder, sums, tmp_path / "out", "--full", "--lr", 0, "--steps", 1)
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), before, rtol=0, atol=0)


def test_steps_are_those_of_adamw_with_clipping(checkpoint, sums, tmp_path):
    folder = checkpoint("llama")
    finetune(folder, sums, tmp_path, *WHOLE, "--full", "--steps", 4, "--clip", 0.5, "--warmup", 2, "--no-packing")
    model, losses = stock(folder), []
    adam = torch.optim.AdamW(model.parameters(), weight_decay=0)
    for rate in (1.5e-3, 3e-3, 3e-3, 3e-3):
        adam.param_groups[0]["lr"] = rate
        losses.append(stock_loss(model, folder, sums))
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step(), adam.zero_grad()
    assert metrics(tmp_path) == pytest.approx([x.item() for x in losses], rel=1e-4)


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("parts", ["gate", "up", "down,up", "down,router", "attention"])
def test_only_the_chosen_parts_and_experts_change(moe, sums, tmp_path, monkeypatch, parts, full):
    monkeypatch.setattr(export, "SHARD_BYTES", 200_000)
    chosen = ("--experts", "6,1") if parts != "attention" else ()
    finetune(moe, sums, tmp_path, *WHOLE, "--steps", 2, "--train", parts, *chosen, *["--full"] * full)
    before, after = stock(moe).state_dict(), stock(tmp_path) if full else stock(moe, tmp_path).merge_and_unload()
    changed = set()
    for name, x in after.state_dict().items():
        differs = x != before[name]
        if x.dim() == 3:
            halves = zip(("gate", "up"), differs.chunk(2, 1), strict=True) if "gate_up" in name else [("down", differs)]
            changed |= {(part, expert) for part, half in halves for expert in range(8) if half[expert].any()}
        elif differs.any():
            changed.add("router" if name.endswith("mlp.gate.weight") else "attention" if "_proj" in name else name)
    in_experts = {"gate", "up", "down"} & set(parts.split(","))
    assert changed == {(part, n) for part in in_experts for n in (1, 6)} | set(parts.split(",")) - in_experts
    states = [load_file(x) for x in tmp_path.glob("tensorlift-checkpoint-2/*experts*")]
    assert {len(x) for state in states for x in state.values()} <= {2}, "a frozen expert has optimiser state"


def test_the_most_used_experts_are_chosen(moe, sums, tmp_path):
    finetune(moe, sums, tmp_path, *WHOLE, "--steps", 1, "--top-experts", 3)
    model, tokenizer, uses = stock(moe), AutoTokenizer.from_pretrained(moe), torch.zeros(8)
    model.model.layers[1].mlp.experts.register_forward_pre_hook(
        lambda _, args: uses.add_(args[1].flatten().bincount(minlength=8)) is None or None
    )
    for row in map(json.loads, sums.read_text().splitlines()):
        model(torch.tensor([tokenizer.encode(f"<user>{row['prompt']}</s>\n<assistant>{row['completion']}</s>")]))
    chosen = json.loads((tmp_path / "tensorlift-run.json").read_text())["experts"]["model.layers.1.mlp.experts"]
    assert chosen == sorted(uses.topk(3).indices.tolist())


def test_every_expert_with_rows_trains_and_the_held_out_loss_falls(checkpoint, sums, tmp_path):
    folder = checkpoint("granitemoe", dtype=torch.bfloat16)
    said = finetune(folder, sums, tmp_path, "--steps", 12, "--lr", 1e-2, "--held-out", 0.2, "--train", "gate,up,down")
    assert re.search(r"step 12/12  loss [\d.]+  [\d,]+ tokens/s  0:00:00 left\nstep 12/12  held-out loss \d", said)
    start, end = metrics(tmp_path, "held_out_loss")
    assert end < start - 1
    assert "on 16 examples; 4 held out" in said
    assert all(word in said.splitlines()[-2] for word in ("step 12/12", "loss", "tokens/s", "left"))
    for path in tmp_path.glob("tensorlift-checkpoint-12/*.b.safetensors"):
        assert load_file(path)["value"].flatten(1).any(1).all()
    assert {x.dtype for x in Network(folder, Ranks()).layers.popitem()[1].cubes.values()} == {torch.bfloat16}


@pytest.mark.parametrize(("seconds", "left"), [(3725, "1:02:05"), (3600 * 10**11, f"{10**11}:00:00")])
def test_the_time_left_is_shown_for_a_run_of_any_length(seconds, left):
    assert clock(seconds) == left


def test_the_loss_holds_a_few_rows_of_logits(checkpoint, sums, tmp_path, monkeypatch):
    rows, original = [], loss.cross_entropy
    monkeypatch.setattr(loss, "LOGIT_ROWS", 16)
    monkeypatch.setattr(
        loss, "cross_entropy", lambda logits, labels: rows.append(len(logits)) or original(logits, labels)
    )
    finetune(folder := checkpoint("llama"), sums, tmp_path, *WHOLE, "--steps", 1)
    assert max(rows) == 16
    assert metrics(tmp_path) == pytest.approx([stock_loss(stock(folder), folder, sums).item()], rel=1e-5)


def test_load_merges_an_adapter_and_sees_it_change(moe, sums, tmp_path):
    ids = random_ids(30)
    for steps in (1, 2):
        finetune(moe, sums, tmp_path, *WHOLE, "--steps", steps, "--train", ALL, "--resume")
        logits = tensorlift.load(moe, adapter=tmp_path).sequence().commit(ids, all_logits=True)
        assert relative_rms_error(logits, eager_logits(stock(moe, tmp_path), ids)) <= FLOAT32_LIMIT
    assert relative_rms_error(logits, eager_logits(stock(moe), ids)) > 100 * FLOAT32_LIMIT


def test_a_run_that_stops_while_saving_resumes_to_the_same_losses(moe, sums, tmp_path, monkeypatch):
    options = "--steps", 6, "--save-every", 2, "--batch-size", 3, "--lr", 1e-2
    finetune(moe, sums, tmp_path / "whole", *options)
    write, files = optimiser.write_tensors, len(list(tmp_path.glob("whole/tensorlift-checkpoint-6/*")))
    for fatal in (3, files + 3):
        calls = iter(range(99999))
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(optimiser, "write_tensors", lambda *x, **y: (write(*x, **y), 1 / (next(calls) - fatal)))  # noqa: B023
            finetune(moe, sums, tmp_path / "cut", *options, "--resume")
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert "Resuming after step 2" in finetune(moe, sums, tmp_path / "cut", *options, "--resume")
    for name in ("loss", "held_out_loss"):
        assert metrics(tmp_path / "cut", name) == metrics(tmp_path / "whole", name)
    assert len({(tmp_path / run / "adapter_model.safetensors").read_bytes() for run in ("cut", "whole")}) == 1
    assert sorted(x.name for x in (tmp_path / "cut").iterdir()) == [
        "adapter_config.json", "adapter_model.safetensors", "metrics.jsonl", "tensorlift-checkpoint-6",
        "tensorlift-run.json",
    ]  # fmt: skip


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(moe, sums, tmp_path):
    options = "--save-every", 1, "--resume", "--full"
    finetune(moe, sums, tmp_path, *options, "--steps", 2)
    for steps in (3, 9):
        with pytest.raises(TensorliftError, match=r"is (nan|inf)\. The checkpoint of step 2 is kept"):
            finetune(moe, sums, tmp_path, *options, "--steps", steps, "--lr", 1e39)
    assert "Resuming after step 2" in finetune(moe, sums, tmp_path, *options, "--steps", 3, "--lr", 1e-5)
    assert_near(torch.tensor(metrics(tmp_path)), torch.full([3], 6.0), 0.2)


@pytest.mark.parametrize("name", ["adapter_config.json", "metrics.jsonl", "config.json", "tensorlift-checkpoint-1"])
def test_other_files_are_never_overwritten(moe, sums, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(TensorliftError, match=f"{name} is in the way"):
        finetune(moe, sums, tmp_path, "--steps", 1, "--resume")
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [(name, "mine")]


def test_a_run_resumes_only_as_it_began(moe, sums, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other.jsonl"
    finetune(moe, sums, out, "--steps", 2)
    retrained = save_checkpoint(tmp_path / "retrained", "qwen3_moe", num_experts=8, noise=0.3)
    other.write_text(sums.read_text().replace("It is", "So"))
    for arguments, message in (
        ((moe, sums, out), "Give --resume"),
        ((moe, sums, out, "--resume", "--batch-size", 2), "--batch-size was 8"),
        ((moe, other, out, "--resume"), "the data is not the same"),
        ((retrained, sums, out, "--resume"), "the model is not the same"),
        ((moe, sums, out, "--resume", "--steps", 1), "at step 2 already"),
    ):
        with pytest.raises(TensorliftError, match=message):
            finetune(*arguments)
    next(out.glob("tensorlift-checkpoint-2/*")).write_bytes(b"cut")
    with pytest.raises(TensorliftError, match="is missing or damaged"):
        finetune(moe, sums, out, "--resume")
    shutil.rmtree(out / "tensorlift-checkpoint-2")
    with pytest.raises(TensorliftError, match="holds a result, but no checkpoint"):
        finetune(moe, sums, out, "--resume")
    (out / "tensorlift-run.json").write_text('{"version": 3}')
    with pytest.raises(TensorliftError, match="has format 3"):
        finetune(moe, sums, out, "--resume")


@pytest.mark.parametrize(
    ("model_type", "options", "message"),
    [
        ("llama", ["--train", "gate,top"], "--train takes some of"),
        ("llama", ["--train", "router"], "nothing that --train router names"),
        ("llama", ["--experts", "1"], "no experts to choose from"),
        ("llama", ["--columns", "question"], "--columns takes each field once"),
        ("llama", ["--columns", "question=prompt"], "and not for 'question'"),
        ("llama", ["--lr", "nan"], "--lr must be"),
        ("phi3", ["--train", "gate"], "gate and up in one matrix"),
        ("granitemoe", ["--experts", "99"], "--experts takes numbers from 0 to"),
        ("granitemoe", ["--ownership", "0,1,8"], "the ownership for 1 ranks"),
        ("llama4_text", [], "do not follow from its last hidden state"),
        ("gpt_oss", [], "these experts cannot be trained"),
    ],
)
def test_a_wrong_option_is_named_before_anything_is_written(checkpoint, sums, tmp_path, model_type, options, message):
    with pytest.raises(TensorliftError, match=message):
        finetune(checkpoint(model_type), sums, tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_a_model_that_would_mix_packed_examples_needs_no_packing(sums, tmp_path):
    folder = save_checkpoint(tmp_path / "model", "lfm2", layer_types=["conv", "full_attention"])
    with pytest.raises(TensorliftError, match="--no-packing"):
        finetune(folder, sums, tmp_path / "out", "--steps", 1)
    finetune(folder, sums, tmp_path / "out", *WHOLE, "--steps", 1, "--no-packing")
    assert metrics(tmp_path / "out") == pytest.approx([stock_loss(stock(folder), folder, sums).item()], rel=1e-5)
