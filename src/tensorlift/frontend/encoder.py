"""A PyTorch encoder as the later stages see it: a Program that reads whole texts, and the values of its constants."""

import numpy as np
import torch

from tensorlift import reference
from tensorlift.frontend.advice import advising
from tensorlift.frontend.constants import to_numpy
from tensorlift.frontend.language_model import LanguageModel, context_note, with_values
from tensorlift.frontend.lift import LiftedModel, lift_model
from tensorlift.frontend.locations import forward_line
from tensorlift.frontend.untouched import on_copied_buffers
from tensorlift.specs import Refusal, RefusedError
from tensorlift.specs.indices import Indices


def lift_encoder(
    module: torch.nn.Module, context: int, marks: tuple[str, ...] = (), has_weights: bool = False
) -> LanguageModel:
    """`module(ids, *marks)` maps integers [1, T] to [1, T, size] or [1, size].

    Parameters are named as the module names them. One without weights has placeholders, and cannot be run.
    """
    with advising(getattr(module, "model", module), is_encoder=True):
        program, constants, shortened_by = lifted = lift_model(module, context, marks=marks)
        if has_weights:
            _check_single_token(module, lifted)
    return with_values(program, constants, context_note(program.context or 0, context, None, shortened_by))


def evaluate_lifted(module: torch.nn.Module, lifted: LiftedModel, inputs: list[torch.Tensor]) -> np.ndarray:
    """What the Program makes of the ids and marks, in float64 and with the module's parameters."""
    program, tokens = lifted.program, inputs[0].shape[1]
    given = dict(zip(program.inputs, map(to_numpy, inputs), strict=True))
    given |= {x.symbol: to_numpy(module.get_parameter(x.symbol.name)) for x in program.tensors if x.role == "parameter"}
    given |= {symbol: x.at_positions(np.arange(tokens), program.context or 0) for symbol, x in lifted.constants.items()}
    (result,) = reference.evaluate(program, given, tokens)
    return result


@torch.no_grad()
def _check_single_token(module: torch.nn.Module, lifted: LiftedModel) -> None:
    """Export assumes two tokens or more, and so never sees a branch for one. The limit allows for 16-bit rounding."""
    indices = Indices(lifted.program)
    limits = [indices.id_limit or 2, *indices.mark_limits.values()]
    # Ones where they fit, since a mark of zero may leave nothing to pool.
    inputs = [torch.full((1, 1), min(1, limit - 1)) for limit in limits]
    try:
        with on_copied_buffers(module):
            expected = module(*inputs)
    except (IndexError, RuntimeError):  # There is then no other result to differ from.
        return
    limit = max(1e-3, 16 * torch.finfo(expected.dtype).eps) * float(expected.double().norm())
    actual = evaluate_lifted(module, lifted, inputs)
    if actual.size != expected.numel() or np.linalg.norm(actual.ravel() - to_numpy(expected).ravel()) > limit:
        reason = "the code branches on the number of tokens: it computes something else for a single one."
        raise RefusedError([Refusal(reason, forward_line(module))])
