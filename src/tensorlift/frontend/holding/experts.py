"""transformers' experts run in its own batched form, which is quicker to trace. Any other loop gets stand-ins."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from tensorlift.frontend.holding.routing.mode import Routing
from tensorlift.frontend.locations import Op


@contextmanager
def held(function: Op) -> Iterator[None]:
    with ExitStack() as undo:
        for module in function.modules() if isinstance(function, torch.nn.Module) else ():
            if hasattr(module, "_apply_gate") and hasattr(getattr(module, "config", None), "_experts_implementation"):
                undo.enter_context(mock.patch.object(module.config, "_experts_implementation_internal", "batched_mm"))
        undo.enter_context(Routing())
        yield
