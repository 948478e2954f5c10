"""Builds Programs by hand, to test kernels against their references without tracing anything."""

from contextlib import nullcontext
from unittest.mock import Mock, patch

import numpy as np
from msgspec.structs import replace

from tensorlift import reference, specs
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.kernels.page_softmax import SPLIT_TOKENS
from tensorlift.backends.cpu.targets import select_target
from tensorlift.backends.cpu.team import SCRATCH_HEADER_BYTES
from tensorlift.compiler.cache import uncached
from tensorlift.compiler.generate import build_image
from tensorlift.compiler.settings import Settings, backend_for
from tensorlift.compiler.traced import write_trace
from tensorlift.model import Model
from tensorlift.plan.statics import BFLOAT16, widened
from tensorlift.reference.pointwise import round_to_bfloat16
from tensorlift.runtime import encoding
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.runtime.engine import Engine, Work
from tensorlift.specs import Program, Symbol, Tensor, Tokens
from tests.backends.guards.fence import HAS_GUARDS
from tests.backends.guards.passes import Layout

T = Tokens()


def stored(values, dtype):
    if dtype == "bfloat16":
        return (round_to_bfloat16(values).astype(np.float32).view(np.uint32) >> 16).astype(BFLOAT16)
    return np.asarray(values).astype(dtype)


class Sketch:
    engine_type = Engine

    def __init__(self, tokens, seed=0, weights="auto"):
        self.weights = weights
        self.ids = np.arange(tokens)
        self.random = np.random.default_rng(seed)
        self.input = Symbol("ids")
        self._tensors = {self.input: Tensor(self.input, (1, T), "int64", "input")}
        self._specs, self._weights = [], {}
        self.preview, self.kv = None, "auto"

    def shape(self, symbol):
        return self._tensors[symbol].shape

    def _tensor(self, shape, role):
        symbol = Symbol(f"t{len(self._tensors)}")
        self._tensors[symbol] = Tensor(symbol, tuple(shape), "float32", role)
        return symbol

    def weight(self, *shape, dtype="float32", scale=1.0, values=None):
        symbol = self._tensor(shape, "parameter")
        self._weights[symbol] = stored(scale * self.random.standard_normal(shape) if values is None else values, dtype)
        return symbol

    def add(self, make, *shape):
        """`make` takes the output's symbol and returns the spec."""
        y = self._tensor(shape, "value")
        self._specs.append(make(y))
        return y

    def rows(self, width, **options):
        """[1, T, width], with its own row for each token."""
        table = self.weight(len(self.ids), width, **options)
        return self.add(lambda y: specs.EmbeddingSpec(self.input, table, y), 1, T, width)

    def reshape(self, x, *shape):
        return self.add(lambda y: specs.ReshapeSpec(x, y), *shape)

    def permute(self, x, *axes):
        return self.add(lambda y: specs.PermuteSpec(x, y, axes), *(self.shape(x)[axis] for axis in axes))

    def map(self, op, x, *others):
        return self.add(lambda y: specs.MapSpec(op, (x, *others), y), *self.shape(x))

    def linear(self, x, outputs, dtype="float32", bias=False):
        *leading, depth = self.shape(x)
        weight = self.weight(outputs, depth, dtype=dtype, scale=depth**-0.5)
        offset = self.weight(outputs) if bias else None
        return self.add(lambda y: specs.LinearSpec(x, weight, y, offset), *leading, outputs)

    def program(self, output=None):
        return Program(
            tensors=tuple(self._tensors.values()),
            inputs=(self.input,),
            outputs=(output,) if output else self._specs[-1].outputs[:1],
            specs=tuple(self._specs),
            locations=("sketch.py:1",) * len(self._specs),
            context=len(self.ids),
            preview=self.preview,
        )

    def value(self, symbol=None):
        given = {symbol: widened(values) for symbol, values in self._weights.items()} | {self.input: self.ids[None]}
        return reference.evaluate(self.program(symbol), given, len(self.ids))[0]

    def expected(self):
        return self.value().reshape(len(self.ids), -1)

    def _engine(self, backend):
        with system.temporary_folder() as directory:
            write_trace(directory, self.program(), constants={}, tables={}, context_note=None)
            settings = Settings(backend, self.weights, kv=self.kv)
            build_image(directory, self._weights.__getitem__, directory, settings, uncached(directory))
            return self.engine_type(directory, backend)

    def on_gpu(self):
        engine = self._engine(backend_for("cuda", select_target(), 1))
        engine.executable._arena.fill_(np.nan)
        return Model(engine)

    def compile(self, target, threads=3):
        return self.on_gpu() if target == "cuda" else Model(self.guarded(target, threads))

    def guarded(self, target, threads=3):
        """With NaN in all working memory, so that reading what was never written shows, and with guard pages."""
        layout = Layout()
        with layout.recording() if HAS_GUARDS else nullcontext():
            engine = self._engine(backend_for("cpu", target, threads))
        if HAS_GUARDS:
            layout.guard(engine)
        engine.executable._arena[:] = 0xFF
        engine.executable.team._crew._scratch.reshape(threads, -1)[:, SCRATCH_HEADER_BYTES:] = 0xFF
        return engine

    def check(self, target, tolerance=2e-5):
        """Agrees with the reference, and gives the same bits in any passes. Returns the kernels' names."""
        model, expected = self.compile(target), self.expected()
        actual = model.sequence().commit(self.ids, all_logits=True)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
        if target == "cuda":
            self._check_short_passes(model, expected, tolerance, scale)
        else:
            self.check_other_passes(model, actual)
        return [call.kernel.partition(".")[0] for call in model.engine.image.calls]

    def check_other_passes(self, model, logits):
        """Token by token, beside another sequence, and with a last pass of the most tokens that share pages."""
        sequence, engine = model.sequence(), model.engine
        np.testing.assert_array_equal(np.array([sequence.commit([token]) for token in self.ids]), logits)
        ids, first, second = self.ids.tolist(), engine.new_state(), engine.new_state()
        cut = max(0, len(ids) - SPLIT_TOKENS)
        if cut:
            beside = min(cut, 5)
            together = engine.run([Work(second, ids[:beside], beside), Work(first, ids[:cut], 1)])
            np.testing.assert_array_equal(together, logits[[*range(beside), cut - 1]])
        np.testing.assert_array_equal(engine.run([Work(first, ids[cut:], len(ids) - cut)]), logits[cut:])

    def _check_short_passes(self, model, expected, tolerance, scale):
        """A GPU has other kernels for them, which give the same bits among themselves."""
        sequence, (earlier, last) = model.sequence(), np.split(self.ids, [max(len(self.ids) - 3, 0)])
        if len(earlier):
            sequence.commit(earlier)
        together = sequence.fork().commit(last, all_logits=True)
        np.testing.assert_allclose(together, expected[len(earlier) :], rtol=tolerance, atol=tolerance * scale)
        np.testing.assert_array_equal(np.array([sequence.commit([token]) for token in last]), together)


