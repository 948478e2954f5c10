"""Compiles a small model of every causal type in transformers, and compares its logits with eager PyTorch's.

python benchmarks/survey.py              # rewrites their tables in docs/models.md
python benchmarks/survey.py TYPE ...     # only prints
python benchmarks/survey.py --encoders   # the same for the text encoders
"""

import argparse
import inspect
import multiprocessing
import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from encoder_contract import HEADS, eager_result, encoder_fault, save_encoder
from small_models import NOISE, VOCABULARY, small_encoder, small_model
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING
from transformers.models.auto import modeling_auto
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tensorlift
from tensorlift.frontend.language_model import Logits
from tensorlift.reference.contract import FLOAT32_LIMIT, relative_rms_error
from tensorlift.specs import AttentionSpec

# Past every window, a page of keys and two chunks of a delta rule.
TOKENS = 150
CHUNKS = [63, 2, 1, 1, 1, 65]
TIME_LIMIT = 300
PAGE = Path(__file__).parent.parent / "docs" / "models.md"
END = "<!-- The end of what benchmarks/survey.py writes. -->"
RUNS, REFUSED, UNBUILT, WRONG, CRASHED = "runs", "refused", "could not be built", "WRONG", "CRASHED"
# Each type's process starts as a fork of one that has these. PyTorch and we import most of them only on first use.
PRELOADED = [
    "__main__",
    "tensorlift.backends.cpu.backend",
    "tensorlift.compiler.build",
    "tensorlift.compiler.build_encoder",
    "tensorlift.frontend.checkpoint",
    "tensorlift.frontend.language_model",
    "tensorlift.loading",
    "transformers.generation.utils",
    "sympy.tensor.tensor",
    "torch._dynamo",
    "torch.export._trace",
]


class Verdict(NamedTuple):
    outcome: str
    detail: str


Examiner = Callable[[str, Path], Verdict]


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0][:160]


@torch.no_grad()
def eager_logits(module: torch.nn.Module, ids: np.ndarray) -> np.ndarray:
    return Logits(module)(torch.from_numpy(ids)[None]).reshape(len(ids), -1).numpy()


def examine(model_type: str, folder: Path, noise: float = NOISE) -> Verdict:
    """Goes through a saved checkpoint and the cache, as a published model would."""
    ids = np.random.default_rng(0).integers(VOCABULARY, size=TOKENS)
    try:
        module = small_model(model_type, noise=noise)
        expected = eager_logits(module, ids)
        module.save_pretrained(folder / "checkpoint")
    except Exception as error:
        return Verdict(UNBUILT, f"{type(error).__name__}: {first_line(error)}")
    try:
        model = tensorlift.load(folder / "checkpoint", threads=2)
    except tensorlift.TensorliftError as error:
        return refused(error, folder / "checkpoint")

    ids, expected = ids[: model.context], expected[: model.context]
    whole, sequence = model.sequence().commit(ids, all_logits=True), model.sequence()
    chunked = [sequence.commit(chunk, all_logits=True) for chunk in np.split(ids, np.cumsum(CHUNKS)) if len(chunk)]
    if not (error := relative_rms_error(whole, expected)) <= FLOAT32_LIMIT:
        # Noise can make a model so chaotic that eager float32 is itself nearly that far from float64.
        if noise == NOISE and relative_rms_error(expected, eager_logits(module.double(), ids)) > FLOAT32_LIMIT / 10:
            return examine(model_type, folder, NOISE / 5)
        return Verdict(WRONG, f"relative RMS error {error:.1e}")
    if not np.array_equal(np.vstack(chunked), whole):
        return Verdict(WRONG, "its logits depend on the chunking")
    return Verdict(RUNS, f"up to {len(ids)} tokens" if len(ids) < TOKENS else f"noise {noise}" if noise < NOISE else "")


def examine_encoder(model_type: str, folder: Path) -> Verdict:
    """As an embedder with mean pooling, and then with each head that transformers has for the type."""
    verdict = examine_head(model_type, "embedder", folder)
    notes = [verdict.detail] if verdict.detail else []
    for head, auto_class in HEADS.items():
        if verdict.outcome != RUNS:
            return verdict
        if auto_class and CONFIG_MAPPING[model_type] in auto_class._model_mapping:
            outcome, detail = examine_head(model_type, head, folder)
            if outcome == WRONG:
                return Verdict(WRONG, f"its {head}: {detail}")
            notes += [] if outcome == RUNS else [f"its {head} {'is refused' if outcome == REFUSED else outcome}"]
    return Verdict(RUNS, "; ".join(notes))


def examine_head(model_type: str, head: str, folder: Path) -> Verdict:
    try:
        module = small_encoder(model_type, HEADS[head])
        eager_result(module, np.arange(TOKENS), None)
        checkpoint = save_encoder(module, folder / head)
    except Exception as error:
        return Verdict(UNBUILT, f"{type(error).__name__}: {first_line(error)}")
    try:
        encoder = tensorlift.load_encoder(checkpoint, threads=2)
    except tensorlift.TensorliftError as error:
        return refused(error, checkpoint)
    if fault := encoder_fault(encoder, module):
        return Verdict(WRONG, fault)
    masks = [spec.mask for spec in encoder.program.specs if isinstance(spec, AttentionSpec)]
    kind = "its code skips attention on a CPU" if not masks else "causal" if all(x.causal for x in masks) else ""
    return Verdict(RUNS, f"up to {encoder.context} tokens" if encoder.context < TOKENS else kind)


