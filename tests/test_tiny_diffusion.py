"""The example's model, trained here, in every way of decoding."""

import json
import os
import pty
import string
import subprocess
import sys

import msgspec
import numpy as np
import pytest

import tensorlift
from examples import tiny_diffusion
from tensorlift import Model, TensorliftError
from tensorlift.checkpoint.blocks import BLOCKS_FILE, BlockSettings
from tensorlift.frontend.blocks import export_blocks

WORDS = ["".join(word) for word in np.random.default_rng(0).choice(list(string.ascii_lowercase), (20, 12))]


def shifted(word):
    return word.translate(str.maketrans(string.ascii_lowercase, string.ascii_lowercase[1:] + "a"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    tiny_diffusion.save(tiny_diffusion.train(tiny_diffusion.STEPS), path)
    tiny_diffusion.save_tokenizer(path)
    return path


@pytest.mark.parametrize(
    ("decode", "width", "more_than"), [("causal", None, 0), ("auto", None, 0), ("draft", 8, 2), ("denoise", None, 2)]
)
def test_it_solves_its_task(folder, decode, width, more_than):
    model = tensorlift.load(folder)
    replies = [model.generate(f"{word}=", decode=decode, draft_width=width) for word in WORDS]
    assert [(reply.text, reply.finish_reason) for reply in replies] == [(shifted(word), "stop") for word in WORDS]
    assert np.mean([reply.timings.tokens_per_pass for reply in replies]) > more_than


def test_a_terminal_sees_the_block_fill_in(folder):
    command = [sys.executable, "-m", "tensorlift", "run", folder, f"{WORDS[0]}=", "--decode", "denoise"]
    assert subprocess.check_output(command, text=True) == shifted(WORDS[0]) + "\n"
    screen, terminal = pty.openpty()
    subprocess.run(command, stdout=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    shown = os.read(screen, 1 << 16).decode()
    os.close(screen), os.close(terminal)
    assert f"\x1b[2m{shifted(WORDS[0])[:8]}" in shown and shown.endswith(shifted(WORDS[0]) + "\r\n")


def configured(folder, tmp_path, **generation):
    model = tensorlift.load(folder)
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    export_blocks(tiny_diffusion.new_model(), tmp_path, tmp_path)
    settings = msgspec.json.decode((tmp_path / BLOCKS_FILE).read_bytes(), type=BlockSettings)
    return Model(model.engine, model.tokenizer, model.stop_ids, settings)


def test_the_generation_config_steers_denoising_alone(folder, tmp_path):
    blocks, prompt = {"block_size": 8, "mask_token_id": tiny_diffusion.MASK}, "abcdefghijab="
    model = configured(folder, tmp_path, presence_penalty=100, pad_token_id=None, **blocks)
    assert model.generate(prompt).text == model.generate(prompt, decode="denoise", presence_penalty=0).text
    assert not set("bc") & set(model.generate(prompt, 12, decode="denoise").text[8:])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"block_size": 5}, "must divide 32"), ({}, "mask_token_id"), ({"denoising_config": {"algorithm": "x"}}, "'x'")],
)
def test_settings_that_make_no_sense_are_named(folder, tmp_path, settings, cause):
    with pytest.raises(TensorliftError, match=cause):
        configured(folder, tmp_path, **settings).stream("a", decode="denoise")
