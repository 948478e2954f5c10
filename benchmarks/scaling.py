"""Costs that must not grow with the wrong thing. Linux only.

python benchmarks/scaling.py HYBRID_FOLDER
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import transformers
from small_models import small_model

import tensorlift
from tensorlift.runtime import speed

REPEATS = 15
LONG_PROMPT = 16_000

# Prints the process's peak memory, and the size of the state.
MEASURED = """
import sys, tensorlift
sequence = tensorlift.load(sys.argv[1]).sequence()
if tokens := int(sys.argv[2]):
    sequence.commit(range(tokens))
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")), sequence.state_bytes)
"""


def median_milliseconds(*jobs: Callable[[], object]) -> list[float]:
    """The jobs take turns, so that noise reaches all alike."""

    def timed(job: Callable[[], object]) -> float:
        started = time.perf_counter()
        job()
        return 1e3 * (time.perf_counter() - started)

    return [median(runs) for runs in zip(*([timed(job) for job in jobs] for _ in range(REPEATS)), strict=True)]


def megabytes(folder: Path, tokens: int, **environment: str) -> tuple[float, float]:
    command = [sys.executable, "-c", MEASURED, str(folder), str(tokens)]
    peak, state = map(int, subprocess.check_output(command, env=os.environ | environment).split())
    return peak * 1024 / 1e6, state / 1e6


def idle_experts() -> None:
    def decoding(experts: int) -> Callable[[], float]:
        sizes = {"hidden_size": 256, "moe_intermediate_size": 512, "num_hidden_layers": 4, "num_experts_per_tok": 8}
        module = small_model("qwen3_moe", most_parameters=1e9, num_experts=experts, **sizes)
        model = tensorlift.load(module)
        return lambda: speed.seconds("decode", model.sequence(), speed.random_ids(model.engine, 32))

    few, many = median_milliseconds(decoding(16), decoding(256))
    print(f"32 tokens through the top 8 of 16 experts: {few:.1f} ms; of 256: {many:.1f} ms")


def drafts(folder: Path) -> None:
    sequence = tensorlift.load(folder).sequence()
    sequence.commit(range(200))

    def verify_and_rewind() -> None:
        sequence.commit([1, 2, 3, 4], all_logits=True)
        sequence.rewind(len(sequence) - 2)

    together, singly = median_milliseconds(verify_and_rewind, lambda: [sequence.commit([x]) for x in range(4)])
    print(f"verifying 4 tokens and dropping 2: {together:.0f} ms; 4 single steps: {singly:.0f} ms")


def first_load() -> None:
    for layers in (4, 16):
        with tempfile.TemporaryDirectory() as name:
            folder, sizes = Path(name), {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 16}
            small_model("qwen3_moe", most_parameters=1e9, num_hidden_layers=layers, **sizes).save_pretrained(folder)
            weights = (folder / "model.safetensors").stat().st_size / 1e6
            peak, _ = megabytes(folder, 0, TENSORLIFT_CACHE=str(folder / "cache"))
            print(f"first load of {layers} layers, {weights:.0f} MB of weights: peak {peak:.0f} MB")


def long_prompt(folder: Path) -> None:
    weights = (folder / "model.safetensors").stat().st_size / 1e6
    peak, state = megabytes(folder, LONG_PROMPT)
    rest = peak - weights - state
    print(f"{LONG_PROMPT} tokens: peak {peak:.0f} MB = weights {weights:.0f} + state {state:.0f} + {rest:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("hybrid", type=Path, help="a folder that hybrid.py wrote")
    hybrid = parser.parse_args().hybrid
    transformers.logging.disable_progress_bar()
    idle_experts()
    drafts(hybrid)
    first_load()
    long_prompt(hybrid)
