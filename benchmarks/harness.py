"""lm-eval's multiple choice through the server, beside its transformers backend in float32.

pip install "lm-eval[api]"
python -m benchmarks.harness MODEL

The task is made here, so no data set is downloaded.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np

from benchmarks.servers import TEXT, tensorlift_server

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Iceland": "Reykjavík",
    "Colombia": "Bogotá",
    "Mongolia": "Ulaanbaatar",
    "Australia": "Canberra",
    "Moldova": "Chișinău",
    "India": "New Delhi",
    "Peru": "Lima",
}
# A chat model ends its turn after the last, so the one token that lm-eval has generated is a stop token.
FORMS = [
    ("Question: What is the capital of {}?\nAnswer:", "{}"),
    ("The capital of {} is", "the city of {}, of course."),
    ("<|im_start|>user\nName the capital of {}.<|im_end|>\n<|im_start|>assistant\nIt is", "{}."),
]


def task(folder: Path) -> dict[str, Any]:
    draw, rows = random.Random(0), []
    for question, answer in FORMS:
        for country, capital in CAPITALS.items():
            cities = sorted([capital, *draw.sample([x for x in CAPITALS.values() if x != capital], 3)])
            choices = list(map(answer.format, cities))
            rows.append({"question": question.format(country), "choices": choices, "label": cities.index(capital)})
    (path := folder / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}, "cache_dir": str(folder)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }


def evaluated(backend: str, **arguments: object) -> np.ndarray:
    """[questions, choices, 2]: each choice's log likelihood, and whether it is the greedy continuation."""
    with tempfile.TemporaryDirectory() as folder:
        found = lm_eval.simple_evaluate(backend, arguments, [task(Path(folder))], batch_size=4, device="cpu")
    scores = found["results"]["capitals"]
    print(f"{backend}: acc {scores['acc,none']:.4f}, acc_norm {scores['acc_norm,none']:.4f}", flush=True)
    return np.array([x["filtered_resps"] for x in found["samples"]["capitals"]], float)


def main(model: str, weights: str, threads: int) -> None:
    with tensorlift_server(model, "--weights", weights, "--threads", threads) as server:
        ours = evaluated("local-completions", model=model, base_url=server.url + TEXT, tokenizer_backend="huggingface")
    theirs = evaluated("hf", pretrained=model, dtype="float32")
    same = ours[..., 0].argmax(1) == theirs[..., 0].argmax(1)
    print(f"The same choice in {same.sum()} of {same.size} questions.")
    print(f"Log likelihoods differ by at most {np.abs(ours - theirs)[..., 0].max():.2g}.")
    print(f"Whether a choice is greedy differs for {(ours != theirs)[..., 1].sum()} of {ours[..., 1].size}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    main(**vars(parser.parse_args()))
