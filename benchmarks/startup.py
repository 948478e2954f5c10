"""Time to the first token from a new process, cold and warm, beside Inductor and transformers. Linux only.

python benchmarks/startup.py MODEL
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import NamedTuple

from tensorlift.checkpoint.source import locate

PROMPT = "Why is the sky blue?"
ROUNDS = 3

TRANSFORMERS = f"""
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = AutoTokenizer.from_pretrained(sys.argv[1]), AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{{"role": "user", "content": {PROMPT!r}}}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]), flush=True)
"""

# Prints the seconds of compiling alone, without imports, loading or the pass itself.
INDUCTOR = """
import sys, time, torch
from transformers import AutoModelForCausalLM
model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.zeros(1, 512, dtype=torch.long)
compiled = torch.compile(model)
with torch.inference_mode():
    times = []
    for _ in range(2):
        started = time.perf_counter()
        compiled(ids, use_cache=False, logits_to_keep=1)
        times.append(time.perf_counter() - started)
print(times[0] - times[1], flush=True)
"""


class Run(NamedTuple):
    seconds: float  # Until the process printed something.
    megabytes: float  # At its peak.
    text: bytes


def first_output(arguments: list[str], **environment: str) -> Run:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=os.environ | environment
    )
    output = process.stdout.read(1)
    seconds = time.perf_counter() - started
    output += process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: python {' '.join(arguments)}")
    return Run(seconds, usage.ru_maxrss * 1024 / 1e6, output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--no-inductor", action="store_true", help="skip the slowest part, which needs a C++ compiler")
    options = parser.parse_args()
    weights = sum(file.stat().st_size for file in locate(options.model).folder.glob("*.safetensors")) / 1e6

    ours = ["-m", "tensorlift", "run", options.model, PROMPT, "--max-tokens", "64"]
    cold, warm, peer, inductor = [], [], [], []
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(first_output(ours, TENSORLIFT_CACHE=cache))
            warm.append(first_output(ours, TENSORLIFT_CACHE=cache))
            peer.append(first_output(["-c", TRANSFORMERS, options.model]))
            if not options.no_inductor:
                inductor.append(
                    float(first_output(["-c", INDUCTOR, options.model], TORCHINDUCTOR_CACHE_DIR=cache).text)
                )

    first, later, peer_start = (median(run.seconds for run in runs) for runs in (cold, warm, peer))
    print(f"first load, to the first token: {first:.1f} s, peak {max(run.megabytes for run in cold):.0f} MB")
    print(f"later start: {later:.2f} s, transformers {peer_start:.2f} s, ratio {later / peer_start:.2f}")
    print(f"peak memory: {max(run.megabytes for run in warm):.0f} MB, of which weights {weights:.0f} MB")
    if inductor:
        print(f"Inductor's first compile: {median(inductor):.0f} s, ratio {first / median(inductor):.2f}")


if __name__ == "__main__":
    main()
