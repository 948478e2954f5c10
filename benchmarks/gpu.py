"""The GPU backend beside transformers and flash-linear-attention, offline and on seeded random weights.

python -m benchmarks.gpu [MODEL ...]

With no GPU, TRITON_INTERPRET=1 runs the same steps on a toy. Its times say nothing about a GPU.
"""

import argparse
import gc
import time
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from transformers import AutoModelForCausalLM, GraniteMoeConfig, LlamaConfig

import tensorlift
from benchmarks.hybrid import hybrid
from tensorlift import ops
from tensorlift.backends.gpu.device import open_device, synchronise
from tensorlift.runtime import speed


def sizes(vocabulary, hidden, inner, heads, key_heads, layers):
    names = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads num_hidden_layers"
    return dict(zip(names.split(), (vocabulary, hidden, inner, heads, key_heads, layers), strict=True))


def dense(layers=30):
    return LlamaConfig(**sizes(49_152, 576, 1536, 9, 3, layers), tie_word_embeddings=True)


def moe(layers=24):
    experts = {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 1 / 64}
    return GraniteMoeConfig(**sizes(49_155, 1024, 512, 16, 8, layers), **experts, tie_word_embeddings=True)


def large(layers=32):
    return LlamaConfig(**sizes(128_256, 4096, 14_336, 32, 8, layers))


def toy():
    return LlamaConfig(**sizes(32, 32, 32, 2, 1, 1))


MODELS = {"dense": dense, "moe": moe, "hybrid": hybrid, "8b": large, "toy": toy}


def seconds(device, rounds, *sides):
    """The median for each side. They take turns, after a round that compiles and warms up."""

    def timed(run):
        synchronise(device)
        started = time.perf_counter()
        run()
        synchronise(device)
        return time.perf_counter() - started

    return [
        median(times[1:]) for times in zip(*([timed(run) for run in sides] for _ in range(rounds + 1)), strict=True)
    ]


@torch.no_grad()
def compare_model(name, device, prompt, reply, rounds):
    torch.manual_seed(0)
    with device:
        peer = AutoModelForCausalLM.from_config(MODELS[name](), dtype=torch.bfloat16).eval()
    model = tensorlift.load(peer.cpu(), device="cuda", context=1024)
    ids, peer = speed.random_ids(model.engine, prompt), peer.to(device)
    tensor = torch.tensor([ids], device=device)
    ours, theirs, our_reply, their_reply = seconds(
        device,
        rounds,
        lambda: model.sequence().commit(ids),
        lambda: peer(tensor, logits_to_keep=1),
        lambda: model.generate(ids[:1], reply, decode="causal"),
        lambda: peer.generate(tensor[:, :1], max_new_tokens=reply, min_new_tokens=reply, pad_token_id=0),
    )
    limits = speed.Gauge(model.engine).read()
    floor = sum(limits.least_seconds(model.engine, "decode", 0, reply).values())
    print(
        f"{name}: prefill {prompt / ours:,.0f} against {prompt / theirs:,.0f} tokens/s; "
        f"decode {reply / our_reply:,.1f} against {reply / their_reply:,.1f}, "
        f"{floor / our_reply:.0%} of {limits.bytes_per_second / 1e9:,.0f} GB/s",
        flush=True,
    )


def compare_delta_rule(device, tokens, heads, size, rounds):
    q, k, v = torch.randn(3, 1, tokens, heads, size, device=device).bfloat16()
    rates, beta = torch.rand(2, 1, tokens, heads, device=device)
    inputs = [x.requires_grad_() for x in (q, k, v, -0.1 * rates, beta.bfloat16())]
    rules = {"tensorlift": ops.gated_delta}
    if find_spec("fla") and device.type == "cuda":
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        rules["flash-linear-attention"] = chunk_gated_delta_rule
    else:
        print("Without flash-linear-attention, the delta rule has no peer, and transformers' hybrid takes a slow path")

    def both_passes(rule):
        torch.autograd.grad(rule(*inputs, use_qk_l2norm_in_kernel=True)[0].sum(), inputs)

    with nullcontext() if device.type == "cuda" else ops.interpreted():
        times = seconds(device, rounds, *(partial(both_passes, rule) for rule in rules.values()))
    for name, spent in zip(rules, times, strict=True):
        print(f"delta rule with backward, {tokens} tokens, {name}: {1e3 * spent:.2f} ms")


def main(names):
    device = open_device()
    is_real = device.type == "cuda"
    print(torch.cuda.get_device_name() if is_real else "Triton's interpreter")
    for name in names or (["dense", "moe", "hybrid", "8b"] if is_real else ["toy"]):
        compare_model(name, device, *((512, 64, 3) if is_real else (3, 2, 1)))
        gc.collect()
    compare_delta_rule(device, *((4096, 16, 128, 9) if is_real else (5, 1, 16, 1)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", help=f"some of {', '.join(MODELS)}")
    main(parser.parse_args().models)