class EncoderSketch(Sketch):
    """Its longest text has `tokens` tokens."""

    engine_type = EncoderEngine

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._marks = {}

    def mark(self, name, limit):
        symbol = Symbol(name)
        self._tensors[symbol], self._marks[name] = Tensor(symbol, (1, T), "int64", "input"), limit
        return symbol

    def pool(self, op, x):
        return self.add(lambda y: specs.PoolSpec(op, x, y), *(1 if size == T else size for size in self.shape(x)))

    def program(self, output=None):
        return replace(super().program(output), inputs=(self.input, *map(Symbol, self._marks)), is_encoder=True)

    def text(self, length):
        limits = dict(ids=len(self.ids), **self._marks)
        return {name: self.random.integers(limit, size=length) for name, limit in limits.items()}

    def expected(self, text):
        given = {symbol: widened(values) for symbol, values in self._weights.items()}
        given |= {Symbol(name): values[None] for name, values in text.items()}
        (y,) = reference.evaluate(self.program(), given, len(text["ids"]))
        return y.reshape(len(text["ids"]) if specs.token_axes(self.shape(self._specs[-1].output)) else 1, -1)

    def check(self, target, tolerance=2e-5, lengths=(1, 2, 65, 13, 97)):
        """Agrees with the reference, and gives the same bits alone, in a batch, step by step and in solo passes."""
        engine, lengths = self.guarded(target), [*lengths, len(self.ids)]
        texts = list(map(self.text, lengths))
        joined = {name: np.concatenate([text[name] for text in texts]) for name in texts[0]}
        actual, expected = engine.encode(lengths, **joined), np.concatenate(list(map(self.expected, texts)))
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())
        alone = [engine.encode([length], **text) for length, text in zip(lengths, texts, strict=True)]
        np.testing.assert_array_equal(np.concatenate(alone), actual)
        with patch.object(EncoderEngine, "pass_rows", 1):
            np.testing.assert_array_equal(engine.encode(lengths, **joined), actual)
        engine.executable.launch_solo = solo = Mock(wraps=engine.executable.launch_solo)
        with patch.multiple(encoding, _FEWEST_SOLO=1, _SOLO_ROWS=20):
            np.testing.assert_array_equal(engine.encode(lengths, **joined), actual)
        assert solo.called
        return [call.kernel.partition(".")[0] for call in engine.image.calls]
