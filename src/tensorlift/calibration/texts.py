"""Has a model write the text that it is calibrated on."""

import itertools
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorlift.decoding.tokenizer import Tokenizer, load_settings
from tensorlift.errors import TensorliftError
from tensorlift.runtime.engine import Engine, Work

# Texts that are written together. More would be hardly faster, and each has its keys and values.
_BATCH = 32

# Left alone, a model writes English prose. These only point it elsewhere. The kinds take turns.
_PROSE = (
    "The history of", "Abstract\n\nWe", "It was late when she", "BREAKING:", "Dear", "Theorem 2.", "Ingredients:",
    "1. The parties", "In physics,", "I honestly", "Table 3", "Patients with", "# Installation\n\n", "Shares of",
    "Chapter 4\n\n", "The following section describes",
)  # fmt: skip
_CODE = (
    "import os\n", "#include <", "def parse(", "function ", "class ", "SELECT ", "package main\n", "use std::",
    '{\n  "', "#!/bin/bash\n", "<!DOCTYPE html>\n", "public static ", "from typing import", "    def __init__(self",
    "\\begin{", "const ",
)  # fmt: skip
_LANGUAGES = (
    "Die Geschichte der", "Il était une fois", "El gobierno de", "中国的", "Согласно", "La città di", "これは",
    "Não é fácil", "Gestern habe ich", "Les chercheurs ont", "Cuando era niño,", "Het is", "في عام", "오늘은",
    "W Polsce", "भारत में",
)  # fmt: skip
_REQUESTS = (
    "Explain how vaccines work.", "Write a Python function that merges two sorted lists, with tests.",
    "A train goes 210 km in 2.5 hours. How far does it go in 40 minutes? Think step by step.",
    "Plan a weekend in Lisbon for me.", "¿Por qué el cielo es azul?", "Tell me a story about a lighthouse.",
    "My laptop won't boot. What should I try?", "Compare Rust and Go in a table.", "Hi! How are you?",
    "Rédige un courriel pour demander un congé.", "Give me three invented customers as JSON.",
    "What caused the First World War?", "Solve x^2 - 5x + 6 = 0.", "请介绍一下长城。", "Write a poem about rain.",
    "Was ist der Unterschied zwischen Wetter und Klima?",
)  # fmt: skip


def openings(directory: Path) -> list[list[int]]:
    """In the tokens of the image in this folder. A model without a tokenizer has none."""
    if not load_settings(directory).has_tokenizer:
        return []
    tokenizer = Tokenizer.load(directory)

    def chat(request: str) -> list[int]:
        with suppress(TensorliftError):  # There is no template, or it wants more than a question.
            return tokenizer.encode_chat([{"role": "user", "content": request}])
        return tokenizer.encode(f"Question: {request}\nAnswer:")

    kinds = map(tokenizer.encode, _PROSE), map(tokenizer.encode, _CODE), map(tokenizer.encode, _LANGUAGES)
    return list(itertools.chain(*zip(*kinds, map(chat, _REQUESTS), strict=True)))


def write_texts(
    engine: Engine, starts: list[list[int]], count: int, tokens: int, advance: Callable[[int], None]
) -> np.ndarray:
    """Ids [count, tokens], drawn from the model's own distribution. A text goes on after a stop token."""
    image, random = engine.image, np.random.default_rng(0)
    vocabulary = min(image.vocabulary, image.id_limit)
    usable = [x[: tokens // 2] for x in starts if x and max(x) < image.id_limit and x[0] not in image.padding]
    firsts = random.choice(np.setdiff1d(np.arange(vocabulary), image.padding), count)
    texts = [list(text) for text in [*usable, *firsts[:, None].tolist()][:count]]
    for first in range(0, count, _BATCH):
        running = [(engine.new_state(in_slabs=False), text) for text in texts[first : first + _BATCH]]
        while running := [(state, text) for state, text in running if len(text) < tokens]:
            share = image.max_rows // len(running)
            pieces = [(state, text, text[state.length :][:share]) for state, text in running]
            batch = [Work(state, ids, int(state.length + len(ids) == len(text)), 0) for state, text, ids in pieces]
            logits = iter(engine.to_host(engine.run(batch)))
            for work, (_, text) in zip(batch, running, strict=True):
                if work.wanted:
                    text.append(_drawn(next(logits)[:vocabulary], random))
            advance(sum(len(work.ids) for work in batch))
    return np.array(texts)


def _drawn(logits: np.ndarray, random: np.random.Generator) -> int:
    if not np.isfinite(highest := logits.max()):
        raise TensorliftError("the model's logits are not finite, so it cannot write text to be calibrated on")
    totals = np.exp(logits - highest).cumsum(dtype=np.float64)
    return int(totals.searchsorted(random.random() * totals[-1], side="right"))
