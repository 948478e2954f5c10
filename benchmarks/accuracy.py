"""Mean KL divergence from transformers in float32, beside llama.cpp on the same tokens.

python benchmarks/accuracy.py MODEL ... [--formats int4 calibrated IQ4_XS ...] [--llama-bench PATH] [--keep FOLDER]
python benchmarks/accuracy.py MODEL ... --kv int8 --formats auto BF16 --llama-bench PATH

llama.cpp's formats need --llama-bench, with llama-quantize, llama-imatrix and libllama beside it, in its source tree.
"""

import argparse
import bisect
import fractions
import inspect
import tempfile
import textwrap
import tomllib
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from llama_cpp_peer import LlamaCpp
from tables import header, row

import tensorlift
from tensorlift.backends.digest import digest
from tensorlift.checkpoint.source import locate
from tensorlift.compiler.settings import KV_TYPES
from tensorlift.reference.contract import kl_divergences

TEXT_TOKENS = 512
KINDS = ("Prose", "Code", "Chat", "German")
WRITTEN = tomllib.loads(Path(__file__).with_name("accuracy_texts.toml").read_text(encoding="utf-8"))
KEPT = Path(tempfile.gettempdir(), "tensorlift-logits")

OURS = ("auto", "int8", "int4", "calibrated", "calibrated-int8")
# Whether each is made with an importance matrix.
THEIRS = {"BF16": False, "Q8_0": False, "Q4_0": False, "IQ4_XS": True, "Q4_K_M": True}
# Calibrated, with as many bytes as llama.cpp's file of that format.
MATCHED = "calibrated-as-Q4_K_M"


def chat_text(model: tensorlift.Model, turns: list[str]) -> str:
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]
    return model.tokenizer.render([*messages, {"role": "user", "content": "Thank you."}])


def sample_texts(model: tensorlift.Model, count: int) -> list[list[list[int]]]:
    """`count` of each kind, or fewer if there are not enough. The prose and the code are Python's own."""
    prose, code = topics["execmodel"] + topics["types"], inspect.getsource(textwrap)
    encoded = map(model.encode, (prose, code, chat_text(model, WRITTEN["chat"]), WRITTEN["german"]))
    starts = range(0, count * TEXT_TOKENS, TEXT_TOKENS)
    return [[ids[start : start + TEXT_TOKENS] for start in starts if start < len(ids)] for ids in encoded]


def other_text(model: tensorlift.Model) -> str:
    """About 4,000 tokens of the same kinds, for the importance matrix."""
    prose, code = topics["exceptions"] + topics["import"], inspect.getsource(bisect) + inspect.getsource(fractions)
    other = WRITTEN["other"]
    return "\n\n".join([chat_text(model, other["chat"]), other["german"], prose[:7000], code[:7000]])


def exact_logits(name: str, texts: list[list[int]], folder: Path) -> list[np.ndarray]:
    """Kept on disk, by the model's name and the tokens."""
    paths = [folder / f"{Path(name).name}-{digest(name, ids)[:16]}.npy" for ids in texts]
    if missing := [(path, ids) for path, ids in zip(paths, texts, strict=True) if not path.exists()]:
        from tensorlift.frontend.eager import eager_logits

        folder.mkdir(parents=True, exist_ok=True)
        computed = eager_logits(locate(name).folder, "float32", [ids for _, ids in missing])
        for (path, _), logits in zip(missing, computed, strict=True):
            np.save(partial_path := path.with_suffix(".partial.npy"), logits)
            partial_path.rename(path)
    return [np.load(path, mmap_mode="r") for path in paths]


def divergences(logits: Iterable[np.ndarray], exact: list[np.ndarray]) -> list[np.ndarray]:
    return [kl_divergences(actual, expected) for actual, expected in zip(logits, exact, strict=True)]


def means(by_text: list[np.ndarray], kinds: list[int]) -> list[str]:
    """Over all tokens, and then over each kind's."""
    by_kind = [[x for x, kind in zip(by_text, kinds, strict=True) if kind == n] for n in range(len(KINDS))]
    return [f"{np.concatenate(parts).mean():.3g}" for parts in (by_text, *by_kind)]


def measure(name: str, options: argparse.Namespace) -> None:
    # A model's size includes its RoPE table, which grows with the context.
    load = partial(tensorlift.load, name, threads=options.threads, context=TEXT_TOKENS)
    plain = load("auto" if "auto" in options.formats else "int4")
    peer = options.llama_bench and LlamaCpp(options.llama_bench)
    by_kind, threads = sample_texts(plain, options.texts), plain.engine.threads
    texts, kinds = [ids for own in by_kind for ids in own], [n for n, own in enumerate(by_kind) for _ in own]
    exact = exact_logits(name, texts, options.keep)

    def gguf(form: str) -> Path:
        if form == "BF16":
            return peer.gguf(name, "auto")
        return peer.quantised(name, form, other_text(plain) if THEIRS[form] else None, threads)

    def matching_bits(size: int) -> float:
        """A little under the size, since norms, routers and tables are outside the budget."""
        program = plain.program
        weights = sum(np.prod(x.shape) for x in program.tensors if x.role == "parameter")
        return np.floor(800 * size / weights - 2) / 100

    def run(form: str, kv: str) -> tuple[str, int, Iterable[np.ndarray]]:
        """The format's label, its size and its logits."""
        if form in THEIRS:
            return form, gguf(form).stat().st_size, peer.logits(gguf(form), threads, texts, kv)
        bits = matching_bits(gguf("Q4_K_M").stat().st_size) if form == MATCHED else None
        weights = "auto" if form == "auto" else "int8" if "int8" in form else "int4"
        model = load(weights, calibrate="calibrated" in form, bits=bits, kv=kv)
        logits = (model.sequence().commit(ids, all_logits=True) for ids in texts)
        return f"calibrated, bits={bits}" if bits else form, model.engine.weight_bytes, logits

    def report(label: str, size: str, by_text: list[np.ndarray]) -> None:
        print(row([Path(name).name, label, size, *means(by_text, kinds)]), flush=True)

    for form in options.formats:
        label, size, logits = run(form, "auto")
        report(label, f"{size / 1e6:.1f}", floats := divergences(logits, exact))
        if options.kv == "int8":
            cache = "a q8_0 cache" if form in THEIRS else "kv=int8"
            report(f"{label} with {cache}", f"{size / 1e6:.1f}", codes := divergences(run(form, "int8")[2], exact))
            added = [after - before for before, after in zip(floats, codes, strict=True)]
            error = np.concatenate(added).std() / np.sqrt(sum(map(len, added)))
            report(f"added by {cache}, ± {error:.2g}", "", added)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+")
    parser.add_argument("--formats", nargs="+", choices=[*OURS, *THEIRS, MATCHED])
    parser.add_argument("--llama-bench", type=Path, help="as in throughput.py. GGUF files are kept beside it")
    parser.add_argument("--keep", type=Path, default=KEPT, help="a folder for transformers' logits")
    parser.add_argument("--texts", type=int, default=2, help=f"of each kind, with {TEXT_TOKENS} tokens each")
    parser.add_argument("--kv", choices=KV_TYPES, default="auto", help="with int8, each format runs with both caches")
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    if not options.formats:
        options.formats = ["int4", "calibrated"] + (["IQ4_XS", MATCHED, "Q4_K_M"] if options.llama_bench else [])
    if not options.llama_bench and set(options.formats) - set(OURS):
        parser.error("llama.cpp's formats need --llama-bench")
    print(header(["Model", "Format", "MB", "KL", *KINDS]))
    for name in options.models:
        measure(name, options)


if __name__ == "__main__":
    main()
