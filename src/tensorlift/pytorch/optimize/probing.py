"""Compares a rewrite with its module on what a trace leaves out: gradients, training mode, other ranks and types."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product

import torch
from torch import Tensor, nn

from tensorlift.pytorch.ops.checks import FLOATS
from tensorlift.pytorch.optimize.rewrites import Rewrite, follow
from tensorlift.pytorch.optimize.stand_ins import stand_in, thin_linear

Probed = Callable[..., Tensor | tuple[Tensor, ...]]

# Both sides compute in float32.
_TOLERANCE = 1e-4
_LEADING_SIZES = [(), (7,), (3, 5), (2, 3, 5), (2, 3, 2, 5)]


@contextmanager
def own_modes() -> Iterator[None]:
    """Probes need gradients, and must neither use up the caller's random numbers nor follow its modes."""
    with torch.random.fork_rng([]), torch.inference_mode(False):
        torch.default_generator.manual_seed(0)
        with torch.enable_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
            yield


def agree(ours: Probed, theirs: Probed, inputs: Sequence[Tensor], *weights: Tensor) -> bool:
    """In their results and all their gradients, and in leaving their inputs alone."""
    sides = []
    for function in (ours, theirs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        given = [x.clone() for x in leaves]
        results = function(*given)
        results = results if isinstance(results, tuple) else (results,)
        totals = [(y * torch.arange(y.numel()).view(y.shape).sin()).sum() for y in results]
        sides.append([*results, *given, *torch.autograd.grad(totals, [*leaves, *weights], materialize_grads=True)])
    return all(x.shape == y.shape and (x - y).norm() <= _TOLERANCE * y.norm() for x, y in zip(*sides, strict=True))


def confirmed(module: nn.Module, rewrite: Rewrite, width: int) -> Rewrite | str:
    """The rewrite, with the ranks and types for which it holds, or else why it does not."""
    double = stand_in(module, thin_linear)

    def holds(leading: tuple[int, ...], training: bool) -> bool:
        inputs = torch.randn(len(rewrite.inputs), *leading, width).float().unbind()
        try:
            return agree(lambda *x: follow(double, rewrite, x), double.train(training), inputs, *double.parameters())
        except (RuntimeError, IndexError, ValueError, AttributeError):
            return False

    ranks = tuple(len(sizes) + 1 for sizes in _LEADING_SIZES if holds(sizes, False) and holds(sizes, True))
    if 3 not in ranks or not isinstance(double(*torch.ones(len(rewrite.inputs), 1, 1, width).float()), Tensor):
        return "a probe finds other results, gradients or inputs"
    types = _result_types(double, rewrite, width)
    if rewrite.projects:
        # A projection takes only its own type, so any other combination that works shows a cast.
        if types != {(dtype,) * (len(rewrite.inputs) + 1): dtype for dtype in FLOATS}:
            return "it casts around its projections"
        return rewrite._replace(ranks=ranks)
    count = len(rewrite.inputs) + len(rewrite.weights)
    return rewrite._replace(ranks=ranks, result_types={key[:count]: y for key, y in types.items()})


def _result_types(double: nn.Module, rewrite: Rewrite, width: int) -> dict[tuple[torch.dtype, ...], torch.dtype]:
    """By the types of the inputs, and then of the weights. A norm's must be the same under autocast."""
    found = {}
    for *inputs, weights in product(FLOATS, repeat=len(rewrite.inputs) + 1):
        ones = [torch.ones(1, 1, width, dtype=dtype) for dtype in inputs]
        with suppress(RuntimeError), torch.no_grad():
            dtype = double.to(weights)(*ones).dtype
            with torch.autocast("cpu", enabled=not rewrite.projects):
                if double(*ones).dtype == dtype:
                    found[*inputs, weights] = dtype
    return found
