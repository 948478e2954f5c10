"""Each spec's meaning in float32 PyTorch: `reference`, but fast enough for real models, and with gradients."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tensorlift import specs
from tensorlift.errors import TensorliftError
from tensorlift.reference.mixers import visible
from tensorlift.reference.rows import rotation_partners
from tensorlift.specs import Spec, Symbol

Reader = Callable[[Symbol], Tensor]

_MAPS: dict[str, Callable[..., Tensor]] = {
    "max": torch.maximum,
    "min": torch.minimum,
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
    "bfloat16": Tensor.bfloat16,
    "float16": Tensor.half,
}


def apply(spec: Spec, read: Reader, shape: tuple[int, ...]) -> Tensor:
    """For one text. Matmuls and lookups are left to the caller, who has their weights as they are stored."""

    def optional(symbol: Symbol | None, default: float) -> Tensor | float:
        return default if symbol is None else read(symbol)

    match spec:
        case specs.LayoutSpec():
            y = _rearranged(spec, read, shape)
        case specs.MapSpec(op, operands):
            function = _MAPS.get(op) or getattr(torch, op)
            y = function(*(read(x) if isinstance(x, Symbol) else torch.tensor(float(x)) for x in operands)).float()
        case specs.FoldSpec():
            y = getattr(torch, spec.op)(read(spec.x), -1)
        case specs.SwiGluSpec():
            y = functional.silu(read(spec.gate)) * read(spec.up)
        case specs.L2NormSpec():
            x = read(spec.x).reshape(-1, spec.cols)
            y = x * (x.square().sum(-1, keepdim=True) + float(spec.eps)).rsqrt()
        case specs.ReductionSpec(eps=None):
            y = read(spec.x).reshape(-1, spec.cols).softmax(-1)
        case specs.ReductionSpec(eps=specs.Epsilon(eps)):
            y = _rms_norm(read(spec.x).reshape(-1, spec.cols), eps) * (spec.offset + optional(spec.weight, 1))
        case specs.LayerNormSpec():
            x = read(spec.x).reshape(-1, spec.cols)
            y = _rms_norm(x - x.mean(-1, keepdim=True), float(spec.eps))
            y = y * optional(spec.weight, 1) + optional(spec.bias, 0)
        case specs.RopeSpec():
            x, (partners, signs) = read(spec.x), map(torch.from_numpy, rotation_partners(shape[-1], spec.interleaved))
            y = x * read(spec.cos) + x.gather(-1, partners.expand(x.shape)) * (signs.float() * read(spec.sin))
        case specs.TopKSpec():
            y = read(spec.x).sort(dim=-1, descending=True, stable=True).indices[..., : spec.k].float()
        case specs.GatherSpec():
            y = read(spec.x).gather(-1, read(spec.indices).long())
        case specs.AttentionSpec():
            y = _attention(spec, read)
        case specs.CausalConvSpec():
            weight = read(spec.weight)
            padded = functional.pad(read(spec.x), (weight.shape[1] - 1, 0))
            y = functional.conv1d(padded, weight[:, None], groups=len(weight))
        case specs.GatedDeltaSpec():
            y = spec.scale * _gated_delta(*map(read, spec.inputs))
        case specs.ScanSpec():
            y = _scan(spec, read, shape[0])
        case _:
            raise TensorliftError(f"a model with a {spec.title} cannot be calibrated")
    return y.reshape(shape)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _rearranged(spec: specs.LayoutSpec, read: Reader, shape: tuple[int, ...]) -> Tensor:
    match spec:
        case specs.ExpandSpec():
            return read(spec.x).expand(shape)
        case specs.PermuteSpec():
            return read(spec.x).permute(spec.axes)
        case specs.SliceSpec(x, _, axis, start, step):
            return read(x)[(slice(None),) * axis + (slice(start, start + step * shape[axis], step),)]
        case specs.TakeSpec():
            return read(spec.x).index_select(spec.axis, torch.tensor(spec.indices))
        case specs.ConcatSpec():
            return torch.cat([read(part) for part in spec.parts], spec.axis)
    assert isinstance(spec, specs.ReshapeSpec)
    return read(spec.x)


def _attention(spec: specs.AttentionSpec, read: Reader) -> Tensor:
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in map(read, (spec.q, spec.k, spec.v)))
    scores = (spec.scale * q) @ k.repeat_interleave(spec.group, 0).mT
    if spec.softcap is not None:
        scores = spec.softcap * (scores / spec.softcap).tanh()
    places = np.arange(q.shape[1])
    distances = torch.from_numpy(places[:, None] - places)
    bias = torch.where(torch.from_numpy(visible(spec.mask, places, places)), 0.0, -torch.inf)
    if spec.slopes:
        bias = bias - read(spec.slopes)[:, None, None] * distances
    if spec.distance_bias:
        table = read(spec.distance_bias)
        bias = bias + table.take_along_dim(distances.clamp(0, table.shape[-1] - 1)[None], -1)
    if spec.key_bias:
        bias = bias + read(spec.key_bias)
    scores = scores + bias
    if spec.sinks or spec.key_bias:
        # The lowest sink takes all the weight of a query that sees no key, and none of any other.
        sinks = read(spec.sinks).reshape(len(q), -1, 1) if spec.sinks else torch.tensor(torch.finfo().min)
        scores = torch.cat([scores, sinks.expand(*scores.shape[:2], 1)], -1)
    return scores.softmax(-1)[..., : len(places)] @ v.repeat_interleave(spec.group, 0)


def _gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """In the parallel form: the values that the tokens write are the solution of a triangular system."""
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k))
    total, beta = g.double().cumsum(1).mT, beta.mT[..., None]
    decays = (total[..., None] - total[..., None, :]).tril().exp().tril().float()
    recalled = beta * decays * (k @ k.mT)
    written = torch.linalg.solve_triangular(recalled, beta * v.transpose(1, 2), upper=False, unitriangular=True)
    return ((decays * (q @ k.mT)) @ written).transpose(1, 2)


def _scan(spec: specs.ScanSpec, read: Reader, tokens: int) -> Tensor:
    body, shapes, outputs = spec.body, dict(spec.body.shapes), []
    operands = zip(body.operands, map(read, spec.operands), strict=True)
    by_token: dict[Symbol, Any] = {n: x.unbind() if x.ndim > len(shapes[n]) else [x] * tokens for n, x in operands}
    states = list(map(read, spec.initial))
    for token in range(tokens):
        values = {name: rows[token] for name, rows in by_token.items()} | dict(zip(body.states, states, strict=True))
        for part in body.specs:
            values[part.output] = apply(part, values.__getitem__, shapes[part.output])
        states = [values[name] for name in body.next_states]
        outputs.append(values[body.output])
    return torch.stack(outputs)
