"""A checkpoint's code runs only when it is trusted, and the cache knows which code that was."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import dynamic_module_utils

import tensorlift
from tensorlift import TensorliftError
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tests.cli.conftest import command  # noqa: F401
from tests.frontend.test_checkpoint import edit_config
from tests.support import randn

IDS = [3, 1, 4, 1, 5]
FILES = {
    "configuration.py": """
import os, pathlib
from transformers import PreTrainedConfig

pathlib.Path(os.environ["CODE_RAN"]).touch()

class HomemadeConfig(PreTrainedConfig):
    model_type = "homemade"
    vocab_size: int = 11
    max_position_embeddings: int = 64
""",
    "activation.py": "def activate(x):\n    return x.tanh()\n",
    "modeling.py": """
import torch
from transformers import PreTrainedModel
from .activation import activate
from .configuration import HomemadeConfig

class Homemade(PreTrainedModel):
    config_class = HomemadeConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed, self.head = torch.nn.Embedding(11, 8), torch.nn.Linear(8, 11, bias=False)
        self.register_buffer("shift", torch.linspace(0, 1, 8), persistent=False)
        self.post_init()

    def forward(self, input_ids, **options):
        return (self.head(activate(self.embed(input_ids) + self.shift)),)
""",
}
WEIGHTS = {"embed.weight": randn(11, 8), "head.weight": randn(11, 8, seed=1)}
AUTO_MAP = {"AutoConfig": "configuration.HomemadeConfig", "AutoModelForCausalLM": "modeling.Homemade"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CODE_RAN", str(tmp_path / "ran"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder := tmp_path / "model").mkdir()
    config = {"model_type": "homemade", "architectures": ["Homemade"], "auto_map": AUTO_MAP}
    for name, text in (FILES | {"config.json": json.dumps(config)}).items():
        (folder / name).write_text(text)
    save_file(WEIGHTS, folder / "model.safetensors")
    Tokenizer(models.BPE({x: n for n, x in enumerate("abcdefghijk")}, [])).save(str(folder / "tokenizer.json"))
    yield folder
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def assert_computes(activation, model):
    expected = activation(WEIGHTS["embed.weight"][IDS] + torch.linspace(0, 1, 8)) @ WEIGHTS["head.weight"].T
    assert relative_rms_error(model.sequence().commit(IDS, all_logits=True), np.asarray(expected)) <= FLOAT32_LIMIT


def test_code_runs_only_when_trusted_and_is_part_of_the_key(folder):
    with pytest.raises(TensorliftError, match=r"needs remote code.*trust_remote_code=True"):
        tensorlift.load(folder)
    assert not (folder.parent / "ran").exists()

    assert_computes(torch.tanh, model := tensorlift.load(folder, trust_remote_code=True))
    assert (folder.parent / "ran").exists() and model.encode("bad") == [1, 0, 3]
    with pytest.raises(TensorliftError, match="needs remote code"):  # Neither the cache nor this process lets it in.
        tensorlift.load(folder)

    (folder / "activation.py").write_text(FILES["activation.py"].replace("tanh", "relu"))
    assert_computes(torch.relu, tensorlift.load(folder, trust_remote_code=True))


def test_a_cached_load_warns_again_of_experts_that_run_on_every_token(folder):
    experts = "(x.argmax(-1, keepdim=True) == 0) * (x @ torch.eye(8).flip(0))"
    (folder / "activation.py").write_text(f"import torch\n\ndef activate(x):\n    return {experts}\n")
    for _ in range(2):
        (folder.parent / "ran").unlink(missing_ok=True)
        with pytest.warns(UserWarning, match="activation.py:4  these experts run on every token"):
            tensorlift.load(folder, trust_remote_code=True)
    assert not (folder.parent / "ran").exists()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("someone/else--modeling.Homemade", "takes its code from someone/else"),
        ("absent.Homemade", "no absent.py is beside it"),
        (None, "names no AutoModelForCausalLM"),
    ],
)
def test_code_that_is_not_in_the_checkpoint_is_refused(folder, reference, message):
    edit_config(folder, auto_map=AUTO_MAP | {"AutoModelForCausalLM": reference})
    with pytest.raises(TensorliftError, match=message):
        tensorlift.load(folder, trust_remote_code=True)


def test_trust_is_not_a_string(folder):
    with pytest.raises(TensorliftError, match="True or False"):
        tensorlift.load(folder, trust_remote_code="no")
    assert not (folder.parent / "ran").exists()


def test_the_commands_take_the_flag(folder, command):  # noqa: F811
    assert "--trust-remote-code" in command("explain", folder)[0]
    code, out, _ = command("explain", folder, "--trust-remote-code")
    assert code == 0 and "activation.py:2" in out
    # transformers leaves a buffer unwritten unless the checkpoint stores it.
    (folder / "modeling.py").write_text(FILES["modeling.py"].replace(" + self.shift", ""))
    code, out, _ = command("verify", folder, "--trust-remote-code", "--tokens", 40)
    assert code == 0 and out.startswith("PASS")
