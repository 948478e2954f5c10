"""Tiny checkpoints and data to fine-tune, and ways to run the command on them."""

import json
import os
import subprocess
import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from benchmarks.small_models import small_model
from tensorlift.cli import app

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# Long enough for a busy machine, and short enough to tell a hang.
TIME_LIMIT = 120


def tokenizer(template=TEMPLATE):
    """A token for each byte."""
    names = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="<pad>", chat_template=template
    )


def save_checkpoint(folder, model_type, dtype=torch.float32, template=TEMPLATE, **overrides):
    small_model(model_type, **{"num_hidden_layers": 2, "vocab_size": 260} | overrides).to(dtype).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def save_sums(path, count=20):
    rows = [{"prompt": f"{n} + {n * n}?", "completion": f"It is {n + n * n}." + "!" * (n % 5)} for n in range(count)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def finetune(model, data, out, *options):
    """In this process. Returns what it said on stderr."""
    arguments = ["finetune", model, data, "--out", out, "--threads", 1, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stderr


def start_ranks(count, port, *arguments):
    """As torchrun would, but with nothing that stops the others when one fails."""
    shared = os.environ | {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    command = [sys.executable, *map(str, arguments)]
    return [
        subprocess.Popen(command, env=shared | {"RANK": str(rank)}, stderr=subprocess.PIPE, text=True)
        for rank in range(count)
    ]


def metrics(out, name="loss"):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]
