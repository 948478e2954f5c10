"""Embedding speed beside PyTorch, ONNX Runtime and OpenVINO, tokenising included.

pip install ".[bench]" openvino nncf
python -m benchmarks.embedding sentence-transformers/all-MiniLM-L6-v2

The texts are cut from Python's own help, with lengths spread evenly on a log scale.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tensorlift
from benchmarks.embedding_peers import Peers

Embed = Callable[[Sequence[str]], np.ndarray]
QUERY = "How do I sort a dictionary by its values?"
BATCH_SIZES = 4, 8, 16, 32
# Idle thread pools spin for a while, which would slow whoever runs next.
SETTLE_SECONDS = 0.25


def mixed_texts(count: int, seed: int = 0) -> list[str]:
    """Of 4 to 160 words."""
    draw, words = random.Random(seed), [x for x in " ".join(topics.values()).split() if x[0].isalpha()]
    starts = (draw.randrange(len(words) - 160) for _ in range(count))
    return [" ".join(words[start : start + round(4 * 40 ** draw.random())]) for start in starts]


def seconds(embed: Embed, texts: Sequence[str]) -> float:
    started = time.perf_counter()
    embed(texts)
    return time.perf_counter() - started


def with_best_size(sized: Callable[[int, Sequence[str]], np.ndarray], texts: Sequence[str]) -> tuple[int, Embed]:
    """Runs of neighbours in length stand in for the whole, so that they have as little padding."""
    ordered, run = sorted(texts, key=len), max(BATCH_SIZES)
    sample = [text for start in range(len(texts) // 8, len(texts), len(texts) // 4) for text in ordered[start:][:run]]
    size = min(BATCH_SIZES, key=lambda size: min(seconds(partial(sized, size), sample) for _ in range(2)))
    return size, partial(sized, size)


def main(model: str, texts: int, threads: int, repeats: int, types: list[str], folder: Path | None) -> None:
    corpus, engines = mixed_texts(texts), dict[tuple[str, str], Embed]()
    for dtype in types:
        encoder = tensorlift.load_encoder(model, "auto" if dtype == "float32" else dtype, threads)
        engines[dtype, "tensorlift"] = encoder.embed
    with tempfile.TemporaryDirectory() as temporary:
        peers = Peers(model, encoder.engine.image.context, threads, folder or Path(temporary))
        for name, dtype, run in peers.each(mixed_texts(128, seed=1)):
            if dtype in types:
                size, embed = with_best_size(partial(peers.embed, run), corpus)
                engines[dtype, f"{name}, batches of {size}"] = embed

    exact = tensorlift.load_encoder(model, threads=threads).embed(corpus[:200])
    times, queries = ({key: list[float]() for key in engines} for _ in range(2))
    for _ in range(repeats):
        for key, embed in sorted(engines.items()):
            time.sleep(SETTLE_SECONDS)
            times[key].append(seconds(embed, corpus))
            queries[key] += [seconds(embed, [QUERY]) for _ in range(30)]
    print("| Type | Engine | Texts/s | Ours, as a multiple | One query, ms | Least cosine | Mean cosine |")
    print("|---|---|---|---|---|---|---|")
    for (dtype, name), embed in sorted(engines.items()):
        found = embed(corpus[:200])
        cosines = (found * exact).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(exact, axis=1)
        ratio = np.median(np.divide(times[dtype, name], times[dtype, "tensorlift"]))
        speed, query = texts / statistics.median(times[dtype, name]), 1e3 * statistics.median(queries[dtype, name])
        accuracy = f"{cosines.min():.4f} | {cosines.mean():.4f}"
        print(f"| {dtype} | {name} | {speed:.0f} | {ratio:.2f} | {query:.2f} | {accuracy} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16", "int8"])
    parser.add_argument("--folder", type=Path, help="keeps the peers' exported models")
    main(**vars(parser.parse_args()))
