"""Runs a Program on batches of texts, spec by spec. It reads a weight when it gets there, and keeps none."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tensorlift import specs
from tensorlift.backends.cpu import system
from tensorlift.backends.files import TABLES
from tensorlift.calibration import meanings
from tensorlift.calibration.products import as_factor, linear
from tensorlift.compiler.traced import Traced
from tensorlift.plan.statics import BFLOAT16, Statics, Stored
from tensorlift.specs import Spec, Symbol, shape_at, token_axes

# The values of one batch that later specs read. Each has the texts as its first axis.
Values = dict[Symbol, Tensor]
Matmul = specs.LinearSpec | specs.ExpertLinearSpec


def as_tensor(stored: Stored) -> Tensor:
    assert isinstance(stored, np.ndarray), "quantised checkpoints are refused first"
    stored = stored if stored.flags.writeable else stored.copy()  # PyTorch has no read-only tensors.
    return torch.from_numpy(stored).view(torch.bfloat16) if stored.dtype == BFLOAT16 else torch.from_numpy(stored)


class Network:
    def __init__(self, trace: Traced, traced: Path, statics: Statics) -> None:
        self.program, self.statics = trace.program, statics
        self._tables, self._table_bytes = trace.tables, system.map_file(traced / TABLES)
        # The specs that depend on the tokens, by their positions in the Program.
        self.specs = {n: spec for n, spec in enumerate(self.program.specs) if self._has_tokens(spec.output)}
        self._last_read = {x: position for position, spec in self.specs.items() for x in spec.inputs}
        self._last_read[self.program.outputs[0]] = len(self.program.specs)

    def inputs(self, ids: np.ndarray) -> Values:
        """For ids [texts, tokens]."""
        texts, tokens = ids.shape
        values = {x: torch.from_numpy(ids).float().reshape(texts, *self._shape(x, tokens)) for x in self.program.inputs}
        for symbol, (offset, dtype, width) in self._tables.items():
            rows = torch.tensor(np.frombuffer(self._table_bytes, dtype, tokens * width, offset)).float()
            (axis,), shape = token_axes(self.program.shape(symbol)), self._shape(symbol, tokens)
            table = rows.reshape(tokens, *self._shape(symbol, 1)).movedim(0, axis).reshape(shape)
            values[symbol] = table.expand(texts, *shape)
        return values

    def run(self, position: int, batches: Iterable[Values], tokens: int) -> None:
        """Adds a spec's result to each batch."""
        spec = self.specs[position]
        statics = {x: as_tensor(self.statics.stored(x)) for x in spec.inputs if not self._has_tokens(x)}
        compute = self._function(spec, statics, self._shape(spec.output, tokens))
        for values in batches:
            values[spec.output] = compute(statics | values)

    def forget(self, position: int, batches: Iterable[Values]) -> None:
        """Drops what no later spec reads."""
        for values in batches:
            for symbol in [x for x in values if self._last_read.get(x, -1) <= position]:
                del values[symbol]

    def _function(self, spec: Spec, statics: Values, shape: tuple[int, ...]) -> Callable[[Values], Tensor]:
        match spec:
            case specs.EmbeddingSpec():
                return lambda values: statics[spec.table][values[spec.ids].long()].float()
            case specs.LinearSpec():
                weight = as_factor(statics[spec.weight])
                if spec.bias is None:
                    return lambda values: linear(values[spec.x], weight)
                bias = statics[spec.bias].float()
                return lambda values: linear(values[spec.x], weight) + bias
            case specs.ExpertLinearSpec():
                return lambda values: _ExpertProducts.apply(values[spec.x], values[spec.ids], statics[spec.weight])
        floats, own = {x: value.float() for x, value in statics.items()}, [x for x in spec.inputs if x not in statics]

        def of_text(*operands: Tensor) -> Tensor:
            return meanings.apply(spec, (floats | dict(zip(own, operands, strict=True))).__getitem__, shape)

        def of_batch(values: Values) -> Tensor:
            operands = [values[x] for x in own]
            if not own:
                return of_text().expand(len(values[next(x for x in values if x not in statics)]), *shape)
            if isinstance(spec, specs.ScanSpec) and any(x.requires_grad for x in operands):
                # A backward pass needs each token's state, so it gets those of one text at a time.
                texts = zip(*operands, strict=True)
                return torch.stack([checkpoint(of_text, *text, use_reentrant=False) for text in texts])
            return torch.vmap(of_text)(*operands)

        return of_batch

    def _has_tokens(self, symbol: Symbol) -> bool:
        return bool(token_axes(self.program.shape(symbol)))

    def _shape(self, symbol: Symbol, tokens: int) -> tuple[int, ...]:
        return shape_at(self.program.shape(symbol), tokens)


class _ExpertProducts(torch.autograd.Function):
    """The weights stay as they are stored, and one expert at a time is widened."""

    @staticmethod
    def forward(context: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        context.ids, context.weights = ids, weights
        rows, chosen = x.reshape(ids.numel(), -1), ids.flatten()
        y = torch.empty(len(rows), weights.shape[1])
        for expert in chosen.unique():
            own = (chosen == expert).nonzero()[:, 0]
            y[own] = linear(rows[own], as_factor(weights[int(expert)]))
        return y.reshape(*x.shape[:-1], -1)

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _ExpertProducts.apply(dy, context.ids, context.weights.mT), None, None
