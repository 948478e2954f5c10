"""Mean KL divergence from transformers in float32, beside llama.cpp on the same tokens.

python benchmarks/accuracy.py MODEL ... [--llama-bench PATH]

Without --llama-bench it measures tensorlift alone. With it, it needs the llama-cpp-python package.
"""

import argparse
import inspect
import textwrap
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from llama_cpp_peer import TYPES, LlamaCpp
from tables import header, row

import tensorlift
from tensorlift.checkpoint.source import locate
from tensorlift.frontend.eager import eager_logits
from tensorlift.reference.contract import kl_divergences

TEXT_TOKENS = 512
TEXTS_OF_EACH_KIND = 4

# A model's size includes its RoPE table, which grows with the context.
load = partial(tensorlift.load, context=TEXT_TOKENS)


def sample_texts(model: tensorlift.Model) -> list[list[int]]:
    """Prose from Python's language reference, and code from its library."""
    tokens = TEXT_TOKENS * TEXTS_OF_EACH_KIND
    sources = topics["execmodel"] + topics["types"], inspect.getsource(textwrap)
    return np.reshape([model.encode(source)[:tokens] for source in sources], (-1, TEXT_TOKENS)).tolist()


def mean_kl(logits: Iterable[np.ndarray], exact: list[np.ndarray]) -> float:
    return np.mean([kl_divergences(actual, expected) for actual, expected in zip(logits, exact, strict=True)])


def llama_logits(gguf: Path, threads: int, texts: list[list[int]]) -> Iterator[np.ndarray]:
    # Imported here, so that tensorlift can be measured without the binding.
    from llama_cpp import Llama

    peer = Llama(
        str(gguf), n_ctx=TEXT_TOKENS, logits_all=True, verbose=False, n_threads=threads, n_threads_batch=threads
    )
    for ids in texts:
        peer.reset()
        peer.eval(ids)
        yield peer.scores[: len(ids)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--weights", nargs="+", choices=TYPES, default=list(TYPES))
    parser.add_argument("--llama-bench", type=Path, help="as in throughput.py, to make the GGUF files")
    options = parser.parse_args()
    columns = ["Model", "Weights", "KL", "MB"]
    if options.llama_bench:
        columns += ["llama.cpp", "Its KL", "Its MB"]
    print(header(columns))
    for name in options.models:
        texts = sample_texts(load(name, options.weights[0]))
        exact = list(eager_logits(locate(name).folder, "float32", texts))
        for weights in options.weights:
            model = load(name, weights)
            ours = mean_kl((model.sequence().commit(ids, all_logits=True) for ids in texts), exact)
            entries = [Path(name).name, weights, f"{ours:.3g}", f"{model.engine.weight_bytes / 1e6:.0f}"]
            if options.llama_bench:
                gguf = LlamaCpp(options.llama_bench).gguf(name, weights)
                theirs = mean_kl(llama_logits(gguf, model.engine.threads, texts), exact)
                entries += [TYPES[weights], f"{theirs:.3g}", f"{gguf.stat().st_size / 1e6:.0f}"]
            print(row(entries), flush=True)


if __name__ == "__main__":
    main()
