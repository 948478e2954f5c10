"""SmolLM2 on its published weights."""

import json
import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

import tensorlift
from tensorlift.checkpoint.source import locate
from tensorlift.frontend.eager import eager_logits
from tensorlift.reference.contract import kl_divergences
from tensorlift.runtime.engine import Work
from tests.support import SMOLLM, logits_in_chunks
from tests.targets import TARGETS

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]


@pytest.fixture(scope="module")
def model():
    return tensorlift.load(SMOLLM)


@pytest.fixture(scope="module")
def comparison(model):
    """Texts, their float32 logits, and the mean KL divergence of transformers' bfloat16 from those."""
    texts = np.reshape(model.encode("\n".join(topics.values())[:20_000])[:2048], (4, -1)).tolist()
    exact, rounded = (
        np.vstack(list(eager_logits(locate(SMOLLM).folder, dtype, texts))) for dtype in ("float32", "bfloat16")
    )
    return texts, exact, kl_divergences(rounded, exact).mean()


def test_the_numerics_contract(model, comparison):
    texts, exact, limit = comparison
    ours = np.vstack([model.sequence().commit(ids, all_logits=True) for ids in texts])
    assert kl_divergences(ours, exact).mean() <= limit
    chunked = logits_in_chunks(tensorlift.load(SMOLLM, threads=3), np.array(texts[0][:140]), [63, 2, 1, 65])
    np.testing.assert_array_equal(chunked, ours[:140])


@pytest.mark.skipif("amx-emulated" not in TARGETS, reason="on the hardware, the test above runs on AMX")
def test_the_numerics_contract_on_emulated_amx(monkeypatch, comparison):
    monkeypatch.setattr(tensorlift.loading, "select_target", lambda: TARGETS["amx-emulated"])
    (texts, exact, limit), model = comparison, tensorlift.load(SMOLLM, threads=2)
    ours = np.vstack([model.sequence().commit(ids, all_logits=True) for ids in texts])
    divergence = kl_divergences(ours, exact).mean()
    print(f"{model.engine.image.target}: KL {divergence:.3g}, limit {limit:.3g}")
    assert divergence <= limit
    engine = tensorlift.load(SMOLLM, threads=3).engine
    first, second = engine.new_state(), engine.new_state()
    np.testing.assert_array_equal(engine.run([Work(first, texts[0][:127], 127)]), ours[:127])
    together = engine.run([Work(second, texts[1][:5], 5), Work(first, texts[0][127:130], 3)])
    np.testing.assert_array_equal(together, ours[[*range(512, 517), 127, 128, 129]])
    np.testing.assert_array_equal(engine.run([Work(first, texts[0][130:131], 1)]), ours[130:131])


def test_an_answer(model):
    completion = model.generate(QUESTION, max_tokens=24)
    assert "scatter" in completion.text
    assert "".join(model.stream(QUESTION, max_tokens=24)) == completion.text
    first, second, third = (model.generate(QUESTION, 12, 1.5, seed).token_ids for seed in (1, 1, 2))
    assert first == second != third


def test_a_second_turn_computes_only_its_own_tokens(model):
    sequence = model.sequence()
    first = model.generate(QUESTION, max_tokens=10, sequence=sequence)
    chat = [*QUESTION, {"role": "assistant", "content": first.text}, {"role": "user", "content": "Thanks!"}]
    second = model.generate(chat, max_tokens=5, sequence=sequence)
    assert second.timings.reused_tokens == first.timings.prompt_tokens + 9
    assert second.token_ids == model.generate(chat, max_tokens=5).token_ids


WARM_START = """
import json, sys, tensorlift
model = tensorlift.load(sys.argv[1])
text = model.generate([{"role": "user", "content": "Why is the sky blue?"}], max_tokens=24).text
peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([text, sorted({"torch", "transformers"} & set(sys.modules)), peak]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_warm_start_is_offline_light_and_needs_no_other_program(model):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PATH": ""}
    text, heavy, peak = json.loads(subprocess.check_output([sys.executable, "-c", WARM_START, SMOLLM], env=environment))
    assert text == model.generate(QUESTION, max_tokens=24).text
    assert heavy == []
    assert peak < (locate(SMOLLM).folder / "model.safetensors").stat().st_size + 250e6
