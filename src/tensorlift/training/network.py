"""A rank's copy of the model: frozen, in its stored type, and with only that rank's experts."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorlift.errors import BadValueError
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.pytorch.ops.cubes import LowRank, Override
from tensorlift.pytorch.ops.experts import routed_experts, run_experts
from tensorlift.pytorch.ops.routing import combine_rows, spread_rows
from tensorlift.pytorch.optimize import experts, optimize_module
from tensorlift.training.batches import Pass
from tensorlift.training.exchange import check_ownership, through_owners
from tensorlift.training.loss import decoded
from tensorlift.training.parts import parts_of
from tensorlift.training.ranks import Ranks


@dataclass(eq=False)
class ExpertLayer:
    ownership: Sequence[int]
    owned: range
    cubes: dict[str, Tensor]
    adapters: dict[str, LowRank] = field(default_factory=dict)
    overrides: dict[str, Override] = field(default_factory=dict)
    uses: Tensor | None = None  # while it is set, counts the rows that each expert is given

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.uses is not None:
            self.uses += torch.bincount(top_k_index.flatten(), minlength=len(self.uses)).cpu()
        if len(self.ownership) == 2:
            return routed_experts(hidden_states, top_k_index, top_k_weights, self.cubes, self.adapters, self.overrides)
        places = torch.arange(top_k_index.numel(), device=top_k_index.device).view(top_k_index.shape)
        rows = through_owners(spread_rows(hidden_states, places), top_k_index.flatten(), self.ownership, self._run)
        return combine_rows(rows, places, top_k_weights)

    def part_gate_from_up(self) -> None:
        gate, up = self.cubes["gate_up"].chunk(2, 1)
        self.cubes = {"gate": gate, "up": up, "down": self.cubes["down"]}

    def _run(self, rows: Tensor, ids: Tensor) -> Tensor:
        return run_experts(rows, ids, self.cubes, self.owned.start, self.adapters, self.overrides)


class Network:
    def __init__(self, folder: Path, ranks: Ranks, ownership: Sequence[int] | None = None) -> None:
        self.checkpoint = Checkpoint(folder)
        if self.checkpoint.unused_note:
            warnings.warn(f"{folder} {self.checkpoint.unused_note}", stacklevel=1)
        self.model: PreTrainedModel = self.checkpoint.model.requires_grad_(False)
        self.device = ranks.device
        self.parts = parts_of(self.model)
        self.layers: dict[str, ExpertLayer] = {}
        self._choose_attention()
        optimize_module(self.model)
        embedding = next(n for n, x in self.model.named_parameters() if x is self.model.get_input_embeddings().weight)
        self.dtype = self.checkpoint.read(embedding, range(0)).dtype
        for path, module in self.model.named_modules():
            if experts.is_taken_over(module):
                self.layers[path] = self._own_experts(path, module, ranks, ownership)
                module.forward = self.layers[path].forward
        if ownership is not None and not self.layers:
            raise BadValueError("--ownership is for a model with experts")
        wide = self.model._keep_in_fp32_modules_strict or ()
        for name in self.parts:
            if name.rpartition(".")[0] not in self.layers:
                dtype = torch.float32 if any(part in name for part in wide) else self.dtype
                self.model.get_parameter(name).data = self.checkpoint.read(name).to(ranks.device, dtype)
        for buffer in self.model.buffers():
            buffer.data = buffer.to(ranks.device)

    @torch.no_grad()
    def count_uses(self, passes: list[Pass]) -> dict[str, Tensor]:
        """How many of this rank's tokens go to each expert of each layer."""
        uses = {path: torch.zeros(layer.ownership[-1], dtype=torch.int64) for path, layer in self.layers.items()}
        for one in passes:
            for path, layer in self.layers.items():
                layer.uses = None if one.is_idle else uses[path]
            decoded(self.model, one.ids, one.positions)
        for layer in self.layers.values():
            layer.uses = None
        return uses

    def _choose_attention(self) -> None:
        """The fused form keeps no matrix of scores for the backward pass, but it leaves out a soft cap."""
        capped = getattr(self.model.config.get_text_config(decoder=True), "attn_logit_softcapping", None)
        if self.model._supports_sdpa and not capped:
            with quietly("transformers cannot switch to fused attention"):
                self.model.set_attn_implementation("sdpa")

    def _own_experts(self, path: str, module: nn.Module, ranks: Ranks, given: Sequence[int] | None) -> ExpertLayer:
        count = len(module.get_parameter(experts.CUBES["down"]))
        ownership = [count * rank // ranks.size for rank in range(ranks.size + 1)] if given is None else given
        check_ownership(ownership, ranks.size, count)
        owned = range(ownership[ranks.rank], ownership[ranks.rank + 1])
        cubes = {cube: self.checkpoint.read(f"{path}.{name}", owned) for cube, name in experts.CUBES.items()}
        return ExpertLayer(ownership, owned, {cube: x.to(ranks.device, self.dtype) for cube, x in cubes.items()})
