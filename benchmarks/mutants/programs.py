"""Mutants by number, and the module that holds several side by side."""

import ast
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from random import Random

import torch
from torch import nn

from benchmarks.mutants import idioms, scans
from benchmarks.mutants.draft import DOUBTFUL, MUTATED, TABLE_WIDTH, Draft

# The size of each token's row. An eps shows only on small rows, and a missing one on zero rows.
SCALES = (1.0, 1.0, 1.0, 8.0, 1e-2, 1e-3, 1e-4, 1e-6, 0.0) * 3
IDIOMS = idioms.IDIOMS | {"Scan": (scans.scan, 1)}
_TURNS = [title for title, (_, share) in IDIOMS.items() for _ in range(share)]


@dataclass(frozen=True)
class Mutant:
    number: int
    idiom: str
    operands: tuple[tuple[str, str], ...]
    body: str
    doubtful: bool

    @property
    def file(self) -> str:
        return f"mutant_{self.number}"

    @property
    def source(self) -> str:
        return "".join(f"{name} = {expression}\n" for name, expression in self.operands) + self.body


def mutant(number: int) -> Mutant:
    """The number is the seed. Every mutant has at least one mutation."""
    random, idiom = Random(number), _TURNS[number % len(_TURNS)]
    while True:
        draft = Draft(random)
        body = "\n".join(filter(None, IDIOMS[idiom][0](draft)))
        read = {node.id for node in ast.walk(ast.parse(_unmarked(body))) if isinstance(node, ast.Name)}
        operands = {name: expression for name, expression in draft.operands.items() if name in read}
        if MUTATED in (text := "".join([body, *operands.values()])):
            unmarked = tuple((name, _unmarked(expression)) for name, expression in operands.items())
            return Mutant(number, idiom, unmarked, _unmarked(body), DOUBTFUL in text)


def _unmarked(text: str) -> str:
    return text.replace(MUTATED, "").replace(DOUBTFUL, "")


@cache
def _noise(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


class Bundle(nn.Module):
    """Maps token ids to its mutants' results, joined along the last axis. Equal operands are computed once."""

    def __init__(self, mutants: Sequence[Mutant]) -> None:
        super().__init__()
        self.mutants, self.recurrence, self.weights = mutants, idioms.recurrence, nn.ParameterDict()
        scales = dict.fromkeys("abc", torch.tensor(SCALES)[:, None]) | {"r": 1.0}
        self.tables = nn.ParameterDict({x: _noise(x, (len(SCALES), TABLE_WIDTH)) * scales[x] for x in scales})
        # The first call makes the parameters.
        self(torch.zeros(1, 7, dtype=torch.int64))

    def _parameter(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        key = "_".join(map(str, (name, *shape)))
        if key not in self.weights:
            self.weights[key] = _noise(key, shape).clone()
        return self.weights[key]

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        functional, positions = torch.nn.functional, torch.arange(ids.shape[1])
        names = {"torch": torch, "F": functional, "parameter": self._parameter, "recurrence": self.recurrence}
        names |= {"T": ids.shape[1], "i": positions[:, None], "j": positions}
        names |= {name: functional.embedding(ids, table) for name, table in self.tables.items()}
        values, results = {}, []
        for x in self.mutants:
            for _, expression in x.operands:
                if expression not in values:
                    values[expression] = eval(compile(expression, x.file, "eval"), names)
            own = names | {name: values[expression] for name, expression in x.operands}
            exec(compile(x.body, x.file, "exec"), own)
            results.append(own["y"] if own["y"].dim() == 3 else own["y"].flatten(2))
        return torch.cat(results, -1)