def refused(error: tensorlift.TensorliftError, checkpoint: Path) -> Verdict:
    cause = error.refusals[0] if isinstance(error, tensorlift.RefusedError) else error
    return Verdict(REFUSED, first_line(str(cause).replace(str(checkpoint), "The checkpoint")))


def report(examiner: Examiner, model_type: str, pipe: Connection) -> None:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        os.environ["TENSORLIFT_CACHE"] = str(Path(folder) / "cache")
        pipe.send(tuple(examiner(model_type, Path(folder))))


def examine_apart(examiner: Examiner, model_type: str) -> Verdict:
    """In a process of its own, so that a crash or a hang is one row of the result."""
    context = multiprocessing.get_context("forkserver")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=report, args=(examiner, model_type, sender))
    process.start()
    process.join(TIME_LIMIT)
    process.kill()
    return Verdict(*receiver.recv()) if receiver.poll() else Verdict(CRASHED, f"exit status {process.exitcode}")


def is_decoder_half(model_type: str) -> bool:
    """Whether the type is an encoder, or made to follow one, so that its causal class is not the model it names."""
    config = CONFIG_MAPPING[model_type]()
    if config.is_encoder_decoder or getattr(config, "is_decoder", True):
        return config.is_encoder_decoder
    # Some plain decoders leave `is_decoder` unset too.
    return "encoder_hidden_states" in inspect.signature(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].forward).parameters


def encoder_types() -> list[str]:
    """Those with a masked language model, a text encoder or a tagger, unless they are made to generate."""

    def types(task: str) -> set[str]:
        return set(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))

    multimodal, in_two_parts = types("IMAGE_TEXT_TO_TEXT"), types("SEQ_TO_SEQ_CAUSAL_LM")
    taggers = types("TOKEN_CLASSIFICATION") - types("CAUSAL_LM") - multimodal
    return sorted(((types("MASKED_LM") | taggers) - in_two_parts) | (types("TEXT_ENCODING") - multimodal))


def listed(details: dict[str, str]) -> str:
    return ", ".join(f"`{name}` ({detail})" if detail else f"`{name}`" for name, detail in details.items())


def with_outcome(verdicts: dict[str, Verdict], outcome: str) -> dict[str, str]:
    return {name: x.detail.replace("|", "\\|") for name, x in verdicts.items() if x.outcome == outcome}


def causal_summary(verdicts: dict[str, Verdict]) -> list[str]:
    running = with_outcome(verdicts, RUNS)
    halves = {name: detail for name, detail in running.items() if is_decoder_half(name)}
    whole = {name: detail for name, detail in running.items() if name not in halves}
    lines = [f"Of the {len(verdicts)} causal types in transformers {transformers.__version__}, {len(running)} run."]
    lines += [f"Of those, {len(halves)} run only as a causal decoder."]
    lines += ["", "### Runs", "", listed(whole)]
    lines += ["", "### Runs only as a causal decoder", "", listed(halves)]
    return lines


def encoder_summary(verdicts: dict[str, Verdict]) -> list[str]:
    running = with_outcome(verdicts, RUNS)
    count = f"Of the {len(verdicts)} text encoders in transformers {transformers.__version__}, {len(running)} run."
    return [count, "", "### Runs", "", listed(running)]


def rewrite_page(kind: str, summary: list[str], verdicts: dict[str, Verdict]) -> None:
    lines = ["", "", *summary]
    for outcome in (WRONG, CRASHED, REFUSED, UNBUILT):
        if rows := with_outcome(verdicts, outcome):
            lines += ["", f"### {outcome[0].upper()}{outcome[1:]} ({len(rows)})", "", "| Type | Reason |", "|---|---|"]
            lines += [f"| `{name}` | {detail} |" for name, detail in rows.items()]
    start = f"<!-- benchmarks/survey.py writes the {kind} from here on. -->"
    before, rest = PAGE.read_text(encoding="utf-8").split(start)
    PAGE.write_text(before + start + "\n".join([*lines, "", END]) + rest.partition(END)[2], encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--encoders", action="store_true")
    options = parser.parse_args()
    types = options.types or (encoder_types() if options.encoders else sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    examiner = partial(examine_apart, examine_encoder if options.encoders else examine)

    multiprocessing.set_forkserver_preload(PRELOADED)
    verdicts = {}
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, verdict in zip(types, pool.map(examiner, types), strict=True):
            verdicts[name] = verdict
            print(f"{name:28}{verdict.outcome:20}{verdict.detail}", flush=True)
    counts = Counter(verdict.outcome for verdict in verdicts.values())
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    if not options.types:
        transformers.logging.set_verbosity_error()  # Default configs warn of their own token ids.
        kind, summary = ("encoders", encoder_summary) if options.encoders else ("causal types", causal_summary)
        rewrite_page(kind, summary(verdicts), verdicts)
    sys.exit(1 if counts[WRONG] or counts[CRASHED] else 0)


if __name__ == "__main__":
    main()
