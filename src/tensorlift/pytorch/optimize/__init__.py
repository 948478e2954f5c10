"""`optimize`: puts the ops into a model, module by module."""

from typing import Any

from torch import nn

from tensorlift.errors import BadTypeError
from tensorlift.pytorch import findings
from tensorlift.pytorch.findings import Report
from tensorlift.pytorch.optimize import fusing, loss, mixers, probing


def optimize_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    found = Report.empty()
    with probing.own_modes():
        for part in (fusing, mixers, loss):
            part.install(model, found)
    findings.record(found)
