"""A prediction head as a Program of two inputs: each token's id, and the hidden state from which it was predicted."""

import torch
from msgspec.structs import replace
from torch import nn
from transformers.modeling_layers import MtpModel

from tensorlift.frontend.language_model import LanguageModel, with_values
from tensorlift.frontend.lift import lift_model
from tensorlift.frontend.parameters import parameter_name
from tensorlift.specs import EmbeddingSpec, Program, Symbol

# Of the symbols of the head's own parameters.
PREFIX = "prediction_head."
_STAND_IN = Symbol("hidden_states")


class _HeadLogits(nn.Module):
    """A trace has one input, so a lookup in a table that is never written stands in for the hidden states."""

    def __init__(self, head: MtpModel) -> None:
        super().__init__()
        self.prediction_head = head
        self.hidden_states = nn.Parameter(torch.empty(len(head.embed_tokens.weight), head.config.hidden_size))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        head, positions = self.prediction_head, torch.arange(ids.shape[1])[None]
        hidden = nn.functional.embedding(ids, self.hidden_states)
        return head._project_to_logits(head.forward_layer(0, hidden, positions, mtp_cache=None, input_ids=ids))


def lift_head(head: MtpModel, model: nn.Module, main: Program, context: int, long_rope: bool) -> LanguageModel:
    """`main` is the model's Program. The parameters that the two share have its symbols."""
    module = _HeadLogits(head)
    program, constants, _ = lift_model(module, context, long_rope)
    in_main = {model.get_parameter(parameter_name(x)): x for x in _parameters(main)}
    names = {x: in_main.get(module.get_parameter(x.name), x) for x in _parameters(program)}
    return with_values(_renamed(_with_hidden_input(program), names), constants, note=None)


def _parameters(program: Program) -> list[Symbol]:
    return [x.symbol for x in program.tensors if x.role == "parameter"]


def _with_hidden_input(program: Program) -> Program:
    (lookup,) = (x for x in program.specs if isinstance(x, EmbeddingSpec) and x.table == _STAND_IN)
    specs, locations = zip(
        *(x for x in zip(program.specs, program.locations, strict=True) if x[0] is not lookup), strict=True
    )
    tensors = (replace(x, role="input") if x.symbol == lookup.output else x for x in program.tensors)
    kept = tuple(x for x in tensors if x.symbol != _STAND_IN)
    return replace(program, tensors=kept, inputs=(*program.inputs, lookup.output), specs=specs, locations=locations)


def _renamed(program: Program, names: dict[Symbol, Symbol]) -> Program:
    tensors = tuple(replace(x, symbol=names.get(x.symbol, x.symbol)) for x in program.tensors)
    specs = tuple(spec.renamed(lambda x: names.get(x, x)) for spec in program.specs)
    return replace(program, tensors=tensors, specs=specs)
