"""Keeps one OpenVINO pipeline loaded, and times it on request. openvino_peer.py runs it with OpenVINO's own Python.

A line of input gives the tokens of each phase in JSON, and a line of output gives their tokens per second.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

# Enough to read the weights back in, if they were paged out during another engine's turn.
PAGE_IN_TOKENS = 16


class Timer:
    def __init__(self, export: Path, threads: int) -> None:
        config = json.loads((export / "config.json").read_text(encoding="utf-8"))
        self._vocabulary = config.get("text_config", config)["vocab_size"]
        self._pipeline = openvino_genai.LLMPipeline(export, "CPU", INFERENCE_NUM_THREADS=threads)
        self._random = np.random.default_rng(0)

    def rate(self, phase: str, tokens: int) -> float:
        if phase == "prefill":
            started = time.perf_counter()
            self._generate(prompt_tokens=tokens, new_tokens=1)
            return tokens / (time.perf_counter() - started)
        # The time per output token leaves out the first, which comes from the prompt.
        metrics = self._generate(prompt_tokens=1, new_tokens=tokens + 1).perf_metrics
        return 1000 / metrics.get_tpot().mean

    def _generate(self, prompt_tokens: int, new_tokens: int) -> openvino_genai.EncodedResults:
        # Fresh ids each time, because the pipeline caches prefixes.
        ids = self._random.integers(self._vocabulary, size=(1, prompt_tokens), dtype=np.int64)
        prompt = openvino_genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        # A config of our own is greedy, whatever sampling the checkpoint asks for.
        config = openvino_genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True)
        return self._pipeline.generate(prompt, config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("export", type=Path)
    parser.add_argument("threads", type=int)
    options = parser.parse_args()
    # Whatever the library prints goes to stderr, so that it cannot be taken for a reply.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    timer = Timer(options.export, options.threads)
    for line in sys.stdin:
        timer.rate("prefill", PAGE_IN_TOKENS)
        rates = {phase: timer.rate(phase, tokens) for phase, tokens in json.loads(line).items()}
        print(json.dumps(rates), file=replies, flush=True)


if __name__ == "__main__":
    main()
