"""PyTorch's own recurrences become scans: `nn.LSTM`, `nn.GRU`, `nn.RNN` and its scan op. Export would unroll them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan as torch_scan
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from tensorlift.frontend.holding.recurrences.interception import detoured
from tensorlift.frontend.locations import Args, Kwargs, Op
from tensorlift.frontend.loops import markers
from tensorlift.frontend.loops.index import refuse

_BACKWARDS = "a recurrence that runs backwards lets tokens see later ones. Use one direction only."


@contextmanager
def held(function: Op) -> Iterator[None]:
    with detoured(cast(FunctionType, torch_scan), lambda _, args, kwargs: _scan_op(*args, **kwargs)), _Layers():
        yield


def _lstm(states: list[Tensor], x: Tensor, h: Tensor, projection: Tensor | None = None) -> list[Tensor]:
    admit, forget, candidate, show = (x + h).chunk(4, -1)
    cell = forget.sigmoid() * states[1] + admit.sigmoid() * candidate.tanh()
    hidden = show.sigmoid() * cell.tanh()
    return [hidden if projection is None else linear(hidden, projection), cell]


def _gru(states: list[Tensor], x: Tensor, h: Tensor) -> list[Tensor]:
    (x_reset, x_update, x_new), (h_reset, h_update, h_new) = x.chunk(3, -1), h.chunk(3, -1)
    update, candidate = (x_update + h_update).sigmoid(), (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return [(1 - update) * candidate + update * states[0]]


# Each takes the states, and the projections of a token's input and of the hidden state.
_CELLS: dict[str, Callable[..., list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda states, x, h: [(x + h).tanh()],
    "rnn_relu": lambda states, x, h: [(x + h).relu()],
}


class _Layers(TorchFunctionMode):
    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        match args:
            case x, first, [*weights], bool(biased), int(count), dropout, training, both_ways, batch_first if (
                (cell := _CELLS.get(getattr(func, "__name__", "")))
                and isinstance(x, Tensor)
                and isinstance(x.shape[axis := int(bool(batch_first))], torch.SymInt)
            ):
                if both_ways:
                    refuse(_BACKWARDS)
                if dropout and training:
                    refuse("dropout is random while training. Call eval() on the module.")
                initial = [first] if isinstance(first, Tensor) else list(first)  # type: ignore[call-overload]
                each = len(weights) // count
                for layer in range(count):
                    x = _layer(
                        cell, x, [state[layer] for state in initial], weights[layer * each :][:each], biased, axis
                    )
                return x, *map(_final, initial)
        return func(*args, **(kwargs or {}))


def _layer(
    cell: Callable[..., list[Tensor]], x: Tensor, initial: list[Tensor], weights: Sequence[Any], biased: bool, axis: int
) -> Tensor:
    of_input, of_hidden, *rest = weights
    input_bias, hidden_bias, *projection = rest if biased else [None, None, *rest]

    def step(states: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        following = cell(states, *rows, linear(states[0], of_hidden, hidden_bias), *projection)
        return following, following[0]

    return markers.scan(step, initial, [linear(x, of_input, input_bias)], axis)


def _final(initial: Tensor) -> Tensor:
    """The state after the last token. A model that reads it is refused."""
    return markers.carried(initial, markers.new_loop(), 0)


def _scan_op(
    combine_fn: Callable[..., Any],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
    length: int | None = None,
) -> Any:
    if reverse:
        refuse(_BACKWARDS)
    if length is not None:
        refuse("a scan with a `length` takes that number of steps, whatever the number of tokens. Leave it out.")
    (initial, state_form), (inputs, input_form) = tree_flatten(init), tree_flatten(xs)
    loop, axis = markers.new_loop(), dim % inputs[0].dim()
    states = [markers.carried(x, loop, number) for number, x in enumerate(initial)]
    rows = [markers.at_token(x, axis, loop) for x in inputs]
    following, y = combine_fn(tree_unflatten(states, state_form), tree_unflatten(rows, input_form))
    stack = partial(markers.over_tokens, states=states, following=tree_flatten(following)[0], loop=loop)
    positions = torch.arange(inputs[0].shape[axis])
    ys = tree_map(lambda x: stack(x, positions=positions).movedim(0, axis if axis <= x.dim() else 0), y)
    return tree_map(_final, init), ys
