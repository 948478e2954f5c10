"""Which experts of each layer train."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tensorlift.errors import BadValueError
from tensorlift.training import batches
from tensorlift.training.examples import Example
from tensorlift.training.loop import Passes
from tensorlift.training.loss import decoded
from tensorlift.training.network import Network
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import TrainingRecipe

COUNTED_EXAMPLES = 128


def choose_experts(
    network: Network, recipe: TrainingRecipe, examples: Sequence[Example], passes: Passes, ranks: Ranks
) -> dict[str, list[int]]:
    counts = {path: layer.ownership[-1] for path, layer in network.layers.items()}
    if recipe.chooses_experts and not counts:
        raise BadValueError("this model has no experts to choose from")
    fewest = min(counts.values(), default=0)
    if recipe.experts is not None:
        if not recipe.experts or not all(0 <= expert < fewest for expert in recipe.experts):
            raise BadValueError(f"--experts takes numbers from 0 to {fewest - 1}, not {list(recipe.experts)}")
        return {path: sorted(set(recipe.experts)) for path in counts}
    if recipe.top_experts is None:
        return {path: list(range(count)) for path, count in counts.items()}
    if recipe.top_experts > fewest:
        raise BadValueError(f"--top-experts is {recipe.top_experts}, and a layer has {fewest}")
    sample = batches.of_step(examples, 1, min(len(examples), COUNTED_EXAMPLES), recipe.seed)
    uses = {path: ranks.sum(x) for path, x in _uses(network, counts, passes(sample)).items()}
    return {path: sorted((-x).argsort(stable=True)[: recipe.top_experts].tolist()) for path, x in uses.items()}


@torch.no_grad()
def _uses(network: Network, counts: dict[str, int], passes: list[batches.Pass]) -> dict[str, Tensor]:
    uses = {path: torch.zeros(count, dtype=torch.int64) for path, count in counts.items()}

    for one in passes:
        for path, layer in network.layers.items():
            layer.uses = None if one.is_idle else uses[path]
        decoded(network.model, one.ids, one.positions)
    for layer in network.layers.values():
        layer.uses = None
    return uses
