"""Answers questions over a folder of documents, with an embedder, a reranker and a chat model.

python examples/ask_documents.py docs "How do I make the server require an API key?"

With no question, it reads one from each line of standard input. The embedder is fast, since it reads each passage once
and without the question. The reranker reads the two together, which is more exact, so it gets only the nearest few.
"""

import argparse
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import tensorlift

SUFFIXES = (".md", ".txt", ".rst")
# About 200 tokens of prose. all-MiniLM-L6-v2 reads 256.
PASSAGE_CHARACTERS = 700
RERANKED, SHOWN = 30, 3


class Passage(NamedTuple):
    file: str
    text: str


def read_passages(folder: Path) -> Iterator[Passage]:
    for path in sorted(x for x in folder.rglob("*") if x.suffix in SUFFIXES and x.is_file()):
        for text in passages_of(path.read_text(encoding="utf-8", errors="replace")):
            yield Passage(str(path.relative_to(folder)), text)


def passages_of(document: str) -> Iterator[str]:
    """Short paragraphs are joined, and long ones are split between words."""
    passage = ""
    for paragraph in re.split(r"\n\s*\n", document):
        for piece in textwrap.wrap(paragraph, PASSAGE_CHARACTERS, replace_whitespace=False):
            if passage and len(passage) + len(piece) > PASSAGE_CHARACTERS:
                yield passage
                passage = ""
            passage = f"{passage}\n\n{piece}" if passage else piece
    if passage:
        yield passage


class Library:
    def __init__(self, passages: list[Passage], embedder: tensorlift.Encoder, reranker: tensorlift.Encoder) -> None:
        self.passages, self.embedder, self.reranker = passages, embedder, reranker
        self.vectors = self.embed([x.text for x in passages], "document")

    def embed(self, texts: list[str], role: str) -> np.ndarray:
        """As unit vectors, whose products are cosines. Some embedders have a prompt for each role."""
        vectors = self.embedder.embed(texts, prompt_name=role if role in self.embedder.prompts else None)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def search(self, question: str) -> list[Passage]:
        cosines = self.vectors @ self.embed([question], "query")[0]
        nearest = [self.passages[x] for x in np.argsort(-cosines)[:RERANKED]]
        scores = self.reranker.rerank(question, [x.text for x in nearest])
        return [nearest[x] for x in np.argsort(-scores)[:SHOWN]]


def answer(model: tensorlift.Model, library: Library, question: str, max_tokens: int) -> None:
    found = library.search(question)
    passages = "\n\n".join(x.text for x in found)
    prompt = f"{passages}\n\nAnswer this question briefly, from the text above: {question}"
    for text in model.stream([{"role": "user", "content": prompt}], max_tokens):
        print(text, end="", flush=True)
    print(f"\nSources: {', '.join(dict.fromkeys(x.file for x in found))}\n")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("questions", nargs="*")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args(arguments)
    if not (passages := list(read_passages(options.folder))):
        parser.error(f"{options.folder} is not a folder with text in {', '.join(SUFFIXES)} files")
    library = Library(passages, tensorlift.load_encoder(options.embedder), tensorlift.load_encoder(options.reranker))
    model = tensorlift.load(options.model)
    for question in options.questions or filter(None, map(str.strip, sys.stdin)):
        answer(model, library, question, options.max_tokens)


if __name__ == "__main__":
    main()
