"""`verify` on a model that amplifies rounding."""

import json

import pytest
import torch
import typer

from tensorlift.cli.verify import Verdict, _beside_float64, verify
from tensorlift.runtime.sequence import Sequence
from tests.support import small_model


def test_a_model_that_amplifies_rounding_is_judged_against_float64(tmp_path, capsys, monkeypatch):
    module = small_model("llama", num_hidden_layers=1)
    # Its logits are small differences of large sums.
    with torch.no_grad():
        module.model.embed_tokens.weight[:, [0, -1]] = 1e4
        module.lm_head.weight[:, [0, -1]] = torch.tensor([1.0, -1.0]) / module.model.norm.weight[[0, -1]]
    module.save_pretrained(tmp_path)

    def result():
        with pytest.raises(typer.Exit):
            verify(str(tmp_path), tokens=100, json=True)
        return json.loads(capsys.readouterr().out)

    sound = result()
    assert sound["passed"] and sound["measure"].endswith("from float64") and "amplifies rounding" in sound["note"]
    commit = Sequence.commit
    monkeypatch.setattr(Sequence, "commit", lambda *arguments, **options: commit(*arguments, **options) * 1.05)
    assert not result()["passed"]


def test_only_a_moderate_amplification_changes_the_limit():
    failed = Verdict("relative RMS error", 0.3, 1e-4)
    assert _beside_float64(failed, 0.3, 1e-6) == failed
    chaotic = _beside_float64(failed, 0.3, 0.3)
    assert chaotic.error > chaotic.limit and "too far for any verdict" in chaotic.note
