"""Mean KL divergence from transformers in float32, beside llama.cpp on the same tokens. Needs llama-cpp-python.

python benchmarks/accuracy.py MODEL ... --llama-bench PATH
"""

import argparse
import inspect
import textwrap
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from llama_cpp import Llama
from llama_cpp_peer import TYPES, LlamaCpp

import tensorlift
from tensorlift.frontend.eager import eager_logits
from tensorlift.reference.contract import kl_divergences
from tensorlift.runtime.source import locate

TEXT_TOKENS = 512
TEXTS_OF_EACH_KIND = 4

# A model's size includes its RoPE table, which grows with the context.
load = partial(tensorlift.load, context=TEXT_TOKENS)


def sample_texts(model: tensorlift.Model) -> list[list[int]]:
    """Prose from Python's language reference, and code from its library."""
    tokens = TEXT_TOKENS * TEXTS_OF_EACH_KIND
    sources = topics["execmodel"] + topics["types"], inspect.getsource(textwrap)
    return np.reshape([model.encode(source)[:tokens] for source in sources], (-1, TEXT_TOKENS)).tolist()


def llama_logits(peer: Llama, ids: list[int]) -> np.ndarray:
    peer.reset()
    peer.eval(ids)
    return peer.scores[: len(ids)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--llama-bench", type=Path, required=True, help="as in throughput.py, to make the GGUF files")
    options = parser.parse_args()
    print("| Model | Weights | KL | MB | llama.cpp | Its KL | Its MB |\n|---|---|---|---|---|---|---|")
    for name in options.models:
        texts = sample_texts(load(name))
        exact = list(eager_logits(locate(name).folder, "float32", texts))
        for weights in TYPES:
            model, gguf = load(name, weights), LlamaCpp(options.llama_bench).gguf(name, weights)
            threads = dict.fromkeys(("n_threads", "n_threads_batch"), model.engine.threads)
            peer = Llama(str(gguf), n_ctx=TEXT_TOKENS, logits_all=True, verbose=False, **threads)
            ours, theirs = (
                np.mean([kl_divergences(actual, expected) for actual, expected in zip(logits, exact, strict=True)])
                for logits in (
                    (model.sequence().commit(ids, all_logits=True) for ids in texts),
                    (llama_logits(peer, ids) for ids in texts),
                )
            )
            print(f"| {Path(name).name} | {weights} | {ours:.3g} | {model.engine.weight_bytes / 1e6:.0f} ", end="")
            print(f"| {TYPES[weights]} | {theirs:.3g} | {gguf.stat().st_size / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
