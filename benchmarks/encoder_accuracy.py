"""Real encoders beside sentence-transformers and transformers in float32, on texts of mixed lengths and languages.

python -m benchmarks.encoder_accuracy [MODEL ...] [--texts 200] [--weights bfloat16 int8]

An embedder's rounded weights are measured by the cosine of each embedding to the float32 one. A classifier's are
measured by the largest error of a logit, and by how often the best label or the order of two documents stays.
"""

import argparse
import tomllib
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoTokenizer

import tensorlift
from benchmarks.tables import header, row

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "dslim/bert-base-NER",
)
QUERY = "How does a for loop end early?"
AWKWARD = [
    "",
    " ",
    "a",
    "?!",
    "東京は日本の首都です。",
    "Где находится вокзал?",
    "🙂 🙂",
    "Angela Merkel met Apple in Paris.",
]


def sample_texts(count: int) -> list[str]:
    """Chat, German, and Python's reference in pieces of 2 to 600 words, of which some are longer than any context."""
    written = tomllib.loads(Path(__file__).with_name("accuracy_texts.toml").read_text(encoding="utf-8"))
    own = [
        x for name, texts in written.items() if name != "other" for x in ([texts] if isinstance(texts, str) else texts)
    ]
    paragraphs = [x for text in own for x in text.split("\n\n")]
    words, random = " ".join(topics.values()).split(), np.random.default_rng(0)
    sizes = np.geomspace(2, 600, count).astype(int)
    pieces = [" ".join(words[(start := random.integers(len(words) - size)) : start + size]) for size in sizes]
    return [*AWKWARD, *random.permutation(paragraphs)[: count // 3].tolist(), *random.permutation(pieces).tolist()][
        :count
    ]


def ours(encoder: tensorlift.Encoder, texts: list[str]) -> np.ndarray:
    if "embed" in encoder.methods:
        return encoder.embed(texts)
    return encoder.rerank(QUERY, texts) if "rerank" in encoder.methods else np.vstack(encoder.classify(texts))


@torch.inference_mode()
def theirs(encoder: tensorlift.Encoder, texts: list[str]) -> np.ndarray:
    folder = str(encoder.origin.source.folder)
    if "embed" in encoder.methods:
        return SentenceTransformer(folder, device="cpu").encode(texts, batch_size=4)
    if "rerank" in encoder.methods:
        return CrossEncoder(folder, device="cpu").predict([(QUERY, x) for x in texts], batch_size=4)
    auto = AutoModelForTokenClassification if encoder.is_tagger else AutoModelForSequenceClassification
    model, tokenizer = auto.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return np.vstack([model(**tokenizer(x, truncation=True, return_tensors="pt")).logits[0] for x in texts])


def rounding(actual: np.ndarray, expected: np.ndarray, is_embedding: bool) -> str:
    if is_embedding:
        a, b = (x / np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True) for x in (actual, expected))
        cosines = (a * b).sum(1)
        return f"cosine {cosines.mean():.5f}, least {cosines.min():.5f}"
    if actual.ndim == 1:
        agrees = np.equal(*(x[:, None] > x for x in (actual, expected)))
    else:
        agrees = actual.argmax(1) == expected.argmax(1)
    return f"error {abs(actual - expected).max():.2g}, {agrees.mean():.1%} agree"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--texts", type=int, default=200)
    parser.add_argument("--weights", nargs="*", default=["bfloat16", "int8"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", tensorlift.TruncationWarning)
    texts = sample_texts(arguments.texts)
    print(header(["Model", "Largest error in float32", *arguments.weights]))
    for name in arguments.models:
        encoder = tensorlift.load_encoder(name)
        expected, is_embedding = theirs(encoder, texts), "embed" in encoder.methods
        rounded = (ours(tensorlift.load_encoder(name, weights), texts) for weights in arguments.weights)
        error = abs(ours(encoder, texts) - expected).max()
        print(row([name, f"{error:.1e}", *(rounding(x, expected, is_embedding) for x in rounded)]), flush=True)


if __name__ == "__main__":
    main()
