"""An encoder's transformers model with all that follows it, as one module for a single text without padding."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from tensorlift.checkpoint import pipeline as described
from tensorlift.checkpoint.encoder import Mark
from tensorlift.checkpoint.files import MODULES, WEIGHTS
from tensorlift.checkpoint.pipeline import SCORES, SENTENCE, TOKENS, Pipeline
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.checkpoint.tensors import reading

# Keeps a mean of no tokens at zero.
_LEAST_WEIGHT = 1e-9


class Stage(nn.Module):
    """It reads one of the named values that the earlier stages have left, and writes one."""

    reads = writes = SENTENCE


class Pooling(Stage):
    reads = TOKENS

    def __init__(self, config: described.Pooling) -> None:
        super().__init__()
        self.modes, self.skips_prompt = config.modes, not config.include_prompt

    @property
    def marks(self) -> set[Mark]:
        """A text's length is no constant of a Program, so a mode that needs it sums a mark."""
        if not self.skips_prompt:
            return {"pooled"} if {"mean_sqrt_len_tokens", "weightedmean"} & set(self.modes) else set()
        return {"first_pooled" if mode == "cls" else "pooled" for mode in self.modes}

    def forward(self, x: torch.Tensor, marks: dict[str, torch.Tensor]) -> torch.Tensor:
        weights = {name: marks[name][..., None].to(x.dtype) for name in self.marks}
        pooled = [self._pooled(mode, x, weights) for mode in self.modes]
        return torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0]

    def _pooled(self, mode: described.Mode, x: torch.Tensor, weights: dict[Mark, torch.Tensor]) -> torch.Tensor:
        match mode, self.skips_prompt:
            case "cls", False:
                return x[:, 0]
            case "lasttoken", False:
                return x[:, -1]
            case "max", False:
                return x.amax(1)
            case "mean", False:
                return x.mean(1)
            case "cls", True:
                return (x * weights["first_pooled"]).sum(1)
            case "lasttoken", True:
                return (x * weights["pooled"])[:, -1]
            case "max", True:
                return (x + weights["pooled"].log()).amax(1)
        weight = weights["pooled"]
        if mode == "weightedmean":
            weight = weight * torch.arange(1, x.shape[1] + 1, dtype=x.dtype)[:, None]
        total = weight.sum(1).clamp(min=_LEAST_WEIGHT)
        return (x * weight).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class Dense(Stage):
    def __init__(self, config: described.Dense) -> None:
        super().__init__()
        self.reads, self.writes = config.module_input_name, config.module_output_name or config.module_input_name
        self.linear = nn.Linear(config.in_features, config.out_features, config.bias, device="meta")
        self.activation_function = _activation(config.activation_function)
        self.residual: nn.Module | None = None
        if config.use_residual:
            projection = nn.Linear(config.in_features, config.out_features, bias=False, device="meta")
            self.residual = nn.Identity() if config.in_features == config.out_features else projection

    def forward(self, x: torch.Tensor, marks: object) -> torch.Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class LayerNorm(Stage):
    def __init__(self, config: described.LayerNorm) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.dimension, device="meta")

    def forward(self, x: torch.Tensor, marks: object) -> torch.Tensor:
        return self.norm(x)


class Normalize(Stage):
    def __init__(self, config: described.Normalize) -> None:
        super().__init__()
        self.reads, self.writes = config.module_input_name, config.module_output_name or config.module_input_name

    def forward(self, x: torch.Tensor, marks: object) -> torch.Tensor:
        return nn.functional.normalize(x, dim=-1)


class Whole(nn.Module):
    """`forward` takes the ids and then each of `marks`, all [1, T]. The stages hold their real weights."""

    def __init__(self, folder: Path, pipeline: Pipeline, model: nn.Module, token_types: Sequence[int]) -> None:
        """`token_types` are all that the tokenizer may give this model."""
        super().__init__()
        self.model, self._pipeline = model, pipeline
        self.after_model = nn.ModuleList(_stage(folder, config) for config in pipeline.stages)
        self._result = SENTENCE if pipeline.settings.task == "embed" else SCORES
        self._check_flow(folder)
        parameters = inspect.signature(model.forward).parameters
        self._options = {"use_cache": False} if "use_cache" in parameters else {}
        self.has_types = bool(token_types) and "token_type_ids" in parameters
        marks = {mark for stage in self.after_model if isinstance(stage, Pooling) for mark in stage.marks}
        self.marks = (*(["token_types"] if self.has_types and any(token_types) else []), *sorted(marks))
        self.eval()

    def forward(self, ids: torch.Tensor, *marks: torch.Tensor) -> torch.Tensor:
        named, pipeline = dict(zip(self.marks, marks, strict=True)), self._pipeline
        types = {"token_type_ids": named.get("token_types", torch.zeros_like(ids))} if self.has_types else {}
        outputs = self.model(
            input_ids=ids, attention_mask=torch.ones_like(ids), return_dict=True, **types, **self._options
        )
        values = {pipeline.output_as: outputs[pipeline.output]}
        for stage in self.after_model:
            values[stage.writes] = stage(values[stage.reads], named)  # type: ignore[index]
        result = values[self._result]
        return result[..., : pipeline.truncate_dim] if pipeline.truncate_dim else result

    def _check_flow(self, folder: Path) -> None:
        known = {self._pipeline.output_as}
        for reads, writes in [*((x.reads, x.writes) for x in self.after_model), (self._result, self._result)]:
            if reads not in known:
                raise TensorliftError(
                    f"{folder / MODULES} needs the value {reads!r:.60}, which no module has made by then."
                )
            known.add(writes)  # type: ignore[arg-type]


_STAGES = {
    described.Pooling: Pooling,
    described.Dense: Dense,
    described.LayerNorm: LayerNorm,
    described.Normalize: Normalize,
}


def _stage(folder: Path, config: described.Stage) -> Stage:
    stage = _STAGES[type(config)](config)
    if isinstance(config, described.Dense | described.LayerNorm):
        with reading(path := folder / config.path / WEIGHTS):
            state = {name: x.float().clone() for name, x in load_file(path).items()}
        with quietly(f"{path} does not fit its config.json"):
            stage.load_state_dict(state, assign=True)
    return stage


def _activation(name: str) -> nn.Module:
    """Only torch.nn's own, so that a config can make nothing else be imported or called."""
    kind = getattr(nn, name.rpartition(".")[2], None) if name.startswith("torch.nn.") else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise TensorliftError(f"a Dense module has the activation {name!r:.80}, which is no class of torch.nn.")
    with quietly(f"a Dense module cannot have the activation {name}"):
        return kind()
