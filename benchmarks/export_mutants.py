"""Mutates tiny exports. Each mutant must be refused with one clear error, or run without touching a guard page.

    python -m benchmarks.export_mutants --count 2000

Each one is opened in a child process, which a crash or a hang ends. Half of them get tensors that fit their new shapes,
as an attacker's would. It needs Linux.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, get_args

import numpy as np
from safetensors.numpy import load_file, save_file

import tensorlift
from tensorlift.checkpoint.coded import Format
from tensorlift.checkpoint.files import EXPORT, EXPORT_PROGRAM
from tensorlift.exports.reading import shard_name
from tensorlift.exports.tensors import coded_fields
from tensorlift.loading import is_encoder
from tensorlift.specs.generic import MapOp
from tests.backends.guards.passes import Layout

SECONDS = 120
SOUND = ("refused", "ran")
_ONE = {"num_hidden_layers": 1}
_MIXED = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
# The type, its options and its weights.
MODELS: dict[str, tuple[str, dict[str, Any], str]] = {
    "dense": ("gpt2", {"n_layer": 1}, "auto"),
    "quantised": ("llama", _ONE, "int4"),
    "expert": ("gpt_oss", _ONE | {"layer_types": ["sliding_attention"]}, "auto"),
    "hybrid": ("qwen3_5_moe_text", _MIXED, "auto"),
    "scan": ("mamba", _ONE, "auto"),
}
# These were built spec by spec, and have what no small model does.
RELEASED = {
    name: Path(__file__).parents[1] / "tests/exports/released" / name for name in ("1-specs", "1-preview", "2-encoder")
}
_MOST_REFITTED = 1 << 22
_NUMBERS = (0, 1, -1, 2, 3, 17, 1 << 15, 1 << 24, (1 << 31) + 1, 1 << 64, -(1 << 40))
_FLOATS = (0.0, -0.0, -1.0, 0.5, 1e-45, 3e38, -1e300, 1e7)
_OTHERS: tuple[Any, ...] = (None, [], {}, "", "\x1b[2J", "../x", True, 1.5, {"times": 2}, {"plus": 1}, [[[]]])

Place = tuple[Any, Any]  # a list or dict, and a key


class Outcome(NamedTuple):
    kind: str
    detail: str = ""


def export_model(name: str, folder: Path) -> None:
    from benchmarks.small_models import small_model
    from tensorlift.frontend.checkpoint import clover

    model_type, options, weights = MODELS[name]
    module = small_model(model_type, **options)
    if name == "hybrid":
        clover.add_preview_weights(module)
    tensorlift.load(module, weights, threads=1, context=64).save(folder)


def places(value: Any) -> Iterator[Place]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


class Mutator:
    """Each way to mutate says what it did."""

    def __init__(self, program: Any, manifest: Any, seed: str) -> None:
        self.program, self.manifest, self.random = program, manifest, random.Random(seed)

    def mutate(self) -> str:
        ways = [self.number, self.number, self.operand, self.size, self.op, self.structure, self.anything, self.setting]
        return self.random.choice(ways)()

    def _choose(self, root: Any, *kinds: type) -> Place:
        return self.random.choice([(x, key) for x, key in places(root) if not kinds or type(x[key]) in kinds])

    def _set(self, place: Place, value: Any) -> str:
        before, place[0][place[1]] = place[0][place[1]], value
        return f"{place[1]}: {before!r:.40} -> {value!r:.40}"

    def _near(self, number: Any) -> Any:
        choices = _FLOATS if isinstance(number, float) else _NUMBERS
        return self.random.choice([number + 1, number - 1, 2 * number, number // 2, *self.random.sample(choices, 3)])

    def number(self) -> str:
        x, key = self._choose(self.program[self.random.choice(["specs", "specs", "tensors"])], int, float)
        return self._set((x, key), self._near(x[key]))

    def operand(self) -> str:
        """Most often for another of the same shape, which only the later checks can refuse."""
        shapes = {x["symbol"][0]: x["shape"] for x in self.program["tensors"]}
        shapes |= {x[0]: shape for spec in self.program["specs"] for x, shape in spec.get("body", {}).get("shapes", ())}
        uses = places([self.program["specs"], self.program["outputs"], self.program.get("preview")])
        x, key = self.random.choice([(x, key) for x, key in uses if isinstance(x[key], str) and x[key] in shapes])
        alike = [name for name, shape in shapes.items() if shape == shapes[x[key]] or self.random.random() < 0.02]
        return self._set((x, key), self.random.choice(alike))

    def size(self) -> str:
        """Everywhere, so that the shapes may still agree."""
        x, key = self._choose(self.program["tensors"], int)
        old, new = x[key], self._near(x[key])
        for x, key in places([self.program["specs"], self.program["tensors"], self.program.get("preview")]):
            if type(x[key]) is int and x[key] == old:
                x[key] = new
        return f"every {old} -> {new}"

    def op(self) -> str:
        maps = [x for x, key in places(self.program["specs"]) if key == "op"]
        return self._set((self.random.choice(maps), "op"), self.random.choice([*get_args(MapOp), "sum", "amax"]))

    def structure(self) -> str:
        x, key = self._choose([self.program["specs"], self.program["tensors"]], list)
        items, verb = x[key], self.random.choice(["drop", "repeat", "swap"])
        if items:
            first, second = self.random.choices(range(len(items)), k=2)
            if verb == "swap":
                items[first], items[second] = items[second], items[first]
            else:
                items[first : first + 1] = [items[first]] * 2 * (verb == "repeat")
        self.program["locations"] = ["model.py:1"] * len(self.program["specs"])
        return f"{verb} in {key}"

    def anything(self) -> str:
        return self._set(self._choose(self.random.choice([self.program, self.manifest])), self.random.choice(_OTHERS))

    def setting(self) -> str:
        rest = [self.manifest["formats"], self.program.get("preview")]
        x, key = self._choose(rest, int, float, bool) if any(rest) else (self.program, "context")
        return self._set((x, key), not x[key] if isinstance(x[key], bool) else self._near(x[key]))

    def refitted(self, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """In the shapes that the Program now gives them. One is spoilt, as if it held indices out of range."""
        fitted = {}
        for tensor in (x for x in self.program["tensors"] if x["role"] in ("parameter", "constant")):
            for name, shape in self._stored_shapes(tensor):
                if 0 < math.prod(shape) < _MOST_REFITTED:
                    fitted[name] = np.resize(tensors.get(name, np.ones(1, np.float32)), shape)
        if self.random.random() < 0.5:
            spoilt = fitted[self.random.choice([name for name, x in fitted.items() if x.dtype == np.float32])]
            spoilt[...] = self.random.choice([np.nan, np.inf, -1, 1e9, 0.5])
        return fitted

    def _stored_shapes(self, tensor: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
        (name,), sizes = tensor["symbol"], [x.get("times", 1) if isinstance(x, dict) else x for x in tensor["shape"]]
        if name in self.manifest["coded"]:
            form = Format(**self.manifest["formats"][self.manifest["coded"][name]])
            for field, (_, shape, is_bit_packed) in coded_fields(form, tuple(sizes)).items():
                bits = form.bits if field == "codes" else form.multiplier_bits
                yield f"{name}/{field}", (math.ceil(math.prod(shape) / 8), bits) if is_bit_packed else shape
        else:
            yield name, tuple(sizes) if sizes == tensor["shape"] else (self.program["context"], math.prod(sizes))


def write_mutant(original: Path, folder: Path, seed: str) -> str:
    shutil.copytree(original, folder)
    mutator = Mutator(*(json.loads((folder / x).read_bytes()) for x in (EXPORT_PROGRAM, EXPORT)), seed)
    change = mutator.mutate()
    (folder / EXPORT_PROGRAM).write_text(json.dumps(mutator.program))
    (folder / EXPORT).write_text(json.dumps(mutator.manifest))
    if mutator.random.random() < 0.5:
        try:
            save_file(mutator.refitted(load_file(folder / shard_name(1))), folder / shard_name(1))
        except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError):  # No tensors would fit.
            return change
        return f"{change}, refitted"
    return change


def run_between_guards(folder: Path) -> Outcome:
    try:
        with (layout := Layout()).recording(), warnings.catch_warnings(action="ignore"):
            model = (tensorlift.load_encoder if is_encoder(folder) else tensorlift.load)(folder, threads=1)
    except tensorlift.TensorliftError as error:
        # The plan's own exceptions are caught as a last resort, and name no cause.
        is_clear = "cannot be compiled: " not in str(error) and str(error).replace("\n", "").isprintable()
        return Outcome("refused" if is_clear else "unclear", str(error))
    layout.guard(model.engine)
    if isinstance(model, tensorlift.Encoder):
        return _encode(model)
    image, sequence = model.engine.image, model.sequence()
    last = image.id_limit - 1
    first = next(token for token in range(last, -1, -1) if token not in image.padding)
    ids = [first, 0, last // 2, last, 1 % image.id_limit][: image.context]
    sequence.commit(ids[:3], all_logits=True)
    if ids[3:] and image.previews:
        sequence.preview(ids[3:])
    for token in ids[3:]:
        sequence.commit([token])
    return Outcome("ran")


def _encode(encoder: tensorlift.Encoder) -> Outcome:
    """The highest value of each input, in a text of one token and in a longer one."""
    engine, lengths = encoder.engine, [1, min(encoder.context, 24)]
    marks = {name: [limit - 1] * sum(lengths) for name, limit in engine.encoding.marks.items()}
    engine.encode(lengths, [engine.image.id_limit - 1] * sum(lengths), **marks)
    with suppress(tensorlift.TensorliftError):  # Its tokenizer may not suit it any more.
        encoder.run(encoder.methods[0], ["Why is the sky blue?"])
    return Outcome("ran")


def _child(folder: Path, results: Connection) -> None:
    os.environ["TENSORLIFT_CACHE"] = str(folder / "cache")
    try:
        results.send(run_between_guards(folder))
    except Exception as error:
        results.send(Outcome("raised", repr(error)))


def outcome_of(folder: Path) -> Outcome:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(folder, sender))
    child.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS) else Outcome("hung")
    except EOFError:
        child.join()
        return Outcome("crashed", f"exit code {child.exitcode}")
    finally:
        child.kill()
        child.join()


def campaign(original: Path, seeds: range) -> Iterator[tuple[int, str, Outcome]]:
    with tempfile.TemporaryDirectory() as root:
        for seed in seeds:
            change = write_mutant(original, folder := Path(root, "mutant"), f"{original.name} {seed}")
            yield seed, change, outcome_of(folder)
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200, help="mutants of each model")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--models", nargs="+", default=[*MODELS, *RELEASED], choices=[*MODELS, *RELEASED])
    parser.add_argument("--exports", type=Path, help="keeps the originals here for the next run")
    arguments, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as root:
        for name in arguments.models:
            original = RELEASED.get(name, (arguments.exports or Path(root)) / name)
            if not original.exists():
                export_model(name, original)
            os.environ["TENSORLIFT_CACHE"] = root  # Guards need a compilation, and children inherit its imports.
            assert (unchanged := run_between_guards(original)).kind == "ran", unchanged
            counts: Counter[str] = Counter()
            for seed, change, outcome in campaign(original, range(arguments.first, arguments.first + arguments.count)):
                counts[outcome.kind] += 1
                if outcome.kind not in SOUND:
                    failures += 1
                    print(f"{name} {seed} ({change}) {outcome.kind}: {outcome.detail}", flush=True)
            print(f"{name}: {dict(counts)}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
