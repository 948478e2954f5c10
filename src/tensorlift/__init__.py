"""A compiler for language models: from ordinary PyTorch code to typed specs to native kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from tensorlift.decoding.completion import Completion, Timings
from tensorlift.decoding.logprobs import Logprob
from tensorlift.decoding.parts import ToolCall
from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import TensorliftError, TruncationWarning
from tensorlift.loading import load, load_encoder
from tensorlift.model import Model
from tensorlift.pytorch.findings import report
from tensorlift.runtime.sequence import Sequence
from tensorlift.specs import (
    AttentionSpec,
    CausalConvSpec,
    EmbeddingSpec,
    Epsilon,
    ExpertLinearSpec,
    GatedDeltaSpec,
    GatherSpec,
    GdnPreviewSpec,
    GdnPreviewWeights,
    L2NormSpec,
    LayerNormSpec,
    LinearSpec,
    Mask,
    MoeReceivedSelection,
    Program,
    ReductionKind,
    ReductionSpec,
    Refusal,
    RefusedError,
    RopeSpec,
    ScanSpec,
    SwiGluSpec,
    Symbol,
    Tokens,
    TopKSpec,
)

_Module = TypeVar("_Module")


def lift(function_or_module: Callable[..., Any], *example_tensors: Any) -> Program:
    """Recognises what a function or module computes on tensors of the examples' shapes and types."""
    # Imported here, so that running a cached model does not import torch.
    from tensorlift.frontend.lift import lift_function

    return lift_function(function_or_module, *example_tensors).program


def optimize(model: _Module) -> _Module:
    """Makes a PyTorch model call tensorlift's kernels, in place. docs/pytorch.md says where it does."""
    from tensorlift.pytorch.optimize import optimize_module

    optimize_module(model)
    return model


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("tensorlift.ops")
    if name == "__version__":
        return import_module("importlib.metadata").version("tensorlift")
    raise AttributeError(f"module 'tensorlift' has no attribute {name!r}")
