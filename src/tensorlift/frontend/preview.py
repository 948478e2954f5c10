"""Ties a model's preview weights to the specs that they change. The trace itself never reads them."""

from typing import Annotated, NoReturn

import msgspec
from torch import nn

from tensorlift import specs
from tensorlift.errors import BadValueError, reporting
from tensorlift.frontend.checkpoint.clover import TENSORS
from tensorlift.specs import Program, Refusal, RefusedError, Spec, Symbol, Tensor, product


class _Config(msgspec.Struct):
    moe_block_coreset_enabled: bool = True
    moe_block_coreset_top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.9
    decay_history: bool = True


def with_preview(program: Program, module: nn.Module, fields: dict[str, object]) -> Program:
    """`module` is what was traced, and `fields` are its config's."""
    parameters = dict(module.named_parameters())
    if not any(name.endswith(TENSORS) for name in parameters):
        return program
    with reporting("the model's config is invalid", msgspec.ValidationError, kind=BadValueError):
        config = msgspec.convert(fields, _Config)
    flow, layers, tensors = _Flow(program), [], list(program.tensors)
    for spec in program.specs:
        if isinstance(spec, specs.AttentionSpec) and (spec.mask.window or spec.mask.chunk):
            flow.refuse(spec, "a block's preview is not defined for attention in windows or chunks")
        if isinstance(spec, specs.GatedDeltaSpec):
            conv = flow.convolution_before(spec)
            layer = flow.source(conv.weight).name.rsplit(".", 2)[0]
            (channels, taps), heads = program.shape(conv.weight), program.shape(spec.g)[-1]
            names = [f"{layer}.{name}" for name in TENSORS]
            for name, size in zip(names, (product([channels, taps - 1]), heads, heads, heads), strict=True):  # type: ignore[operator]
                if name not in parameters or parameters[name].numel() != size:
                    raise BadValueError(f"a preview needs the parameter {name.partition('.')[2]}, of {size} elements")
                tensors.append(Tensor(Symbol(name), tuple(parameters[name].shape), "float32", "parameter"))
            weights = specs.GdnPreviewWeights(*map(Symbol, names))
            layers.append(specs.GdnPreviewSpec(conv.y, spec.y, weights, config.decay_history))
    routers = [x for x in program.specs if isinstance(x, specs.TopKSpec) and config.moe_block_coreset_enabled]
    coresets = [specs.CoresetSpec(flow.softmax_before(x), x.k, config.moe_block_coreset_top_p) for x in routers]
    preview = specs.Preview(tuple(layers), tuple(coresets))
    return msgspec.structs.replace(program, tensors=tuple(tensors), preview=preview)


class _Flow:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._writers = {y: spec for spec in program.specs for y in spec.outputs}

    def refuse(self, spec: Spec, reason: str) -> NoReturn:
        location = dict(zip(self._program.specs, self._program.locations, strict=True))[spec]
        raise RefusedError([Refusal(f"{reason}.", location, "GdnPreviewSpec")])

    def source(self, symbol: Symbol, *through: type[Spec]) -> Symbol:
        while (spec := self._writers.get(symbol)) and isinstance(spec, (specs.LayoutSpec, *through)):
            symbol, *_ = spec.inputs  # Only a map or a concatenation has several, and theirs have no names.
        return symbol

    def convolution_before(self, delta: specs.GatedDeltaSpec) -> specs.CausalConvSpec:
        norms = [self._writers.get(self.source(x)) for x in (delta.q, delta.k)]
        sources = {self.source(x, specs.MapSpec, specs.L2NormSpec) for x in (delta.q, delta.k, delta.v)}
        conv = self._writers.get(sources.pop())
        if sources or not isinstance(conv, specs.CausalConvSpec) or not all(type(x) is specs.L2NormSpec for x in norms):
            self.refuse(delta, "a preview needs q, k and v from one convolution, and an L2 norm on q and k")
        return conv

    def softmax_before(self, top_k: specs.TopKSpec) -> Symbol:
        spec = self._writers.get(self.source(top_k.x))
        is_softmax = isinstance(spec, specs.ReductionSpec) and spec.eps is None
        if not (is_softmax and product(self._program.shape(top_k.x)[:-1]) == specs.Tokens()):
            self.refuse(top_k, "a block's coreset needs a router that takes the top k of one softmax")
        return self.source(top_k.x)
