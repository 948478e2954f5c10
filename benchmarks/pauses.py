"""How long a chat stream pauses, and a small embedding request waits, while the same server embeds a large one.

python -m benchmarks.pauses [--chat MODEL] [--embedder MODEL] [--texts 1000] [--weights int8]
python -m benchmarks.pauses --long FOLDER

The second embeds one text of 8,192 tokens, with ModernBERT-base's shape and random weights, which it keeps in FOLDER.
"""

import argparse
import json
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import numpy as np

from benchmarks.servers import EMBEDDINGS, TEXT, Server, chunks, tensorlift_server

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "the of a river stone market because quickly northern engine 1987 letters were measured beside".split()  # noqa: SIM905
# Logprobs give every token a chunk, even one that is only a part of a character.
STREAM = {"prompt": "Once upon a time", "max_tokens": 100_000, "ignore_eos": True, "stream": True, "logprobs": 0}


def write_long_encoder(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    torch.manual_seed(0)
    AutoModel.from_config(AutoConfig.for_model("modernbert")).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MINILM, model_max_length=8192).save_pretrained(folder)


def mixed_texts(count: int) -> list[str]:
    chance = random.Random(0)
    return [" ".join(chance.choices(WORDS, k=chance.randint(5, 250))) for _ in range(count)]


def embed(server: Server, texts: list[str]) -> bytes:
    """Unparsed, since this process must go on timing the stream."""
    with server.open(EMBEDDINGS, {"input": texts}) as response:
        assert response.status == 200, response.read()
        return response.read()


def timed(work: Callable[[], object]) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


def stream_beside(server: Server, work: Callable[[], object]) -> np.ndarray:
    """The gaps between chunks, from before the work starts until after it ends."""
    with server.open(TEXT, STREAM | {"seed": 0}) as response, ThreadPoolExecutor(1) as pool:
        next(stream := chunks(response))
        times, job = [perf_counter()], pool.submit(work)
        for _ in stream:
            times.append(perf_counter())
            if job.done():
                job.result()
                return np.diff(times)
    raise RuntimeError("the stream filled its context first. Embed fewer texts")


def queries_beside(server: Server, texts: list[str], waits: list[float], answers: list[bytes]) -> None:
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(embed, server, texts)
        while sleep(0.25) or not large.done():
            waits.append(timed(partial(embed, server, ["Why is the sky blue?"])))
        answers.append(large.result())


def main(chat: str, embedder: str, texts: int, weights: str, long: Path | None) -> None:
    if long and not long.exists():
        write_long_encoder(long)
    inputs = ["river " * 8190] if long else mixed_texts(texts)
    waits: list[float] = []
    answers: list[bytes] = []
    # Drafts would send tokens in bursts.
    with tensorlift_server(chat, long or embedder, "--weights", weights, "--decode", "causal") as server:
        embed(server, ["warm"])
        alone = stream_beside(server, partial(sleep, 1))
        gaps = stream_beside(server, partial(queries_beside, server, inputs, waits, answers))
    tokens = json.loads(answers[0])["usage"]["prompt_tokens"]
    print(f"{len(inputs):,} texts of {tokens:,} tokens in all took {gaps.sum():.1f} s beside the stream")
    print(f"the stream's longest gap: {gaps.max():.3f} s, and {alone.max():.3f} s alone")
    print(f"its tokens per second: {1 / gaps.mean():.0f}, and {1 / alone.mean():.0f} alone")
    if waits:
        print(f"{len(waits)} short queries: {np.median(waits):.3f} s in the median, and {max(waits):.3f} s at most")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--chat", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default=MINILM)
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--long", type=Path, metavar="FOLDER")
    main(**vars(parser.parse_args()))
