"""Trains a tiny block-diffusion hybrid with experts to shift twelve letters by one, and saves it in the Clover layout.

python examples/tiny_diffusion.py FOLDER
tensorlift run FOLDER "abcdefghijkl=" --decode denoise

The reply to that is "bcdefghijklm". Each step teaches both ways to decode: the clean text causally, and one noisy
block through the preview.
"""

import argparse
import json
import string
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Qwen3_5MoeTextConfig, TokenizersBackend

import tensorlift
from tensorlift import GdnPreviewWeights, ops
from tensorlift.frontend.checkpoint import clover

LETTERS, BLOCK, CORESET_TOP_P, STEPS = 12, 8, 0.9, 250
VOCABULARY = [*string.ascii_lowercase, "=", "<end>", "<mask>", "?"]
EQUALS, END, MASK = (VOCABULARY.index(token) for token in ("=", "<end>", "<mask>"))


def new_model():
    config = Qwen3_5MoeTextConfig(
        vocab_size=len(VOCABULARY),
        eos_token_id=END,
        max_position_embeddings=256,
        hidden_size=64,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5},
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_expert_intermediate_size=32,
        initializer_range=0.06,
    )
    model = AutoModelForCausalLM.from_config(config)
    clover.add_preview_weights(model)
    return model


def delta_layer(layer, x, clean, start):
    """The first `clean` rows of x are text, and the others a block that sees that text up to `start`."""
    qkv, taps, heads = layer.in_proj_qkv(x), layer.conv1d.weight[:, 0], layer.num_v_heads
    g = -layer.A_log.exp() * F.softplus(layer.in_proj_a(x) + layer.dt_bias)
    mixed = ops.causal_conv(qkv[:, :clean].mT, taps, activation="silu").mT
    q, k, v = (
        part.unflatten(2, (-1, layer.head_k_dim)) for part in mixed.split([layer.key_dim] * 2 + [layer.value_dim], 2)
    )
    inputs = q, k, v, g[:, :clean], layer.in_proj_b(x[:, :clean]).sigmoid()
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    before, state = ops.gated_delta(*(part[:, :start] for part in inputs), **options)
    after, _ = ops.gated_delta(*(part[:, start:] for part in inputs), initial_state=state, **options)

    weights = GdnPreviewWeights(*(layer.get_parameter(name).flatten() for name in clover.TENSORS))
    ring = qkv[:, start - taps.shape[1] + 1 : start].mT
    block = ops.gdn_preview(qkv[:, clean:], g[:, clean:], taps, ring, state, weights)
    gate = layer.in_proj_z(x).unflatten(2, (heads, -1))
    return layer.out_proj(layer.norm(torch.cat([before, after, block], 1), gate).flatten(2))


@torch.no_grad()
def outside_coreset(logits, k):
    """Which experts [batch, 1, E] a block with these router logits leaves out."""
    values, chosen = logits.softmax(2).topk(k)
    mass, order = torch.zeros_like(logits).scatter(2, chosen, values).sum(1).sort(descending=True, stable=True)
    is_late = mass.cumsum(1) - mass >= CORESET_TOP_P * mass.sum(1, keepdim=True)
    return torch.zeros_like(is_late).scatter(1, order, is_late)[:, None]


def expert_layer(layer, x, clean):
    logits, k = F.linear(x, layer.gate.weight), layer.gate.top_k
    block = logits[:, clean:].masked_fill(outside_coreset(logits[:, clean:], k), -torch.inf)
    weights, chosen = torch.cat([logits[:, :clean], block], 1).flatten(0, 1).softmax(1).topk(k)
    routed = layer.experts(x.flatten(0, 1), chosen, weights / weights.sum(1, keepdim=True)).view_as(x)
    return routed + layer.shared_expert_gate(x).sigmoid() * layer.shared_expert(x)


def logits_of(model, text, block, start):
    """Causal logits for the text, and previewed ones for a block that follows its first `start` tokens."""
    clean, rows = text.shape[1], block.shape[1]
    x = model.model.embed_tokens(torch.cat([text, block], 1))
    rope = model.model.rotary_emb(x, torch.cat([torch.arange(clean), start + torch.arange(rows)])[None, None])
    sees = torch.ones(clean + rows, clean + rows, dtype=torch.bool).tril()
    sees[clean:, start:clean], sees[clean:, clean:] = False, True
    for layer in model.model.layers:
        normed = layer.input_layernorm(x)
        if hasattr(layer, "linear_attn"):
            x = x + delta_layer(layer.linear_attn, normed, clean, start)
        else:
            x = x + layer.self_attn(normed, rope, sees[None, None])[0]
        x = x + expert_layer(layer.mlp, layer.post_attention_layernorm(x), clean)
    return model.lm_head(model.model.norm(x)).split([clean, rows], 1)


def losses(model, batch):
    letters = torch.randint(EQUALS, (batch, LETTERS))
    padded = torch.cat(
        [letters, torch.full((batch, 1), EQUALS), (letters + 1) % EQUALS, torch.full((batch, BLOCK), END)], 1
    )
    reply, end = LETTERS + 1, 2 * LETTERS + 1
    # Drafts start at any token of a reply, and are of any width.
    start, rows = int(torch.randint(reply, end, ())), min(int(torch.randint(2, 2 * BLOCK, ())), BLOCK)
    block = padded[:, start : start + rows]
    masked = torch.rand(block.shape) < torch.empty(batch, 1).uniform_(0.001, 1)
    causal, previewed = logits_of(model, padded[:, :end], block.masked_fill(masked, MASK), start)
    return (
        F.cross_entropy(causal[:, reply - 1 :].mT, padded[:, reply : end + 1]),
        F.cross_entropy(previewed[masked], block[masked]),
    )


def train(steps, batch=24):
    torch.manual_seed(0)
    model = tensorlift.optimize(new_model())
    optimiser = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 6e-3, steps, pct_start=0.1, cycle_momentum=False)
    for step in range(1, steps + 1):
        causal, masked = losses(model, batch)
        (causal + masked).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: causal loss {causal.item():.4f}, masked loss {masked.item():.4f}", flush=True)
    return model


def save(model, folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    own = {"block_size": BLOCK, "mask_token_id": MASK, "moe_block_coreset_top_p": CORESET_TOP_P}
    fields = model.config.to_diff_dict() | own | {"model_type": clover.MODEL_TYPE} | config
    (folder / "config.json").write_text(json.dumps(fields, indent=2))


def save_tokenizer(folder):
    ids = {token: number for number, token in enumerate(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[], unk_token="?"))
    backend.decoder = tokenizers.decoders.Fuse()
    TokenizersBackend(tokenizer_object=backend, eos_token="<end>", mask_token="<mask>").save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS)
    arguments = parser.parse_args()
    save(train(arguments.steps), arguments.folder)
    save_tokenizer(arguments.folder)
